//! How each kernel scheme makes, names and opens its objects.

pub mod fifo;
pub mod inet;
pub mod mq;
pub mod pipe;
pub mod sockets;
pub mod sysv;
pub mod unix;

use nearwire_sys::lease::HANDOVER;

use crate::error::{Error, ErrorKind, Result};
use crate::wait::deadline::Deadline;
use crate::wait::retry::retry;

pub use self::unix::{datagram_source, listening_socket};

/// Repeats an attempt that gives `InUse` for a moment. A child that was just forked holds its
/// parent's names until it first runs.
pub fn after_handover<T>(mut claim: impl FnMut() -> Result<T>) -> Result<T> {
    let mut refusal = Error::of(ErrorKind::InUse);
    let claimed = retry(&mut Deadline::In(HANDOVER), || match claim() {
        Err(error) if error.kind() == ErrorKind::InUse => {
            refusal = error;
            Ok(None)
        }
        claimed => claimed.map(Some),
    });
    claimed?.ok_or(refusal)
}

fn second_chunk_receiver() -> Error {
    Error::new(
        ErrorKind::InUse,
        "this queue has a receiver of chunks, and two would split messages",
    )
    .remedy("stop that receiver, or drop ?chunk to share the queue")
}
