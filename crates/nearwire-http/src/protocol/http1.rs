//! HTTP/1.0 and 1.1 on one connection.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use http::StatusCode;
use http::header::ETAG;
use nearwire_net::Outbox;
use nearwire_proactor::Fd;

use super::header::number;
use super::request::Request;
use super::responder::{Answer, HIGH_WATER, MAX_BODY, Phase, Responder};
use super::response::{Piece, Response};
use crate::access_log::Entry;
use crate::disk::helpers::Job;

/// A request with more headers gets 431.
const MAX_HEADERS: usize = 256;
/// Once this many bytes of pipelined requests wait, further input is dropped, and the connection
/// ends after their responses.
const MAX_INPUT: usize = 2 << 20;

/// Why no further request is answered, which decides how the connection is closed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// The client said that this was its last request, and sent nothing after it.
    Agreed,
    /// The client may still be sending, so the close must linger.
    Abrupt,
}

/// What a request says about its connection.
#[derive(Clone, Copy)]
struct Framing {
    is_http_1_0: bool,
    is_last: bool,
    /// See [`body_len`].
    body: Option<u64>,
}

pub struct Http1 {
    header_size: usize,
    /// Received, and not answered yet.
    input: Vec<u8>,
    /// How much of an incomplete head has been parsed already.
    scanned: usize,
    /// How much of a request's body is still to come.
    skip: u64,
    /// The current response, while a helper thread makes it.
    awaited: Option<(Job<Response>, Framing)>,
    /// The part of the current response that is not in the outbox yet.
    body: VecDeque<Piece>,
    /// The size of all responses so far.
    produced: u64,
    /// Log entries, each with where its body starts among those bytes, and its length.
    unlogged: VecDeque<(Entry, u64, u64)>,
    unlogged_bytes: usize,
    /// The next request is the last that is answered.
    stopping: bool,
    input_ended: bool,
    /// Input has come together with the request before it.
    has_pipelined: bool,
    /// A request waits for earlier responses to go out.
    stalled: bool,
    pub ending: Option<Ending>,
    /// Whether snapshots are left for the owner to send. Otherwise they are read into the outbox.
    pub leaves_files: bool,
}

impl Http1 {
    pub fn new(header_size: usize, leaves_files: bool) -> Self {
        Self {
            header_size,
            input: Vec::new(),
            scanned: 0,
            skip: 0,
            awaited: None,
            body: VecDeque::new(),
            produced: 0,
            unlogged: VecDeque::new(),
            unlogged_bytes: 0,
            stopping: false,
            input_ended: false,
            has_pipelined: false,
            stalled: false,
            ending: None,
            leaves_files,
        }
    }

    /// Takes `received`, and answers what it can while under [`HIGH_WATER`] is unsent. `sent`
    /// counts the bytes that have gone out.
    pub fn advance(
        &mut self,
        received: &[u8],
        outbox: &mut Outbox,
        sent: u64,
        responder: &mut impl Responder,
    ) {
        while self.unlogged.front().is_some_and(|(_, start, len)| start + len <= sent) {
            self.log_first(sent, responder);
        }
        let received = if self.input_ended { &[] } else { received };
        // Most requests arrive whole, and are parsed in `received` without a copy.
        let mut held = std::mem::take(&mut self.input);
        let is_held = !held.is_empty();
        held.extend_from_slice(if is_held { received } else { &[] });
        let mut rest = if is_held { &held[..] } else { received };
        loop {
            if let Some((job, framing)) = &self.awaited
                && let Some(response) = job.take()
            {
                self.conclude(response, *framing, outbox, responder);
            }
            self.queue_body(outbox, responder);
            let skipped = rest.len().min(self.skip.try_into().unwrap_or(usize::MAX));
            rest = &rest[skipped..];
            self.skip -= skipped as u64;
            // Empty lines may come before a request. While one is awaited, its body comes first.
            if self.awaited.is_none() {
                let blank = rest.iter().take_while(|byte| b"\r\n".contains(byte)).count();
                rest = &rest[blank..];
            }
            let backlog = self.produced - sent + self.unlogged_bytes as u64;
            self.stalled = self.is_responding() || backlog >= HIGH_WATER as u64;
            if self.ending.is_some() || self.stalled || rest.is_empty() {
                break;
            }
            let Some(len) = self.answer(rest, outbox, responder) else { break };
            rest = &rest[len..];
            self.scanned = 0;
        }
        self.input_ended |= rest.len() > MAX_INPUT;
        let idle_at_stop = self.stopping && rest.is_empty() && self.produced > 0;
        let idle_at_stop = idle_at_stop && self.awaited.is_none();
        match self.ending {
            Some(_) if !rest.is_empty() => self.ending = Some(Ending::Abrupt),
            Some(_) => {}
            None if idle_at_stop || (self.input_ended && !self.stalled) => {
                self.ending = Some(Ending::Abrupt);
            }
            None if rest.is_empty() => {}
            None if is_held => {
                let used = held.len() - rest.len();
                held.drain(..used);
                self.input = held;
            }
            None => self.input = rest.into(),
        }
    }

