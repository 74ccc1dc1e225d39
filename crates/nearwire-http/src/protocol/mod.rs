//! HTTP without I/O: bytes in, requests to a [`Responder`], bytes out.

pub mod conditions;
pub mod encoding;
pub mod http1;
pub mod http2;
pub mod range;
mod request;
mod response;
pub mod target;

use http::StatusCode;

pub use self::request::Request;
pub use self::response::{Piece, Response};
use crate::log::Entry;

/// A connection takes no further request while this much of its output waits.
pub const HIGH_WATER: usize = 128 << 10;
/// A request's body is read and ignored up to this size. A larger one gets 413.
pub const LARGEST_BODY: u64 = 1 << 20;

/// What a connection asks of the server.
pub trait Responder {
    fn respond(&mut self, request: &Request<'_>) -> Response;

    /// For what could not be read as a request. `line` is its start, for the log.
    fn reject(&mut self, status: StatusCode, line: &[u8]) -> Response;

    /// Says how much of a response's body was sent in the end.
    fn log(&mut self, entry: Entry, sent: u64);
}

/// What a connection waits for, which decides how long it may.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// The rest of a request, or the first one.
    Asking,
    /// The client, to take a response.
    Sending,
    /// Another request.
    Idle,
}

/// The members of a list header.
pub fn members(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
}

/// Reads digits alone. A number too large to hold is as large as can be.
pub fn number(digits: &[u8]) -> Option<u64> {
    let add = |sum: u64, digit: &u8| {
        digit.is_ascii_digit().then(|| sum.saturating_mul(10).saturating_add((digit - b'0').into()))
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}
