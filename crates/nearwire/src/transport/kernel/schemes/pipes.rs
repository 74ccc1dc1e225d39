//! The `pipe` and `fifo` schemes, of which only `fifo` has names.
//! [`pipe`](crate::transport::kernel::pipe) explains the locks and mode bits.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use nearwire_sys::close_on_fork::Private;
use nearwire_sys::socket_file::SocketFile;
use nearwire_sys::{fd, lease, mode};
use rustix::event::PollFlags;
use rustix::fs::{self, FileType, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, ioctl_fionread};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::address::Address;
use crate::address::options::Options;
use crate::address::scheme::Scheme;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::slots::Slots;
use crate::transport::kernel::fan_in::FanIn;
use crate::transport::kernel::name::{self, NAME_CHECK, NameFile};
use crate::transport::kernel::pipe::{ABORTED, Pipe, UNFINISHED};
use crate::transport::kernel::reader::Reader;
use crate::transport::kernel::stream::half::StreamHalf;
use crate::transport::kernel::stream::reader::StreamReader;
use crate::transport::kernel::stream::writer::StreamWriter;
use crate::transport::{Event, Rx, Transport, Tx};
use crate::wait::poller::poll_one;

pub struct Pipes;

/// Opens a FIFO, or gives `None` if it is missing or, for writing, has no reader.
fn open(path: &Path, access: OFlags) -> Result<Option<OwnedFd>> {
    // Opening some other kinds of file has effects of its own.
    if fs::stat(path).is_ok_and(|found| !FileType::from_raw_mode(found.st_mode).is_fifo()) {
        return Err(name::path_is_taken_by_other_than("FIFO"));
    }
    match fd::open(path, access | OFlags::NONBLOCK, Mode::empty()) {
        Err(Errno::NOENT | Errno::NXIO) => Ok(None),
        opened => opened.map(Some).doing("open the FIFO"),
    }
}

impl Transport for Pipes {
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)> {
        if options.scheme == Scheme::Pipe {
            let pipe = fd::create_pair(|| pipe_with(PipeFlags::CLOEXEC));
            return pipe.map(|(input, output)| (output, input)).doing("create a pipe");
        }
        let path = std::env::temp_dir().join(format!("nearwire-{:x}", nearwire_sys::random()));
        fs::mkfifoat(fs::CWD, &path, Mode::RUSR | Mode::WUSR)
            .doing(format_args!("create {path:?}"))?;
        let ends = [OFlags::RDONLY, OFlags::WRONLY]
            .map(|access| fd::open(&path, access | OFlags::NONBLOCK, Mode::empty()));
        let _ = fs::unlink(&path);
        let [input, output] = ends.map(|end| end.doing("open the FIFO"));
        input.and_then(|input| Ok((output?, input)))
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        Ok(Box::new(StreamWriter::new(StreamHalf::Pipe(Pipe::unnamed(fd)), options)))
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        let reader = StreamReader::new(StreamHalf::Pipe(Pipe::unnamed(fd)), options);
        Ok(FanIn::one(Box::new(reader), options))
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        let (path, options) = (address.path(), &address.options);
        let mut refusal = None;
        let fifo = name::await_owner(options, || {
            let Some(fifo) = open(&path, OFlags::WRONLY)? else { return Ok(None) };
            refusal = lock_as_sender(&fifo, options.shared)?;
            // After a refusal the FIFO is closed again, which lets the receiver see its end.
            Ok(refusal.is_none().then_some(fifo))
        });
        let fifo = fifo.map_err(|error| match error.kind() {
            ErrorKind::NotFound => refusal.unwrap_or(error),
            _ => error,
        })?;
        Ok(Box::new(StreamWriter::new(StreamHalf::Pipe(Pipe::named(fifo)), options)))
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        let reader = name::claim(|| FifoReader::open(address))?;
        Ok(FanIn::at_path(Box::new(reader), &address.options))
    }
}

