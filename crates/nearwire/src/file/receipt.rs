//! Which delivered messages are still in use. The head stays at the oldest of them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nearwire_wire::queue::{HEAD, WANTS_DATA, WANTS_ROOM};

use super::store::Store;
use crate::sys::fork::Origin;
use crate::sys::lease::Lease;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    InUse,
    Done,
    /// Dropped by a panic, and so to be delivered again.
    Abandoned,
}

#[derive(Debug)]
pub struct Ledger {
    pub store: Store,
    /// Whether any entry may be `Abandoned`.
    pub has_abandoned: AtomicBool,
    book: Mutex<Book>,
}

#[derive(Debug, Default)]
pub struct Book {
    /// The position of each record from the head on.
    entries: VecDeque<(u64, State)>,
    /// The position after the last of them.
    pub end: u64,
    /// The right to move the head, which the receiver gives up when it closes.
    pub lease: Option<Lease>,
}

impl Book {
    pub fn is_settled(&self) -> bool {
        self.entries.is_empty()
    }

    fn head(&self) -> u64 {
        self.entries.front().map_or(self.end, |&(position, _)| position)
    }

    fn set(&mut self, position: u64, state: State) {
        let index = self.entries.partition_point(|&(other, _)| other < position);
        match self.entries.get_mut(index) {
            Some(entry) => entry.1 = state,
            None => self.entries.push_back((position, state)),
        }
    }
}

impl Ledger {
    pub fn new(store: Store) -> Arc<Self> {
        Arc::new(Self { store, has_abandoned: AtomicBool::new(false), book: Mutex::default() })
    }

    pub fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The position of a record to deliver again.
    pub fn abandoned(&self) -> Option<u64> {
        let book = self.has_abandoned.load(Ordering::SeqCst).then(|| self.book())?;
        let found = book.entries.iter().find(|&&(_, state)| state == State::Abandoned);
        self.has_abandoned.store(found.is_some(), Ordering::SeqCst);
        found.map(|&(position, _)| position)
    }

    pub fn issue(self: &Arc<Self>, position: u64, end: u64) -> Receipt {
        let mut book = self.book();
        book.set(position, State::InUse);
        book.end = book.end.max(end);
        Receipt { ledger: Arc::clone(self), position, origin: Origin::here(), is_open: true.into() }
    }
}

/// Goes with a message. Dropping it releases the record.
#[derive(Debug)]
pub struct Receipt {
    ledger: Arc<Ledger>,
    position: u64,
    origin: Origin,
    is_open: AtomicBool,
}

impl Receipt {
    /// Leaves a record that nobody has seen to be delivered again.
    pub fn abandon(self) {
        self.settle(false);
    }

    pub fn ack(&self) -> crate::Result<()> {
        self.origin.check().map(|()| self.settle(true))
    }

    pub fn nack(&self) -> crate::Result<()> {
        self.origin.check().map(|()| self.settle(false))
    }

    pub fn deliveries(&self) -> u32 {
        1
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Relaxed)
    }

    fn settle(&self, is_done: bool) {
        if !self.origin.is_here() || !self.is_open.swap(false, Ordering::Relaxed) {
            return;
        }
        let (store, mut book) = (&self.ledger.store, self.ledger.book());
        if !is_done {
            book.set(self.position, State::Abandoned);
            self.ledger.has_abandoned.store(true, Ordering::SeqCst);
            return store.wake(WANTS_DATA);
        }
        let before = book.head();
        book.set(self.position, State::Done);
        while book.entries.front().is_some_and(|&(_, state)| state == State::Done) {
            book.entries.pop_front();
        }
        if book.head() == before {
            return;
        }
        // After its receiver has closed, a message still counts, unless another has taken over.
        let late = book.lease.is_none().then(|| Lease::take(&store.file, 0).ok().flatten());
        if late
            .as_ref()
            .is_none_or(|lease| lease.is_some() && store.position(HEAD).ok() == Some(before))
        {
            store.advance(HEAD, book.head(), WANTS_ROOM);
            // If this fails, the worst is a message delivered again after a power loss.
            let _ = store.sync_header();
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.settle(!std::thread::panicking());
    }
}