    /// Says that the client sends no more. What it has sent is still answered.
    pub fn end_input(&mut self) {
        self.input_ended = true;
    }

    /// Makes the next request the last, if one has begun or none has come yet.
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    /// Answers a request that has taken too long to come, or that the disk has not answered. False
    /// if there is none.
    pub fn time_out(&mut self, outbox: &mut Outbox, responder: &mut impl Responder) -> bool {
        let input = std::mem::take(&mut self.input);
        match self.awaited.take() {
            Some(_) => self.reject(StatusCode::SERVICE_UNAVAILABLE, &[], outbox, responder),
            None if input.is_empty() || !self.body.is_empty() => return false,
            None => self.reject(StatusCode::REQUEST_TIMEOUT, &input, outbox, responder),
        }
        true
    }

    /// Logs the responses that are cut short.
    pub fn abandon(&mut self, sent: u64, responder: &mut impl Responder) {
        while !self.unlogged.is_empty() {
            self.log_first(sent, responder);
        }
    }

    pub fn phase(&self, sent: u64) -> Phase {
        if sent < self.produced || self.awaited.is_some() {
            Phase::Sending
        } else if self.produced == 0 || self.skip > 0 || !self.input.is_empty() {
            Phase::Receiving
        } else {
            Phase::Idle
        }
    }

    /// Whether requests wait, so that no more should be received.
    pub fn is_backed_up(&self) -> bool {
        self.stalled && !self.input.is_empty()
    }

    /// Whether all that it will ever send is in the outbox.
    pub fn is_finished(&self) -> bool {
        self.ending.is_some() && self.body.is_empty()
    }

    /// The part of a snapshot that is to be sent once the outbox has been.
    pub fn file(&self) -> Option<(&Fd, &std::ops::Range<u64>)> {
        match self.body.front() {
            Some(Piece::Snapshot(it, range)) if self.leaves_files => Some((&it.fd, range)),
            _ => None,
        }
    }

    pub fn file_sent(&mut self, count: u64) {
        if let Some(Piece::Snapshot(_, range)) = self.body.front_mut() {
            range.start += count;
        }
    }

    /// Whether some of the current response is not in the outbox yet.
    fn is_responding(&self) -> bool {
        self.awaited.is_some() || !self.body.is_empty()
    }

    fn log_first(&mut self, sent: u64, responder: &mut impl Responder) {
        if let Some((entry, start, len)) = self.unlogged.pop_front() {
            self.unlogged_bytes -= entry.len();
            responder.log(entry, sent.saturating_sub(start).min(len));
        }
    }

    /// Moves the current body into the outbox, until that reaches [`HIGH_WATER`].
    fn queue_body(&mut self, outbox: &mut Outbox, responder: &impl Responder) {
        while let Some(piece) = self.body.front_mut() {
            match piece {
                _ if piece.len() == 0 => _ = self.body.pop_front(),
                Piece::Snapshot(..) if self.leaves_files => return,
                _ if outbox.len() >= HIGH_WATER => return,
                _ => match piece.take(2 * HIGH_WATER, || responder.waker()) {
                    Ok(Some(bytes)) => outbox.share(bytes),
                    Ok(None) => return,
                    // The file has changed. An early close tells the client that its copy is cut.
                    Err(_) => {
                        self.ending = Some(Ending::Abrupt);
                        break;
                    }
                },
            }
        }
        self.body = VecDeque::new();
    }

