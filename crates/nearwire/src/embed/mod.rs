//! What a binding to another language needs beyond the handles' own calls.
//!
//! Here every call takes its timeout as an argument: `None` waits without a limit, and zero does
//! not wait. Like ends share a trait, a blocked call can be [stopped](interruptible), and an event
//! loop can wait for [room to send](Alarm).

mod calls;
mod sink;
mod source;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::inherit;
use nearwire_wire::frame::Framing;

use crate::address::Address;
use crate::channel::receiver::Receiver;
use crate::channel::sender::Sender;
use crate::channel::unnamed;
use crate::error::{Error, ErrorKind, Result};
use crate::service::request::Request;
use crate::wait::wakeup::Wakeup;
use crate::wait::{descriptor, interrupt};

pub use self::calls::Calls;
pub use self::sink::Sink;
pub use self::source::Source;
pub use crate::message::raw::RawMessage;
pub use crate::transport::kernel::access::Access;
/// Whether the [`interruptible`] call that this thread is in has been stopped.
pub use crate::wait::interrupt::has_stopped;
pub use crate::wait::interrupt::{interruptible, without_waiting};
pub use nearwire_sys::fork::PerProcess;

mod private {
    pub trait Sealed: Send + 'static {}

    impl Sealed for crate::Sender {}
    impl Sealed for crate::Receiver {}
    impl Sealed for crate::Listener {}
    impl Sealed for crate::Publisher {}
    impl Sealed for crate::Subscriber {}
    impl Sealed for crate::Client {}
    impl Sealed for crate::Server {}
}

/// A descriptor that turns readable when a send that found no room is worth repeating.
pub struct Alarm(descriptor::Alarm);

impl Alarm {
    /// Makes one that is not set. It takes two descriptors.
    pub fn new() -> Result<Self> {
        descriptor::Alarm::new().map(Self)
    }

    fn set(&mut self, wakeup: Option<Wakeup<'_>>) -> Result<()> {
        self.0.set(wakeup.unwrap_or(Wakeup::timed(Duration::ZERO)))
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl fmt::Debug for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Alarm").field(&self.as_fd()).finish()
    }
}

/// Makes one attempt to `open` an end, for an event loop that does the waiting. `None` if the
/// other side is not there, and the loop has `waited` less than the address's `connect_timeout`.
pub fn try_open<T>(
    address: &str,
    waited: Duration,
    open: impl FnOnce(Address) -> Result<T>,
) -> Result<Option<T>> {
    let address = Address::parse(address)?;
    let is_early = waited < address.options.connect_timeout;
    match interrupt::until_pause(|| open(address)) {
        (Err(_), true) if is_early => Ok(None),
        (opened, _) => opened.map(Some),
    }
}

/// Like [`spawn`](crate::spawn), with a language's own way to start a program.
///
/// `start` gets the name and the value of a variable for the program's environment, and the
/// descriptors that it must inherit under their present numbers.
pub fn spawn_with<T, E>(
    scheme: &str,
    start: impl FnOnce(&str, &str, &[OwnedFd]) -> Result<T, E>,
) -> Result<Result<(T, Sender, Receiver), E>> {
    let mut failure = None;
    let started = unnamed::start(scheme, |value, fds| {
        start(inherit::VARIABLE, &value, &fds).map_err(|error| {
            failure = Some(error);
            Error::of(ErrorKind::Io)
        })
    });
    failure.map_or_else(|| started.map(Ok), |error| Ok(Err(error)))
}

/// Like [`Sender::send_with_fds`], with a tag and a timeout.
pub fn send_with_fds(
    sender: &mut Sender,
    tag: u8,
    message: &[u8],
    fds: &[BorrowedFd<'_>],
    timeout: Option<Duration>,
) -> Result<()> {
    sender.submit_with_fds(tag, message, fds, timeout.into())
}

/// Whether answering a request, or dropping it, may wait for a broker or for NATS.
pub fn may_wait(request: &Request) -> bool {
    request.may_wait()
}

/// Whether a call only ran out of time, and is worth repeating.
pub fn is_wait(error: &Error) -> bool {
    error.is_wait()
}

/// Whether a send to `address` checks a message's bytes and then reads them again. Such a send
/// must get a copy of a buffer that another thread could change in between.
pub fn reads_twice(address: &Address) -> bool {
    address.options.framing == Framing::Lines
}

/// The `errno` of the system call that failed, or else the one that is nearest to the error's kind.
pub fn errno(error: &Error) -> i32 {
    error.raw_os_error().unwrap_or(match error.kind() {
        ErrorKind::InvalidAddress => libc::EINVAL,
        ErrorKind::Unsupported => libc::EOPNOTSUPP,
        ErrorKind::NotFound => libc::ENOENT,
        ErrorKind::InUse => libc::EADDRINUSE,
        ErrorKind::PermissionDenied => libc::EACCES,
        ErrorKind::Closed => libc::EPIPE,
        ErrorKind::PeerLost => libc::ECONNRESET,
        ErrorKind::Lagged => libc::EOVERFLOW,
        ErrorKind::Rejected => libc::EREMOTEIO,
        ErrorKind::Unanswered => libc::ECANCELED,
        ErrorKind::Full => libc::EAGAIN,
        ErrorKind::TimedOut => libc::ETIMEDOUT,
        ErrorKind::TooLarge => libc::EMSGSIZE,
        ErrorKind::InvalidData => libc::EBADMSG,
        ErrorKind::Forked => libc::EBADF,
        ErrorKind::Corrupt => libc::EPROTO,
        ErrorKind::Incompatible => libc::EPROTONOSUPPORT,
        ErrorKind::Exhausted => libc::ENOMEM,
        ErrorKind::Io => libc::EIO,
    })
}
