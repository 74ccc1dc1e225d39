//! A handle's side of its connection to NATS. The [pump](super::pump) has the other side.

use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nearwire_sys::event::EventFd;
use nearwire_sys::fork::Origin;
use nearwire_sys::signals;
use nearwire_wire::nats::Message;

use super::pump::Pump;
use crate::address::Address;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::remote::linger::linger;
use crate::transport::remote::servers::Place;
use crate::transport::remote::socket::Socket;
use crate::wait::deadline::Deadline;
use crate::wait::interrupt;
use crate::wait::wakeup::Wakeup;

/// A send waits while this much is unsent.
const MOST_UNSENT: usize = 1 << 20;

/// What a kind of handle does with messages. It runs on the pump's thread.
pub trait Role: Send + 'static {
    /// Whether a drop waits for the server to have what was sent.
    const LINGERS: bool = false;

    /// What it appends to `answers` is sent.
    fn take(&mut self, sid: &[u8], message: Message<'_>, answers: &mut Vec<u8>);

    /// Whether it has something for its handle.
    fn is_ready(&self) -> bool;

    /// Whether the socket should be left unread.
    fn is_full(&self) -> bool {
        false
    }

    fn connection_lost(&mut self) {}

    /// Whether its handle is told when no server has been found for `connect_timeout`.
    fn minds_absence(&self) -> bool {
        false
    }
}

pub struct State<R> {
    pub role: R,
    /// The SUB lines for each new connection.
    pub subscriptions: String,
    pub socket: Option<Arc<Socket>>,
    /// How many connections have been lost.
    pub losses: u64,
    pub lost_at: Instant,
    pub max_payload: usize,
    pub pings: u64,
    pub pongs: u64,
    /// For the handle's next call.
    pub trouble: Option<Error>,
    pub last_failure: Option<Error>,
    pub is_closed: bool,
    is_armed: bool,
    /// The ping whose answer confirms all that was sent on this connection.
    confirming_ping: u64,
    /// Whether a connection was lost before it had confirmed all.
    pub has_lost_unconfirmed: bool,
    /// Whether a close has waited for the server in vain.
    has_given_up: bool,
}

pub struct Shared<R> {
    pub address: Address,
    state: Mutex<State<R>>,
    changed: Condvar,
    /// For a handle that waits in another event loop.
    ready: EventFd,
    /// For the pump.
    pub nudge: EventFd,
}

pub type Guard<'a, R> = MutexGuard<'a, State<R>>;

pub struct Connection<R: Role> {
    pub shared: Arc<Shared<R>>,
    origin: Origin,
}

impl<R: Role> State<R> {
    /// Whether something was sent that the server has not confirmed.
    pub fn is_unsettled(&self) -> bool {
        self.pongs < self.confirming_ping
    }

    pub fn lose_connection(&mut self, failure: Option<Error>) {
        self.has_lost_unconfirmed |= self.is_unsettled();
        self.confirming_ping = 0;
        (self.socket, self.last_failure) = (None, failure);
        self.losses += 1;
        self.lost_at = Instant::now();
        self.role.connection_lost();
    }
}

impl<R: Role> Shared<R> {
    pub fn lock(&self) -> Guard<'_, R> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Wakes whoever waits for a change.
    pub fn announce(&self, mut state: Guard<'_, R>) {
        if (state.role.is_ready() || state.trouble.is_some()) && std::mem::take(&mut state.is_armed)
        {
            self.ready.set();
        }
        drop(state);
        self.changed.notify_all();
    }

    pub fn absence(&self, last_failure: Option<&Error>) -> Error {
        let waited = self.address.options.connect_timeout;
        let why = last_failure.map_or(String::new(), |error| format!(": {}", error.cause()));
        Error::new(ErrorKind::NotFound, format!("no NATS server answered within {waited:?}{why}"))
            .remedy("start one, or wait longer with ?connect_timeout=30s")
    }
}

impl<R: Role> Connection<R> {
    /// Returns once a server has the subscriptions.
    pub fn open(address: &Address, place: Place, subscriptions: String, role: R) -> Result<Self> {
        let state = State {
            role,
            subscriptions,
            socket: None,
            losses: 0,
            lost_at: Instant::now(),
            max_payload: 0,
            pings: 0,
            pongs: 0,
            trouble: None,
            last_failure: None,
            is_closed: false,
            is_armed: false,
            confirming_ping: 0,
            has_lost_unconfirmed: false,
            has_given_up: false,
        };
        let (state, changed) = (Mutex::new(state), Condvar::new());
        let shared = Arc::new(Shared {
            address: address.clone(),
            state,
            changed,
            ready: EventFd::new()?,
            nudge: EventFd::new()?,
        });
        let mut pump = Pump::new(Arc::clone(&shared), place)?;
        let session = pump.first()?;
        let thread = std::thread::Builder::new().name("nearwire-nats".into());
        // The program's own threads must get its signals.
        signals::blocked(|| thread.spawn(move || pump.run(session))).doing("start a thread")?;
        Ok(Self { shared, origin: Origin::here() })
    }

