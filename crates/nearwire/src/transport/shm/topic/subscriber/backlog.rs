//! What a subscriber has yet to receive from publishers that have gone, oldest first.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::address::options::DEEPEST;
use crate::error::{Error, Result};
use crate::message::Message;
use crate::transport::shm::topic::queue_policy::{Overflow, QueuePolicy};

/// The outcome of one future receive.
pub struct Pending {
    /// When its publisher was last sending, on the monotonic clock.
    pub time: u64,
    /// The key of its publisher's name.
    pub publisher: u64,
    pub policy: QueuePolicy,
    pub outcome: Result<Message>,
}

#[derive(Default)]
pub struct Backlog {
    queue: VecDeque<Pending>,
    /// The count and the bytes of the messages in the queue.
    pub messages: usize,
    bytes: usize,
    /// By publisher, the messages that were dropped since its last one was delivered.
    gaps: HashMap<u64, u64>,
    /// How many lost messages a `Lagged` has yet to report.
    unreported: u64,
    /// The latest error among the entries that were dropped, such as a publisher's death.
    fault: Option<Error>,
}

impl Backlog {
    /// Whether a receive has to come here first.
    pub fn has_outcome(&self) -> bool {
        !self.queue.is_empty() || self.unreported > 0 || self.fault.is_some()
    }

    /// Once the queue is empty: the gaps that no message here has followed, by publisher. One that
    /// moved from a spool to a ring may still have a message to show its gap on.
    pub fn take_open_gaps(&mut self) -> HashMap<u64, u64> {
        if self.queue.is_empty() { std::mem::take(&mut self.gaps) } else { HashMap::new() }
    }

    pub fn oldest(&self) -> Option<&Pending> {
        self.queue.front()
    }

    pub fn extend(&mut self, mut batch: Vec<Pending>) {
        batch.sort_by_key(|pending| pending.time);
        for message in batch.iter().filter_map(|pending| pending.outcome.as_ref().ok()) {
            self.messages += 1;
            self.bytes += message.len();
        }
        self.queue.extend(batch);
    }

    /// Drops the oldest until the rest keep to their policies, and gives how many messages that
    /// was. `newer` counts the messages that wait at live publishers which have sent since a time.
    pub fn trim(&mut self, newer: impl Fn(u64) -> u64) -> u64 {
        let mut dropped = 0;
        while let Some(&Pending { time, policy, publisher, .. }) = self.queue.front() {
            let is_over_limits =
                self.queue.len() > DEEPEST || (self.messages > 1 && self.bytes > 2 * policy.bytes);
            // A `depth` that the program chose covers a publisher and its successors together.
            let is_outdated = policy.overflow == Overflow::Drop
                && self.messages > 0
                && newer(time).saturating_add(self.messages as u64) > policy.depth as u64;
            if policy.blocks() || !(is_over_limits || is_outdated) {
                break;
            }
            match self.pop_front() {
                Some(Ok(message)) => {
                    dropped += 1;
                    // The gap before the message joins the gap that it leaves.
                    let gap = self.gaps.entry(publisher).or_default();
                    *gap = gap.saturating_add(message.missed() + 1);
                    self.unreported = self.unreported.saturating_add(policy.reports_gaps().into());
                }
                Some(Err(error)) => match error.missed() {
                    Some(missed) => self.unreported = self.unreported.saturating_add(missed),
                    None => self.fault = Some(error),
                },
                None => {}
            }
        }
        if self.gaps.len() > DEEPEST {
            let queued: HashSet<_> = self.queue.iter().map(|pending| pending.publisher).collect();
            self.gaps.retain(|publisher, _| queued.contains(publisher));
        }
        dropped
    }

    /// The outcome of the next receive, if it is here.
    pub fn take(&mut self) -> Option<Result<Message>> {
        if let Some(fault) = self.fault.take() {
            return Some(Err(fault));
        }
        // Gaps with no message between them are one gap.
        while let Some(Pending { outcome: Err(error), .. }) = self.queue.front()
            && let Some(missed) = error.missed()
        {
            self.unreported = self.unreported.saturating_add(missed);
            self.queue.pop_front();
        }
        if self.unreported > 0 {
            return Some(Err(Error::lagged(std::mem::take(&mut self.unreported))));
        }
        let publisher = self.oldest()?.publisher;
        let mut outcome = self.pop_front()?;
        if let Ok(message) = &mut outcome
            && let Some(gap) = self.gaps.remove(&publisher)
        {
            message.set_missed(message.missed().saturating_add(gap));
        }
        Some(outcome)
    }

    fn pop_front(&mut self) -> Option<Result<Message>> {
        let outcome = self.queue.pop_front()?.outcome;
        if let Ok(message) = &outcome {
            self.messages -= 1;
            self.bytes -= message.len();
        }
        Some(outcome)
    }
}
