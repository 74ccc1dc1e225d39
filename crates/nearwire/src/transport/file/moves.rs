//! Lets a sender's `drain` tell whether its jobs are done although compaction has moved them.
//!
//! A sender knows only the positions at which it wrote its jobs. The head passes such a position
//! when the job is done, but also when compaction has moved the job. So the receiver keeps two more
//! positions in the file, of which these are true at every instruction:
//!
//! - Every job that has moved lies before [`MOVED`], which never goes back.
//! - Every job that was sent between [`DONE_FROM`] and [`MOVED`] is done.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use nearwire_wire::queue::{DONE_FROM, MOVED};

use super::jobs::Jobs;
use super::store::Store;

/// The least distance between two positions.
const STEP: u64 = 8;

#[derive(Debug, Default)]
pub struct Moves {
    /// What the file has at [`MOVED`].
    end: u64,
    /// Every unfinished job before `end` has a lower id. It keeps the search for the youngest short.
    id_limit: u64,
    /// [`DONE_FROM`] and [`MOVED`] as earlier receivers left them.
    inherited: Range<u64>,
}

impl Moves {
    pub fn inherit(store: &Store, tail: u64) -> Self {
        let end = store.load_position(MOVED).filter(|&moved| moved <= tail).unwrap_or(0);
        let done_from = store.load_position(DONE_FROM).unwrap_or(end);
        Self { end, id_limit: end, inherited: done_from..end }
    }

    /// Raises [`MOVED`] to the end of `jobs`. It must be called before any of them moves.
    pub fn announce(&mut self, store: &Store, jobs: &Jobs) {
        // If an earlier receiver left `MOVED` beyond what this one has read, it already covers them.
        if jobs.end < self.end || jobs.oldest().is_none() {
            return;
        }
        (self.end, self.id_limit) = (jobs.end, jobs.end);
        self.update(store, jobs);
        store.store_position(MOVED, self.end);
    }

    /// Puts [`DONE_FROM`] just after the place where the youngest unfinished job before [`MOVED`]
    /// was sent.
    pub fn update(&mut self, store: &Store, jobs: &Jobs) {
        // An earlier receiver has moved jobs that this one has not read yet. They may have been
        // sent at any earlier position, so `DONE_FROM` cannot be lowered.
        if jobs.end < self.end {
            return;
        }
        let Some(youngest) = jobs.youngest_before(self.id_limit) else { return };
        self.id_limit = youngest.id + STEP;
        // If an earlier receiver has moved the job, its id is not where it was sent. All that is
        // known is that it was sent before that receiver's `DONE_FROM`.
        let mut done_from = self.id_limit;
        if youngest.id < self.inherited.end {
            done_from = done_from.min(self.inherited.start);
        }
        store.store_position(DONE_FROM, done_from);
        // Orders that store before the caller's `notify`. A sender that is about to sleep then
        // either sees the new position, or has set its flag in time to be woken.
        fence(Ordering::SeqCst);
    }

    /// Whether a job at `position` lies among those that may have moved.
    pub fn covers(&self, position: u64) -> bool {
        position < self.end
    }
}
