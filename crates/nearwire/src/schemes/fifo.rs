//! The `fifo` scheme.
//!
//! Nothing is added to the stream. Nearwire's ends find each other through the inode: a receiver
//! holds a read lock, senders take turns with `flock`, and the sticky bit says that a frame may
//! have been left unfinished.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{self, FileType, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, ioctl_fionread};
use rustix::pipe::PIPE_BUF;

use super::pipe::Pipe;
use super::{Mechanism, SocketFile};
use crate::deadline::{Deadline, await_peer, retry};
use crate::end::{Batch, Limit, Outgoing, Rx, Source, Turn, Tx};
use crate::error::Doing;
use crate::gather::Gather;
use crate::message::Slots;
use crate::options::Options;
use crate::stream::{Conduit, Reader, Writer};
use crate::sys::fd;
use crate::sys::lease;
use crate::sys::poller::poll_one;
use crate::waiting::Nap;
use crate::{Address, Error, ErrorKind, Result};

pub struct Fifo;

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

fn mode(fifo: impl AsFd) -> Mode {
    fs::fstat(fifo).map_or(Mode::empty(), |found| Mode::from_raw_mode(found.st_mode))
}

/// Only the file's owner can do this. Other users' senders go without the protection.
fn mark_unfinished(fifo: impl AsFd, unfinished: bool) {
    let mode = mode(&fifo);
    if mode.contains(Mode::SVTX) != unfinished {
        let _ = fs::fchmod(fifo, mode ^ Mode::SVTX);
    }
}

impl Mechanism for Fifo {
    fn pair(&self, _: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let path = std::env::temp_dir().join(format!("nearwire-{:x}", crate::sys::random()));
        fs::mkfifoat(fs::CWD, &path, Mode::RUSR | Mode::WUSR)
            .doing(format_args!("create {path:?}"))?;
        let ends = [OFlags::RDONLY, OFlags::WRONLY]
            .map(|access| fd::open(&path, access | AT_ONCE, Mode::empty()));
        let _ = fs::unlink(&path);
        let [input, output] = ends.map(|end| end.doing("open the FIFO"));
        input.and_then(|input| Ok((output?, input)))
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        Pipe.sender(fd, options)
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        Pipe.receiver(fd, options)
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        let (path, options) = (Path::new(address.name()), &address.options);
        let turn = if options.shared {
            FlockOperation::NonBlockingLockShared
        } else {
            FlockOperation::NonBlockingLockExclusive
        };
        let mut refusal = None;
        let fifo = await_peer(&mut Deadline::In(options.connect_timeout), || {
            let Some(fifo) = open(path, OFlags::WRONLY)? else { return Ok(None) };
            refusal = if fs::flock(&fifo, turn) == Err(Errno::AGAIN) {
                Some((
                    "another sender has this FIFO",
                    "wait for it to close, or give every sender ?shared",
                ))
            } else if !options.shared
                && mode(&fifo).contains(Mode::SVTX)
                && lease::is_held(&fifo, 0)?
            {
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
            None => crate::connection::not_found(address),
        })?;
        Ok(Box::new(FifoWriter {
            writer: Writer::new(Conduit::pipe(fifo), options),
            marked: options.shared,
        }))
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        let (path, options) = (Path::new(address.name()), address.options);
        let mut refusal = Error::of(ErrorKind::InUse);
        let claimed = retry(&mut Deadline::In(lease::HANDOVER), || match claim(path, &options) {
            Err(error) if error.kind() == ErrorKind::InUse => {
                refusal = error;
                Ok(None)
            }
            claimed => claimed.map(Some),
        });
        let (anchor, file) = claimed?.ok_or(refusal)?;
        mark_unfinished(&anchor, false);
        let reader = FifoReader::listen(&anchor, &options)?;
        Ok(Gather::one(
            Box::new(FifoReader { file, anchor, reader, state: State::Waiting, options }),
            &options,
        ))
    }
}

/// Becomes the FIFO's receiver, and gives the file too if it is this receiver's to remove.
fn claim(path: &Path, options: &Options) -> Result<(OwnedFd, Option<SocketFile>)> {
    let mut created = match fs::mkfifoat(fs::CWD, path, Mode::RUSR | Mode::WUSR) {
        Err(Errno::EXIST) => None,
        made => Some(made.doing("create the FIFO").and_then(|()| SocketFile::new(path))?),
    };
    if created.is_some() {
        fs::chmod(path, options.permissions()).doing("set the FIFO's mode")?;
    }
    let anchor = open(path, OFlags::RDONLY)?.ok_or(Error::of(ErrorKind::InUse))?;
    // The last receiver may have left in mid-frame, and a sender keeps the rest in the pipe.
    let stranded = created.is_none()
        && (ioctl_fionread(&anchor).is_ok_and(|bytes| bytes > 0)
            || mode(&anchor).contains(Mode::SVTX))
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
        Some(error) => lease::share(&anchor, false).and(Err(error)),
        None => Ok((anchor, created)),
    }
}

