//! The result of an operation.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, SystemTime};

use bytes::{Buf, Bytes};
use rustix::fs::{FileType, Statx, StatxTimestamp};
use rustix::io::Errno;

use crate::op::fd::Fd;
use crate::op::pool::Chunk;
use crate::op::submission::Work;

/// A completion. One that was cancelled has an error, and [`is_cancelled`](Self::is_cancelled).
#[derive(Debug)]
#[non_exhaustive]
pub enum Done {
    /// The new descriptor of an accept, a connect or an open.
    Opened(io::Result<Fd>),
    /// How many bytes were added, with 0 at the end of the input, and the buffer.
    Read(io::Result<usize>, Vec<u8>),
    /// The bytes that came, with none at the end of the input.
    Received(io::Result<Chunk>),
    /// How many bytes were written, and those that were not.
    Written(io::Result<usize>, Vec<Bytes>),
    /// How many bytes of a file were sent, with 0 at its end.
    Sent(io::Result<usize>),
    /// What was found out about a file.
    Stat(io::Result<Stat>),
    /// How a close went.
    Closed(io::Result<()>),
    /// A polled descriptor is ready.
    Ready(io::Result<()>),
    /// A timer's time has come.
    Elapsed(io::Result<()>),
    /// The handler's [`waker`](crate::Io::waker) was woken, once or more.
    Woken,
}

impl Done {
    /// Its error, if it failed.
    pub fn error(&self) -> Option<&io::Error> {
        match self {
            Self::Opened(result) => result.as_ref().err(),
            Self::Read(result, _) | Self::Written(result, _) | Self::Sent(result) => {
                result.as_ref().err()
            }
            Self::Received(result) => result.as_ref().err(),
            Self::Stat(result) => result.as_ref().err(),
            Self::Closed(result) | Self::Ready(result) | Self::Elapsed(result) => {
                result.as_ref().err()
            }
            Self::Woken => None,
        }
    }

    /// Whether a cancellation ended it.
    pub fn is_cancelled(&self) -> bool {
        self.error().and_then(Errno::from_io_error) == Some(Errno::CANCELED)
    }
}

/// What `statx` says of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// Its size in bytes.
    pub len: u64,
    /// Its type and permissions, as in `st_mode`.
    pub mode: u32,
    /// Its number on its device.
    pub inode: u64,
    /// When it was last written to.
    pub modified: SystemTime,
}

impl Stat {
    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        FileType::from_raw_mode(self.mode).is_file()
    }

    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        FileType::from_raw_mode(self.mode).is_dir()
    }

    pub(crate) fn of(found: &Statx) -> Self {
        Self {
            len: found.stx_size,
            mode: found.stx_mode.into(),
            inode: found.stx_ino,
            modified: time(found.stx_mtime).unwrap_or(SystemTime::UNIX_EPOCH),
        }
    }
}

fn time(stamp: StatxTimestamp) -> Option<SystemTime> {
    let seconds = Duration::from_secs(stamp.tv_sec.unsigned_abs());
    let whole = match stamp.tv_sec {
        0.. => SystemTime::UNIX_EPOCH.checked_add(seconds)?,
        _ => SystemTime::UNIX_EPOCH.checked_sub(seconds)?,
    };
    whole.checked_add(Duration::from_nanos(stamp.tv_nsec.into()))
}

/// What a back end got from the kernel.
pub(crate) enum Value {
    Count(usize),
    Fd(OwnedFd),
    Chunk(Chunk),
    Stat(Stat),
}

pub(crate) type Outcome = Result<Value, Errno>;

impl Work {
    /// Builds the operation's completion, and moves its buffers into that.
    pub(crate) fn complete(&mut self, outcome: Outcome) -> Done {
        let count = match outcome {
            Ok(Value::Fd(fd)) => {
                return Done::Opened(match self {
                    Self::Accept { fd: listener, .. } => Ok(Fd::of_kind(fd, listener.kind())),
                    _ => Fd::opened(fd),
                });
            }
            Ok(Value::Chunk(chunk)) => return Done::Received(Ok(chunk)),
            Ok(Value::Stat(stat)) => return Done::Stat(Ok(stat)),
            Ok(Value::Count(count)) => Ok(count),
            Err(errno) => Err(io::Error::from(errno)),
        };
        // These operations succeed with a descriptor or a `Stat`, which were handled above.
        let missing = || io::Error::from(io::ErrorKind::InvalidData);
        match self {
            Self::Connect { fd, .. } => {
                Done::Opened(count.and_then(|_| fd.take().ok_or_else(missing)))
            }
            Self::Accept { .. } | Self::Open { .. } => Done::Opened(count.and(Err(missing()))),
            Self::Receive { .. } => Done::Received(count.map(|_| Chunk::default())),
            Self::Stat { .. } => Done::Stat(count.and(Err(missing()))),
            Self::Read { buffer, .. } => Done::Read(count, std::mem::take(buffer)),
            Self::Write { parts, .. } => {
                advance(parts, *count.as_ref().unwrap_or(&0));
                Done::Written(count, std::mem::take(parts))
            }
            Self::SendFile { .. } => Done::Sent(count),
            Self::Close { .. } => Done::Closed(count.map(drop)),
            Self::Poll { .. } => Done::Ready(count.map(drop)),
            Self::Timer { .. } => Done::Elapsed(count.map(drop)),
        }
    }
}

/// Removes the first `count` bytes from `parts`.
fn advance(parts: &mut Vec<Bytes>, mut count: usize) {
    let mut whole = 0;
    for part in parts.iter_mut() {
        if part.len() > count {
            part.advance(count);
            break;
        }
        count -= part.len();
        whole += 1;
    }
    parts.drain(..whole);
}
