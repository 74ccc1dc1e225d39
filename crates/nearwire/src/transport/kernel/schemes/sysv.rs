//! The `sysv` scheme: System V message queues.

use std::ffi::{c_int, c_long};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nearwire_sys::close_on_fork::Private;
use nearwire_sys::fd;
use nearwire_sys::socket::{self, Received};
use nearwire_sys::sysv::{self, TYPE};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, pread, write};
use rustix::net::{SocketAddrUnix, SocketType};

use super::queues::{Ownership, open_for_sender, open_or_create, second_chunk_receiver};
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::message::peer::Source;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::fan_in::FanIn;
use crate::transport::kernel::name::claim;
use crate::transport::kernel::record::io::{QUEUE_REPLACED, Record, RecordIo};
use crate::transport::kernel::record::reader::RecordReader;
use crate::transport::kernel::record::writer::RecordWriter;
use crate::transport::{Rx, Transport, Tx};

/// `IPC_PRIVATE`: the key that always makes a new queue, which no key finds.
const NO_KEY: i32 = 0;
/// The type that stands for tag 0, because a type must be positive.
const UNTAGGED: c_long = 256;

/// A receiver that found the queue empty this recently counts as waiting on it. A timed wait is a
/// series of such looks.
const WAITING: Duration = Duration::from_millis(100);

pub struct Sysv;

fn key(address: &Address) -> Result<i32> {
    let name = address.name().to_ascii_lowercase();
    let key = match name.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok().map(u32::cast_signed),
        None => name.parse().ok().or(name.parse().ok().map(u32::cast_signed)),
    };
    key.filter(|&key| key != NO_KEY).ok_or_else(|| {
        Error::new(ErrorKind::InvalidAddress, "a key is a 32-bit number other than 0")
            .remedy("write it as in sysv://4711 or sysv://0x1267")
    })
}

fn find(key: i32) -> Result<Option<c_int>> {
    match sysv::get(key, None) {
        Err(Errno::NOENT) => Ok(None),
        found => found.map(Some).doing("find the queue"),
    }
}

/// Creates a queue, or gives `None` if there is one.
fn create(key: i32, options: &Options) -> Result<Option<c_int>> {
    match sysv::get(key, Some(options.permissions().bits())) {
        Err(Errno::EXIST) => Ok(None),
        created => created
            .map(Some)
            .doing("create a queue")
            .map_err(|error| error.remedy("remove some queues with ipcrm, or raise kernel.msgmni")),
    }
}

/// A call that comes after the queue's removal gives `EINVAL`, and one that was waiting `EIDRM`.
fn is_removal(errno: Errno) -> bool {
    matches!(errno, Errno::IDRM | Errno::INVAL)
}

/// A queue has no descriptor to lock, so its receiver of chunks holds an abstract socket's name.
fn lock(key: i32) -> Result<Private> {
    // A key is unique only within its IPC namespace.
    let namespace = rustix::fs::stat("/proc/self/ns/ipc").map_or(0, |found| found.st_ino);
    let name = format!("nearwire-sysv-{namespace}-{key}");
    let lock = Private::from(socket::new(SocketType::STREAM)?);
    let name = SocketAddrUnix::new_abstract_name(name.as_bytes());
    match name.and_then(|name| rustix::net::bind(&lock, &name)) {
        Err(Errno::ADDRINUSE) => Err(second_chunk_receiver()),
        bound => bound.map(|()| lock).doing("lock the queue"),
    }
}

/// Removes a queue unless it holds a message.
fn remove_if_empty(id: c_int) {
    let Some(before) = sysv::status(id).ok().filter(|status| status.queued == 0) else { return };
    // Take all room away, so that no message can come between the last look and the removal.
    let _ = sysv::change(id, |status| status.capacity = 0);
    if sysv::status(id).is_ok_and(|status| status.queued == 0) {
        sysv::remove(id);
    } else {
        let _ = sysv::change(id, |status| status.capacity = before.capacity);
    }
}

/// Gives a queue its room back, if a receiver was killed in [`remove_if_empty`].
fn unblock(id: c_int) {
    if let (Ok(sysv::Status { capacity: 0, .. }), Ok((_, usual))) =
        (sysv::status(id), sysv::limits())
    {
        let _ = sysv::change(id, |status| status.capacity = usual);
    }
}

/// An unnamed queue's id travels in a memfd, as other schemes' ends are descriptors too.
fn id_in(file: &OwnedFd) -> Result<c_int> {
    let mut id = [0; size_of::<c_int>()];
    pread(file, &mut id, 0).doing("read a queue's id")?;
    Ok(c_int::from_ne_bytes(id))
}

impl Transport for Sysv {
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let file =
            fd::create(|| memfd_create("nearwire", MemfdFlags::CLOEXEC)).doing("create a memfd")?;
        let copy = file.try_clone().doing("duplicate a descriptor")?;
        let id = create(NO_KEY, options)?.ok_or(Error::of(ErrorKind::InUse))?;
        write(&file, &id.to_ne_bytes())
            .inspect_err(|_| sysv::remove(id))
            .doing("note a queue's id")?;
        Ok((file, copy))
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        RecordWriter::boxed(Queue::new(id_in(&fd)?, options)?, options)
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        Ok(FanIn::one(RecordReader::boxed(Queue::new(id_in(&fd)?, options)?, options), options))
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        let (key, options) = (key(address)?, &address.options);
        let id = open_for_sender(options, || find(key), || create(key, options))?;
        RecordWriter::boxed(Queue::new(id, options)?, options)
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        let (key, options) = (key(address)?, &address.options);
        let lock = options.chunk.then(|| claim(|| lock(key))).transpose()?;
        let (id, ownership) = open_or_create(options, || find(key), || create(key, options))?;
        unblock(id);
        let named = Named { key, ownership, _lock: lock, found_empty: None, options: *options };
        let queue = Queue { named: Some(named), ..Queue::new(id, options)? };
        Ok(FanIn::one(RecordReader::boxed(queue, options), options))
    }
}

