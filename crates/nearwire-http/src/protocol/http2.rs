//! HTTP/2 on one connection. The `h2` crate is polled by hand, on buffers in place of a socket.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use h2::server::{Builder, Connection, Handshake, SendResponse};
use h2::{Reason, RecvStream, SendStream};
use http::StatusCode;
use http::header::{CONTENT_LENGTH, HOST};
use nearwire_net::Outbox;
use nearwire_proactor::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::request::Request;
use super::responder::{Answer, HIGH_WATER, MAX_BODY, Phase, Responder};
use super::response::{Piece, Response};
use crate::access_log::Entry;
use crate::disk::helpers::Job;

const MAX_STREAMS: u32 = 128;
/// How much of each stream's file is read ahead of the connection.
const READ_AHEAD: usize = 32 << 10;
/// Further requests wait while the responses under way hold this much memory.
const MAX_HELD: u64 = 4 << 20;
/// Further requests wait while helper threads have this many, whose size is not known yet.
const MAX_AWAITED: usize = 16;
/// A client that sends this much while it takes nothing is cut off.
const MAX_INPUT: usize = 2 << 20;

pub struct Http2 {
    state: State,
    pipe: Pipe,
    /// Requests that are not answered yet, each with the length of its body so far.
    receiving: Vec<(http::Request<RecvStream>, SendResponse<Bytes>, u64)>,
    /// Requests that helper threads are answering. One that its client has reset stays until then,
    /// so that a client cannot start more work by resetting.
    awaited: Vec<(Job<Response>, SendResponse<Bytes>)>,
    sending: Vec<Stream>,
    /// The bytes in memory of the responses in `sending`.
    held: u64,
    woken: Arc<WakeFlag>,
    stopping: bool,
    /// Goes up with each request and each part of a response, but not with a ping.
    pub progress: u64,
}

enum State {
    Opening(Box<Handshake<Pipe, Bytes>>),
    Open(Box<Connection<Pipe, Bytes>>),
    Closed,
}

struct Stream {
    stream: SendStream<Bytes>,
    body: VecDeque<Piece>,
    /// Its share of [`Http2::held`].
    held: u64,
    sent: u64,
    entry: Option<Entry>,
}

impl Http2 {
    pub fn new(header_size: usize) -> Self {
        let pipe = Pipe::default();
        let handshake = Builder::new()
            .max_concurrent_streams(MAX_STREAMS)
            // A browser that leaves a page resets all its streams at once.
            .max_pending_accept_reset_streams(2 * MAX_STREAMS as usize)
            .max_header_list_size(header_size as u32)
            .max_send_buffer_size(READ_AHEAD)
            .handshake(pipe.clone());
        Self {
            state: State::Opening(Box::new(handshake)),
            pipe,
            receiving: Vec::new(),
            awaited: Vec::new(),
            sending: Vec::new(),
            held: 0,
            woken: Arc::default(),
            stopping: false,
            progress: 0,
        }
    }

    /// Takes `received`, and does all that can be done while the outbox is under [`HIGH_WATER`].
    pub fn advance(
        &mut self,
        received: &[u8],
        outbox: &mut Outbox,
        responder: &mut impl Responder,
    ) {
        if self.pipe.0.borrow().input.len() > MAX_INPUT {
            self.state = State::Closed;
        }
        if self.is_finished() {
            return;
        }
        self.pipe.0.borrow_mut().input.extend(received);
        std::mem::swap(outbox, &mut self.pipe.0.borrow_mut().output);
        let waker = Waker::from(Arc::clone(&self.woken));
        let context = &mut Context::from_waker(&waker);
        loop {
            self.woken.0.store(false, Ordering::Relaxed);
            self.accept(context);
            for (request, reply, len) in std::mem::take(&mut self.receiving) {
                self.read(request, reply, len, context, responder);
            }
            let was_full = self.is_full();
            for (job, reply) in std::mem::take(&mut self.awaited) {
                match job.take() {
                    Some(response) => self.send(response, reply, responder),
                    None => self.awaited.push((job, reply)),
                }
            }
            self.sending
                .retain_mut(|stream| stream.send_some(context, &mut self.progress, responder));
            self.held = self.sending.iter().map(|stream| stream.held).sum();
            let has_room = was_full && !self.is_full();
            if !self.woken.0.load(Ordering::Relaxed) && !has_room {
                break;
            }
        }
        let mut pipe = self.pipe.0.borrow_mut();
        std::mem::swap(outbox, &mut pipe.output);
        if pipe.input.is_empty() {
            pipe.input = VecDeque::new();
        }
    }

