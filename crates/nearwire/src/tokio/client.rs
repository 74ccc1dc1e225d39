//! A client that any number of tasks call at once.

use std::collections::HashMap;
use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::time::Instant;

use ::tokio::sync::oneshot;
use ::tokio::task::AbortHandle;
use nearwire_sys::fork::Origin;

use super::runtime::{open, shutting_down};
use super::sleeper::Sleeper;
use crate::address::Address;
use crate::error::{Result, check_not_forked};
use crate::message::Message;
use crate::message::loan::Loan;
use crate::message::parts;
use crate::service::client::Call;
use crate::transport::calls::Calling;
use crate::wait::absence::Absence;
use crate::wait::deadline::Deadline;

/// An async [`crate::Client`]. Its clones share one connection, on which their calls run at once.
#[derive(Clone)]
pub struct Client(Arc<Handle>);

struct Handle {
    state: Arc<Mutex<State>>,
    /// Held by the call that is starting, so that calls start one at a time, in the order they came.
    starter: ::tokio::sync::Mutex<Sleeper>,
    /// The task that hands out replies. It is not left to the calls, since a call that is no
    /// longer polled would then hold up the rest.
    dispatcher: AbortHandle,
    address: Address,
    origin: Origin,
}

/// Where the answer to each open call goes.
type Waiting = HashMap<Call, oneshot::Sender<Result<Message>>>;

#[derive(Default)]
struct State {
    /// `None` once the dispatcher has stopped.
    client: Option<crate::Client>,
    waiting: Waiting,
    dispatcher: Option<Waker>,
    /// Wakes the call that waits to start.
    starter: Option<Waker>,
    /// Since when there has been no server.
    absent_since: Option<Instant>,
}