struct FifoWriter {
    writer: Writer,
    /// Whether the sticky bit is set, or is not needed.
    marked: bool,
}

impl FifoWriter {
    /// Call before a write that the kernel may split.
    fn mark(&mut self) {
        if !std::mem::replace(&mut self.marked, true) {
            mark_unfinished(self.writer.conduit(), true);
        }
    }
}

impl Outgoing for FifoWriter {
    fn limit(&self) -> Option<Limit> {
        self.writer.limit()
    }

    fn vet(&self, payload: &[u8]) -> Result<()> {
        self.writer.vet(payload)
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
        self.writer.abort();
        let _ = fs::flock(self.writer.conduit(), FlockOperation::Unlock);
    }

    fn close(&mut self) -> Result<()> {
        let closed = self.writer.close();
        if self.marked && self.writer.is_whole() {
            mark_unfinished(self.writer.conduit(), false);
        }
        // Closing is not enough if a forked child has a copy.
        let _ = fs::flock(self.writer.conduit(), FlockOperation::Unlock);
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
    file: Option<SocketFile>,
    /// Holds the lock, and keeps the pipe open while `reader` is replaced.
    anchor: OwnedFd,
    reader: Reader,
    state: State,
    options: Options,
}

impl FifoReader {
    fn listen(anchor: &OwnedFd, options: &Options) -> Result<Reader> {
        let fifo = crate::sys::reopen(anchor, OFlags::RDONLY | AT_ONCE)?;
        Ok(Reader::new(Conduit::pipe(fifo), options))
    }
}

impl Source for FifoReader {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.reader.fd().filter(|_| self.state == State::Reading)
    }

    fn nap(&self) -> Nap<'_> {
        self.reader.nap()
    }

    fn fill(&mut self, timeout: Option<Duration>) -> Result<bool> {
        if self.state == State::Spent {
            self.reader = Self::listen(&self.anchor, &self.options)?;
            self.state = State::Waiting;
        }
        if self.state == State::Waiting {
            if poll_one(&self.reader.conduit, PollFlags::IN, timeout)?.is_empty() {
                return Ok(false);
            }
            self.state = State::Reading;
            return self.reader.fill(Some(Duration::ZERO));
        }
        // `poll` never reports the end of a sender that left before this descriptor was opened.
        let timed = timeout.is_some_and(|timeout| !timeout.is_zero());
        Ok((timed && self.reader.fill(Some(Duration::ZERO))?) || self.reader.fill(timeout)?)
    }

    fn is_ready(&self) -> bool {
        self.state == State::Reading && self.reader.is_ready()
    }

    fn turn(&mut self, slots: &mut Slots) -> Result<Turn> {
        let error = match self.reader.turn(slots) {
            Ok(Turn::Closed) => Error::all_closed("sender"),
            Ok(Turn::Failed(error)) => error,
            // If the length was nonsense, skipping it would swallow the next sender's frames too.
            Err(error) if error.kind() == ErrorKind::TooLarge => {
                mark_unfinished(&self.anchor, true);
                return Err(error);
            }
            turn => return turn,
        };
        self.state = State::Spent;
        mark_unfinished(&self.anchor, false);
        Err(error)
    }

    fn close(&mut self) {
        // The file goes first, or the next receiver could lock one that is about to go.
        self.file = None;
        let _ = lease::share(&self.anchor, false);
    }
}
