//! A client that any number of tasks call at once.

use std::collections::HashMap;
use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use ::tokio::sync::oneshot;
use ::tokio::task::AbortHandle;
use nearwire_sys::fork::Origin;

use super::{Sleeper, opening, stopped};
use crate::address::Address;
use crate::error::{Error, Result, check_not_forked};
use crate::message::Message;
use crate::message::loan::Loan;
use crate::service::client::Call;
use crate::wait::deadline::Deadline;

/// An async [`crate::Client`]. Its clones share one connection, on which their calls run at once.
#[derive(Clone)]
pub struct Client(Arc<Handle>);

struct Handle {
    state: Arc<Mutex<State>>,
    /// Calls start one at a time, in the order in which they came.
    starter: ::tokio::sync::Mutex<Sleeper>,
    /// The task that hands out replies. It is not left to the calls, since a call that is no
    /// longer polled would then hold up the rest.
    dispatcher: AbortHandle,
    address: Address,
    origin: Origin,
}

struct State {
    /// `None` once the dispatcher has stopped.
    client: Option<crate::Client>,
    waiting: HashMap<Call, oneshot::Sender<Result<Message>>>,
    dispatcher: Option<Waker>,
    /// The call that waits to start.
    starter: Option<Waker>,
    /// Since when there has been no server.
    absent: Option<Instant>,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Client {
    /// Like [`crate::Client::open`].
    pub async fn open(address: impl AsRef<str>) -> Result<Self> {
        Self::new(opening(address, crate::Client::open).await?)
    }

    /// Makes a client async. The replies to calls that it has in flight are discarded.
    ///
    /// # Panics
    ///
    /// Outside a runtime that has its I/O driver.
    pub fn new(client: crate::Client) -> Result<Self> {
        let (starter, sleeper, address) =
            (Sleeper::new()?.into(), Sleeper::new()?, client.address().clone());
        let state = State {
            client: Some(client),
            waiting: HashMap::new(),
            dispatcher: None,
            starter: None,
            absent: None,
        };
        let state = Arc::new(Mutex::new(state));
        let mut dispatcher = Dispatcher { state: Arc::clone(&state), sleeper };
        let dispatcher = ::tokio::spawn(poll_fn(move |cx| dispatcher.poll(cx))).abort_handle();
        Ok(Self(Arc::new(Handle { state, starter, dispatcher, address, origin: Origin::here() })))
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// Like [`crate::Client::call`].
    pub async fn call(&self, request: &[u8]) -> Result<Message> {
        self.complete(|client| client.start_by("call", request, &mut Deadline::Now)).await
    }

    /// Like [`crate::Client::loan`].
    pub async fn loan(&self, len: usize) -> Result<Loan> {
        self.start(|client, _| client.loan_by(len, Deadline::Now)).await
    }

    /// Like [`crate::Client::call_loan`].
    pub async fn call_loan(&self, mut loan: Loan) -> Result<Message> {
        self.complete(|client| client.start_loan_by(&mut loan, Deadline::Now)).await
    }

    async fn complete(
        &self,
        mut start: impl FnMut(&mut crate::Client) -> Result<Call>,
    ) -> Result<Message> {
        let started = self.start(|client, waiting| {
            let (call, (tx, rx)) = (start(client)?, oneshot::channel());
            waiting.insert(call, tx);
            Ok(rx)
        });
        // A cancelled call keeps its place until it is answered, as it does at the server.
        started.await?.await.unwrap_or_else(|_| Err(stopped()))
    }

    async fn start<T>(
        &self,
        mut attempt: impl FnMut(
            &mut crate::Client,
            &mut HashMap<Call, oneshot::Sender<Result<Message>>>,
        ) -> Result<T>,
    ) -> Result<T> {
        let Handle { state, starter, address, origin, .. } = &*self.0;
        check_not_forked(*origin).map_err(|error| error.at(&address.redacted, "call"))?;
        let began = Instant::now();
        let mut sleeper = starter.lock().await;
        let start = |cx: &mut Context<'_>| {
            let state = &mut *lock(state);
            let client = state.client.as_mut().ok_or_else(stopped)?;
            let attempt = |client: &mut crate::Client| match attempt(client, &mut state.waiting) {
                Err(error)
                    if error.is_wait() && client.0.inner.end.transport.absence().is_some() =>
                {
                    // Calls that queue for a missing server wait side by side, not in a row.
                    let waited =
                        began.max(*state.absent.get_or_insert_with(Instant::now)).elapsed();
                    let absent = client
                        .0
                        .inner
                        .end
                        .transport
                        .absence()
                        .filter(|_| waited >= address.options.connect_timeout);
                    Err(absent.map_or(error, |absent| absent.at(&address.redacted, "call")))
                }
                attempted => {
                    state.absent = None;
                    attempted
                }
            };
            let started = sleeper.poll(cx, client, attempt, |client, sleep| {
                sleep(client.0.inner.end.transport.arm_send())
            });
            state.starter = started.is_pending().then(|| cx.waker().clone());
            // The attempt may have taken answers in, or left the client without its bell.
            state.dispatcher.take().into_iter().for_each(Waker::wake);
            started
        };
        poll_fn(start).await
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
                    let _ = state.waiting.remove(&call).map(|waiter| waiter.send(answer));
                }
                Err(error) => {
                    fail_all(client, &mut state.waiting, &error);
                    state.starter.take().into_iter().for_each(Waker::wake);
                    break;
                }
            }
        }
        if client.0.inner.end.transport.may_send() {
            state.starter.take().into_iter().for_each(Waker::wake);
        }
        state.dispatcher = Some(cx.waker().clone());
        Poll::Pending
    }
}

/// Reports a lack of resources to all who wait. The next call makes the dispatcher try again.
fn fail_all(
    client: &mut crate::Client,
    waiting: &mut HashMap<Call, oneshot::Sender<Result<Message>>>,
    error: &Error,
) {
    for (call, waiter) in waiting.drain() {
        client.cancel(call);
        let _ = waiter.send(Err(error.clone()));
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.client = None;
        state.waiting.clear();
        state.starter.take().into_iter().for_each(Waker::wake);
    }
}