    pub fn end_input(&mut self) {
        self.pipe.0.borrow_mut().ended = true;
    }

    /// Says GOAWAY, and ends after the requests that are under way.
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    /// Says GOAWAY, and ends at once.
    pub fn time_out(&mut self) {
        match &mut self.state {
            State::Open(connection) => connection.abrupt_shutdown(Reason::NO_ERROR),
            _ => self.state = State::Closed,
        }
    }

    pub fn abandon(&mut self, responder: &mut impl Responder) {
        self.sending.drain(..).for_each(|mut stream| stream.log(responder));
    }

    pub fn phase(&self) -> Phase {
        match &self.state {
            _ if !self.sending.is_empty() || !self.awaited.is_empty() => Phase::Sending,
            State::Open(_) if self.receiving.is_empty() => Phase::Idle,
            _ => Phase::Receiving,
        }
    }

    pub fn is_backed_up(&self) -> bool {
        !self.is_finished() && !self.pipe.0.borrow().input.is_empty()
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    /// Whether further requests must wait.
    fn is_full(&self) -> bool {
        self.held >= MAX_HELD || self.awaited.len() >= MAX_AWAITED
    }

    fn accept(&mut self, context: &mut Context<'_>) {
        if let State::Opening(handshake) = &mut self.state
            && let Poll::Ready(opened) = Pin::new(handshake).poll(context)
        {
            self.state = opened.map_or(State::Closed, |open| State::Open(Box::new(open)));
        }
        while let State::Open(connection) = &mut self.state {
            if std::mem::take(&mut self.stopping) {
                connection.graceful_shutdown();
            }
            match connection.poll_accept(context) {
                Poll::Ready(Some(Ok((request, reply)))) => self.receiving.push((request, reply, 0)),
                Poll::Ready(_) => self.state = State::Closed,
                Poll::Pending => break,
            }
        }
    }

    /// Discards what has come of a request's body, and answers at its end.
    fn read(
        &mut self,
        mut request: http::Request<RecvStream>,
        mut reply: SendResponse<Bytes>,
        mut len: u64,
        context: &mut Context<'_>,
        responder: &mut impl Responder,
    ) {
        let body = request.body_mut();
        while len <= MAX_BODY && !body.is_end_stream() {
            match body.poll_data(context) {
                Poll::Ready(Some(Ok(data))) => {
                    len += data.len() as u64;
                    let _ = body.flow_control().release_capacity(data.len());
                }
                Poll::Ready(Some(Err(_))) => return,
                Poll::Ready(None) => break,
                Poll::Pending => return self.receiving.push((request, reply, len)),
            }
        }
        if self.is_full() {
            if reply.poll_reset(context).is_ready() {
                return;
            }
            return self.receiving.push((request, reply, len));
        }
        match answer(&request, len, responder) {
            Answer::Now(response) => self.send(response, reply, responder),
            Answer::Later(job) => self.awaited.push((job, reply)),
        }
    }

    fn send(
        &mut self,
        response: Response,
        mut reply: SendResponse<Bytes>,
        responder: &mut impl Responder,
    ) {
        let Response { status, headers, len, body, entry, .. } = response;
        let held =
            body.iter().filter(|piece| matches!(piece, Piece::Bytes(_))).map(Piece::len).sum();
        self.held += held;
        let mut head = http::Response::new(());
        *head.status_mut() = status;
        head.headers_mut().reserve(headers.len() + 1);
        let length = len.map(|len| (CONTENT_LENGTH, len.into()));
        for (name, value) in headers.into_iter().chain(length) {
            head.headers_mut().append(name, value);
        }
        self.progress += 1;
        match reply.send_response(head, body.is_empty()) {
            Ok(stream) => self.sending.push(Stream { stream, body, held, sent: 0, entry }),
            Err(_) => entry.into_iter().for_each(|entry| responder.log(entry, 0)),
        }
    }
}

fn answer(request: &http::Request<RecvStream>, len: u64, responder: &mut impl Responder) -> Answer {
    let (method, uri) = (request.method().as_str(), request.uri());
    let target = uri.path_and_query().map_or("", |target| target.as_str());
    if len > MAX_BODY {
        let line = format!("{method} {target} HTTP/2.0");
        return Answer::Now(responder.reject(StatusCode::PAYLOAD_TOO_LARGE, line.as_bytes()));
    }
    let authority = uri.authority().map(|authority| authority.as_str().as_bytes());
    let authority = authority.or_else(|| Some(request.headers().get(HOST)?.as_bytes()));
    let headers = request.headers().iter();
    let headers: Vec<_> = headers
        .map(|(name, value)| httparse::Header { name: name.as_str(), value: value.as_bytes() })
        .collect();
    let authority = authority.unwrap_or_default();
    responder.respond(&Request {
        method,
        target,
        version: "HTTP/2.0",
        authority,
        headers: &headers,
    })
}

impl Stream {
    /// Sends as much as flow control allows, and says whether any is left.
    fn send_some(
        &mut self,
        context: &mut Context<'_>,
        progress: &mut u64,
        responder: &mut impl Responder,
    ) -> bool {
        while let Some(piece) = self.body.front_mut() {
            self.stream.reserve_capacity(piece.len().min(READ_AHEAD as u64) as usize);
            if self.stream.capacity() == 0 {
                match self.stream.poll_capacity(context) {
                    Poll::Pending => return true,
                    Poll::Ready(Some(Ok(_))) => continue,
                    Poll::Ready(_) => break,
                }
            }
            let bytes = match piece.take(self.stream.capacity(), || responder.waker()) {
                Ok(Some(bytes)) => bytes,
                Ok(None) => return true,
                Err(_) => {
                    self.stream.send_reset(Reason::INTERNAL_ERROR);
                    break;
                }
            };
            if piece.len() == 0 {
                self.body.pop_front();
            }
            let len = bytes.len() as u64;
            if self.stream.send_data(bytes, self.body.is_empty()).is_err() {
                break;
            }
            self.sent += len;
            *progress += 1;
        }
        self.log(responder);
        false
    }

    fn log(&mut self, responder: &mut impl Responder) {
        if let Some(entry) = self.entry.take() {
            responder.log(entry, self.sent);
        }
    }
}

/// Records that `h2` wants to run again.
#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The buffers that `h2` uses as its socket. They store no waker, because `advance` polls again
/// after every change to them.
#[derive(Clone, Default)]
struct Pipe(Rc<RefCell<Buffers>>);

#[derive(Default)]
struct Buffers {
    input: VecDeque<u8>,
    ended: bool,
    output: Outbox,
}

impl AsyncRead for Pipe {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Buffers { input, ended, .. } = &mut *self.0.borrow_mut();
        if input.is_empty() && !*ended {
            return Poll::Pending;
        }
        let first = input.as_slices().0;
        let len = first.len().min(into.remaining());
        into.put_slice(&first[..len]);
        input.drain(..len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let output = &mut self.0.borrow_mut().output;
        if output.len() >= HIGH_WATER {
            return Poll::Pending;
        }
        let len = parts.iter().map(|part| part.len()).sum();
        let tail = output.reserve(len);
        parts.iter().for_each(|part| tail.extend_from_slice(part));
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
