//! Counting the messages that a subscriber loses.
//!
//! Each lost message shows in up to three places: in the total that `Subscriber::missed` gives, in
//! `Message::missed` of its publisher's next message, and unless the subscriber chose to drop, in
//! one `Lagged` error for each gap. The total is the `DROPS` word of the subscriber's counters.
//!
//! [`RingLoss`] counts the usual loss: what a publisher overwrote in a ring, or took back before the
//! subscriber had claimed it. Two rarer kinds are added to the same three places by their own files.
//! `backlog.rs` drops old messages of publishers that have gone. `spool_reader.rs` finds a jump in
//! the numbers of the messages that publishers left in files while the subscriber was stopped.

use crate::error::Error;
use crate::message::Message;

/// The loss in the ring of one publisher.
#[derive(Debug, Default)]
pub struct RingLoss {
    /// The messages lost since the last that was delivered.
    gap: u64,
    /// How many of those no error has reported.
    unreported: u64,
    /// All that were lost in this ring, ever.
    pub total: u64,
    /// How many of those have yet to be added to `Subscriber::missed`, which covers all rings.
    pub uncounted: u64,
}

impl RingLoss {
    pub fn add(&mut self, count: u64) {
        self.unreported = self.unreported.saturating_add(count);
        self.add_reported(count);
    }

    /// Adds messages for which the caller gives an error of its own.
    pub fn add_reported(&mut self, count: u64) {
        self.uncounted = self.uncounted.saturating_add(count);
        self.show_in_next_message(count);
    }

    /// Adds messages that were counted and reported elsewhere, so that the next message shows them.
    pub fn show_in_next_message(&mut self, count: u64) {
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
}
