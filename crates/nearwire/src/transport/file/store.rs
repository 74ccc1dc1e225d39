//! A mapped queue file: the words of its header, and its ring.
//!
//! Touching a mapping beyond the end of its file raises SIGBUS. So every call on an end begins with
//! [`Store::check`], and repeats it after anything that takes long.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use nearwire_sys::clock::{AtomicTick, Tick};
use nearwire_sys::mapping::Mapping;
use nearwire_wire::queue::{self, HEAD, Header, IDENTITY, PREAMBLE, PROMISED, RING, TAIL};
use rustix::io::Errno;
use rustix::mm::{MsyncFlags, msync};

use super::identity::{FileIdentity, overwritten};
use crate::address::options::Options;
use crate::error::{Doing, Error, ErrorKind, Result};

/// The most bytes that are copied through a buffer at once. They fit the first-level cache.
pub const PIECE: usize = 16 << 10;

/// The error for a file that cannot be used as a queue.
pub fn unusable(error: queue::Error) -> Error {
    let (kind, remedy) = match error {
        queue::Error::Foreign => {
            (ErrorKind::InUse, "it was left as it is; move it, or choose another path")
        }
        queue::Error::Version(_) => {
            (ErrorKind::Incompatible, "use the release of Nearwire that wrote it, or a later one")
        }
        _ => (
            ErrorKind::Corrupt,
            "it was left as it is; restore it, or move it away to start an empty queue",
        ),
    };
    Error::new(kind, error.to_string()).remedy(remedy)
}

#[derive(Debug)]
pub struct Store {
    pub file: OwnedFd,
    pub capacity: u64,
    /// Whether this end has `?sync`.
    pub syncs: bool,
    mapping: Mapping,
    /// The queue's random number, which changes if another queue is copied over the file.
    identity: u64,
    /// The head and the tail when last seen. They go back only if the file is overwritten.
    last_head: AtomicU64,
    last_tail: AtomicU64,
    pub opened_as: FileIdentity,
    /// When the file was last checked, and whether its path then led to it.
    checked: AtomicTick,
    has_name: AtomicBool,
    /// Why the mapping must never be touched again.
    failure: OnceLock<Error>,
}

fn read_preamble(file: &OwnedFd, len: u64) -> Result<queue::Preamble> {
    let read = || {
        let mut start = [0; PREAMBLE];
        let count = rustix::io::pread(file, &mut start, 0).doing("read the queue")?;
        queue::preamble(&start[..count], len).map_err(unusable)
    };
    // A read can overlap a receiver's upgrade and see half of it, so a failure is tried once more.
    read().or_else(|_| read())
}

impl Store {
    /// Writes nothing to a file that it refuses.
    pub fn new(file: OwnedFd, path: Option<PathBuf>, options: &Options) -> Result<Self> {
        let found = rustix::fs::fstat(&file).doing("examine the queue")?;
        let capacity = read_preamble(&file, found.st_size as u64)?.capacity;
        let len = usize::try_from(found.st_size).map_err(|_| Error::of(ErrorKind::Exhausted))?;
        let mut store = Self {
            mapping: Mapping::new(Some(file.as_fd()), len, true)?,
            file,
            capacity,
            syncs: options.sync,
            identity: 0,
            last_head: AtomicU64::new(0),
            last_tail: AtomicU64::new(0),
            opened_as: FileIdentity::new(path, found),
            checked: AtomicTick::stale(),
            has_name: AtomicBool::new(true),
            failure: OnceLock::new(),
        };
        store.head_and_tail()?;
        // A file that was copied may be sparse, and writing to a hole on a full disk raises SIGBUS.
        if (found.st_blocks as u64) < len as u64 / 512 {
            match nearwire_sys::file::reserve(&store.file, len) {
                Err(Errno::OPNOTSUPP) => {}
                reserved => reserved.doing("reserve the queue's space")?,
            }
        }
        // The first end to open a queue gives it its number, which is never 0.
        let fresh = nearwire_sys::random() | 1;
        let earlier = store.word(IDENTITY).compare_exchange(0, fresh, SeqCst, SeqCst).err();
        store.identity = earlier.unwrap_or(fresh);
        Ok(store)
    }

    /// Brings the file to this release's format. The caller must be its receiver: an earlier
    /// release's senders can go on, but its receiver would take a gap for damage.
    pub fn upgrade(&self) -> Result<()> {
        if read_preamble(&self.file, self.mapping.len() as u64)?.version == queue::VERSION {
            return Ok(());
        }
        self.store_position(queue::DELIVERED, self.head()?);
        // Version 1 does not say which jobs were sent with `?sync`, so any of them may have been.
        self.raise_durable_until(self.tail()?);
        // One write within one sector, so neither a kill nor a power loss leaves half of it.
        let preamble = queue::new_preamble(self.capacity);
        rustix::io::pwrite(&self.file, &preamble, 0).doing("upgrade the queue")?;
        self.flush_header()
    }

