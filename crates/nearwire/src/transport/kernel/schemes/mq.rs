//! The `mq` scheme: POSIX message queues.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::clock::Tick;
use nearwire_sys::close_on_fork::Private;
use nearwire_sys::socket::Received;
use nearwire_sys::{mode, mq};
use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::queues::{Ownership, open_for_sender, open_or_create, second_chunk_receiver};
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::message::peer::Source;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::fan_in::FanIn;
use crate::transport::kernel::name::claim;
use crate::transport::kernel::receiver_gone;
use crate::transport::kernel::record::io::{Record, RecordIo};
use crate::transport::kernel::record::reader::RecordReader;
use crate::transport::kernel::record::writer::RecordWriter;
use crate::transport::kernel::writers::writers_of;
use crate::transport::{Rx, Transport, Tx};
use crate::wait::write_retry::RECHECK;

pub struct Mq;

fn name(address: &Address) -> Result<CString> {
    let name = address.name().strip_prefix('/').unwrap_or(address.name());
    let valid =
        (1..=254).contains(&name.len()) && !name.contains('/') && name != "." && name != "..";
    CString::new(format!("/{name}")).ok().filter(|_| valid).ok_or_else(|| {
        let cause = "a queue's name is up to 254 bytes, with no further slash";
        Error::new(ErrorKind::InvalidAddress, cause).remedy("write it as in mq:///jobs")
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
    let queue = match mq::open(name, access | OFlags::CREATE | OFlags::EXCL, (depth, size.max(1))) {
        Err(Errno::EXIST) => return Ok(None),
        created => created,
    };
    let queue = queue.map_err(|errno| {
        let error = Error::os(format!("create a queue of {depth} messages of {size} bytes"), errno);
        match errno {
            Errno::INVAL | Errno::OVERFLOW => error.remedy(format!(
                "lower ?depth or ?max_message, or raise fs.mqueue.msg_max ({most_depth}) or \
                 fs.mqueue.msgsize_max ({most_size})"
            )),
            Errno::MFILE => error
                .remedy("raise the limit on queue bytes (ulimit -q) or on descriptors (ulimit -n)"),
            Errno::NOSPC => error.remedy("remove some queues, or raise fs.mqueue.queues_max"),
            _ => error,
        }
    })?;
    fs::fchmod(&queue, options.permissions()).doing("set the queue's mode")?;
    Ok(Some(queue))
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
        RecordWriter::boxed(Queue::new(fd, None)?, options)
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        Ok(FanIn::one(RecordReader::boxed(Queue::new(fd, None)?, options), options))
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        let (name, options) = (name(address)?, &address.options);
        let access = OFlags::WRONLY;
        let fd =
            open_for_sender(options, || open(&name, access), || create(&name, access, options))?;
        RecordWriter::boxed(Queue::new(fd, Some(name))?, options)
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        let (name, options) = (name(address)?, &address.options);
        let queue = claim(|| Queue::for_receiver(&name, options))?;
        Ok(FanIn::one(RecordReader::boxed(queue, options), options))
    }
}

struct Queue {
    fd: Private,
    message_size: usize,
    buffer: Vec<u8>,
    name: Option<CString>,
    /// When a sender last found that the queue still had its name.
    name_seen: Tick,
    /// For the receiver of a named queue, with the options to create it again.
    owner: Option<(Ownership, Options)>,
}

impl Queue {
    fn new(fd: OwnedFd, name: Option<CString>) -> Result<Self> {
        let message_size = mq::attributes(&fd).doing("examine the queue")?.message_size;
        let fd = fd.into();
        Ok(Self { fd, message_size, buffer: Vec::new(), name, name_seen: Tick::STALE, owner: None })
    }

    fn for_receiver(name: &CStr, options: &Options) -> Result<Self> {
        let access = OFlags::RDONLY;
        let (fd, ownership) =
            open_or_create(options, || open(name, access), || create(name, access, options))?;
        let queue = Self::new(fd, Some(name.into()))?;
        let lock = || fs::flock(&queue.fd, FlockOperation::NonBlockingLockExclusive);
        if options.chunk && lock() == Err(Errno::AGAIN) {
            return Err(second_chunk_receiver());
        }
        Ok(Self { owner: Some((ownership, *options)), ..queue })
    }

    /// Goes on with a new queue after another program removed this one, which has been emptied.
    fn replace(&mut self) -> Result<(), Errno> {
        let (Some(name), Some((Ownership { recreates: true, .. }, options))) =
            (&self.name, &self.owner)
        else {
            return Err(Errno::IDRM);
        };
        *self = Self::for_receiver(name, options)
            .map_err(|error| error.raw_os_error().map_or(Errno::BUSY, Errno::from_raw_os_error))?;
        Ok(())
    }

    fn is_empty(&self) -> Result<bool> {
        Ok(mq::attributes(&self.fd).doing("examine the queue")?.queued == 0)
    }

    /// A blocking call on a named queue must return now and then, to notice a removal.
    fn timeout(&self, block: bool) -> Option<Duration> {
        if block { self.name.as_ref().map(|_| RECHECK) } else { Some(Duration::ZERO) }
    }

    /// Whether it had a name and has lost it. It then still takes messages, but no new receiver
    /// could reach them.
    fn is_removed(&self) -> bool {
        self.name.is_some() && fs::fstat(&self.fd).is_ok_and(|found| found.st_nlink == 0)
    }
}

impl RecordIo for Queue {
    fn limit(&self) -> Limit {
        let remedy = "give both ends ?chunk, or raise fs.mqueue.msgsize_max and create the queue again with ?max_message";
        Limit { bytes: self.message_size, remedy }
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.fd.as_fd())
    }

    fn writers(&self) -> Source {
        writers_of(&self.fd)
    }

    fn send(&mut self, Record { tag, parts, .. }: Record<'_>, block: bool) -> Result<(), Errno> {
        // To look costs a system call, so a busy sender does it once in each timer tick.
        if self.name.is_some() && self.name_seen != Tick::now() {
            if self.is_removed() {
                return Err(Errno::IDRM);
            }
            self.name_seen = Tick::now();
        }
        let wait = self.timeout(block);
        if let [whole] = parts {
            return mq::send(&self.fd, whole, tag, wait);
        }
        self.buffer.clear();
        parts.iter().for_each(|part| self.buffer.extend_from_slice(part));
        mq::send(&self.fd, &self.buffer, tag, wait)
    }

    fn receive(&mut self, block: bool) -> Result<Option<(u8, Received)>, Errno> {
        self.buffer.resize(self.message_size, 0);
        let wait = self.timeout(block);
        let (len, priority) = match mq::receive(&self.fd, &mut self.buffer, wait) {
            Err(Errno::AGAIN) if self.is_removed() => self.replace().and(Err(Errno::AGAIN)),
            received => received,
        }?;
        Ok(Some((priority.try_into().unwrap_or(u8::MAX), Received::bare(len))))
    }

    fn buffer(&self) -> &[u8] {
        &self.buffer
    }

    fn is_drained(&self) -> Result<bool> {
        let has_gone = match self.name {
            Some(_) => self.is_removed(),
            None => !mode::has(&self.fd, Mode::RUSR),
        };
        receiver_gone::is_drained(has_gone, !self.is_empty()?)
    }

    fn close_output(&mut self) -> Result<()> {
        self.is_drained().map(drop)
    }

    fn close_input(&mut self) -> Result<()> {
        match &self.name {
            // There is no name to remove, so the loss of the read permission tells the sender.
            None => drop(mode::set(&self.fd, Mode::RUSR, false)),
            // The name may be another queue's by now.
            Some(_) if self.is_removed() => {}
            Some(name) => {
                let _ = fs::flock(&self.fd, FlockOperation::Unlock);
                let removes = self.owner.is_some_and(|(ownership, _)| ownership.removes);
                if !removes || !self.is_empty()? {
                    return Ok(());
                }
                mq::unlink(name);
            }
        }
        // Nobody can reach the queue now. A sender may have added a message at the last moment.
        if self.is_empty()? { Ok(()) } else { Err(Error::untaken()) }
    }

    fn put_back(&mut self, tag: u8, len: usize) -> bool {
        let Some(name) = self.name.as_ref().filter(|_| !self.is_removed()) else { return false };
        let Ok(Some(queue)) = open(name, OFlags::WRONLY) else { return false };
        mq::send(&queue, &self.buffer[..len], tag, Some(Duration::ZERO)).is_ok()
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        Some(AbortFlag::on(&self.fd))
    }
}
