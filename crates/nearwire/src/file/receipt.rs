//! The part of a message that finishes its job, or leaves it in the queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::jobs::Job;
use super::ledger::Ledger;
use crate::Result;
use crate::sys::fork::Origin;

/// Dropping it is an [`ack`](Self::ack), and during a panic a [`nack`](Self::nack). Only the first
/// outcome counts.
#[derive(Debug)]
pub struct Receipt {
    ledger: Arc<Ledger>,
    id: u64,
    deliveries: u32,
    origin: Origin,
    is_open: AtomicBool,
}

impl Receipt {
    #[inline]
    pub(super) fn new(ledger: &Arc<Ledger>, job: &Job) -> Self {
        Self {
            ledger: Arc::clone(ledger),
            id: job.id,
            deliveries: job.deliveries,
            origin: Origin::here(),
            is_open: AtomicBool::new(true),
        }
    }

    pub fn ack(&self) -> Result<()> {
        self.settle(Ledger::ack)
    }

    pub fn nack(&self) -> Result<()> {
        self.settle(Ledger::nack)
    }

    /// Leaves a job that nobody has seen as if it had not been delivered.
    pub fn abandon(self) {
        let _ = self.settle(Ledger::put_back);
    }

    pub fn deliveries(&self) -> u32 {
        self.deliveries
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Relaxed)
    }

    fn settle(&self, outcome: fn(&Ledger, u64) -> Result<()>) -> Result<()> {
        self.origin.check()?;
        let is_first = self.is_open.swap(false, Ordering::Relaxed);
        if is_first { outcome(&self.ledger, self.id) } else { Ok(()) }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if !*self.is_open.get_mut() || !self.origin.is_here() {
            return;
        }
        // After a failure here, the worst is a job that is delivered again.
        let _ = match std::thread::panicking() {
            true => self.ledger.nack(self.id),
            false => self.ledger.ack(self.id),
        };
    }
}