fn transport(client: &mut crate::Client) -> &mut dyn Calling {
    &mut *client.0.inner.end.transport
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Client {
    /// Like [`crate::Client::open`].
    pub async fn open(address: impl AsRef<str>) -> Result<Self> {
        Self::new(open(address, crate::Client::open).await?)
    }

    /// Makes a client async. The replies to calls that it has in flight are discarded.
    ///
    /// # Panics
    ///
    /// Outside a runtime that has its I/O driver.
    pub fn new(client: crate::Client) -> Result<Self> {
        let starter = Sleeper::new()?.into();
        let sleeper = Sleeper::new()?;
        let address = client.address().clone();
        let state = Arc::new(Mutex::new(State { client: Some(client), ..State::default() }));
        let mut dispatcher = Dispatcher { state: Arc::clone(&state), sleeper };
        let dispatcher = ::tokio::spawn(poll_fn(move |cx| dispatcher.poll(cx))).abort_handle();
        Ok(Self(Arc::new(Handle { state, starter, dispatcher, address, origin: Origin::here() })))
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// Like [`crate::Client::call`]. Dropping the future [cancels](crate::Client::cancel) the call.
    pub async fn call(&self, request: &[u8]) -> Result<Message> {
        self.complete(|client| client.start_by("call", request, &mut Deadline::Now)).await
    }

    /// Like [`crate::Client::loan`].
    pub async fn loan(&self, len: usize) -> Result<Loan> {
        self.start(|client, _| client.loan_within(len, Some(Duration::ZERO))).await
    }

    /// Like [`crate::Client::call_loan`].
    pub async fn call_loan(&self, mut loan: Loan) -> Result<Message> {
        self.complete(|client| client.start_loan_by(&mut loan, Deadline::Now)).await
    }

    /// Like [`crate::Client::call_parts`].
    pub async fn call_parts(&self, parts: &[impl AsRef<[u8]>]) -> Result<Message> {
        let layout = parts::Layout::new(parts.iter().map(|part| part.as_ref().len()))?;
        // The copy is made here, where it holds up no other task's call.
        let loan = self.loan(layout.message_len()).await?;
        self.call_loan(parts::copy_to_loan(parts, |_| Ok(loan))?).await
    }

    /// Drops this clone. The connection closes with the last one.
    pub async fn close(self) -> Result<()> {
        Ok(())
    }

    /// Starts a call, and waits for its answer.
    async fn complete(
        &self,
        mut start: impl FnMut(&mut crate::Client) -> Result<Call>,
    ) -> Result<Message> {
        let started = self.start(|client, waiting| {
            let call = start(client)?;
            let (tx, rx) = oneshot::channel();
            waiting.insert(call, tx);
            Ok((call, rx))
        });
        let (call, answer) = started.await?;
        let mut open = OpenCall { handle: &self.0, call: Some(call) };
        let answer = answer.await;
        open.call = None;
        answer.unwrap_or_else(|_| Err(shutting_down()))
    }

    /// Repeats `attempt`, which must not wait, until there is a server and room.
    async fn start<T>(
        &self,
        mut attempt: impl FnMut(&mut crate::Client, &mut Waiting) -> Result<T>,
    ) -> Result<T> {
        let Handle { state, starter, address, origin, .. } = &*self.0;
        check_not_forked(*origin).map_err(|error| error.at(&address.redacted, "call"))?;
        let began = Instant::now();
        let mut sleeper = starter.lock().await;
        let start = |cx: &mut Context<'_>| {
            let state = &mut *lock(state);
            let client = state.client.as_mut().ok_or_else(shutting_down)?;
            let attempt = |client: &mut crate::Client| {
                let attempted = attempt(client, &mut state.waiting);
                let must_wait = attempted.as_ref().is_err_and(|error| error.is_wait());
                let Some(not_found) = must_wait.then(|| transport(client).absence()).flatten()
                else {
                    state.absent_since = None;
                    return attempted;
                };
                // The time that this call spent behind others counts too. Otherwise each call in the
                // queue would wait for a whole `?connect_timeout` of its own, one after another.
                let absent_since = *state.absent_since.get_or_insert_with(Instant::now);
                let waited = began.max(absent_since).elapsed();
                if Absence::after(waited, &address.options).is_too_long() {
                    return Err(not_found.at(&address.redacted, "call"));
                }
                attempted
            };
            let started = sleeper.poll(cx, client, attempt, |client| transport(client).arm_send());
            state.starter = started.is_pending().then(|| cx.waker().clone());
            // The attempt may have received answers, or used up the wake-up that the dispatcher awaits.
            wake(&mut state.dispatcher);
            started
        };
        poll_fn(start).await
    }
}

/// Cancels a call whose future is dropped before it has its answer.
struct OpenCall<'a> {
    handle: &'a Handle,
    call: Option<Call>,
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        // In a forked child the call is the parent's, and the lock may be held for ever.
        let Some(call) = self.call.filter(|_| self.handle.origin.is_here()) else { return };
        let state = &mut *lock(&self.handle.state);
        if let (Some(_), Some(client)) = (state.waiting.remove(&call), &mut state.client) {
            client.cancel(call);
            // If there was no room to tell a broker, the dispatcher does that when there is.
            wake(&mut state.dispatcher);
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.origin.is_here() {
            self.dispatcher.abort();
            lock(&self.state).client = None;
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(self.address()).finish()
    }
}

struct Dispatcher {
    state: Arc<Mutex<State>>,
    sleeper: Sleeper,
}

impl Dispatcher {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let state = &mut *lock(&self.state);
        let Some(client) = &mut state.client else { return Poll::Ready(()) };
        while let Poll::Ready(call) =
            self.sleeper.poll_take(cx, client, crate::Client::try_wait_any)
        {
            match call {
                Ok(call) => {
                    let answer = client.wait(call);
                    if let Some(waiter) = state.waiting.remove(&call) {
                        let _ = waiter.send(answer);
                    }
                }
                Err(error) => {
                    // Resources have run out. All who wait are told, and the next call tries again.
                    for (call, waiter) in state.waiting.drain() {
                        client.cancel(call);
                        let _ = waiter.send(Err(error.clone()));
                    }
                    wake(&mut state.starter);
                    break;
                }
            }
        }
        if transport(client).may_send() {
            wake(&mut state.starter);
        }
        state.dispatcher = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.client = None;
        state.waiting.clear();
        wake(&mut state.starter);
    }
}