/// Takes a sender's lock, and gives the reason if this sender may not write yet.
fn lock_as_sender(fifo: &OwnedFd, shared: bool) -> Result<Option<Error>> {
    let lock = match shared {
        true => FlockOperation::NonBlockingLockShared,
        false => FlockOperation::NonBlockingLockExclusive,
    };
    let (cause, remedy) = if fs::flock(fifo, lock) == Err(Errno::AGAIN) {
        ("another sender has this FIFO", "wait for it to close, or give every sender ?shared")
    } else if !shared && mode::has(fifo, UNFINISHED) && lease::is_held(fifo, 0)? {
        ("the receiver has not got to the end of a dead sender's messages", "try again once it has")
    } else {
        return Ok(None);
    };
    Ok(Some(Error::new(ErrorKind::InUse, cause).remedy(remedy)))
}

/// Creates the FIFO if it is missing, and becomes its receiver. The file is removed in the end if
/// this call created it, unless the address has `?keep`.
fn open_as_receiver(address: &Address) -> Result<(OwnedFd, SocketFile)> {
    let (path, options) = (&address.path(), &address.options);
    let is_new = match fs::mkfifoat(fs::CWD, path, Mode::RUSR | Mode::WUSR) {
        Err(Errno::EXIST) => false,
        created => created.map(|()| true).doing("create the FIFO")?,
    };
    let mut created = is_new.then(|| SocketFile::new(path)).transpose()?;
    if is_new {
        fs::chmod(path, options.permissions()).doing("set the FIFO's mode")?;
    }
    let fifo = open(path, OFlags::RDONLY)?.ok_or(Error::of(ErrorKind::InUse))?;
    if let Err(refusal) = lock_as_receiver(&fifo, is_new) {
        // Another receiver may have taken the file that this one created.
        created.iter_mut().for_each(SocketFile::keep);
        let _ = lease::share(&fifo, false);
        return Err(refusal);
    }
    let mut file = created.map_or_else(|| SocketFile::new(path), Ok)?;
    if options.keep || !is_new {
        file.keep();
    }
    Ok((fifo, file))
}

fn lock_as_receiver(fifo: &OwnedFd, is_new: bool) -> Result<()> {
    // The last receiver may have left inside a frame, and its sender keeps the rest in the pipe.
    let has_bytes = ioctl_fionread(fifo).is_ok_and(|bytes| bytes > 0);
    let has_old_sender = !is_new
        && (has_bytes || mode::has(fifo, UNFINISHED))
        && fs::flock(fifo, FlockOperation::NonBlockingLockExclusive) == Err(Errno::AGAIN);
    let _ = fs::flock(fifo, FlockOperation::Unlock);
    // A read-only descriptor can take only a shared lock, so each takes one and looks for others.
    lease::share(fifo, true)?;
    let is_deleted = || fs::fstat(fifo).is_ok_and(|found| found.st_nlink == 0);
    if lease::is_held(fifo, 0)? || is_deleted() {
        return Err(Error::of(ErrorKind::InUse));
    }
    if has_old_sender {
        let cause = "a sender to the last receiver still has this FIFO, perhaps in mid-message";
        return Err(Error::new(ErrorKind::InUse, cause).remedy("close that sender first"));
    }
    Ok(())
}

#[derive(PartialEq)]
enum State {
    /// No sender has come yet. A read would say "end", so `poll` must do the waiting.
    Waiting,
    Reading,
    /// The senders have left. The descriptor would report that for ever, so it must be replaced.
    Ended,
}

/// Reads one group of senders after another.
struct FifoReader {
    /// `None` once the file was deleted. Then this reader ends with the senders that it has.
    file: Option<NameFile>,
    /// Holds the lock, and keeps the pipe open while `reader` is replaced.
    anchor: Private,
    reader: StreamReader,
    state: State,
    options: Options,
}

impl FifoReader {
    fn open(address: &Address) -> Result<Self> {
        let (anchor, file) = open_as_receiver(address)?;
        let (anchor, options) = (Private::from(anchor), address.options);
        mode::set(&anchor, UNFINISHED | ABORTED, false);
        let reader = Self::reopen(&anchor, &options)?;
        let file = Some(NameFile::new(file, address)?);
        Ok(Self { file, anchor, reader, state: State::Waiting, options })
    }

