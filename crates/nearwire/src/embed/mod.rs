//! What a binding to another language needs beyond the handles' own calls.
//!
//! Here every call takes its timeout as an argument: `None` waits without a limit, and zero does
//! not wait. Ends that work alike share a trait, so that a binding writes each call once. A blocked
//! call can be [stopped](interruptible), and an event loop can wait for [room to send](Alarm).

mod alarm;
mod calls;
mod sealed;
mod sink;
mod source;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::inherit;
use nearwire_wire::frame::Framing;

use crate::address::Address;
use crate::channel::receiver::Receiver;
use crate::channel::sender::Sender;
use crate::channel::unnamed;
use crate::error::{Error, ErrorKind, Result};
use crate::service::request::Request;
use crate::wait::absence::Absence;
use crate::wait::interrupt;

pub use self::alarm::Alarm;
pub use self::calls::Calls;
pub use self::sink::Sink;
pub use self::source::Source;
pub use crate::message::raw::RawMessage;
pub use crate::transport::kernel::access::Access;
pub use crate::wait::interrupt::{interruptible, without_waiting};
pub use nearwire_sys::fork::PerProcess;

/// Makes one attempt to `open` an end, for an event loop that does the waiting between attempts.
///
/// `waited` is how long the loop has tried so far. If the other side is not there yet, this gives
/// `None` until `waited` reaches the address's `connect_timeout`, and then the error.
pub fn try_open<T>(
    address: &str,
    waited: Duration,
    open: impl FnOnce(Address) -> Result<T>,
) -> Result<Option<T>> {
    let address = Address::parse(address)?;
    let has_time_left = !Absence::after(waited, &address.options).is_too_long();
    let (opened, would_have_waited) = interrupt::until_pause(|| open(address));
    match opened {
        Err(_) if would_have_waited && has_time_left => Ok(None),
        opened => opened.map(Some),
    }
}

/// Like [`spawn`](crate::spawn), with a language's own way to start a program.
///
/// `start` gets the name and the value of a variable for the program's environment, and the
/// descriptors that it must inherit under their present numbers. The inner error is `start`'s own,
/// and the outer one the library's.
pub fn spawn_with<T, E>(
    scheme: &str,
    start: impl FnOnce(&str, &str, &[OwnedFd]) -> Result<T, E>,
) -> Result<Result<(T, Sender, Receiver), E>> {
    // `unnamed::start` can pass on only the library's errors. So the binding's own is kept here,
    // and a placeholder makes it stop.
    let mut start_error = None;
    let started = unnamed::start(scheme, |value, fds| {
        start(inherit::VARIABLE, &value, &fds).map_err(|error| {
            start_error = Some(error);
            Error::of(ErrorKind::Io)
        })
    });
    match start_error {
        Some(error) => Ok(Err(error)),
        None => started.map(Ok),
    }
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
