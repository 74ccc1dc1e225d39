//! An end's side of its connection to NATS: it writes, and waits for what the thread reads.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nearwire_sys::fork::Origin;
use nearwire_wire::nats::Message;

use super::protocol::{PING, unsubscribe_lines};
use super::shared::{Handler, Shared, Stage, State};
use super::{dial, pieces};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::remote::servers::ServerList;
use crate::wait::deadline::Deadline;
use crate::wait::interrupt;
use crate::wait::wakeup::Wakeup;

/// A send waits while this much is unsent.
const MOST_UNSENT: usize = 1 << 20;
/// How often a send that waits checks whether there has been no server for too long.
const ABSENCE_CHECK: Duration = Duration::from_millis(50);
/// How long an end that is closing waits for a move to another server.
const LONGEST_HANDOVER: Duration = Duration::from_secs(6);
/// How long a send waits to learn whether the server permits its subject.
const LONGEST_CHECK: Duration = Duration::from_secs(1);

pub struct Connection<H: Handler> {
    pub shared: Arc<Shared<H>>,
    pub origin: Origin,
}

/// A ping that was sent: on which connection, and its number there.
#[derive(Clone, Copy)]
pub struct Ping {
    generation: u64,
    number: u64,
}

impl<H: Handler> Connection<H> {
    /// Returns once a server has the subscriptions, which are SUB lines.
    pub fn open(
        address: &Address,
        servers: ServerList,
        subscriptions: String,
        handler: H,
    ) -> Result<Self> {
        let state = State { handler, subscriptions, ..State::default() };
        let shared = Arc::new(Shared::new(address, state)?);
        dial::start(Arc::clone(&shared), servers)?;
        Ok(Self { shared, origin: Origin::here() })
    }

    /// Waits until `find` gives something. While it gives nothing, a pending error ends the wait.
    pub fn wait<T>(
        &self,
        deadline: &mut Deadline,
        mut find: impl FnMut(&mut State<H>) -> Option<T>,
    ) -> Result<T> {
        self.wait_past_errors(deadline, |state| {
            find(state).map(Ok).or_else(|| state.pending_error.take().map(Err))
        })?
    }

    /// Waits for something to `pop`. Once the subscription was refused, that would be in vain.
    pub fn receive<T>(&self, deadline: &mut Deadline, pop: fn(&mut H) -> Option<T>) -> Result<T> {
        self.wait_past_errors(deadline, |state| {
            if let Some(value) = pop(&mut state.handler) {
                return Some(Ok(value));
            }
            state.pending_error.take().or_else(|| state.refused_subscription.clone()).map(Err)
        })?
    }

    /// Waits until `find` gives something, and leaves a pending error for a later call.
    pub fn wait_past_errors<T>(
        &self,
        deadline: &mut Deadline,
        mut find: impl FnMut(&mut State<H>) -> Option<T>,
    ) -> Result<T> {
        const DAY: Duration = Duration::from_secs(86_400);
        loop {
            // Asking the deadline may run the program's code, so it comes before the lock.
            let left = interrupt::cap(deadline.left()).map_or(DAY, |left| left.min(DAY));
            let mut state = self.shared.lock();
            let was_full = state.handler.is_full();
            if let Some(value) = find(&mut state) {
                if was_full && !state.handler.is_full() {
                    self.shared.wake_thread.set();
                }
                return Ok(value);
            }
            if left.is_zero() {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            drop(self.shared.changed.wait_timeout(state, left));
        }
    }

    pub fn arm(&self) -> Option<Wakeup<'_>> {
        let mut state = self.shared.lock();
        self.shared.ready.take();
        state.is_armed = true;
        (!state.is_ready()).then(|| Wakeup::on([self.shared.ready.as_fd()]))
    }

