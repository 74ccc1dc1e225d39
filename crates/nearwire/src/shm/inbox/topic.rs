//! The receives of a subscriber's inbox.

use std::collections::HashMap;
use std::time::Duration;

use super::Inbox;
use crate::deadline::Deadline;
use crate::message::Message;
use crate::shm::Door;
use crate::shm::inlet::Track;
use crate::shm::layout::{BACKLOG, DROPS, MESSAGES};
use crate::shm::topic::{Leftover, Tap};
use crate::sys::Tick;
use crate::{ErrorKind, Result};

impl Inbox<Tap> {
    /// The hot path: a message from a sole publisher, after a brief spin if `waits`.
    #[inline(always)]
    pub fn recv_short(&mut self, waits: bool) -> Option<Message> {
        let key = self.sole_sender()?;
        let (inlet, patience) = (self.inlets.get_mut(key)?, waits.then_some(&mut self.patience));
        if inlet.expects_large() {
            return self
                .board
                .counting(waits, || inlet.take_large(&self.options, patience, &mut self.slots));
        }
        let (vacancy, limit) = (self.slots.vacancy()?, self.options.max_message);
        self.board.counting(
            waits,
            #[inline(always)]
            || inlet.take_short(limit, patience, vacancy),
        )
    }

    /// Waits for a publisher that has something, and gives its key. The key means nothing if the
    /// wait ended for [news](Self::has_news).
    #[inline]
    pub fn next_ready(&mut self, deadline: &mut Deadline) -> Result<usize> {
        self.ready(deadline)
    }

    /// Gives a publisher one turn.
    #[inline]
    pub fn take(&mut self, key: usize) -> Result<Option<Message>> {
        let turn = self.step(key);
        let missed = self.inlets.get_mut(key).map_or(0, |inlet| inlet.tally_missed());
        self.board.add(DROPS, missed);
        self.outcome(turn?)
    }

    /// Once a tick, asks the kernel who has come and gone.
    pub fn look_around(&mut self) -> Result<()> {
        if self.swept == Tick::now() { Ok(()) } else { self.housekeep() }
    }

    /// Learns which publishers have gone, and admits some that wait. True if it admitted any.
    pub fn catch_up(&mut self) -> Result<bool> {
        let before = self.inlets.len();
        self.sweep_with(Some(Duration::ZERO), true)?;
        Ok(self.inlets.len() > before)
    }

    /// Whether a publisher waits that could not be admitted.
    pub fn is_starved(&self) -> bool {
        self.starved.is_some()
    }

    /// Takes all that the publishers that have gone have left, and lets go of them. True if
    /// there were any.
    pub fn drain_departed(&mut self, batch: &mut Vec<Leftover>) -> Result<bool> {
        let departed = self.inlets.iter().filter(|(_, inlet)| inlet.has_departed());
        let mut departed: Vec<_> =
            departed.map(|(key, inlet)| (inlet.last_active(), key)).collect();
        departed.sort_unstable();
        for &(time, key) in &departed {
            let Tap { terms, publisher, .. } = self.inlets[key].ring;
            // A peer that has hung up and still writes must not keep the subscriber here.
            for _ in 0..2 * self.inlets[key].ring.capacity() {
                let taken = self.take(key).transpose();
                if let Some(Err(error)) = &taken
                    && error.kind() == ErrorKind::Exhausted
                {
                    return Err(error.clone());
                }
                // A message counts when the program receives it.
                self.add_received(if let Some(Ok(_)) = taken { u64::MAX } else { 0 });
                batch.extend(taken.map(|outcome| Leftover { time, publisher, terms, outcome }));
                if !self.inlets.contains(key) {
                    break;
                }
            }
            if self.inlets.contains(key) {
                self.remove(key);
            }
        }
        Ok(!departed.is_empty())
    }

    /// Makes the next message of each of these publishers show its gap.
    pub fn show_gaps(&mut self, gaps: &HashMap<u64, u64>) {
        for (_, inlet) in &mut self.inlets {
            inlet.ring.show_gap(gaps.get(&inlet.ring.publisher).copied().unwrap_or(0));
        }
    }

    /// How many messages wait at the publishers that have sent since `time`.
    pub fn backlog_since(&self, time: u64) -> u64 {
        let newer = self.inlets.iter().filter(|(_, inlet)| inlet.last_active() > time);
        newer.fold(0, |sum, (_, inlet)| sum.saturating_add(inlet.ring.backlog()))
    }

    /// A publisher that has a message, and had connected before `time`.
    pub fn ready_from_before(&mut self, time: u64) -> Option<usize> {
        self.unpark_few();
        for _ in 0..self.active.len() {
            let key = self.scan()?;
            let inlet = &self.inlets[key];
            if inlet.ring.connected < time && inlet.ring.has_record() && !inlet.has_departed() {
                return Some(key);
            }
        }
        None
    }

    /// Counts as missed what was published before a publisher found this subscriber, if that
    /// publisher opened after `time`.
    pub fn count_skipped(&mut self, time: u64) {
        self.inlets.iter_mut().for_each(|(_, inlet)| inlet.ring.count_skipped(time));
    }

    pub fn note_clean_departure(&mut self) {
        self.departures.note(true);
    }

    pub fn door(&mut self) -> Option<&mut Door> {
        self.door.as_mut()
    }

    /// How many messages were lost, from all publishers together.
    pub fn missed(&self) -> u64 {
        self.board.get(DROPS)
    }

    pub fn add_missed(&self, count: u64) {
        self.board.add(DROPS, count);
    }

    pub fn add_received(&self, count: u64) {
        self.board.add(MESSAGES, count);
    }

    /// Shows onlookers how many messages wait outside the wheels.
    pub fn show_backlog(&self, count: usize) {
        self.board.set(BACKLOG, count);
    }
}