    /// Answers the request that `input` starts with, and gives its head's length if that is whole.
    fn answer(
        &mut self,
        input: &[u8],
        outbox: &mut Outbox,
        responder: &mut impl Responder,
    ) -> Option<usize> {
        let head = &input[..input.len().min(self.header_size)];
        let is_full = input.len() >= self.header_size;
        // Parse again only after a line has ended, so that a head sent byte by byte costs little.
        let scanned = std::mem::replace(&mut self.scanned, head.len());
        if scanned > 0 && !is_full && !head[scanned..].contains(&b'\n') {
            return None;
        }
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut []);
        let status = match parsed.parse_with_uninit_headers(head, &mut headers) {
            Ok(httparse::Status::Complete(len)) => {
                self.has_pipelined |= len < input.len();
                match self.serve(&parsed, outbox, responder) {
                    Ok(()) => return Some(len),
                    Err(status) => status,
                }
            }
            Ok(httparse::Status::Partial) if !is_full => return None,
            Ok(_) if !head.contains(&b'\n') => StatusCode::URI_TOO_LONG,
            Ok(_) | Err(httparse::Error::TooManyHeaders) => {
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE
            }
            Err(httparse::Error::Version) => match names_another_version(head) {
                Some(true) => StatusCode::HTTP_VERSION_NOT_SUPPORTED,
                None if !is_full => return None,
                _ => StatusCode::BAD_REQUEST,
            },
            Err(_) => StatusCode::BAD_REQUEST,
        };
        self.reject(status, head, outbox, responder);
        Some(input.len())
    }

    fn reject(
        &mut self,
        status: StatusCode,
        head: &[u8],
        outbox: &mut Outbox,
        responder: &mut impl Responder,
    ) {
        let line = head.split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
        let mut response = responder.reject(status, line);
        if line.starts_with(b"HEAD ") {
            response.body.clear();
        }
        self.ending = Some(Ending::Abrupt);
        self.send(response, false, outbox, responder);
    }

    fn serve(
        &mut self,
        parsed: &httparse::Request<'_, '_>,
        outbox: &mut Outbox,
        responder: &mut impl Responder,
    ) -> Result<(), StatusCode> {
        let is_http_1_0 = parsed.version == Some(0);
        let mut hosts = parsed.headers.iter().filter(|it| it.name.eq_ignore_ascii_case("host"));
        let authority = match (hosts.next(), hosts.next()) {
            (Some(host), None) => host.value,
            (None, _) if is_http_1_0 => &[],
            _ => return Err(StatusCode::BAD_REQUEST),
        };
        let request = Request {
            method: parsed.method.unwrap_or_default(),
            target: parsed.path.unwrap_or_default(),
            version: if is_http_1_0 { "HTTP/1.0" } else { "HTTP/1.1" },
            authority,
            headers: parsed.headers,
        };
        let body = body_len(&request, is_http_1_0)?;
        let is_last = request.lists("connection", "close")
            || (is_http_1_0 && !request.lists("connection", "keep-alive"));
        let framing = Framing { is_http_1_0, is_last, body };
        match responder.respond(&request) {
            Answer::Now(response) => self.conclude(response, framing, outbox, responder),
            Answer::Later(job) => self.awaited = Some((job, framing)),
        }
        Ok(())
    }

    /// Sends the response to a valid request, and decides whether another may follow.
    fn conclude(
        &mut self,
        response: Response,
        framing: Framing,
        outbox: &mut Outbox,
        responder: &mut impl Responder,
    ) {
        let Framing { is_http_1_0, is_last, body } = framing;
        self.awaited = None;
        let sheds = response.status == StatusCode::SERVICE_UNAVAILABLE;
        match body {
            Some(0) if is_last => self.ending = Some(Ending::Agreed),
            Some(len) if !(is_last || sheds || self.stopping) => self.skip = len,
            _ => self.ending = Some(Ending::Abrupt),
        }
        self.send(response, is_http_1_0, outbox, responder);
    }

    fn send(
        &mut self,
        response: Response,
        is_http_1_0: bool,
        outbox: &mut Outbox,
        responder: &mut impl Responder,
    ) {
        let Response { status, headers, len, body, prepared, entry } = response;
        // Responses to a pipeline, and the last with its close, are better off sharing a packet.
        let is_alone = outbox.is_empty() && !self.has_pipelined && self.ending.is_none();
        let prepared = prepared.filter(|_| self.leaves_files && is_alone);
        let head = outbox.reserve(320);
        let start = head.len();
        let put = |head: &mut Vec<u8>, parts: &[&str]| {
            parts.iter().for_each(|part| head.extend_from_slice(part.as_bytes()));
        };
        let reason = status.canonical_reason().unwrap_or_default();
        put(head, &["HTTP/1.1 ", status.as_str(), " ", reason, "\r\n"]);
        for (name, value) in &headers {
            // Some old clients look for names in their usual case.
            let name = if name == ETAG { "ETag" } else { name.as_str() };
            let mut upper = true;
            head.extend(name.bytes().map(|byte| {
                let is_first = std::mem::replace(&mut upper, byte == b'-');
                if is_first { byte.to_ascii_uppercase() } else { byte }
            }));
            [b": ", value.as_bytes(), b"\r\n"].iter().for_each(|part| head.extend_from_slice(part));
        }
        if let Some(len) = len {
            put(head, &["Content-Length: ", itoa::Buffer::new().format(len), "\r\n"]);
        }
        let end = match (self.ending, is_http_1_0) {
            (Some(_), _) => "Connection: close\r\n\r\n",
            (None, true) => "Connection: keep-alive\r\n\r\n",
            (None, false) => "\r\n",
        };
        put(head, &[end]);
        let body_start = self.produced + (head.len() - start) as u64;
        let body_len = body.iter().map(Piece::len).sum();
        if let Some(entry) = entry {
            self.unlogged_bytes += entry.len();
            self.unlogged.push_back((entry, body_start, body_len));
        }
        self.produced = body_start + body_len;
        self.body = body;
        if let (Some(prepared), Some(piece)) = (prepared, self.body.front_mut())
            && let Piece::Bytes(bytes) = piece
            && let Some((snapshot, range)) =
                prepared.snapshot(head, || responder.place([head, bytes]))
        {
            *piece = Piece::Snapshot(snapshot, range);
            *outbox = Outbox::default();
        }
    }
}

