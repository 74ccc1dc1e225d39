//! What a binding to another language, or the command, needs beyond the handles' own calls.
//!
//! Every call has a form that takes its timeout as an argument: `None` waits without a limit, and
//! zero does not wait. It is [`Source::take`], or a method whose name ends in `_within`. A blocked
//! call can be [stopped](interruptible), and an event loop can wait for [room to send](Alarm).

pub mod forwarding;
mod methods;
mod source;

use std::time::Duration;

use nearwire_wire::frame::Framing;

use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::address::scheme::Scheme;
use crate::error::{Error, ErrorKind, Result};
use crate::service::request::Request;
use crate::topic::subscriber::Subscriber;
use crate::transport::shm::names::name::Name;
use crate::wait::absence::Absence;
use crate::wait::interrupt;

pub use self::source::Source;
pub use crate::channel::unnamed::{child_connection, parent_connection, spawn_with};
pub use crate::memory::private_view::{PrivateView, keep_pool_files};
pub use crate::message::raw::RawMessage;
pub use crate::message::stamp::Stamp;
pub use crate::transport::file::status::{QueueStatus, queue_status};
pub use crate::transport::kernel::access::Access;
pub use crate::transport::shm::list::watch::TopicWatch;
pub use crate::wait::descriptor::Alarm;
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

/// Checks a topic's scheme, its options and on `shm` its name, without joining it.
pub fn topic_address(text: &str) -> Result<Address> {
    let address = Pattern::Topic.parse(text, "parse")?;
    if address.scheme() == Scheme::Shm {
        Name::check(address.name()).map_err(|error| error.at(&address.redacted, "parse"))?;
    }
    Ok(address)
}

/// For a subscriber that is about to close: makes all that was published until now ready to be
/// received without waiting. On NATS that ends the subscription, and fails if messages may be missing.
pub fn take_in_the_rest(subscriber: &mut Subscriber) -> Result<()> {
    let outcome = subscriber.0.inner.end.transport.take_in_the_rest();
    outcome.map_err(|error| error.at(&subscriber.address().redacted, "close"))
}

/// Whether answering a request, or dropping it, may wait for a broker or for NATS.
pub fn may_wait(request: &Request) -> bool {
    request.responder.route.may_wait()
}

/// What went wrong, without the address, the call and the way out.
pub fn cause(error: &Error) -> &str {
    error.cause()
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
