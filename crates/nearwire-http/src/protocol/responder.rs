//! What HTTP/1 and HTTP/2 connections have in common.

use http::StatusCode;

use super::request::Request;
use super::response::Response;
use crate::access_log::Entry;

/// A connection takes no further request while this much of its output waits.
pub const HIGH_WATER: usize = 128 << 10;
/// A request's body is read and ignored up to this size. A larger one gets 413.
pub const MAX_BODY: u64 = 1 << 20;

/// What a connection asks of the server.
pub trait Responder {
    fn respond(&mut self, request: &Request<'_>) -> Response;

    /// Answers input that is not a valid request. `line` is its first line, for the log.
    fn reject(&mut self, status: StatusCode, line: &[u8]) -> Response;

    /// Says how much of a response's body was sent in the end.
    fn log(&mut self, entry: Entry, sent: u64);
}

/// What a connection is waiting for, which decides its timeout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// The rest of a request, or the first one.
    Receiving,
    /// The client, to take a response.
    Sending,
    /// Another request.
    Idle,
}
