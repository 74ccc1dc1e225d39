//! The `sysv` scheme: System V message queues.

use std::io::IoSlice;
use std::os::fd::{BorrowedFd, OwnedFd};

use libc::{c_int, c_long};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, pread, write};

use super::Mechanism;
use crate::deadline::{Deadline, await_peer};
use crate::end::{Limit, Rx, Tx};
use crate::error::Doing;
use crate::gather::Gather;
use crate::options::Options;
use crate::record::{Medium, Reader, Writer};
use crate::sys::fd;
use crate::sys::socket::Received;
use crate::sys::sysv::{self, TYPE};
use crate::{Address, Error, ErrorKind, Result};

/// The type that stands for tag 0, because a type must be positive.
const UNTAGGED: c_long = 256;

pub struct Sysv;

fn key(address: &Address) -> Result<i32> {
    let name = address.name().to_ascii_lowercase();
    let key = match name.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok().map(u32::cast_signed),
        None => name.parse().ok().or(name.parse().ok().map(u32::cast_signed)),
    };
    key.filter(|&key| key != 0).ok_or_else(|| {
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

/// Also says whether the queue is new.
fn find_or_create(key: i32, options: &Options) -> Result<(c_int, bool)> {
    loop {
        match sysv::get(key, Some(options.permissions().bits())) {
            Ok(id) => return Ok((id, true)),
            Err(Errno::EXIST) => {}
            Err(errno) => {
                return Err(Error::os("create a queue", errno)
                    .remedy("remove some queues with ipcrm, or raise kernel.msgmni"));
            }
        }
        if let Some(id) = find(key)? {
            return Ok((id, false));
        }
    }
}

/// An unnamed queue's id travels in a memfd, as other schemes' ends are descriptors too.
fn id_in(file: &OwnedFd) -> Result<c_int> {
    let mut id = [0; size_of::<c_int>()];
    pread(file, &mut id, 0).doing("read a queue's id")?;
    Ok(c_int::from_ne_bytes(id))
}

impl Mechanism for Sysv {
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let file =
            fd::create(|| memfd_create("nearwire", MemfdFlags::CLOEXEC)).doing("create a memfd")?;
        let copy = file.try_clone().doing("duplicate a descriptor")?;
        let (id, _) = find_or_create(libc::IPC_PRIVATE, options)?;
        write(&file, &id.to_ne_bytes())
            .inspect_err(|_| sysv::remove(id))
            .doing("note a queue's id")?;
        Ok((file, copy))
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        Writer::boxed(Queue::new(id_in(&fd)?, false, options)?, options)
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        Ok(Gather::one(
            Box::new(Reader::new(Queue::new(id_in(&fd)?, true, options)?, options)),
            options,
        ))
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        let (key, options) = (key(address)?, &address.options);
        let id = match options.keep {
            true => Some(find_or_create(key, options)?.0),
            false => await_peer(&mut Deadline::In(options.connect_timeout), || find(key))?,
        };
        Writer::boxed(
            Queue::new(id.ok_or_else(|| crate::connection::not_found(address))?, false, options)?,
            options,
        )
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        let options = &address.options;
        let (id, created) = find_or_create(key(address)?, options)?;
        let queue = Queue::new(id, created && !options.keep, options)?;
        Ok(Gather::one(Box::new(Reader::new(queue, options)), options))
    }
}

struct Queue {
    id: c_int,
    removes: bool,
    longest: usize,
    /// What a receiver selects, and what a sender gives to messages without a tag.
    chosen_type: Option<c_long>,
    buffer: Vec<u8>,
}

impl Queue {
    fn new(id: c_int, removes: bool, options: &Options) -> Result<Self> {
        // A sender need not be allowed to look. A message that the queue cannot hold would wait for ever.
        let capacity = sysv::status(id).map_or(usize::MAX, |(_, capacity)| capacity);
        let longest = sysv::longest().doing("read the limits")?.min(capacity).min(64 << 20);
        Ok(Self { id, removes, longest, chosen_type: options.chosen_type, buffer: Vec::new() })
    }
}

impl Medium for Queue {
    fn limit(&self) -> Limit {
        Limit {
            bytes: self.longest,
            remedy: "give both ends ?chunk, or raise kernel.msgmax and kernel.msgmnb",
        }
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn put(
        &mut self,
        tag: u8,
        parts: &[IoSlice<'_>],
        _: &[BorrowedFd<'_>],
        block: bool,
    ) -> Result<(), Errno> {
        let kind = if tag == 0 { self.chosen_type.unwrap_or(UNTAGGED) } else { tag.into() };
        self.buffer.clear();
        self.buffer.extend_from_slice(&kind.to_ne_bytes());
        parts.iter().for_each(|part| self.buffer.extend_from_slice(part));
        sysv::send(self.id, &self.buffer, block)
    }

    fn get(&mut self, block: bool) -> Result<Option<(u8, Received)>, Errno> {
        if self.buffer.is_empty() {
            // One byte more shows a message that was cut.
            self.buffer = vec![0; TYPE + self.longest + 1];
        }
        let len = sysv::receive(self.id, &mut self.buffer, self.chosen_type.unwrap_or(0), block)?;
        let kind = c_long::from_ne_bytes(self.buffer.as_chunks().0[0]);
        let tag = if kind == UNTAGGED { 0 } else { kind.try_into().unwrap_or(u8::MAX) };
        Ok(Some((tag, Received::bare(len))))
    }

    fn bytes(&self) -> &[u8] {
        &self.buffer[TYPE..]
    }

    fn is_drained(&self) -> Result<bool> {
        let failed =
            |errno| self.explain(errno).unwrap_or_else(|| Error::os("examine the queue", errno));
        sysv::status(self.id).map(|(queued, _)| queued == 0).map_err(failed)
    }

    fn explain(&self, errno: Errno) -> Option<Error> {
        matches!(errno, Errno::IDRM | Errno::INVAL).then(Error::queue_removed)
    }

    fn close(&mut self, _: bool) {
        if std::mem::take(&mut self.removes) {
            sysv::remove(self.id);
        }
    }
}
