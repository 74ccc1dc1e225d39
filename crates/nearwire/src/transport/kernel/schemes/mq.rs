//! The `mq` scheme: POSIX message queues.

use std::ffi::{CStr, CString};
use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::clock::Tick;
use nearwire_sys::mq;
use nearwire_sys::private::Private;
use nearwire_sys::socket::Received;
use rustix::fs::{self, FlockOperation, OFlags};
use rustix::io::Errno;

use super::{after_handover, second_chunk_receiver};
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::fan_in::FanIn;
use crate::transport::kernel::record::{Medium, Reader, Writer};
use crate::transport::{Rx, Transport, Tx};
use crate::wait::deadline::Deadline;
use crate::wait::retry::await_peer;
use crate::wait::write_retry::RECHECK;

pub struct Mq;

fn name(address: &Address) -> Result<CString> {
    let name = address.name().strip_prefix('/').unwrap_or(address.name());
    let valid =
        (1..=254).contains(&name.len()) && !name.contains('/') && name != "." && name != "..";
    CString::new(format!("/{name}")).ok().filter(|_| valid).ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidAddress,
            "a queue's name is up to 254 bytes, with no further slash",
        )
        .remedy("write it as in mq:///jobs")
    })
}

/// Opens a queue, or gives `None` if there is none.
fn open(name: &CStr, access: OFlags) -> Result<Option<OwnedFd>> {
    match mq::open(name, access, (0, 0)) {
        Err(Errno::NOENT) => Ok(None),
        opened => opened.map(Some).doing("open the queue"),
    }
}

/// Creates a queue, or gives `None` if there is one.
fn create(name: &CStr, access: OFlags, options: &Options) -> Result<Option<OwnedFd>> {
    let setting = |name: &str, usual: usize| {
        let text = std::fs::read_to_string(format!("/proc/sys/fs/mqueue/{name}"));
        text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(usual)
    };
    let (most_depth, most_size) = (setting("msg_max", 10), setting("msgsize_max", 8192));
    let depth = options.depth.unwrap_or_else(|| setting("msg_default", 10).min(most_depth));
    let size =
        options.record_size().unwrap_or_else(|| setting("msgsize_default", 8192).min(most_size));
    let failed =
        |errno| Error::os(format!("create a queue of {depth} messages of {size} bytes"), errno);
    match mq::open(name, access | OFlags::CREATE | OFlags::EXCL, (depth, size.max(1))) {
        Ok(queue) => fs::fchmod(&queue, options.permissions()).map(|()| Some(queue)).doing("set the queue's mode"),
        Err(Errno::EXIST) => Ok(None),
        Err(errno @ (Errno::INVAL | Errno::OVERFLOW)) => Err(failed(errno).remedy(format!(
            "lower ?depth or ?max_message, or raise fs.mqueue.msg_max ({most_depth}) or fs.mqueue.msgsize_max ({most_size})"
        ))),
        Err(errno @ Errno::MFILE) => Err(failed(errno).remedy("raise the limit on queue bytes (ulimit -q) or on descriptors (ulimit -n)")),
        Err(errno @ Errno::NOSPC) => Err(failed(errno).remedy("remove some queues, or raise fs.mqueue.queues_max")),
        Err(errno) => Err(failed(errno)),
    }
}

/// Also says whether the queue is new.
fn open_or_create(name: &CStr, access: OFlags, options: &Options) -> Result<(OwnedFd, bool)> {
    loop {
        if let Some(queue) = open(name, access)? {
            return Ok((queue, false));
        }
        if let Some(queue) = create(name, access, options)? {
            return Ok((queue, true));
        }
    }
}

impl Transport for Mq {
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let name =
            CString::new(format!("/nearwire-{:x}", nearwire_sys::random())).unwrap_or_default();
        let queue = create(&name, OFlags::RDWR, options)?.ok_or(Error::of(ErrorKind::InUse))?;
        mq::unlink(&name);
        Ok((queue.try_clone().doing("duplicate a descriptor")?, queue))
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        Writer::boxed(Queue::new(fd)?, options)
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        Ok(FanIn::one(Box::new(Reader::new(Queue::new(fd)?, options)), options))
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        let (name, options) = (name(address)?, &address.options);
        let queue = match options.keep {
            true => Some(open_or_create(&name, OFlags::WRONLY, options)?.0),
            false => await_peer(&mut Deadline::In(options.connect_timeout), || {
                open(&name, OFlags::WRONLY)
            })?,
        };
        let queue = queue.ok_or_else(|| Error::not_found(address.options.connect_timeout))?;
        Writer::boxed(Queue::named(queue, name, options)?, options)
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        let (name, options) = (name(address)?, &address.options);
        let queue = after_handover(|| Queue::for_receiver(&name, options))?;
        Ok(FanIn::one(Box::new(Reader::new(queue, options)), options))
    }
}

struct Queue {
    fd: Private,
    message_size: usize,
    buffer: Vec<u8>,
    named: Option<Named>,
}

struct Named {
    name: CString,
    /// When the queue was last seen to have its name.
    seen: Tick,
    /// Whether this end is the receiver that made the queue.
    is_maker: bool,
    options: Options,
}

impl Queue {
    fn new(fd: OwnedFd) -> Result<Self> {
        let message_size = mq::attributes(&fd).doing("examine the queue")?.message_size;
        Ok(Self { fd: fd.into(), message_size, buffer: Vec::new(), named: None })
    }

