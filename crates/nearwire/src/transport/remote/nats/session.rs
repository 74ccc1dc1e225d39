//! One socket to one server, as the connection's thread uses it: it reads what the server sends, and
//! flushes what the end could not write at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nearwire_wire::Parsed;
use nearwire_wire::nats::{Notice, parse_notice};
use rustix::event::{PollFd, PollFlags};

use super::protocol::{KeepAlive, PING, PONG, ServerInfo, interpret_error};
use super::shared::{Handler, Shared, State};
use crate::error::{Error, ErrorKind, Result};
use crate::transport::remote::socket::Socket;
use crate::wait::deadline::Deadline;
use crate::wait::poller::poll;

/// How long a server has for the whole handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
/// No server can be configured to send more.
const LARGEST_MESSAGE: usize = 128 << 20;
/// The most servers to remember.
const MOST_HOSTS: usize = 256;
const READ_SIZE: usize = 64 << 10;
/// A buffer that has grown past this shrinks when it is empty.
const KEPT_BUFFER: usize = 4 << 20;

pub struct Session<H> {
    shared: Arc<Shared<H>>,
    pub socket: Arc<Socket>,
    /// What has been read and is not a whole notice yet.
    buffer: Vec<u8>,
    info: Option<ServerInfo>,
    /// The first INFO comes before TLS starts, when anyone on the path could add lines to it. So
    /// messages, pings and pongs are ignored until this is set.
    is_past_info: bool,
    handshake_ends: Deadline,
}

impl<H: Handler> Session<H> {
    /// Begins the handshake: waits for the server's INFO.
    pub fn start(shared: Arc<Shared<H>>, socket: Socket) -> Result<(Self, ServerInfo)> {
        let mut session = Self {
            shared,
            socket: Arc::new(socket),
            buffer: Vec::new(),
            info: None,
            is_past_info: false,
            handshake_ends: Deadline::In(HANDSHAKE_TIMEOUT).started(),
        };
        let info = session.read_until(|session| session.info.take())?;
        session.buffer.clear();
        session.is_past_info = true;
        Ok((session, info))
    }

    /// Finishes the handshake, and gives the end the socket once the server has the subscriptions.
    pub fn log_in(&mut self, connect_line: &str, info: &ServerInfo) -> Result<()> {
        let mut state = self.shared.lock();
        state.pongs = 0;
        self.socket.queue([connect_line.as_bytes(), state.subscriptions.as_bytes(), PING], 0);
        drop(state);
        self.read_until(|session| (session.shared.lock().pongs > 0).then_some(()))?;

        let mut state = self.shared.lock();
        state.pings = state.pongs;
        state.max_payload = info.max_payload();
        state.server_id = info.server_id();
        state.absence = None;
        state.socket = Some(Arc::clone(&self.socket));
        self.shared.notify(state);
        Ok(())
    }

    fn read_until<T>(&mut self, found: fn(&mut Self) -> Option<T>) -> Result<T> {
        loop {
            if let Some(value) = found(self) {
                return Ok(value);
            }
            if self.handshake_ends.passed() {
                let cause = "the server did not finish its handshake";
                return Err(Error::new(ErrorKind::TimedOut, cause));
            }
            let left = self.handshake_ends.within(HANDSHAKE_TIMEOUT);
            self.exchange(true, left)?;
        }
    }

    /// Returns when the end has gone, and fails when the connection has.
    pub fn run(&mut self) -> Result<()> {
        let mut keep_alive = KeepAlive::new(Instant::now());
        loop {
            let mut state = self.shared.lock();
            if state.is_closed {
                return Ok(());
            }
            let is_reading = !state.handler.is_full();
            let now = Instant::now();
            if now >= keep_alive.due
                && let Some(line) = keep_alive.expire(now, is_reading, self.socket.undelivered())?
            {
                self.socket.queue([line], 0);
                state.pings += u64::from(line == PING);
            }
            drop(state);
            if self.exchange(is_reading, keep_alive.due.saturating_duration_since(now))? {
                keep_alive = KeepAlive::new(Instant::now());
            }
        }
    }

    /// Waits for the socket or for the end, and then reads and flushes once. True if it has read.
    fn exchange(&mut self, is_reading: bool, timeout: Duration) -> Result<bool> {
        let mut wanted = PollFlags::empty();
        wanted.set(PollFlags::IN, is_reading);
        wanted.set(PollFlags::OUT, self.socket.unsent() > 0);
        let wake_thread = &self.shared.wake_thread;
        let mut fds = [PollFd::new(&*self.socket, wanted), PollFd::new(wake_thread, PollFlags::IN)];
        poll(&mut fds, Some(timeout))?;
        let [events, woken] = fds.map(|fd| fd.revents());
        if !woken.is_empty() {
            wake_thread.take();
        }
        // A hang-up or an error is reported even unasked, and a read tells which it is.
        let has_read = !(events - PollFlags::OUT).is_empty() && self.read()?;
        if events.contains(PollFlags::OUT) {
            // A failed write counts only once all is read, since the server may have said why.
            let flushed = self.socket.flush();
            if !has_read {
                flushed?;
            }
            self.shared.notify(self.shared.lock());
        }
        Ok(has_read)
    }

    /// Reads once, and handles each whole notice. False if nothing had come.
    fn read(&mut self) -> Result<bool> {
        self.buffer.reserve(READ_SIZE);
        if !self.socket.read(&mut self.buffer)? {
            return Ok(false);
        }
        let shared = Arc::clone(&self.shared);
        let mut state = shared.lock();
        let mut out = Vec::new();
        let handled = self.handle_notices(&mut state, &mut out);
        self.socket.queue([&out], 0);
        shared.notify(state);
        self.buffer.drain(..handled?);
        if self.buffer.is_empty() {
            self.buffer.shrink_to(KEPT_BUFFER);
        }
        Ok(true)
    }

    /// Says how many bytes of the buffer it has used. What it appends to `out` is for the server.
    fn handle_notices(&mut self, state: &mut State<H>, out: &mut Vec<u8>) -> Result<usize> {
        let mut used = 0;
        loop {
            let parsed = parse_notice(&self.buffer[used..], LARGEST_MESSAGE)
                .map_err(|_| Error::new(ErrorKind::Corrupt, "the server does not speak NATS"))?;
            let Parsed::Whole(notice, len) = parsed else { return Ok(used) };
            used += len;
            match notice {
                Notice::Message { .. } | Notice::Ping | Notice::Pong if !self.is_past_info => {}
                Notice::Message { sid, message } => state.handler.on_message(sid, message, out),
                Notice::Ping => out.extend_from_slice(PONG),
                Notice::Pong => state.pongs += 1,
                Notice::Info(json) => {
                    for host in self.info.insert(ServerInfo::parse(json)).cluster() {
                        if !state.hosts.contains(&host) && state.hosts.len() < MOST_HOSTS {
                            state.hosts.push(host);
                        }
                    }
                }
                Notice::Error(text) => {
                    if let Some(error) = interpret_error(text)? {
                        state.pending_error = Some(error);
                    }
                }
                Notice::Ok => {}
            }
        }
    }
}
