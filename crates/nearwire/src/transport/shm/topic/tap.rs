//! A subscriber's end of one publisher's wheel.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::broadcast_ring::{Reader, Words};
use super::terms::Terms;
use crate::address::options::Options;
use crate::error::{Error, Result};
use crate::memory::backing;
use crate::memory::layout::{
    CLOSED, DROPS, FIRST_LINE, LONGEST_SMALL, RECEIVER, SENDER, Stamp, form, greeting, packet,
};
use crate::memory::region::{Access, Region, Shared};
use crate::message::Message;
use crate::message::limit::Limit;
use crate::message::slots::{FreeSlot, Slots};
use crate::transport::Event;
use crate::transport::shm::connection::control::{Packet, Watcher};
use crate::transport::shm::connection::link::share_cpu;
use crate::transport::shm::fan_in::ring_receiver::{RingReceiver, Track};
use crate::transport::shm::names::statistics::Label;
use crate::transport::shm::pool::mapped::MappedPool;
use crate::transport::shm::ring::buffer::Corrupt;
use crate::wait::spin::WaitPolicy;

#[derive(Debug)]
pub struct Tap {
    wheel: Reader<Region>,
    /// The messages lost since the last that was delivered.
    gap: u64,
    /// How many of those an error has reported.
    told: u64,
    /// The message that follows the gap, once `Lagged` has been given in its place.
    after_gap: Option<Message>,
    /// Those lost before that.
    missed: u64,
    /// How many of both the subscriber's own count includes.
    tallied: u64,
    /// Whether the last message was a large one, as the next then probably is. It is set while
    /// one is `claimed`.
    large: bool,
    /// A large message that is this side's, but could not be copied yet.
    claimed: Option<(u8, [usize; 4])>,
    pub terms: Terms,
    /// The key of the publisher's name.
    pub publisher: u64,
    /// From the publisher's [`greeting`].
    pub connected: u64,
    opened: u64,
    skipped: u64,
}

impl Tap {
    /// How many messages the wheel can hold.
    pub fn capacity(&self) -> u64 {
        self.wheel.slots()
    }

    pub fn backlog(&self) -> u64 {
        self.wheel.written().saturating_sub(self.wheel.position())
    }

    /// Counts the messages from before the wheel as missed, if the publisher opened after `time`.
    pub fn count_skipped(&mut self, time: u64) {
        let skipped = std::mem::take(&mut self.skipped);
        if self.opened > time {
            self.gap += skipped;
        }
    }

    /// Makes the next message show a gap that has been counted and reported elsewhere.
    pub fn show_gap(&mut self, missed: u64) {
        self.gap += missed;
        self.told += missed;
        self.tallied += missed;
    }

    /// The messages that `Lagged` has yet to report.
    #[inline(always)]
    fn untold(&self) -> u64 {
        if self.gap != 0 && self.terms.reports_gaps() { self.gap - self.told } else { 0 }
    }
}

impl Track for Tap {
    const PEER: &str = "publisher";
    const MOST_HELD: usize = 256 << 20;
    const ORDERS_WRITERS: bool = true;

    fn new(region: Region, options: &Options) -> Self {
        let word = |at| region.view().load(at, Relaxed);
        let terms = Terms::chosen(options).unwrap_or_else(|| Terms::decode(word(greeting::TERMS)));
        Self {
            gap: 0,
            told: 0,
            after_gap: None,
            missed: 0,
            tallied: 0,
            large: false,
            claimed: None,
            terms,
            publisher: Label::on(&region).map_or(0, |label| label.publisher),
            connected: word(greeting::CONNECTED),
            opened: word(greeting::OPENED),
            skipped: word(greeting::SKIPPED).min(1 << 52),
            wheel: Reader::new(region, if terms.blocks() { usize::MAX } else { terms.depth }),
        }
    }

    #[inline(always)]
    fn has_record(&self) -> bool {
        self.wheel.look().is_some()
            || self.claimed.is_some()
            || self.after_gap.is_some()
            || self.untold() > 0
    }

