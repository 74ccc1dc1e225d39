//! The channel to one idle worker, while the dispatcher has lent it to the program's threads.
//!
//! Each method is one step that runs no Python code. So no signal handler can come in the middle of
//! one, and the dispatcher can take the channel back between any two.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use nearwire::embed::Source;
use nearwire::parts::Kind;
use parking_lot::Mutex;
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::ends::receiving::Receiver;
use crate::ends::sending::Sender;
use crate::handle::timeout::AT_ONCE;
use crate::interpreter::buffer::{Order, Pinned};
use crate::interpreter::threads;
use crate::messages::message::Message;
use crate::messages::parts::{Packed, join};

/// A longer answer is left to the dispatcher, which keeps track of the memory that those take.
const LONGEST_ANSWER: usize = 1 << 20;

struct Lent {
    tx: Py<Sender>,
    rx: Py<Receiver>,
    /// The task that the worker has, and the list for its answer.
    call: Option<(Py<PyAny>, Py<PyList>)>,
}

#[pyclass(frozen, name = "_Shortcut", module = "nearwire._native")]
#[derive(Default)]
pub struct Shortcut {
    /// Only a thread without the GIL waits for this lock.
    lent: Mutex<Option<Lent>>,
    ticket: AtomicU64,
    is_free: AtomicBool,
}

#[pymethods]
impl Shortcut {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// The ticket of the next task.
    #[getter]
    fn ticket(&self) -> u64 {
        self.ticket.load(SeqCst)
    }

    /// Whether it is lent, and its worker has no task.
    #[getter]
    fn is_free(&self) -> bool {
        self.is_free.load(SeqCst)
    }

    fn lend(&self, py: Python<'_>, tx: Py<Sender>, rx: Py<Receiver>, ticket: u64) {
        self.ticket.store(ticket, SeqCst);
        let lent = Some(Lent { tx, rx, call: None });
        match self.lent.try_lock() {
            Some(mut slot) => *slot = lent,
            None => py.detach(|| *self.lent.lock() = lent),
        }
        self.is_free.store(true, SeqCst);
    }

    /// Ends the loan, and gives the task that has not been answered.
    fn take_back(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        let lent = match self.lent.try_lock() {
            Some(mut slot) => slot.take(),
            None => py.detach(|| self.lent.lock().take()),
        };
        self.is_free.store(false, SeqCst);
        Some(lent?.call?.0)
    }

    /// Sends a short message for `call`, if the worker is free and `ticket` is still the next.
    fn send(
        &self,
        call: Bound<'_, PyAny>,
        answers: Py<PyList>,
        ticket: u64,
        tag: u8,
        parts: [Bound<'_, PyAny>; 2],
    ) -> bool {
        let py = call.py();
        let [Ok(header), Ok(pickle)] = parts.map(|part| Pinned::new(&part, Order::C)) else {
            return false;
        };
        let no_loan = |_| Err(PyOverflowError::new_err(()));
        let Ok(Packed::Short(message)) = join(py, Kind::Bytes, &[header, pickle], no_loan) else {
            return false;
        };
        let Some(mut slot) = self.lent.try_lock() else { return false };
        let is_free = |lent: &&mut Lent| lent.call.is_none() && ticket == self.ticket();
        let Some(lent) = slot.as_mut().filter(is_free) else { return false };
        let send = |tx: &mut nearwire::Sender| tx.send_within(tag, message.as_bytes(), AT_ONCE);
        if !matches!(lent.tx.get().0.try_with_gil(send), Some(Ok(()))) {
            return false;
        }
        lent.call = Some((call.unbind(), answers));
        self.ticket.store(ticket + 1, SeqCst);
        self.is_free.store(false, SeqCst);
        true
    }

    /// Waits up to `seconds` for the answer to the task that was sent with this list. If that comes and
    /// has this tag, it is appended there, where an exception cannot lose it as it could a return value.
    fn receive(&self, tag: u8, seconds: f64, answers: &Bound<'_, PyList>) -> PyResult<()> {
        threads::allow_exit();
        let timeout = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        let take = |rx: &mut nearwire::Receiver| match rx.take(Some(timeout)) {
            Ok(message) if message.tag() == tag && message.len() < LONGEST_ANSWER => Some(message),
            other => {
                rx.put_back(other);
                None
            }
        };
        let address = answers.as_ptr().addr();
        let answered = answers.py().detach(|| {
            let mut slot = self.lent.try_lock()?;
            let lent = slot.as_mut()?;
            lent.call.as_ref().filter(|(_, answers)| answers.as_ptr().addr() == address)?;
            let message = lent.rx.get().0.try_with_gil(take)??;
            self.is_free.store(true, SeqCst);
            Some((message, lent.call.take()))
        });
        answered.map_or(Ok(()), |(message, _call)| answers.append(Message::from(message)))
    }
}