/// How many bytes of body to skip. `None` if its end cannot be known, so that the connection must
/// close after the response.
fn body_len(request: &Request<'_>, is_http_1_0: bool) -> Result<Option<u64>, StatusCode> {
    let len = match (request.header("content-length"), request.header("transfer-encoding")) {
        (None, None) => return Ok(Some(0)),
        (Some(len), None) => number(&len).ok_or(StatusCode::BAD_REQUEST)?,
        (None, Some(coding)) if !is_http_1_0 && coding.eq_ignore_ascii_case(b"chunked") => {
            return Ok(None);
        }
        (None, Some(_)) if !is_http_1_0 => return Err(StatusCode::NOT_IMPLEMENTED),
        _ => return Err(StatusCode::BAD_REQUEST),
    };
    if len > MAX_BODY {
        return Err(StatusCode::PAYLOAD_TOO_LARGE);
    }
    // A client that expects 100 Continue and gets the final response may or may not send its body.
    Ok((len == 0 || request.header("expect").is_none()).then_some(len))
}

/// Whether the first line ends in a version from HTTP/2.0 on. `None` if that line is incomplete.
fn names_another_version(head: &[u8]) -> Option<bool> {
    let line = head[..head.iter().position(|&byte| byte == b'\n')?].trim_ascii_end();
    Some(matches!(line, [.., b' ', b'H', b'T', b'T', b'P', b'/', b'2'..=b'9', b'.', b'0'..=b'9']))
}