    fn position(&self) -> u64 {
        self.wheel.position()
    }

    fn audit(&self) -> Result<(), Corrupt> {
        self.wheel.audit()
    }

    fn is_at_end(&self) -> bool {
        self.wheel.is_at_end()
    }

    fn take(
        receiver: &mut RingReceiver<Self>,
        options: &Options,
        slots: &mut Slots,
        watcher: Watcher<'_>,
    ) -> Result<Option<Event>> {
        if !receiver.ring.has_record() {
            return Ok(None);
        }
        let mut message = receiver.ring.after_gap.take();
        if message.is_none() && receiver.ring.claimed.is_none() {
            message = receiver.take_line(options, slots, watcher)?;
        }
        let tap = &mut receiver.ring;
        if let Some((tag, place)) = tap.claimed {
            message = Some(receiver.pool.message(tag, place, options, slots)?);
            tap.claimed = None;
        }
        // The gap ends at a message, or for now, at the last thing that was published.
        if tap.untold() > 0 && (message.is_some() || tap.wheel.look().is_none()) {
            let error = Error::lagged(tap.untold());
            (tap.told, tap.after_gap) = (tap.gap, message);
            return Err(error);
        }
        let Some(mut message) = message else { return Ok(Some(Event::Nothing)) };
        if message.len() > options.max_message {
            tap.gap += 1;
            tap.told += 1;
            return Err(Limit::skipped(options, message.len()));
        }
        message.set_missed(tap.gap);
        tap.missed += tap.gap;
        (tap.gap, tap.told) = (0, 0);
        Ok(Some(Event::Message(message)))
    }

    fn heed(packet: &Packet, pool: &mut MappedPool, options: &Options) -> Result<()> {
        let mapping = match (packet.bytes[0], &packet.fds[..]) {
            (packet::SEGMENT, [file]) => Some(backing::map_segment(file.as_fd(), options)?),
            (packet::UNSEGMENT, []) => None,
            _ => return Err(Error::corrupt("control packet")),
        };
        pool.set_segment(packet.number() as usize, mapping)
    }

    /// A topic has no promise that anybody takes a message, so leaving some is no loss.
    fn close(receiver: RingReceiver<Self>) -> Result<()> {
        Self::abandon(receiver);
        Ok(())
    }

    /// The publisher goes on, and would write over what is still held if it saw a hang-up.
    fn abandon(mut receiver: RingReceiver<Self>) {
        receiver.ring.after_gap = None;
        // Otherwise each publisher from which a message is kept would cost two descriptors.
        if receiver.link.control.has_left_for_good() {
            return;
        }
        receiver.link.region.view().store(RECEIVER.closed, CLOSED, Release);
        receiver.link.control.stop_hearing();
        if !receiver.pool.is_empty() {
            receiver.link.control.wake();
        }
        receiver.pool.hang_up_last(receiver.link.control);
    }
}

impl RingReceiver<Tap> {
    /// The hot path: takes a message of up to `limit` bytes that lies in its line and follows no
    /// gap. With `wait_policy`, it waits a few microseconds for one.
    #[inline(always)]
    pub fn take_short(
        &mut self,
        limit: usize,
        wait_policy: Option<&mut WaitPolicy>,
        free_slot: FreeSlot<'_>,
    ) -> Option<Message> {
        let stamp = self.await_stamp(wait_policy)?;
        if stamp.form() != form::INLINE || stamp.len() > limit.min(FIRST_LINE) {
            return None;
        }
        let message =
            free_slot.copy_line(stamp.tag(), &bytes(self.ring.wheel.read(stamp)?), stamp.len());
        self.advance();
        Some(message)
    }

    #[inline(always)]
    pub fn expects_large(&self) -> bool {
        self.ring.large
    }

