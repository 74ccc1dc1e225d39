//! The `fifo` scheme.
//!
//! Nothing is added to the stream. Nearwire's ends find each other through the inode: a receiver
//! holds a read lock, senders take turns with `flock`, and the sticky bit says that a frame may
//! have been left unfinished.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use nearwire_sys::private::Private;
use nearwire_sys::{fd, lease, mode};
use rustix::event::PollFlags;
use rustix::fs::{self, FileType, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, ioctl_fionread};
use rustix::pipe::PIPE_BUF;

use super::after_handover;
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::kernel::fan_in::{FanIn, NAME_CHECK};
use crate::transport::kernel::socket_file::SocketFile;
use crate::transport::kernel::source::Source;
use crate::transport::kernel::stream::{ABORTED, Pipe, Reader, StreamHalf, Writer};
use crate::transport::{Batch, Event, Outgoing, Rx, Transport, Tx};
use crate::wait::deadline::Deadline;
use crate::wait::poller::poll_one;
use crate::wait::retry::await_peer;
use crate::wait::wakeup::Wakeup;

pub struct Fifo;

/// Only the file's owner can set it. Other users' senders go without the protection.
const UNFINISHED: Mode = Mode::SVTX;
const AT_ONCE: OFlags = OFlags::NONBLOCK.union(OFlags::CLOEXEC);

/// Opens a FIFO, or gives `None` if it is missing or, for writing, has no reader.
fn open(path: &Path, access: OFlags) -> Result<Option<OwnedFd>> {
    // Opening some other kinds of file has effects of its own.
    if fs::stat(path).is_ok_and(|found| !FileType::from_raw_mode(found.st_mode).is_fifo()) {
        return Err(Error::new(ErrorKind::InUse, "a file that is not a FIFO has this path")
            .remedy("move it, or choose another path"));
    }
    match fd::open(path, access | AT_ONCE, Mode::empty()) {
        Err(Errno::NOENT | Errno::NXIO) => Ok(None),
        opened => opened.map(Some).doing("open the FIFO"),
    }
}

impl Transport for Fifo {
    fn pair(&self, _: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let path = std::env::temp_dir().join(format!("nearwire-{:x}", nearwire_sys::random()));
        fs::mkfifoat(fs::CWD, &path, Mode::RUSR | Mode::WUSR)
            .doing(format_args!("create {path:?}"))?;
        let ends = [OFlags::RDONLY, OFlags::WRONLY]
            .map(|access| fd::open(&path, access | AT_ONCE, Mode::empty()));
        let _ = fs::unlink(&path);
        let [input, output] = ends.map(|end| end.doing("open the FIFO"));
        input.and_then(|input| Ok((output?, input)))
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        super::pipe::Pipe.sender(fd, options)
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        super::pipe::Pipe.receiver(fd, options)
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        let (path, options) = (address.path(), &address.options);
        let turn = if options.shared {
            FlockOperation::NonBlockingLockShared
        } else {
            FlockOperation::NonBlockingLockExclusive
        };
        let mut refusal = None;
        let fifo = await_peer(&mut Deadline::In(options.connect_timeout), || {
            let Some(fifo) = open(&path, OFlags::WRONLY)? else { return Ok(None) };
            refusal = if fs::flock(&fifo, turn) == Err(Errno::AGAIN) {
                Some((
                    "another sender has this FIFO",
                    "wait for it to close, or give every sender ?shared",
                ))
            } else if !options.shared && mode::has(&fifo, UNFINISHED) && lease::is_held(&fifo, 0)? {
                // Closing again lets the receiver see the end of the frame that was cut.
                Some((
                    "the receiver has not got to the end of a dead sender's messages",
                    "try again once it has",
                ))
            } else {
                return Ok(Some(fifo));
            };
            Ok(None)
        });
        let fifo = fifo?.ok_or_else(|| match refusal {
            Some((cause, remedy)) => Error::new(ErrorKind::InUse, cause).remedy(remedy),
            None => Error::not_found(address.options.connect_timeout),
        })?;
        Ok(Box::new(FifoWriter {
            writer: Writer::new(StreamHalf::Pipe(Pipe::named(fifo)), options),
            marked: options.shared,
            shared: options.shared,
        }))
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        let reader = after_handover(|| FifoReader::open(address))?;
        Ok(FanIn::at_path(Box::new(reader), &address.options))
    }
}

