//! The state that an end shares with the thread of its connection.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use nearwire_sys::event::EventFd;
use nearwire_wire::nats::Message;

use super::pings::Pings;
use super::protocol::{Refusal, ServerInfo};
use crate::address::Address;
use crate::error::{Error, Result};
use crate::transport::remote::servers::{Host, not_reached};
use crate::transport::remote::socket::Socket;
use crate::wait::absence::Absence;

/// The most bytes that a [`Handler`] queues for its end.
pub const MOST_QUEUED_BYTES: usize = 64 << 20;
/// The most messages that it queues, unless `?depth` says otherwise.
pub const MOST_QUEUED_MESSAGES: usize = 65_536;
/// The most servers of a cluster to remember.
const MOST_ANNOUNCED: usize = 256;

/// How far a [handover](super::handover) to another server has come.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Stage {
    /// The new server is given the subscriptions. Messages still come from the old one.
    Joining,
    /// Messages come from the new server, which may repeat some of the old one's.
    Switched,
    /// It is over, was given up, or has not begun.
    #[default]
    Settled,
}

/// What one kind of end does with incoming messages, and where they wait for it. The connection's
/// thread calls this with the state locked.
pub trait Handler: Default + Send + 'static {
    /// Whether dropping the connection waits for the server to confirm what was sent.
    const LINGERS: bool = false;
    /// Whether a waiting end is told once no server has been found for `?connect_timeout`.
    const REPORTS_ABSENCE: bool = false;
    /// Whether a send fails with an error that is pending. Otherwise that waits for a receive.
    const REPORTS_AT_SEND: bool = true;
    /// Whether what it sends should arrive in order, even across a handover.
    const KEEPS_ORDER: bool = false;
    /// Whether it answers requests, so that a handover waits while it [owes](Self::owes_answers) some.
    const ANSWERS: bool = false;

    /// Takes a message of the subscription `sid`. What it appends to `out` is sent to the server.
    fn on_message(&mut self, sid: &[u8], message: Message<'_>, out: &mut Vec<u8>);

    /// Gives the refusal back if the end's next call is to report it.
    fn on_refusal(&mut self, refusal: Refusal) -> Option<Refusal> {
        Some(refusal)
    }

    fn owes_answers(&self) -> bool {
        false
    }

    fn on_handover(&mut self, _: Stage) {}

    fn on_connection_lost(&mut self) {}

    /// Whether it has something for its end.
    fn is_ready(&self) -> bool;

    /// Whether the socket should be left unread until the end has taken something.
    fn is_full(&self) -> bool {
        false
    }
}

#[derive(Default)]
pub struct State<H> {
    pub handler: H,
    /// The SUB lines for each new connection. Their ids count up from 1.
    pub subscriptions: String,
    /// The servers that the cluster named last.
    pub announced: Vec<Host>,
    /// `None` while no connection has finished its handshake.
    pub socket: Option<Arc<Socket>>,
    pub max_payload: usize,
    pub server_id: Option<String>,
    /// Whether the server has said that it is shutting down.
    pub is_server_leaving: bool,
    pub handover: Stage,
    /// The number of the present or next connection, which is how many have been lost.
    pub generation: u64,
    /// While the connection is lost: since when, and why the last attempt failed.
    pub absence: Option<Absence>,
    pub last_failure: Option<Error>,
    pub pings: Pings,
    /// The number of the first ping after the last write, whether or not it has been sent.
    pub confirming_ping: u64,
    /// Whether a connection was lost before it had confirmed all.
    pub has_lost_unconfirmed: bool,
    /// An error that the end's next call reports.
    pub pending_error: Option<Error>,
    /// Why the server has ended a subscription, after which nothing would come on this connection.
    pub refused_subscription: Option<Error>,
    /// Whether the end waits for [`Shared::ready`].
    pub is_armed: bool,
    /// Whether a close has waited for the server in vain, so that a later one need not.
    pub has_given_up: bool,
    /// Whether the end has gone, so that the thread should finish.
    pub is_closed: bool,
}

impl<H: Handler> State<H> {
    /// Whether something was sent that the server has not confirmed.
    pub fn has_unconfirmed(&self) -> bool {
        self.pings.answered() < self.confirming_ping
    }

    pub fn follow(&mut self, info: &ServerInfo) {
        self.max_payload = info.max_payload().unwrap_or(self.max_payload);
        self.is_server_leaving |= info.is_leaving();
        // A server that names none is not set to, and so says nothing of who has left.
        let announced: Vec<_> = info.cluster().take(MOST_ANNOUNCED).collect();
        if !announced.is_empty() {
            self.announced = announced;
        }
    }

    pub fn refuse(&mut self, refusal: Refusal) {
        let Some(refusal) = self.handler.on_refusal(refusal) else { return };
        if refusal.is_subscription {
            self.refused_subscription = Some(refusal.error.clone());
        }
        self.pending_error = Some(refusal.error);
    }

    pub fn reach(&mut self, stage: Stage) {
        self.handover = stage;
        self.handler.on_handover(stage);
    }

    /// Whether a call that waits to receive would now return.
    pub fn is_ready(&self) -> bool {
        self.handler.is_ready() || self.pending_error.is_some()
    }
}

pub struct Shared<H> {
    pub address: Address,
    state: Mutex<State<H>>,
    /// Wakes an end that waits in a call.
    pub changed: Condvar,
    /// Wakes an end that waits in a wait set or an event loop.
    pub ready: EventFd,
    /// Wakes the thread: there is something to flush, there is room to read again, or the end has gone.
    pub wake_thread: EventFd,
}

impl<H: Handler> Shared<H> {
    pub fn new(address: &Address, state: State<H>) -> Result<Self> {
        Ok(Self {
            address: address.clone(),
            state: Mutex::new(state),
            changed: Condvar::new(),
            ready: EventFd::new()?,
            wake_thread: EventFd::new()?,
        })
    }

    pub fn lock(&self) -> MutexGuard<'_, State<H>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Unlocks the state after a change, and wakes the end.
    pub fn notify(&self, mut state: MutexGuard<'_, State<H>>) {
        if state.is_armed && state.is_ready() {
            state.is_armed = false;
            self.ready.set();
        }
        drop(state);
        self.changed.notify_all();
    }

    pub fn lose_connection(&self, failure: Error) {
        let mut state = self.lock();
        state.has_lost_unconfirmed |= state.has_unconfirmed();
        state.confirming_ping = 0;
        state.pings = Pings::default();
        if let Some(socket) = state.socket.take() {
            socket.shut_down();
        }
        state.reach(Stage::Settled);
        state.generation += 1;
        state.absence = Some(Absence::begin(&self.address.options));
        state.last_failure = Some(failure);
        state.handler.on_connection_lost();
        self.notify(state);
    }

    pub fn not_reached(&self, last_failure: Option<&Error>) -> Error {
        not_reached("NATS server", &self.address, last_failure)
            .remedy("start one, or wait longer with ?connect_timeout=30s")
    }
}
