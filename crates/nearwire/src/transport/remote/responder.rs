//! Answers as a broker and NATS carry them: the bytes of a reply, or the text of a reason.

use std::sync::Arc;

use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::calls::{Answer, ReplyRoute, Responder};

/// The reason that stands for [`ErrorKind::Unanswered`].
const UNANSWERED: &str = "the server dropped the request without a reply";

/// A client's error for a reason that a server gave.
pub fn rejection(reason: &[u8]) -> Error {
    match String::from_utf8_lossy(reason) {
        reason if reason == UNANSWERED => Error::of(ErrorKind::Unanswered),
        reason => Error::rejected(reason.into()),
    }
}

/// An answer as it travels: a reply, or a reason.
pub fn reply_or_reason<'a>(answer: &'a Answer<'_>) -> Result<&'a [u8], &'a str> {
    match answer {
        Answer::Reply(reply) => Ok(reply),
        Answer::Loan(loan) => Ok(loan),
        Answer::Rejected(reason) => Err(reason),
        Answer::Dropped => Err(UNANSWERED),
    }
}

/// Answers one request with `send`, which takes a reply or a reason. `send` must not fail for a lost
/// connection, since the client finds that out for itself.
pub fn responder(
    address: &Address,
    send: impl Fn(Result<&[u8], &str>) -> Result<()> + Send + Sync + 'static,
) -> Responder {
    let route = Arc::new(Route { address: Arc::clone(&address.redacted), send });
    Responder { route, request: 0 }
}

struct Route<F> {
    address: Arc<str>,
    send: F,
}

impl<F: Fn(Result<&[u8], &str>) -> Result<()> + Send + Sync> ReplyRoute for Route<F> {
    fn address(&self) -> &Arc<str> {
        &self.address
    }

    fn send(&self, _: u64, answer: Answer<'_>) -> Result<()> {
        (self.send)(reply_or_reason(&answer))
    }

    fn may_wait(&self) -> bool {
        true
    }
}
