//! What HTTP/1 and HTTP/2 connections have in common.

use std::task::Waker;

use http::StatusCode;

use super::request::Request;
use super::response::Response;
use crate::access_log::Entry;
use crate::disk::arena::Placed;
use crate::disk::helpers::Job;

/// A connection takes no further request while this much of its output waits.
pub const HIGH_WATER: usize = 128 << 10;
/// A request's body is read and ignored up to this size. A larger one gets 413.
pub const MAX_BODY: u64 = 1 << 20;

/// What a connection asks of the server.
pub trait Responder {
    fn respond(&mut self, request: &Request<'_>) -> Answer;

    /// Answers input that is not a valid request. `line` is its first line, for the log.
    fn reject(&mut self, status: StatusCode, line: &[u8]) -> Response;

    /// Says how much of a response's body was sent in the end.
    fn log(&mut self, entry: Entry, sent: u64);

    /// Stores a response's head and body as a snapshot, if there is room.
    fn place(&mut self, parts: [&[u8]; 2]) -> Option<Placed>;

    /// What a helper thread uses to have this connection advanced.
    fn waker(&self) -> Option<Waker>;
}

pub enum Answer {
    Now(Response),
    /// It needs the disk. The connection is advanced once it is there.
    Later(Job<Response>),
}

/// What a connection is waiting for, which decides its timeout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// The rest of a request, or the first one.
    Receiving,
    /// The client, to take a response, or the disk, to give one.
    Sending,
    /// Another request.
    Idle,
}