struct Queue {
    id: c_int,
    /// For a receiver that opened it by its key.
    named: Option<Named>,
    longest: usize,
    /// What a receiver selects, and what a sender gives to messages without a tag.
    chosen_type: Option<c_long>,
    buffer: Vec<u8>,
}

struct Named {
    key: i32,
    ownership: Ownership,
    _lock: Option<Private>,
    /// When the last look found no message, if it found none.
    found_empty: Option<Instant>,
    options: Options,
}

impl Queue {
    fn new(id: c_int, options: &Options) -> Result<Self> {
        // A message longer than the queue's capacity would wait for ever, so that is a limit too. A
        // sender may lack the permission to read it.
        let capacity =
            sysv::status(id).ok().map(|status| status.capacity).filter(|&bytes| bytes > 0);
        let (longest, _) = sysv::limits().doing("read the limits")?;
        let longest = longest.min(capacity.unwrap_or(usize::MAX)).min(64 << 20);
        Ok(Self { id, named: None, longest, chosen_type: options.chosen_type, buffer: Vec::new() })
    }

    /// Goes on with a new queue after another program removed this one, which `errno` told of. Gives
    /// what the receive that found that out reports.
    fn replace(&mut self, errno: Errno) -> Errno {
        let owner = self.named.as_mut().filter(|named| named.ownership.recreates);
        let Some(owner) = owner else { return Errno::IDRM };
        let (key, options) = (owner.key, &owner.options);
        let Ok(replaced) = open_or_create(options, || find(key), || create(key, options)) else {
            return Errno::IDRM;
        };
        (self.id, owner.ownership) = replaced;
        // No message was lost if the queue was empty, as it was if this receiver was waiting.
        let was_waiting = owner.found_empty.is_some_and(|at| at.elapsed() < WAITING);
        if errno == Errno::IDRM || was_waiting { Errno::AGAIN } else { QUEUE_REPLACED }
    }
}

impl RecordIo for Queue {
    fn limit(&self) -> Limit {
        let remedy = "give both ends ?chunk, or raise kernel.msgmax and kernel.msgmnb";
        Limit { bytes: self.longest, remedy }
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn writers(&self) -> Source {
        match sysv::status(self.id) {
            Ok(sysv::Status { owners: [owner, maker], mode, .. }) if owner == maker => {
                Source::writers_of(owner, mode)
            }
            _ => Source::default(),
        }
    }

    fn send(&mut self, Record { tag, parts, .. }: Record<'_>, block: bool) -> Result<(), Errno> {
        let kind = if tag == 0 { self.chosen_type.unwrap_or(UNTAGGED) } else { tag.into() };
        self.buffer.clear();
        self.buffer.extend_from_slice(&kind.to_ne_bytes());
        parts.iter().for_each(|part| self.buffer.extend_from_slice(part));
        let sent = sysv::send(self.id, &self.buffer, block);
        sent.map_err(|errno| if is_removal(errno) { Errno::IDRM } else { errno })
    }

    fn receive(&mut self, block: bool) -> Result<Option<(u8, Received)>, Errno> {
        if self.buffer.is_empty() {
            // The kernel cuts a message to fit, so one spare byte shows that it was too long.
            self.buffer = vec![0; TYPE + self.longest + 1];
        }
        let wanted = self.chosen_type.unwrap_or(0);
        let received = match sysv::receive(self.id, &mut self.buffer, wanted, block) {
            Err(errno) if is_removal(errno) => Err(self.replace(errno)),
            received => received,
        };
        if let Some(named) = &mut self.named {
            named.found_empty = (received == Err(Errno::AGAIN)).then(Instant::now);
        }
        let len = received?;
        let kind = c_long::from_ne_bytes(self.buffer.as_chunks().0[0]);
        let tag = if kind == UNTAGGED { 0 } else { kind.try_into().unwrap_or(u8::MAX) };
        Ok(Some((tag, Received::bare(len))))
    }

    fn buffer(&self) -> &[u8] {
        &self.buffer[TYPE..]
    }

    fn is_drained(&self) -> Result<bool> {
        match sysv::status(self.id) {
            Err(errno) if is_removal(errno) => Err(Error::queue_removed()),
            status => Ok(status.doing("examine the queue")?.queued == 0),
        }
    }

    /// A receiver removes a named queue only when it is empty, so its absence proves no loss.
    fn close_output(&mut self) -> Result<()> {
        Ok(())
    }

    fn close_input(&mut self) -> Result<()> {
        let Some(named) = self.named.take() else {
            // No other receiver can reach a queue without a key, so it goes even with messages in it.
            let _ = sysv::change(self.id, |status| status.capacity = 0);
            let is_lost = sysv::status(self.id).is_ok_and(|status| status.queued > 0);
            sysv::remove(self.id);
            return if is_lost { Err(Error::untaken()) } else { Ok(()) };
        };
        if named.ownership.removes {
            remove_if_empty(self.id);
        }
        Ok(())
    }

    fn put_back(&mut self, _: u8, len: usize) -> bool {
        self.named.is_some() && sysv::send(self.id, &self.buffer[..TYPE + len], false).is_ok()
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        Some(AbortFlag::Sysv(self.id))
    }
}