    fn reopen(anchor: &Private, options: &Options) -> Result<StreamReader> {
        let fifo = nearwire_sys::file::reopen(anchor, OFlags::RDONLY | OFlags::NONBLOCK)?;
        Ok(StreamReader::new(StreamHalf::Pipe(Pipe::named(fifo)), options))
    }
}

impl Reader for FifoReader {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.reader.fd()
    }

    fn is_connected(&self) -> bool {
        self.state == State::Reading
    }

    fn fill(&mut self, timeout: Option<Duration>) -> Result<bool> {
        if self.state == State::Ended {
            self.reader = Self::reopen(&self.anchor, &self.options)?;
            self.state = State::Waiting;
        }
        if self.state == State::Waiting {
            let timeout = timeout.unwrap_or(NAME_CHECK);
            if poll_one(&self.reader.half, PollFlags::IN, Some(timeout))?.is_empty() {
                return Ok(false);
            }
            self.state = State::Reading;
            return self.reader.fill(Some(Duration::ZERO));
        }
        // A blocking read of a pipe cannot time out, so a deleted file would not be put back. That
        // matters with `?shared`, where further senders may come while these stay.
        let timeout = timeout.or(self.options.shared.then_some(NAME_CHECK));
        // `poll` never reports the end of a sender that left before this descriptor was opened, so
        // a timed wait starts with a read.
        let timed = timeout.is_some_and(|timeout| !timeout.is_zero());
        Ok((timed && self.reader.fill(Some(Duration::ZERO))?) || self.reader.fill(timeout)?)
    }

    fn is_ready(&self) -> bool {
        match self.state {
            State::Reading => self.reader.is_ready(),
            State::Waiting => false,
            State::Ended => self.file.is_none(),
        }
    }

    fn next_event(&mut self, slots: &mut Slots) -> Result<Event> {
        if self.state == State::Ended {
            return Ok(Event::Closed);
        }
        let outcome = match self.reader.next_event(slots) {
            Ok(Event::Closed) => Ok(Event::NoSenders),
            Ok(Event::Failed(error)) => Err(error),
            // If the length was nonsense, skipping that much would swallow the next sender's frames
            // too. So that sender must wait until this stream has ended.
            Err(error) if error.kind() == ErrorKind::TooLarge => {
                mode::set(&self.anchor, UNFINISHED, true);
                return Err(error);
            }
            event => return event,
        };
        self.state = State::Ended;
        mode::set(&self.anchor, UNFINISHED | ABORTED, false);
        outcome
    }

    fn close(&mut self) -> Result<()> {
        // The file goes first, or the next receiver could lock one that is about to go.
        self.file = None;
        let _ = lease::share(&self.anchor, false);
        self.reader.close()
    }

    fn restore_name(&mut self) -> Result<Option<Box<dyn Reader>>> {
        let Some(name) = &mut self.file else { return Ok(None) };
        let is_kept = name.file.is_kept();
        let restored = name.restore(|address| {
            if self.state == State::Ended {
                self.reader = Self::reopen(&self.anchor, &self.options)?;
            }
            if self.state != State::Reading {
                // Only a read tells a sender that is silent from none at all.
                self.reader.fill(Some(Duration::ZERO))?;
                let has_sender = !self.reader.was_never_used();
                self.state = if has_sender { State::Reading } else { State::Ended };
            }
            // The deleted file may have been another program's, so the new one takes after it.
            let permissions = mode::of(&self.anchor) & (Mode::RWXU | Mode::RWXG | Mode::RWXO);
            address.options.mode = Some(permissions);
            address.options.keep = is_kept;
            Self::open(address).map(Some)
        })?;
        let Some(restored) = restored else { return Ok(None) };
        self.file = None;
        Ok(Some(Box::new(restored)))
    }
}
