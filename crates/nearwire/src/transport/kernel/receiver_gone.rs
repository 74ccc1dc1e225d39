//! How a sender learns that its receiver has closed or died.
//!
//! A send learns it from the `errno` of its write, which [`explain`] reads. `drain` and `close` have
//! nothing to write, so they ask the object's `is_drained`, which looks for these signs:
//!
//! | Object | Its receiver has gone if |
//! | --- | --- |
//! | Socket | An error is pending, or a write of nothing fails; see `socket/receiver_gone.rs` |
//! | Pipe | `poll` reports an error, or the receiver's lock shows that it is closing |
//! | Queue | It was removed; or, if it is an `mq` without a name, it is no longer readable |

use rustix::io::Errno;

use crate::address::scheme::Scheme;
use crate::error::{Error, ErrorKind, Result};

/// The error for an `errno` that means that the receiver has gone.
pub fn explain(errno: Errno, scheme: Scheme) -> Option<Error> {
    match errno {
        // UDP hears of a refusal only after the send that met it, and its socket stays usable.
        Errno::CONNREFUSED if !scheme.capabilities().reliable => {
            let cause = "nobody took an earlier message, and this one was not sent";
            let error = Error::new(ErrorKind::Closed, cause);
            Some(error.remedy("start the receiver; this sender can go on"))
        }
        Errno::PIPE | Errno::CONNRESET | Errno::CONNREFUSED | Errno::NOTCONN => {
            Some(Error::receiver_gone())
        }
        Errno::IDRM => Some(Error::queue_removed()),
        _ => None,
    }
}

/// Whether the receiver has taken everything. It fails if the receiver went and left some behind.
///
/// Find out `has_gone` first. In the other order, a receiver that takes the last message and leaves
/// between the two looks would seem to have lost it.
pub fn is_drained(has_gone: bool, has_unread: bool) -> Result<bool> {
    if has_gone && has_unread { Err(Error::left_unread()) } else { Ok(!has_unread) }
}
