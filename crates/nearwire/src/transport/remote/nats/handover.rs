//! Moving off a server that is shutting down, without a moment in which no server has the subscriptions.
//!
//! 1. The new server gets the subscriptions, and its cluster gets time to learn of them. Its messages
//!    wait unread.
//! 2. The old server is told to end the subscriptions, and is read until it has confirmed all. What the
//!    end sends meanwhile waits in the new socket's buffer.
//! 3. The new server is read. A subscriber drops what it has had [twice](super::overlap).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use super::handshake::Joined;
use super::protocol::{PING, unsubscribe_lines};
use super::session::Session;
use super::shared::{Handler, Stage, State};
use crate::error::Result;
use crate::wait::deadline::Deadline;

/// How long a cluster has to learn of a subscription. NATS has no way to ask whether it has.
const INTEREST_SPREADS: Duration = Duration::from_millis(200);
/// The head start of a publisher's last messages through the old server.
const HEAD_START: Duration = Duration::from_millis(200);
/// How long a service has to answer the old server's requests through that server. With
/// `allow_responses`, no other connection may answer them.
const TIME_TO_ANSWER: Duration = Duration::from_secs(5);

/// Keeps `old` going while `find_another` looks for a server, and then moves there. It records a
/// connection that is lost first, and `find_another` must return soon after that.
pub fn leave<H: Handler>(
    mut old: Session<H>,
    find_another: impl FnOnce() -> Option<Joined> + Send,
) -> Option<Session<H>> {
    let shared = Arc::clone(&old.shared);
    let farewell = unsubscribe_lines(&shared.lock().subscriptions);
    let is_found = AtomicBool::new(false);
    let search = || {
        let joined = find_another()?;
        thread::sleep(INTEREST_SPREADS);
        is_found.store(true, Ordering::Release);
        shared.wake_thread.set();
        Some(joined)
    };
    let lose = |failure| shared.lose_connection(failure);
    let (is_alive, joined) = thread::scope(|scope| {
        // If no thread can be had, the end stays until its server closes the connection.
        let search =
            thread::Builder::new().name("nearwire-nats".into()).spawn_scoped(scope, search);
        let outcome = old.run_until(|_| is_found.load(Ordering::Acquire)).map_err(lose);
        (outcome.is_ok(), search.ok().and_then(|search| search.join().ok()).flatten())
    });
    if is_alive {
        switch(old, joined?, &farewell).map_err(lose).ok()
    } else {
        Session::begin(&shared, joined?).ok()
    }
}

fn switch<H: Handler>(mut old: Session<H>, joined: Joined, farewell: &str) -> Result<Session<H>> {
    let shared = Arc::clone(&old.shared);
    let socket = Arc::clone(&old.socket);
    let unsubscribe = |state: &mut State<H>| {
        socket.queue([farewell.as_bytes(), PING], 0);
        state.pings.count_ping()
    };
    if H::ANSWERS {
        let ping = unsubscribe(&mut shared.lock());
        let has_answered =
            |state: &State<H>| state.pings.answered() >= ping && !state.handler.owes_answers();
        old.run_within(Deadline::In(TIME_TO_ANSWER), has_answered)?;
    }
    let mut state = shared.lock();
    let last_ping = unsubscribe(&mut state);
    old.is_retired = true;
    // The end only adds to a send buffer that is not empty, and this one is not flushed until the new
    // session runs. So pongs are counted in the order of their pings, across both servers.
    let mut new = Session::adopt(&shared, &mut state, joined);
    new.socket.queue([PING], 0);
    new.settling_ping = Some(state.pings.count_ping());
    shared.notify(state);

    old.run_until(|state| state.pings.answered() >= last_ping)?;
    // Answers that the thread made to the last messages.
    let _ = old.socket.flush();
    if H::KEEPS_ORDER {
        thread::sleep(HEAD_START);
    }
    let mut state = shared.lock();
    state.reach(Stage::Switched);
    let handled = new.catch_up(&mut state);
    shared.notify(state);
    handled.map(|()| new)
}
