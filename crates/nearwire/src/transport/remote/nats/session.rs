//! One socket to one server, as the connection's thread uses it: it reads what the server sends, and
//! flushes what the end could not write at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nearwire_wire::nats::Notice;
use rustix::event::{PollFd, PollFlags};

use super::handshake::Joined;
use super::pings::KeepAlive;
use super::protocol::{PONG, ServerInfo, interpret_error, next_notice};
use super::shared::{Handler, Shared, Stage, State};
use crate::error::{Error, ErrorKind, Result};
use crate::transport::remote::socket::Socket;
use crate::wait::deadline::Deadline;
use crate::wait::poller::poll;

/// That of a server whose INFO does not say.
const USUAL_MAX_PAYLOAD: usize = 1 << 20;
const READ_SIZE: usize = 64 << 10;
/// A buffer that has grown past this shrinks when it is empty.
const KEPT_BUFFER: usize = 4 << 20;

pub struct Session<H> {
    pub shared: Arc<Shared<H>>,
    pub socket: Arc<Socket>,
    /// What has been read and not handled.
    buffer: Vec<u8>,
    keep_alive: KeepAlive,
    /// Whether the end has moved on to another server, and this one only has to finish.
    pub is_retired: bool,
    /// The number of the ping whose answer ends the handover to this server.
    pub settling_ping: Option<u64>,
}

impl<H: Handler> Session<H> {
    /// Gives a connection to an end that has none.
    pub fn begin(shared: &Arc<Shared<H>>, joined: Joined) -> Result<Self> {
        let mut state = shared.lock();
        let mut session = Self::adopt(shared, &mut state, joined);
        let handled = session.catch_up(&mut state);
        shared.notify(state);
        handled.inspect_err(|error| shared.lose_connection(error.clone()))?;
        Ok(session)
    }

    /// Gives the end the socket to write to. Nothing is read until [`catch_up`](Self::catch_up).
    pub fn adopt(shared: &Arc<Shared<H>>, state: &mut State<H>, joined: Joined) -> Self {
        let Joined { socket, info, max_payload, unread } = joined;
        let socket = Arc::new(socket);
        state.socket = Some(Arc::clone(&socket));
        state.server_id = info.server_id().map(Into::into);
        state.is_server_leaving = false;
        state.absence = None;
        state.refused_subscription = None;
        state.follow(&info);
        state.max_payload = max_payload.unwrap_or(USUAL_MAX_PAYLOAD);
        Self {
            shared: Arc::clone(shared),
            socket,
            buffer: unread,
            keep_alive: KeepAlive::new(Instant::now()),
            is_retired: false,
            settling_ping: None,
        }
    }

    /// Works until `is_done`, which is asked whenever the thread wakes. It fails when the connection
    /// has, or the end has gone.
    pub fn run_until(&mut self, is_done: impl Fn(&State<H>) -> bool) -> Result<()> {
        self.run_within(Deadline::Never, is_done)
    }

    /// Like [`run_until`](Self::run_until), but it also returns at the deadline.
    pub fn run_within(
        &mut self,
        mut deadline: Deadline,
        is_done: impl Fn(&State<H>) -> bool,
    ) -> Result<()> {
        loop {
            let mut state = self.shared.lock();
            if state.is_closed {
                return Err(Error::of(ErrorKind::Closed));
            }
            if is_done(&state) || deadline.passed() {
                return Ok(());
            }
            // A retired server has no subscriptions, so there is an end to what it sends.
            let is_reading = self.is_retired || !state.handler.is_full();
            let now = Instant::now();
            if now >= self.keep_alive.due {
                let undelivered = self.socket.undelivered();
                let line =
                    self.keep_alive.expire(now, is_reading, undelivered, &mut state.pings)?;
                self.socket.queue([line], 0);
            }
            drop(state);
            let timeout = deadline.within(self.keep_alive.due.saturating_duration_since(now));
            if self.exchange(is_reading, timeout)? {
                self.keep_alive = KeepAlive::new(Instant::now());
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
        let handled = self.catch_up(&mut state);
        shared.notify(state);
        handled.map(|()| true)
    }

    /// Handles each whole notice that has been read.
    pub fn catch_up(&mut self, state: &mut State<H>) -> Result<()> {
        let mut out = Vec::new();
        let mut used = 0;
        while let Some((notice, len)) = next_notice(&self.buffer[used..])? {
            used += len;
            match notice {
                Notice::Message { sid, message } => {
                    state.handler.on_message(sid, message, &mut out)
                }
                Notice::Ping => out.extend_from_slice(PONG),
                Notice::Pong => {
                    state.pings.count_pong();
                    if self.settling_ping.take_if(|ping| *ping <= state.pings.answered()).is_some()
                    {
                        state.reach(Stage::Settled);
                    }
                }
                Notice::Info(json) if !self.is_retired => state.follow(&ServerInfo::parse(json)),
                Notice::Error(text) => state.refuse(interpret_error(text)?),
                Notice::Info(_) | Notice::Ok => {}
            }
        }
        self.socket.queue([&out], 0);
        self.buffer.drain(..used);
        if self.buffer.is_empty() {
            self.buffer.shrink_to(KEPT_BUFFER);
        }
        Ok(())
    }
}

impl<H> Drop for Session<H> {
    fn drop(&mut self) {
        self.socket.shut_down();
    }
}
