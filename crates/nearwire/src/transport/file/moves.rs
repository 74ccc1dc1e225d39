//! Tells draining senders about jobs that have moved, which they know only by their first positions.
//!
//! Two marks in the file say this, at every instruction:
//!
//! - A job that has moved lies before [`MOVED`], which never goes back.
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
    /// The two marks as earlier receivers left them.
    inherited: Range<u64>,
}

impl Moves {
    pub fn inherit(store: &Store, tail: u64) -> Self {
        let end = store.mark(MOVED).filter(|&moved| moved <= tail).unwrap_or(0);
        let done_from = store.mark(DONE_FROM).unwrap_or(end);
        Self { end, id_limit: end, inherited: done_from..end }
    }

    /// Must come before any of `jobs` moves.
    pub fn announce(&mut self, store: &Store, jobs: &Jobs) {
        // If an earlier receiver has moved jobs further than this one has read, its marks hold.
        if jobs.end() < self.end || jobs.oldest().is_none() {
            return;
        }
        (self.end, self.id_limit) = (jobs.end(), jobs.end());
        self.update(store, jobs);
        store.set_mark(MOVED, self.end);
    }

    /// Puts [`DONE_FROM`] just after the place where the youngest unfinished job before [`MOVED`]
    /// was sent.
    pub fn update(&mut self, store: &Store, jobs: &Jobs) {
        // A job that has not been read yet may have been sent at any earlier position.
        if jobs.end() < self.end {
            return;
        }
        let Some(youngest) = jobs.youngest_before(self.id_limit) else { return };
        self.id_limit = youngest.id + STEP;
        // The id of a job that an earlier receiver has moved is later than where it was sent.
        let done_from = match youngest.id < self.inherited.end {
            true => self.id_limit.min(self.inherited.start),
            false => self.id_limit,
        };
        store.set_mark(DONE_FROM, done_from);
        // A sender that is about to sleep must see this, or else be seen by the next `notify`.
        fence(Ordering::SeqCst);
    }

    /// Whether a job at `position` lies among those that may have moved.
    pub fn covers(&self, position: u64) -> bool {
        position < self.end
    }
}