    /// Fails if the file was truncated or overwritten. It asks the kernel once in a timer tick.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.checked.get() == Tick::now() && !self.has_failed() {
            Ok(())
        } else {
            self.check_now()
        }
    }

    #[cold]
    pub fn check_now(&self) -> Result<()> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let tick = Tick::now();
        let has_name = self.opened_as.check(&self.file).map_err(|error| self.fail(error))?;
        if self.word(IDENTITY).load(Relaxed) != self.identity {
            return Err(self.fail(overwritten()));
        }
        self.head_and_tail()?;
        self.has_name.store(has_name, Relaxed);
        self.checked.set(tick);
        Ok(())
    }

    /// Fails if, at the last check, opening the address would not have led to this file.
    #[inline]
    pub fn check_name(&self) -> Result<()> {
        if self.has_name.load(Relaxed) {
            Ok(())
        } else {
            Err(self.opened_as.lost_name_error(&self.file))
        }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    #[cold]
    fn fail(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    /// The aligned 8 bytes of the file that hold the byte at `at`.
    #[inline]
    pub fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the mapping starts on a page, so the address is aligned. `Mapping::at` checks the
        // bounds, and the mapping lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.mapping.at(at & !7, 8).cast()) }
    }

    /// The first half of the [`word`](Self::word) at `at`.
    #[inline]
    pub fn flag(&self, at: usize) -> &AtomicU32 {
        // SAFETY: the address is aligned and in bounds, and the mapping lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.mapping.at(at & !7, 4).cast()) }
    }

    /// Reads the position at offset `at` of the file. `None` if it was never set, or is damaged.
    #[inline]
    pub fn load_position(&self, at: usize) -> Option<u64> {
        queue::decode_position(self.word(at).load(SeqCst).to_ne_bytes()).ok()
    }

    #[inline]
    pub fn store_position(&self, at: usize, position: u64) {
        self.word(at).store(encode(position), Release);
    }

    /// The position before which jobs must survive a power loss.
    #[inline]
    pub fn durable_until(&self) -> u64 {
        self.load_position(PROMISED).unwrap_or(0)
    }

    pub fn raise_durable_until(&self, position: u64) {
        let raise = |word: u64| {
            let durable_until = queue::decode_position(word.to_ne_bytes()).unwrap_or(0);
            (durable_until < position).then(|| encode(position))
        };
        let _ = self.word(PROMISED).fetch_update(SeqCst, SeqCst, raise);
    }

    /// Whether writes that change stored jobs must reach the disk in order: this end has `?sync`,
    /// or the queue holds a job that was sent with it.
    pub fn needs_ordered_writes(&self) -> Result<bool> {
        Ok(self.syncs || self.head()? < self.durable_until())
    }

    #[inline]
    pub fn head(&self) -> Result<u64> {
        self.rising_position(HEAD, &self.last_head)
    }

    #[inline]
    pub fn tail(&self) -> Result<u64> {
        self.rising_position(TAIL, &self.last_tail)
    }

    /// Reads the head or the tail, and fails for good if it is below the `last` one seen.
    #[inline]
    fn rising_position(&self, at: usize, last: &AtomicU64) -> Result<u64> {
        let earlier = last.load(Acquire);
        let position = self.load_position(at).ok_or_else(|| unusable(queue::Error::Header))?;
        if position < earlier {
            return Err(self.fail(overwritten()));
        }
        last.store(position, Release);
        Ok(position)
    }

    /// The head and the tail at one moment.
    pub fn head_and_tail(&self) -> Result<(u64, u64)> {
        loop {
            let (head, tail) = (self.head()?, self.tail()?);
            if head <= tail && tail - head <= self.capacity {
                return Ok((head, tail));
            }
            // The two may only disagree because the head moved between the reads.
            if self.head()? == head {
                return Err(unusable(queue::Error::Header));
            }
        }
    }

    #[inline]
    pub fn set_head(&self, position: u64) {
        self.word(HEAD).store(encode(position), SeqCst);
        self.last_head.store(position, Release);
    }

    #[inline]
    pub fn set_tail(&self, position: u64) {
        self.word(TAIL).store(encode(position), SeqCst);
        self.last_tail.store(position, Release);
    }

    /// Where a position lies in the file.
    #[inline]
    pub fn offset(&self, position: u64) -> usize {
        RING + (position & (self.capacity - 1)) as usize
    }

    #[inline]
    pub fn header(&self, position: u64) -> Header {
        Header::from_bytes(self.word(self.offset(position)).load(SeqCst).to_ne_bytes())
    }

    pub fn set_header(&self, position: u64, header: Header) {
        self.word(self.offset(position)).store(u64::from_ne_bytes(header.to_bytes()), SeqCst);
    }

    /// Replaces a record's header, if it is still `plain` with any count of repeats. A message that
    /// has outlived its receiver can turn the record into a gap at any moment, which must stay.
    pub fn replace_header(&self, position: u64, plain: Header, new: Header) {
        let replace = |word: u64| {
            let found = Header::from_bytes(word.to_ne_bytes());
            let is_same = found.len == plain.len && found.repeats(plain.sum).is_some();
            is_same.then(|| u64::from_ne_bytes(new.to_bytes()))
        };
        let _ = self.word(self.offset(position)).fetch_update(SeqCst, SeqCst, replace);
    }

    /// The first position from `position` on at which no gap starts. No gap reaches past `tail`.
    pub fn skip_gaps(&self, mut position: u64, tail: u64) -> u64 {
        while position < tail
            && let Some(end) = self.header(position).gap_end(position).filter(|&end| end <= tail)
        {
            position = end;
        }
        position
    }

    /// The file offsets and lengths of `len` bytes at `position`, before and after the ring's end.
    #[inline]
    fn pieces(&self, position: u64, len: usize) -> [(usize, usize); 2] {
        let offset = self.offset(position);
        let first = len.min(self.mapping.len() - offset);
        [(offset, first), (RING, len - first)]
    }

    /// Copies into the ring. Only the sender with the write lock writes past the tail, and only
    /// the receiver writes inside a gap.
    #[inline]
    pub fn write(&self, position: u64, mut bytes: &[u8]) {
        for (at, len) in self.pieces(position, bytes.len()) {
            // SAFETY: the range is mapped, and no reference to plain bytes in it is ever made.
            unsafe { self.mapping.at(at, len).copy_from_nonoverlapping(bytes.as_ptr(), len) };
            bytes = &bytes[len..];
        }
    }

    #[inline]
    pub fn read(&self, position: u64, mut bytes: &mut [u8]) {
        for (at, len) in self.pieces(position, bytes.len()) {
            // SAFETY: the range is mapped, and `bytes` is private memory with room for `len` bytes.
            unsafe { self.mapping.at(at, len).copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
            bytes = &mut bytes[len..];
        }
    }

    /// Hints that these bytes of the ring will soon be read.
    #[inline]
    #[cfg(target_arch = "x86_64")]
    pub fn prefetch(&self, positions: std::ops::Range<u64>) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        for position in positions.step_by(64) {
            let line = self.mapping.at(self.offset(position), 1);
            // SAFETY: a prefetch changes no memory and cannot fault.
            unsafe { _mm_prefetch(line.cast(), _MM_HINT_T0) };
        }
    }

    /// Fills `bytes` from the ring, and shows `take` each piece. A long copy can last many timer
    /// ticks, so it checks the file as it goes.
    #[inline]
    pub fn read_in_pieces(
        &self,
        mut position: u64,
        bytes: &mut [u8],
        mut take: impl FnMut(&[u8]),
    ) -> Result<()> {
        let is_long = bytes.len() > PIECE;
        for piece in bytes.chunks_mut(PIECE) {
            if is_long {
                self.check()?;
            }
            self.read(position, piece);
            take(piece);
            position += piece.len() as u64;
        }
        Ok(())
    }

    /// Shows `take` a copy of `len` bytes of the ring, in pieces, each with its offset among them.
    pub fn scan(&self, position: u64, len: u64, mut take: impl FnMut(u64, &[u8])) -> Result<()> {
        let mut buffer = vec![0; len.min(PIECE as u64) as usize];
        for offset in (0..len).step_by(PIECE) {
            let piece = &mut buffer[..(len - offset).min(PIECE as u64) as usize];
            self.check()?;
            self.read(position + offset, piece);
            take(offset, piece);
        }
        Ok(())
    }

    /// Waits until these bytes of the ring are on the disk.
    pub fn flush(&self, position: u64, len: u64) -> Result<()> {
        let pieces = self.pieces(position, len.min(self.capacity) as usize);
        pieces.into_iter().try_for_each(|(at, len)| self.flush_file(at, len))
    }

    pub fn flush_header(&self) -> Result<()> {
        self.flush_file(0, RING)
    }

    fn flush_file(&self, at: usize, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let before = at % rustix::param::page_size();
        let start = self.mapping.at(at - before, before + len);
        // SAFETY: the range is mapped, and the call changes none of it.
        let flushed = unsafe { msync(start.cast(), before + len, MsyncFlags::SYNC) };
        self.check()?;
        flushed.doing("write the queue to disk")
    }
}

#[inline]
fn encode(position: u64) -> u64 {
    u64::from_ne_bytes(queue::encode_position(position))
}
