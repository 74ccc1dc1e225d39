//! The part of a message that finishes its job, or leaves it in the queue.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nearwire_sys::fork::Origin;

use crate::error::{Result, check_not_forked};

/// A queue that keeps each job until it is told what became of it.
pub trait JobQueue: Debug + Send + Sync {
    /// The job is done, and leaves the queue.
    fn ack(&self, id: u64) -> Result<()>;

    /// The job has failed, and is delivered again after a pause.
    fn nack(&self, id: u64) -> Result<()>;

    /// The program never saw the job, so its delivery does not count.
    fn put_back(&self, id: u64) -> Result<()>;
}

/// Dropping it is an [`ack`](Self::ack), and during a panic a [`nack`](Self::nack). Only the first
/// outcome counts.
#[derive(Debug)]
pub struct Receipt {
    queue: Arc<dyn JobQueue>,
    id: u64,
    deliveries: u32,
    origin: Origin,
    is_open: AtomicBool,
}

impl Receipt {
    #[inline]
    pub fn new(queue: Arc<dyn JobQueue>, id: u64, deliveries: u32) -> Self {
        Self { queue, id, deliveries, origin: Origin::here(), is_open: AtomicBool::new(true) }
    }

    pub fn ack(&self) -> Result<()> {
        self.settle(|queue| queue.ack(self.id))
    }

    pub fn nack(&self) -> Result<()> {
        self.settle(|queue| queue.nack(self.id))
    }

    /// Leaves a job that nobody has seen as if it had not been delivered.
    pub fn put_back(self) {
        let _ = self.settle(|queue| queue.put_back(self.id));
    }

    pub fn deliveries(&self) -> u32 {
        self.deliveries
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Relaxed)
    }

    /// Tells the queue the job's outcome, unless it has been told one.
    fn settle(&self, outcome: impl FnOnce(&dyn JobQueue) -> Result<()>) -> Result<()> {
        check_not_forked(self.origin)?;
        let is_first = self.is_open.swap(false, Ordering::Relaxed);
        if is_first { outcome(&*self.queue) } else { Ok(()) }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if !*self.is_open.get_mut() || !self.origin.is_here() {
            return;
        }
        // After a failure here, the worst is a job that is delivered again.
        let _ = if std::thread::panicking() {
            self.queue.nack(self.id)
        } else {
            self.queue.ack(self.id)
        };
    }
}
