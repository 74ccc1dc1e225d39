//! A failed system call, with what it was for.

use std::{fmt, io};

use rustix::io::Errno;

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A system call that failed.
#[derive(Debug)]
pub struct Error {
    /// What the call was for, in words that can follow "cannot".
    pub doing: String,
    /// The kernel's reason.
    pub errno: Errno,
}

impl Error {
    #[cold]
    pub(crate) fn os(doing: impl fmt::Display, errno: Errno) -> Self {
        Self { doing: doing.to_string(), errno }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: {}", self.doing, self.errno)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.errno.kind(), error)
    }
}

/// Says what a failed system call was for.
pub(crate) trait Doing<T> {
    fn doing(self, doing: &str) -> Result<T>;
}

impl<T> Doing<T> for Result<T, Errno> {
    fn doing(self, doing: &str) -> Result<T> {
        self.map_err(|errno| Error::os(doing, errno))
    }
}

/// The result of a call on a message queue. `would_wait` is the error with which that kind of queue
/// says that the call would have to wait, and is turned into `EAGAIN`.
pub(crate) fn queue_result(result: isize, would_wait: Errno) -> Result<usize, Errno> {
    usize::try_from(result).map_err(|_| match last_errno() {
        errno if errno == would_wait => Errno::AGAIN,
        errno => errno,
    })
}

/// The error of the last call made through libc.
pub(crate) fn last_errno() -> Errno {
    Errno::from_raw_os_error(std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))
}
