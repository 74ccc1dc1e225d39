//! The receives of a subscriber's fan_in.

use std::collections::HashMap;
use std::time::Duration;

use nearwire_sys::clock::Tick;

use super::{Leftover, Tap};
use crate::error::{ErrorKind, Result};
use crate::memory::layout::{BACKLOG, DROPS, MESSAGES};
use crate::message::Message;
use crate::transport::Event;
use crate::transport::shm::connection::listener::Listener;
use crate::transport::shm::fan_in::FanIn;
use crate::transport::shm::fan_in::ring_receiver::Track;

impl FanIn<Tap> {
    /// The hot path: a message from a sole publisher, after a brief spin if `waits`.
    #[inline(always)]
    pub fn recv_short(&mut self, waits: bool) -> Option<Message> {
        let key = self.sole_sender()?;
        let (receiver, wait_policy) =
            (self.receivers.get_mut(key)?, waits.then_some(&mut self.wait_policy));
        if receiver.expects_large() {
            return self.board.counting(waits, || {
                receiver.take_large(&self.options, wait_policy, &mut self.slots)
            });
        }
        let (free_slot, limit) = (self.slots.free_slot()?, self.options.max_message);
        self.board.counting(
            waits,
            #[inline(always)]
            || receiver.take_short(limit, wait_policy, free_slot),
        )
    }

    /// Gives a publisher one turn.
    #[inline]
    pub fn take(&mut self, key: usize) -> Result<Option<Message>> {
        let turn = self.step(key);
        let missed = self.receivers.get_mut(key).map_or(0, |receiver| receiver.tally_missed());
        self.board.add(DROPS, missed);
        match turn? {
            Event::Message(message) => Ok(Some(message)),
            Event::Failed(error) => Err(error),
            event => {
                self.owes_closed |= matches!(event, Event::Closed);
                Ok(None)
            }
        }
    }

    /// Once a tick, asks the kernel who has come and gone.
    pub fn look_around(&mut self) -> Result<()> {
        if self.swept == Tick::now() { Ok(()) } else { self.housekeep() }
    }

    /// Learns which publishers have gone, and admits some that wait. True if it admitted any.
    pub fn catch_up(&mut self) -> Result<bool> {
        let before = self.receivers.len();
        self.sweep_with(Some(Duration::ZERO), true)?;
        Ok(self.receivers.len() > before)
    }

    /// Whether a publisher waits that could not be admitted.
    pub fn is_starved(&self) -> bool {
        self.starved.is_some()
    }

    /// Takes all that the publishers that have gone have left, and lets go of them. True if
    /// there were any.
    pub fn drain_departed(&mut self, batch: &mut Vec<Leftover>) -> Result<bool> {
        let departed = self.receivers.iter().filter(|(_, receiver)| receiver.has_departed());
        let mut departed: Vec<_> =
            departed.map(|(key, receiver)| (receiver.last_active(), key)).collect();
        departed.sort_unstable();
        for &(time, key) in &departed {
            let Tap { terms, publisher, .. } = self.receivers[key].ring;
            // A peer that has hung up and still writes must not keep the subscriber here.
            for _ in 0..2 * self.receivers[key].ring.capacity() {
                let taken = self.take(key).transpose();
                if let Some(Err(error)) = &taken
                    && error.kind() == ErrorKind::Exhausted
                {
                    return Err(error.clone());
                }
                // A message counts when the program receives it.
                self.add_received(if let Some(Ok(_)) = taken { u64::MAX } else { 0 });
                batch.extend(taken.map(|outcome| Leftover { time, publisher, terms, outcome }));
                if !self.receivers.contains(key) {
                    break;
                }
            }
            if self.receivers.contains(key) {
                self.remove(key);
            }
        }
        Ok(!departed.is_empty())
    }

    /// Makes the next message of each of these publishers show its gap.
    pub fn show_gaps(&mut self, gaps: &HashMap<u64, u64>) {
        for (_, receiver) in &mut self.receivers {
            receiver.ring.show_gap(gaps.get(&receiver.ring.publisher).copied().unwrap_or(0));
        }
    }

    /// How many messages wait at the publishers that have sent since `time`.
    pub fn backlog_since(&self, time: u64) -> u64 {
        let newer = self.receivers.iter().filter(|(_, receiver)| receiver.last_active() > time);
        newer.fold(0, |sum, (_, receiver)| sum.saturating_add(receiver.ring.backlog()))
    }

    /// A publisher that has a message, and had connected before `time`.
    pub fn ready_from_before(&mut self, time: u64) -> Option<usize> {
        self.unpark_few();
        for _ in 0..self.active.len() {
            let key = self.scan()?;
            let receiver = &self.receivers[key];
            if receiver.ring.connected < time
                && receiver.ring.has_record()
                && !receiver.has_departed()
            {
                return Some(key);
            }
        }
        None
    }

    /// Counts as missed what was published before a publisher found this subscriber, if that
    /// publisher opened after `time`.
    pub fn count_skipped(&mut self, time: u64) {
        self.receivers.iter_mut().for_each(|(_, receiver)| receiver.ring.count_skipped(time));
    }

    pub fn note_clean_departure(&mut self) {
        self.has_lost_sender = true;
        self.owes_closed = true;
    }

    pub fn listener(&mut self) -> Option<&mut Listener> {
        self.listener.as_mut()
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