    fn named(fd: OwnedFd, name: CString, options: &Options) -> Result<Self> {
        let named = Named { name, seen: Tick::STALE, is_maker: false, options: *options };
        Ok(Self { named: Some(named), ..Self::new(fd)? })
    }

    fn for_receiver(name: &CStr, options: &Options) -> Result<Self> {
        let (fd, is_maker) = open_or_create(name, OFlags::RDONLY, options)?;
        let named = Named { name: name.into(), seen: Tick::STALE, is_maker, options: *options };
        let queue = Self { named: Some(named), ..Self::new(fd)? };
        let lock = || fs::flock(&queue.fd, FlockOperation::NonBlockingLockExclusive);
        if options.chunk && lock() == Err(Errno::AGAIN) {
            return Err(second_chunk_receiver());
        }
        Ok(queue)
    }

    /// Goes on with a new queue after another program removed this one, which has been emptied.
    fn replace(&mut self) -> Result<(), Errno> {
        let owner = self.named.as_ref().filter(|named| named.is_maker || named.options.keep);
        let owner = owner.ok_or(Errno::IDRM)?;
        *self = Self::for_receiver(&owner.name, &owner.options)
            .map_err(|error| error.raw_os_error().map_or(Errno::BUSY, Errno::from_raw_os_error))?;
        Ok(())
    }

    fn is_empty(&self) -> Result<bool> {
        Ok(mq::attributes(&self.fd).doing("examine the queue")?.queued == 0)
    }

    fn wait(&self, block: bool) -> Option<Duration> {
        if block { self.named.as_ref().map(|_| RECHECK) } else { Some(Duration::ZERO) }
    }

    /// A queue without a name has none to remove, so its receiver takes its read permission away
    /// when it leaves.
    fn desert(&self) {
        if let Ok(found) = fs::fstat(&self.fd) {
            let _ = fs::fchmod(&self.fd, fs::Mode::from_raw_mode(found.st_mode) - fs::Mode::RUSR);
        }
    }

    fn is_deserted(&self) -> bool {
        fs::fstat(&self.fd)
            .is_ok_and(|found| !fs::Mode::from_raw_mode(found.st_mode).contains(fs::Mode::RUSR))
    }

    /// A removed queue still takes messages, which no new receiver could reach.
    fn is_removed(&self) -> bool {
        fs::fstat(&self.fd).is_ok_and(|found| found.st_nlink == 0)
    }
}

impl Medium for Queue {
    fn limit(&self) -> Limit {
        let remedy = "give both ends ?chunk, or raise fs.mqueue.msgsize_max and create the queue again with ?max_message";
        Limit { bytes: self.message_size, remedy }
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.fd.as_fd())
    }

    fn put(
        &mut self,
        tag: u8,
        parts: &[IoSlice<'_>],
        _: &[BorrowedFd<'_>],
        block: bool,
    ) -> Result<(), Errno> {
        if self.named.as_ref().is_some_and(|named| named.seen != Tick::now()) {
            if self.is_removed() {
                return Err(Errno::IDRM);
            }
            self.named.iter_mut().for_each(|named| named.seen = Tick::now());
        }
        let wait = self.wait(block);
        if let [whole] = parts {
            return mq::send(&self.fd, whole, tag, wait);
        }
        self.buffer.clear();
        parts.iter().for_each(|part| self.buffer.extend_from_slice(part));
        mq::send(&self.fd, &self.buffer, tag, wait)
    }

    fn get(&mut self, block: bool) -> Result<Option<(u8, Received)>, Errno> {
        self.buffer.resize(self.message_size, 0);
        let wait = self.wait(block);
        let (len, priority) = match mq::receive(&self.fd, &mut self.buffer, wait) {
            Err(Errno::AGAIN) if self.named.is_some() && self.is_removed() => {
                self.replace().and(Err(Errno::AGAIN))
            }
            received => received,
        }?;
        Ok(Some((priority.try_into().unwrap_or(u8::MAX), Received::bare(len))))
    }

    fn bytes(&self) -> &[u8] {
        &self.buffer
    }

    fn is_drained(&self) -> Result<bool> {
        let removed = if self.named.is_some() { self.is_removed() } else { self.is_deserted() };
        let empty = self.is_empty()?;
        if removed && !empty { Err(Error::left_unread()) } else { Ok(empty) }
    }

    fn explain(&self, errno: Errno) -> Option<Error> {
        (errno == Errno::IDRM).then(Error::queue_removed)
    }

    fn close_output(&mut self) -> Result<()> {
        self.is_drained().map(drop)
    }

    fn close_input(&mut self) -> Result<()> {
        if self.named.is_none() {
            self.desert();
        }
        // If it was removed meanwhile, the name is another queue's now.
        if let Some(named) = self.named.as_ref().filter(|_| !self.is_removed()) {
            let _ = fs::flock(&self.fd, FlockOperation::Unlock);
            if !named.is_maker || named.options.keep || !self.is_empty()? {
                return Ok(());
            }
            mq::unlink(&named.name);
        }
        // A sender may have slipped a message in, and closed, just before the name went.
        if self.is_empty()? { Ok(()) } else { Err(Error::untaken()) }
    }

    fn put_back(&mut self, tag: u8, len: usize) -> bool {
        let Some(named) = self.named.as_ref().filter(|_| !self.is_removed()) else { return false };
        let Ok(Some(queue)) = open(&named.name, OFlags::WRONLY) else { return false };
        mq::send(&queue, &self.buffer[..len], tag, Some(Duration::ZERO)).is_ok()
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        Some(AbortFlag::on(&self.fd))
    }
}