/// Becomes the FIFO's receiver, and gives the file too if it is this receiver's to remove.
fn claim(address: &Address) -> Result<(OwnedFd, Option<SocketFile>)> {
    let (path, options) = (&address.path(), &address.options);
    let mut created = match fs::mkfifoat(fs::CWD, path, Mode::RUSR | Mode::WUSR) {
        Err(Errno::EXIST) => None,
        made => Some(made.doing("create the FIFO").and_then(|()| SocketFile::new(address))?),
    };
    if created.is_some() {
        fs::chmod(path, options.permissions()).doing("set the FIFO's mode")?;
    }
    let anchor = open(path, OFlags::RDONLY)?.ok_or(Error::of(ErrorKind::InUse))?;
    // The last receiver may have left in mid-frame, and a sender keeps the rest in the pipe.
    let stranded = created.is_none()
        && (ioctl_fionread(&anchor).is_ok_and(|bytes| bytes > 0) || mode::has(&anchor, UNFINISHED))
        && fs::flock(&anchor, FlockOperation::NonBlockingLockExclusive) == Err(Errno::AGAIN);
    let _ = fs::flock(&anchor, FlockOperation::Unlock);
    // A read-only descriptor can take only a shared lock, so each takes one and looks for others.
    lease::share(&anchor, true)?;
    let removed = || fs::fstat(&anchor).is_ok_and(|found| found.st_nlink == 0);
    let refusal = if lease::is_held(&anchor, 0)? || removed() {
        Some(Error::of(ErrorKind::InUse))
    } else {
        let cause = "a sender to the last receiver still has this FIFO, perhaps in mid-message";
        stranded.then(|| Error::new(ErrorKind::InUse, cause).remedy("close that sender first"))
    };
    if let Some(file) = created.take_if(|_| options.keep || refusal.is_some()) {
        file.keep();
    }
    match refusal {
        Some(error) => {
            lease::share(&anchor, false)?;
            Err(error)
        }
        None => Ok((anchor, created)),
    }
}

struct FifoWriter {
    writer: Writer,
    /// Whether the sticky bit is set, or is not needed.
    marked: bool,
    shared: bool,
}

impl FifoWriter {
    /// Call before a write that the kernel may split.
    fn mark(&mut self) {
        if !std::mem::replace(&mut self.marked, true) {
            mode::set(self.writer.half(), UNFINISHED, true);
        }
    }
}

impl Outgoing for FifoWriter {
    fn limit(&self) -> Option<Limit> {
        self.writer.limit()
    }

    fn validate(&self, payload: &[u8]) -> Result<()> {
        self.writer.validate(payload)
    }

    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        fds: &[BorrowedFd<'_>],
        deadline: Deadline,
    ) -> Result<()> {
        if payload.len() > PIPE_BUF - 4 {
            self.mark();
        }
        self.writer.send(tag, payload, fds, deadline)
    }

    fn send_batch(&mut self, batch: Batch<'_, '_>) -> Result<()> {
        self.mark();
        self.writer.send_batch(batch)
    }

    fn flush(&mut self, deadline: &mut Deadline) -> Result<()> {
        self.writer.flush(deadline)
    }

    fn drain(&mut self, deadline: Deadline) -> Result<()> {
        self.writer.drain(deadline)
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.writer.fd()
    }

    fn abort(&mut self) {
        self.mark();
        let keeps_others_out = !self.shared && mode::has(self.writer.half(), UNFINISHED);
        self.writer.abort_before(!keeps_others_out);
        let _ = fs::flock(self.writer.half(), FlockOperation::Unlock);
    }

    fn close(&mut self) -> Result<()> {
        let closed = self.writer.close();
        if self.marked && !self.shared && self.writer.is_whole() {
            mode::set(self.writer.half(), UNFINISHED, false);
        }
        // Closing is not enough while a program that is just being started has a copy.
        let _ = fs::flock(self.writer.half(), FlockOperation::Unlock);
        closed
    }
}

#[derive(PartialEq)]
enum State {
    /// No sender has come yet. A read would say "end", so `poll` must do the waiting.
    Waiting,
    Reading,
    /// The senders have left. The descriptor would report that for ever, so it must be replaced.
    Spent,
}