    /// Like [`take_short`](Self::take_short), for a large message in a segment that is mapped.
    #[inline(never)]
    pub fn take_large(
        &mut self,
        options: &Options,
        wait_policy: Option<&mut WaitPolicy>,
        slots: &mut Slots,
    ) -> Option<Message> {
        self.ring.wheel.prefetch();
        self.pool.prefetch();
        let stamp = self.await_stamp(wait_policy).filter(|_| self.ring.claimed.is_none())?;
        let place @ [segment, _, len, _] = place(self.ring.wheel.read_large(stamp)?);
        if len > options.max_message
            || !self.pool.has_segment(segment)
            || !self.ring.wheel.claim(stamp)
        {
            return None;
        }
        let message = self.pool.message(stamp.tag(), place, options, slots).ok();
        // The slow path then fails in the same way, and reports it.
        self.ring.claimed = message.is_none().then_some((stamp.tag(), place));
        self.advance();
        message
    }

    /// The next stamp, unless a gap has to be reported with its message.
    #[inline(always)]
    fn await_stamp(&mut self, wait_policy: Option<&mut WaitPolicy>) -> Option<Stamp> {
        let wheel = &self.ring.wheel;
        if self.ring.gap != 0 {
            return None;
        }
        if let Some(stamp) = wheel.look() {
            self.streak.found();
            return Some(stamp);
        }
        let wait_policy = wait_policy.filter(|wait_policy| wait_policy.would_spin())?;
        if share_cpu(&self.link.region, RECEIVER, SENDER) {
            return None;
        }
        self.streak.caught_up();
        wait_policy.spin_briefly(|| wheel.look())
    }

    #[inline(always)]
    fn advance(&mut self) {
        if self.wake_flag.must_wake(self.ring.wheel.advance()) {
            self.link.control.wake();
        }
    }

    /// Moves past one line. That gives a message, claims one, or widens the gap.
    fn take_line(
        &mut self,
        options: &Options,
        slots: &mut Slots,
        watcher: Watcher<'_>,
    ) -> Result<Option<Message>> {
        let corrupt = || Error::corrupt("record header");
        let line = self.ring.wheel.peek(&mut self.ring.gap).map_err(|_| corrupt())?;
        let Some((stamp, words)) = line else { return Ok(None) };
        let place @ [segment, _, len, _] = place(words);
        if matches!(stamp.form(), form::SMALL | form::LARGE) && !self.pool.has_segment(segment) {
            // It was sent before the line was published, and may since have been given back.
            let heed = |packet: &Packet| Tap::heed(packet, &mut self.pool, options);
            self.link.control.hear_with(true, watcher, heed)?;
        }
        self.ring.large = stamp.form() == form::LARGE;
        let message = match stamp.form() {
            form::INLINE => Some(
                slots.copy_small(stamp.tag(), bytes(words).get(..stamp.len()).ok_or_else(corrupt)?),
            ),
            form::SMALL if len <= LONGEST_SMALL => {
                let copy = self.pool.copy_unclaimed(stamp.tag(), place, slots);
                self.ring.wheel.is_intact().then_some(copy).transpose()?
            }
            form::LARGE if self.ring.wheel.claim(stamp) => {
                self.ring.claimed = Some((stamp.tag(), place));
                None
            }
            form::LARGE | form::GONE => None,
            _ => return Err(corrupt()),
        };
        self.ring.gap += u64::from(message.is_none() && self.ring.claimed.is_none());
        self.advance();
        Ok(message)
    }

    /// When the publisher last sent, on the monotonic clock.
    pub fn last_active(&self) -> u64 {
        self.link.region.view().load(greeting::ACTIVE, Relaxed)
    }

    /// How many messages were lost since the last call.
    pub fn tally_missed(&mut self) -> u64 {
        let total = self.ring.missed + self.ring.gap;
        self.link.region.view().store(DROPS, total, Relaxed);
        total - std::mem::replace(&mut self.ring.tallied, total)
    }
}

#[inline(always)]
fn place(words: Words) -> [usize; 4] {
    std::array::from_fn(|index| usize::try_from(words[index]).unwrap_or(usize::MAX))
}

#[inline(always)]
fn bytes(words: Words) -> [u8; FIRST_LINE] {
    let mut line = [0; FIRST_LINE];
    line.copy_from_slice(words.map(u64::to_ne_bytes).as_flattened());
    line
}
