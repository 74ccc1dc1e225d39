//! Counting the messages that a subscriber loses.
//!
//! Each lost message shows in up to three places: in the total that `Subscriber::missed` gives, in
//! `Message::missed` of its publisher's next message, and unless the subscriber chose to drop, in
//! one `Lagged` error for each gap. The total is the `DROPS` word of the subscriber's counters.
//!
//! [`RingLoss`] counts what a publisher overwrote or revoked in a ring, and [`BacklogLoss`] what
//! the subscriber dropped from its own backlog. What a publisher dropped from a spool shows as a
//! jump in the numbers of its records, which the spool's reader turns into the same three.

use std::collections::{HashMap, HashSet};

use crate::error::Error;
use crate::message::Message;

/// The loss in the ring of one publisher.
#[derive(Debug, Default)]
pub struct RingLoss {
    /// The messages lost since the last that was delivered.
    gap: u64,
    /// How many of those no error has reported.
    unreported: u64,
    /// All that were lost, ever.
    total: u64,
    /// How many of those the subscriber's total does not include yet.
    uncounted: u64,
}

impl RingLoss {
    pub fn add(&mut self, count: u64) {
        self.unreported = self.unreported.saturating_add(count);
        self.add_reported(count);
    }

    /// Adds messages for which the caller gives an error of its own.
    pub fn add_reported(&mut self, count: u64) {
        self.uncounted = self.uncounted.saturating_add(count);
        self.add_counted(count);
    }

    /// Adds messages that were counted and reported elsewhere, so that the next message shows them.
    pub fn add_counted(&mut self, count: u64) {
        self.gap = self.gap.saturating_add(count);
        self.total = self.total.saturating_add(count);
    }

    #[inline(always)]
    pub fn has_gap(&self) -> bool {
        self.gap != 0
    }

    #[inline(always)]
    pub fn has_unreported(&self) -> bool {
        self.unreported != 0
    }

    pub fn report(&mut self) -> Error {
        Error::lagged(std::mem::take(&mut self.unreported))
    }

    /// Ends the gap at a message that is being delivered.
    pub fn end_gap(&mut self, message: &mut Message) {
        message.set_missed(self.gap);
        (self.gap, self.unreported) = (0, 0);
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// What to add to the subscriber's total.
    pub fn take_uncounted(&mut self) -> u64 {
        std::mem::take(&mut self.uncounted)
    }
}

/// The loss in the backlog, which holds the messages of publishers that have gone.
#[derive(Default)]
pub struct BacklogLoss {
    /// By publisher, the messages that were dropped since its last one was delivered.
    pub gaps: HashMap<u64, u64>,
    /// How many lost messages a `Lagged` has yet to report.
    unreported: u64,
}

impl BacklogLoss {
    /// Notes that a message was dropped. The gap before it joins the gap that it leaves.
    pub fn add_dropped(&mut self, publisher: u64, message: &Message) {
        let gap = self.gaps.entry(publisher).or_default();
        *gap = gap.saturating_add(message.missed() + 1);
    }

    pub fn add_unreported(&mut self, count: u64) {
        self.unreported = self.unreported.saturating_add(count);
    }

    pub fn has_unreported(&self) -> bool {
        self.unreported != 0
    }

    pub fn report(&mut self) -> Error {
        Error::lagged(std::mem::take(&mut self.unreported))
    }

    /// Ends a publisher's gap at a message that is being delivered.
    pub fn end_gap(&mut self, publisher: u64, message: &mut Message) {
        if let Some(gap) = self.gaps.remove(&publisher) {
            message.set_missed(message.missed().saturating_add(gap));
        }
    }

    /// Forgets the gaps of all publishers but these.
    pub fn keep_only(&mut self, publishers: HashSet<u64>) {
        self.gaps.retain(|publisher, _| publishers.contains(publisher));
    }
}
