//! A mapped queue file: its positions, its ring, and waiting on it.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use nearwire_wire::queue::{self, HEAD, PREAMBLE, RING, TAIL};
use rustix::io::Errno;
use rustix::mm::{MsyncFlags, msync};
use rustix::thread::futex;

use crate::deadline::Deadline;
use crate::error::Doing;
use crate::options::Options;
use crate::spin::Patience;
use crate::sys::mapping::Mapping;
use crate::{Error, ErrorKind, Result};

/// No sleep is longer, because a peer can be killed between moving its position and waking this side.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

pub fn damaged(error: queue::Error) -> Error {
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
    mapping: Mapping,
    syncs: bool,
}

impl Store {
    /// Checks the file, and writes nothing to it.
    pub fn new(file: OwnedFd, options: &Options) -> Result<Self> {
        let mut start = [0; PREAMBLE];
        let read = rustix::io::pread(&file, &mut start, 0).doing("read the queue")?;
        let found = rustix::fs::fstat(&file).doing("examine the queue")?;
        let capacity = queue::capacity(&start[..read], found.st_size as u64).map_err(damaged)?;
        let len = usize::try_from(found.st_size).map_err(|_| Error::of(ErrorKind::Exhausted))?;
        let mapping = Mapping::new(Some(file.as_fd()), len, true)?;
        let store = Self { file, capacity, mapping, syncs: options.sync };
        store.span()?;
        // A copy may have holes, and filling one on a full disk would be a SIGBUS.
        if (found.st_blocks as u64) < len as u64 / 512 {
            match crate::sys::reserve(&store.file, len) {
                Err(Errno::OPNOTSUPP) => {}
                reserved => reserved.doing("reserve the queue's space")?,
            }
        }
        Ok(store)
    }

    #[inline]
    pub fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: callers pass aligned offsets, and the mapping lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.mapping.at(at, 8).cast()) }
    }

    #[inline]
    fn flag(&self, at: usize) -> &AtomicU32 {
        // SAFETY: as for `word`.
        unsafe { AtomicU32::from_ptr(self.mapping.at(at, 4).cast()) }
    }

    /// Reads the head or the tail.
    #[inline]
    pub fn position(&self, at: usize) -> Result<u64> {
        queue::decode_position(self.word(at).load(SeqCst).to_ne_bytes()).map_err(damaged)
    }

    /// The head and the tail at one moment.
    pub fn span(&self) -> Result<(u64, u64)> {
        loop {
            let (head, tail) = (self.position(HEAD)?, self.position(TAIL)?);
            if head <= tail && tail - head <= self.capacity {
                return Ok((head, tail));
            }
            if self.position(HEAD)? == head {
                return Err(damaged(queue::Error::Header));
            }
        }
    }

    /// Moves the head or the tail, and wakes whoever has raised `flag`.
    #[inline]
    pub fn advance(&self, at: usize, position: u64, flag: usize) {
        // Both are SeqCst, as are the sleeper's two steps, so one side sees the other.
        self.word(at).store(u64::from_ne_bytes(queue::encode_position(position)), SeqCst);
        if self.flag(flag).load(SeqCst) != 0 {
            self.wake(flag);
        }
    }

    #[cold]
    pub fn wake(&self, flag: usize) {
        self.flag(flag).store(0, Relaxed);
        let _ = futex::wake(self.flag(flag), futex::Flags::empty(), i32::MAX as u32);
    }

    /// Waits until `ready` gives something, or gives `None` when the deadline passes.
    pub fn wait<T>(
        &self,
        flag: usize,
        patience: &mut Patience,
        deadline: &mut Deadline,
        mut ready: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        loop {
            if let Some(found) = ready()? {
                return Ok(Some(found));
            }
            if deadline.passed() {
                return Ok(None);
            }
            if let Some(mut spin) = patience.begin(0, deadline) {
                while spin.pause(deadline, || false) {
                    if let Some(found) = ready()? {
                        patience.hit(&spin);
                        return Ok(Some(found));
                    }
                }
                patience.miss();
            }
            if !patience.sleeps() {
                std::thread::yield_now();
                continue;
            }
            self.flag(flag).store(1, SeqCst);
            if let Some(found) = ready()? {
                return Ok(Some(found));
            }
            crate::interrupt::sliced(Some(deadline.within(LONGEST_SLEEP)), |timeout| {
                let timeout = timeout.map(crate::sys::poller::timespec);
                let slept =
                    futex::wait(self.flag(flag), futex::Flags::empty(), 1, timeout.as_ref());
                (slept == Err(Errno::INTR)).then(crate::interrupt::signalled);
                Ok(slept != Err(Errno::TIMEDOUT))
            })?;
        }
    }

    /// The file offsets and lengths of `len` bytes at `position`, before and after the ring's end.
    #[inline]
    pub fn pieces(&self, position: u64, len: usize) -> [(usize, usize); 2] {
        let offset = (position & (self.capacity - 1)) as usize;
        let first = len.min(self.capacity as usize - offset);
        [(RING + offset, first), (RING, len - first)]
    }

    /// Copies into the ring. Only the sender whose turn it is writes, and only past the tail.
    #[inline]
    pub fn write(&self, position: u64, mut bytes: &[u8]) {
        for (at, len) in self.pieces(position, bytes.len()) {
            // SAFETY: the range is mapped, and no reference into the ring is ever made.
            unsafe { self.mapping.at(at, len).copy_from_nonoverlapping(bytes.as_ptr(), len) };
            bytes = &bytes[len..];
        }
    }

    #[inline]
    pub fn read(&self, position: u64, mut bytes: &mut [u8]) {
        for (at, len) in self.pieces(position, bytes.len()) {
            // SAFETY: as for `write`.
            unsafe { self.mapping.at(at, len).copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
            bytes = &mut bytes[len..];
        }
    }

    /// With `?sync`, waits until these bytes of the file are on the disk.
    #[inline]
    pub fn sync(&self, (at, len): (usize, usize)) -> Result<()> {
        if !self.syncs || len == 0 {
            return Ok(());
        }
        let before = at % rustix::param::page_size();
        let start = self.mapping.at(at - before, before + len);
        // SAFETY: the range is mapped, and the call changes none of it.
        unsafe { msync(start.cast(), before + len, MsyncFlags::SYNC) }
            .doing("write the queue to disk")
    }

    #[inline]
    pub fn sync_header(&self) -> Result<()> {
        self.sync((0, RING))
    }
}