    /// Waits until `found` gives something. Trouble is reported when it has nothing.
    pub fn wait<T>(
        &self,
        deadline: &mut Deadline,
        mut found: impl FnMut(&mut State<R>) -> Option<T>,
    ) -> Result<T> {
        loop {
            // Asking the deadline may run the caller's code, which must not find the lock held.
            let left = interrupt::cap(deadline.left()).unwrap_or(Duration::MAX);
            let mut state = self.shared.lock();
            let was_full = state.role.is_full();
            if let Some(value) = found(&mut state) {
                if was_full && !state.role.is_full() {
                    self.shared.nudge.set();
                }
                return Ok(value);
            }
            if let Some(trouble) = state.trouble.take() {
                return Err(trouble);
            }
            if left.is_zero() {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            drop(self.shared.changed.wait_timeout(state, left.min(Duration::from_secs(86_400))));
        }
    }

    pub fn arm(&self) -> Option<Wakeup<'_>> {
        let mut state = self.shared.lock();
        self.shared.ready.take();
        state.is_armed = true;
        (!state.role.is_ready() && state.trouble.is_none())
            .then(|| Wakeup::on([self.shared.ready.as_fd()]))
    }

    pub fn absence(&self) -> Option<Error> {
        let state = self.shared.lock();
        state.socket.is_none().then(|| self.shared.absence(state.last_failure.as_ref()))
    }

    /// Queues a message, and says how many connections had been lost before the one that has it.
    /// It waits for room, and for a server until there has been none for `connect_timeout`.
    pub fn publish(&self, message: Message<'_>, deadline: &mut Deadline) -> Result<u64> {
        let mut head = Vec::with_capacity(128);
        message.write_head(None, &mut head);
        let patience = self.shared.address.options.connect_timeout;
        loop {
            let mut slice = Deadline::In(deadline.within(Duration::from_millis(50)));
            let sent = self.wait(&mut slice, |state| {
                let room = state.max_payload.saturating_sub(message.headers.len());
                if message.payload.len() > room {
                    let limit = Limit {
                        bytes: room,
                        remedy: "split it, or raise the server's max_payload",
                    };
                    return Some(Err(limit.error(message.payload.len() as u64)));
                }
                let has_room =
                    state.trouble.is_none() && state.socket.as_ref()?.unsent() < MOST_UNSENT;
                (has_room && self.write(state, [&head, message.payload, b"\r\n"]))
                    .then_some(Ok(state.losses))
            });
            match (sent, self.absence()) {
                (Err(error), _) if !error.is_wait() => return Err(error),
                (Ok(sent), _) => return sent,
                (_, Some(error)) if self.shared.lock().lost_at.elapsed() >= patience => {
                    return Err(error);
                }
                _ if deadline.passed() => return Err(deadline.no_room()),
                _ => {}
            }
        }
    }

    /// False if there is no connection, and nothing whole was sent.
    pub fn write(&self, state: &mut State<R>, parts: [&[u8]; 3]) -> bool {
        let Some(socket) = &state.socket else { return false };
        let was_behind = socket.unsent() > 0;
        let Ok(taken) = (if was_behind { Ok(0) } else { socket.offer(parts, 0) }) else {
            socket.shut_down();
            return false;
        };
        socket.queue(parts, taken);
        if !was_behind && socket.unsent() > 0 {
            self.shared.nudge.set();
        }
        state.confirming_ping = state.pings + 1;
        true
    }

    /// Asks the server to confirm all that was sent. The result is for [`confirm`](Self::confirm).
    pub fn ping(&self) -> (u64, u64) {
        let state = &mut *self.shared.lock();
        if !self.write(state, [b"PING\r\n", &[], &[]]) {
            return (state.losses, u64::MAX);
        }
        state.pings += 1;
        (state.losses, state.pings)
    }

    /// False if the connection was lost first.
    pub fn confirm(&self, (losses, ping): (u64, u64), deadline: &mut Deadline) -> Result<bool> {
        self.wait(deadline, |state| match state.losses == losses && state.socket.is_some() {
            true => (state.pongs >= ping && state.trouble.is_none()).then_some(true),
            false => Some(false),
        })
    }

    /// Waits until the server has all that was sent, for as long as it makes progress. False if
    /// there is no connection, or it is lost first.
    pub fn settle(&self) -> Result<bool> {
        let ping = self.ping();
        let state = self.shared.lock();
        let Some(socket) = state.socket.clone() else { return Ok(false) };
        if state.has_given_up {
            return Ok(false);
        }
        drop(state);
        let mut is_confirmed = false;
        let settled =
            linger(&socket, |deadline| self.confirm(ping, deadline).map(|it| is_confirmed = it))
                .map(|()| is_confirmed);
        self.shared.lock().has_given_up = settled.as_ref().is_err_and(Error::is_wait);
        settled
    }
}

impl<R: Role> Drop for Connection<R> {
    fn drop(&mut self) {
        // The thread did not come along, and may have been in the middle of a change.
        if !self.origin.is_here() {
            return;
        }
        if R::LINGERS && self.shared.lock().is_unsettled() {
            let _ = self.settle();
        }
        let mut state = self.shared.lock();
        state.is_closed = true;
        state.socket.take().inspect(|socket| socket.shut_down());
        self.shared.nudge.set();
    }
}
