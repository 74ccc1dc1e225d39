//! A subscriber: receives from its live publishers in turn, and from each that has gone before any
//! that came after it.
//!
//! ```text
//! ShmSubscriber         chooses where the next message comes from
//! ├─ backlog            the messages of publishers that have gone, in order
//! └─ publishers         admits new publishers, and fills the backlog when one goes
//!    ├─ discovery       tells the publishers that this subscriber is there
//!    ├─ ring_reader     one publisher's ring
//!    └─ spool_reader    what publishers wrote to files while this subscriber had stopped
//! loss                  counts the messages that were lost
//! ```

mod backlog;
mod discovery;
mod loss;
mod publishers;
mod ring_reader;
mod spool_reader;

use self::backlog::Backlog;
use self::publishers::Publishers;
use crate::address::Address;
use crate::error::{ErrorKind, Result};
use crate::memory::layout::{BACKLOG, DROPS, MESSAGES};
use crate::message::Message;
use crate::transport::{Event, Incoming, Subscribing};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

pub struct ShmSubscriber {
    /// Whether the next message can come straight from a ring.
    is_direct: bool,
    /// Whether a live publisher is served next, in place of the backlog.
    is_live_turn: bool,
    publishers: Publishers,
    backlog: Backlog,
}

impl ShmSubscriber {
    /// Joins a topic. Whatever is published after this returns reaches the subscriber.
    pub fn open(address: &Address) -> Result<Self> {
        let publishers = Publishers::open(address)?;
        Ok(Self { is_direct: true, is_live_turn: false, publishers, backlog: Backlog::default() })
    }

    /// The hot path: a message from a sole publisher, after a brief spin if `waits`.
    #[inline(always)]
    pub fn recv_short(&mut self, waits: bool) -> Option<Message> {
        if self.is_direct { self.publishers.fan_in.recv_short(waits) } else { None }
    }

    /// Whether the backlog has something, or may have after an update.
    fn needs_backlog(&self) -> bool {
        self.publishers.fan_in.has_changed || self.backlog.has_outcome()
    }

    fn next_event(&mut self, deadline: &mut Deadline) -> Result<Event> {
        loop {
            if self.needs_backlog() {
                self.is_direct = false;
                self.update_backlog()?;
                if let Some(outcome) = self.take_with_backlog() {
                    return outcome.map(Event::Message);
                }
            }
            let publishers = &mut self.publishers;
            let key = publishers.fan_in.ready(deadline)?;
            // A publisher may have just gone whose messages come before this one's.
            if publishers.fan_in.has_changed {
                continue;
            }
            let Some(key) = key else {
                // Clean closes are reported last, when all that those publishers left has been
                // taken.
                if std::mem::take(&mut publishers.has_clean_departure) {
                    return Ok(Event::Closed);
                }
                return Ok(publishers.fan_in.report_no_senders());
            };
            if let Some(message) = publishers.fan_in.take_short(key, false) {
                return Ok(Event::Message(message));
            }
            if let Some(message) = publishers.take(key)? {
                return Ok(Event::Message(message));
            }
        }
    }

    fn update_backlog(&mut self) -> Result<()> {
        let Self { publishers, backlog, .. } = self;
        // Messages that may not be dropped hold the next publishers back, which bounds the backlog.
        if backlog.oldest().is_some_and(|oldest| oldest.policy.blocks()) {
            return publishers.keep_name();
        }
        publishers.fan_in.poll_once_a_tick()?;
        let updated =
            if publishers.fan_in.has_changed { publishers.update(backlog) } else { Ok(()) };
        let dropped = backlog.trim(|time| publishers.queued_since(time));
        publishers.fan_in.counters.add(DROPS, dropped);
        match updated {
            // Taking messages may free resources. If not, the error comes when the backlog is
            // empty.
            Err(error) if error.kind() == ErrorKind::Exhausted && backlog.has_outcome() => Ok(()),
            updated => updated,
        }
    }

    /// Takes from the backlog, or every second time, from a publisher that was already live beside
    /// the one that has gone. No order holds between those two, and the live one must not starve.
    fn take_with_backlog(&mut self) -> Option<Result<Message>> {
        self.is_live_turn = !self.is_live_turn;
        if self.is_live_turn
            && let Some(oldest) = self.backlog.oldest()
            && let Some(key) = self.publishers.ready_from_before(oldest.time)
            && let Some(outcome) = self.publishers.take(key).transpose()
        {
            return Some(outcome);
        }
        let outcome = self.backlog.take();
        if let Some(Ok(_)) = outcome {
            self.publishers.fan_in.counters.add(MESSAGES, 1);
        }
        let gaps = self.backlog.take_open_gaps();
        if !gaps.is_empty() {
            self.publishers.show_gaps(&gaps);
        }
        outcome
    }
}

impl Incoming for ShmSubscriber {
    fn next(&mut self, deadline: &mut Deadline) -> Result<Event> {
        let received = self.next_event(deadline);
        if !self.is_direct || self.publishers.fan_in.has_changed {
            self.publishers.fan_in.counters.set(BACKLOG, self.backlog.messages);
            self.is_direct = !self.needs_backlog();
        }
        received
    }

    fn senders(&self) -> usize {
        self.publishers.fan_in.rings.len()
    }

    fn may_fetch_unasked(&self) -> bool {
        true
    }

    fn close(&mut self) -> Result<()> {
        // A topic has no promise that anybody takes a message, so leaving some is no loss.
        let _ = self.publishers.fan_in.close();
        Ok(())
    }
}

impl Subscribing for ShmSubscriber {
    fn missed(&self) -> u64 {
        self.publishers.fan_in.counters.get(DROPS)
    }
}

impl Pollable for ShmSubscriber {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        if self.needs_backlog() { None } else { self.publishers.fan_in.arm() }
    }

    fn may_be_ready(&mut self) -> bool {
        self.needs_backlog() || self.publishers.fan_in.may_be_ready()
    }

    fn shares_cpu(&self) -> Option<bool> {
        self.publishers.fan_in.shares_cpu()
    }
}