    /// Like [`arm`](Self::arm), for an end that will call [`receive`](Self::receive).
    pub fn arm_to_receive(&self) -> Option<Wakeup<'_>> {
        self.arm().filter(|_| self.shared.lock().refused_subscription.is_none())
    }

    /// Queues a message, and gives the generation of the connection that has it. It waits for room,
    /// and for a server until there has been none for `?connect_timeout`.
    pub fn publish(&self, message: Message<'_>, deadline: &mut Deadline) -> Result<u64> {
        let mut head = Vec::with_capacity(128);
        message.write_head(None, &mut head);
        let write = |state: &mut State<H>| self.write(state, [&head, message.payload, b"\r\n"]);
        self.write_when_ready(message.headers.len(), message.payload.len(), deadline, write)
    }

    /// Like [`publish`](Self::publish), for a payload of any length. It waits only before the first
    /// piece, so a timeout never leaves a message half sent.
    pub fn publish_in_pieces(
        &self,
        tag: u8,
        message: Message<'_>,
        deadline: &mut Deadline,
    ) -> Result<u64> {
        let write = |state: &mut State<H>| {
            pieces::split(tag, message, state.max_payload)
                .all(|(head, bytes)| self.write(state, [&head, bytes, b"\r\n"]))
        };
        self.write_when_ready(message.headers.len(), pieces::SHORTEST, deadline, write)
    }

    /// Calls `write` once there is a server with room, until that succeeds. The server must allow
    /// headers and a payload of these lengths.
    fn write_when_ready(
        &self,
        headers_len: usize,
        payload_len: usize,
        deadline: &mut Deadline,
        write: impl Fn(&mut State<H>) -> bool,
    ) -> Result<u64> {
        let try_write = |state: &mut State<H>| {
            let bytes = state.max_payload.saturating_sub(headers_len);
            let remedy = "raise the server's max_payload, or on a topic add ?chunk";
            if let Err(error) = (Limit { bytes, remedy }).check(payload_len) {
                return Some(Err(error));
            }
            if let Some(error) = state.pending_error.take_if(|_| H::REPORTS_AT_SEND) {
                return Some(Err(error));
            }
            if state.socket.as_ref()?.unsent() >= MOST_UNSENT {
                return None;
            }
            write(state).then_some(Ok(state.generation))
        };
        loop {
            let mut step = Deadline::In(deadline.within(ABSENCE_CHECK));
            match self.wait_past_errors(&mut step, try_write) {
                Err(error) if error.is_wait() => {}
                sent => return sent?,
            }
            let state = self.shared.lock();
            if state.absence.is_some_and(|absence| absence.is_too_long()) {
                return Err(self.shared.not_reached(state.last_failure.as_ref()));
            }
            drop(state);
            if deadline.passed() {
                return Err(deadline.no_room());
            }
        }
    }

    /// Sends whole lines or messages without waiting. False if there is no connection, or it has just
    /// failed.
    pub fn write(&self, state: &mut State<H>, [head, body, end]: [&[u8]; 3]) -> bool {
        let len = head.len() + body.len() + end.len();
        let is_marked = state.pings.is_due_after(len);
        if !self.transmit(state, [head, body, end, if is_marked { PING } else { &[] }]) {
            return false;
        }
        state.pings.count_bytes(len);
        if is_marked {
            state.pings.count_ping();
        }
        true
    }

    /// Leaves what the socket does not take to the thread.
    fn transmit<const N: usize>(&self, state: &mut State<H>, parts: [&[u8]; N]) -> bool {
        let Some(socket) = &state.socket else { return false };
        if socket.unsent() > 0 {
            // The thread is already waiting for room, or for the end of a handover.
            socket.queue(parts, 0);
        } else if let Ok(written) = socket.write(parts, 0) {
            socket.queue(parts, written);
            if socket.unsent() > 0 {
                self.shared.wake_thread.set();
            }
        } else {
            socket.shut_down();
            return false;
        }
        state.confirming_ping = state.pings.sent() + 1;
        true
    }

    /// Ends all subscriptions. Their last messages come before the answer to the next ping.
    pub fn unsubscribe(&self) {
        let lines = unsubscribe_lines(&std::mem::take(&mut self.shared.lock().subscriptions));
        self.shared.wake_thread.set();
        // A server that is being joined has them too, and hears only what is sent after the switch.
        let has_switched = |state: &mut State<H>| (state.handover != Stage::Joining).then_some(());
        let _ = self.wait_past_errors(&mut Deadline::In(LONGEST_HANDOVER), has_switched);
        self.write(&mut self.shared.lock(), [lines.as_bytes(), &[], &[]]);
    }

    /// Asks the server to confirm all that was sent. `None` if there is no connection.
    pub fn ping(&self) -> Option<Ping> {
        let state = &mut *self.shared.lock();
        state.socket.as_ref()?;
        // If the write fails, the wait for the pong lasts until the thread has recorded the loss.
        // Otherwise the next flush would report that loss a second time.
        self.transmit(state, [PING]);
        Some(Ping { generation: state.generation, number: state.pings.count_ping() })
    }

    /// Waits for the answer to a ping. False if its connection was lost first.
    pub fn await_pong(&self, ping: Ping, deadline: &mut Deadline) -> Result<bool> {
        self.wait(deadline, |state| {
            if state.generation != ping.generation {
                return Some(false);
            }
            // An error that came before the pong is reported in its place.
            (state.pings.answered() >= ping.number && state.pending_error.is_none()).then_some(true)
        })
    }

    /// Fails if the server refuses what was just published to `subject`. NATS accepts a message in
    /// silence, so this takes a round trip. A refusal that comes too late is left for a later call.
    pub fn check_permission(&self, subject: &[u8], deadline: &mut Deadline) -> Result<()> {
        let mut deadline = Deadline::In(deadline.within(LONGEST_CHECK));
        let Some(ping) = (!deadline.passed()).then(|| self.ping()).flatten() else { return Ok(()) };
        let is_over = |state: &mut State<H>| {
            let is_lost = state.generation != ping.generation;
            (is_lost || state.pings.answered() >= ping.number).then_some(())
        };
        let _ = self.wait_past_errors(&mut deadline, is_over);
        let quoted = format!("\"{}\"", subject.escape_ascii());
        let is_its_own = |error: &mut Error| error.cause().contains(&quoted);
        self.shared.lock().pending_error.take_if(is_its_own).map_or(Ok(()), Err)
    }

    /// Waits until the server has confirmed all that was sent, for as long as it makes progress.
    /// False if there is no connection, or it is lost first.
    pub fn linger(&self) -> Result<bool> {
        let ping = self.ping();
        let state = self.shared.lock();
        let socket = state.socket.clone().filter(|_| !state.has_given_up);
        let allowance = state.pings.allowance();
        drop(state);
        let Some((ping, socket)) = ping.zip(socket) else { return Ok(false) };
        let mut is_confirmed = false;
        let unconfirmed = || self.shared.lock().pings.unconfirmed_before(ping.number);
        let lingered = socket.linger_longer(allowance, unconfirmed, |deadline| {
            is_confirmed = self.await_pong(ping, deadline)?;
            Ok(())
        });
        self.shared.lock().has_given_up = lingered.as_ref().is_err_and(Error::is_wait);
        lingered.map(|()| is_confirmed)
    }
}

impl<H: Handler> Drop for Connection<H> {
    fn drop(&mut self) {
        // A forked child lacks the thread, which may have held the lock at the fork.
        if !self.origin.is_here() {
            return;
        }
        if H::LINGERS && self.shared.lock().has_unconfirmed() {
            let _ = self.linger();
        }
        let mut state = self.shared.lock();
        state.is_closed = true;
        if let Some(socket) = state.socket.take() {
            socket.shut_down();
        }
        self.shared.wake_thread.set();
    }
}