/// Reads one group of senders after another.
struct FifoReader {
    /// `None` once the file was deleted. Then this reader ends with the senders that it has.
    file: Option<SocketFile>,
    /// Holds the lock, and keeps the pipe open while `reader` is replaced.
    anchor: Private,
    reader: Reader,
    state: State,
    options: Options,
}

impl FifoReader {
    fn open(address: &Address) -> Result<Self> {
        let (anchor, created) = claim(address)?;
        let (anchor, options) = (Private::from(anchor), address.options);
        mode::set(&anchor, UNFINISHED | ABORTED, false);
        let reader = Self::listen(&anchor, &options)?;
        let file = Some(created.map_or_else(|| SocketFile::borrowed(address), Ok)?);
        Ok(Self { file, anchor, reader, state: State::Waiting, options })
    }

    fn listen(anchor: &Private, options: &Options) -> Result<Reader> {
        let fifo = nearwire_sys::file::reopen(anchor, OFlags::RDONLY | AT_ONCE)?;
        Ok(Reader::new(StreamHalf::Pipe(Pipe::named(fifo)), options))
    }

    fn renew(&mut self) -> Result<()> {
        if self.state == State::Spent {
            self.reader = Self::listen(&self.anchor, &self.options)?;
            self.state = State::Waiting;
        }
        Ok(())
    }
}

impl Source for FifoReader {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.reader.fd()
    }

    fn is_connected(&self) -> bool {
        self.state == State::Reading
    }

    fn wakeup(&self) -> Wakeup<'_> {
        self.reader.wakeup()
    }

    fn fill(&mut self, timeout: Option<Duration>) -> Result<bool> {
        self.renew()?;
        if self.state == State::Waiting {
            let timeout = timeout.unwrap_or(NAME_CHECK);
            if poll_one(&self.reader.half, PollFlags::IN, Some(timeout))?.is_empty() {
                return Ok(false);
            }
            self.state = State::Reading;
            return self.reader.fill(Some(Duration::ZERO));
        }
        // A blocking read of a pipe has no limit, and would keep further senders from a deleted name.
        let timeout = timeout.or(self.options.shared.then_some(NAME_CHECK));
        // `poll` never reports the end of a sender that left before this descriptor was opened.
        let timed = timeout.is_some_and(|timeout| !timeout.is_zero());
        Ok((timed && self.reader.fill(Some(Duration::ZERO))?) || self.reader.fill(timeout)?)
    }

    fn is_ready(&self) -> bool {
        match self.state {
            State::Reading => self.reader.is_ready(),
            State::Waiting => false,
            State::Spent => self.file.is_none(),
        }
    }

    fn turn(&mut self, slots: &mut Slots) -> Result<Event> {
        if self.state == State::Spent {
            return Ok(Event::Closed);
        }
        let outcome = match self.reader.turn(slots) {
            Ok(Event::Closed) => Ok(Event::NoSenders),
            Ok(Event::Failed(error)) => Err(error),
            // If the length was nonsense, skipping it would swallow the next sender's frames too.
            Err(error) if error.kind() == ErrorKind::TooLarge => {
                mode::set(&self.anchor, UNFINISHED, true);
                return Err(error);
            }
            turn => return turn,
        };
        self.state = State::Spent;
        mode::set(&self.anchor, UNFINISHED | ABORTED, false);
        outcome
    }

    fn close(&mut self) -> Result<()> {
        // The file goes first, or the next receiver could lock one that is about to go.
        self.file = None;
        let _ = lease::share(&self.anchor, false);
        self.reader.close()
    }

    fn successor(&mut self) -> Result<Option<Box<dyn Source>>> {
        let Some(file) = &self.file else { return Ok(None) };
        if !file.is_missing()? {
            return Ok(None);
        }
        let permissions = mode::of(&self.anchor) & (Mode::RWXU | Mode::RWXG | Mode::RWXO);
        let mut address = file.address().clone();
        (address.options.mode, address.options.keep) = (Some(permissions), !file.is_owned());
        self.renew()?;
        if self.state == State::Waiting {
            // Only a read tells a sender that is silent from none at all.
            self.reader.fill(Some(Duration::ZERO))?;
            self.state = if self.reader.was_never_used() { State::Spent } else { State::Reading };
        }
        let successor = Self::open(&address)?;
        self.file = None;
        Ok(Some(Box::new(successor)))
    }
}
