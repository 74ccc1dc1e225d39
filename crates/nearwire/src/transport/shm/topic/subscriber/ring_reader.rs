//! Turns the slots of one publisher's broadcast ring into messages and gaps.

use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::net::Shutdown;

use super::loss::RingLoss;
use crate::address::options::Options;
use crate::error::{Error, Result};
use crate::memory::layout::{
    CLOSED, DROPS, FIRST_LINE, LONGEST_SMALL, RECEIVER, SlotHeader, publisher_info, slot_kind,
};
use crate::memory::region::Region;
use crate::message::Message;
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::transport::shm::connection::control::Packet;
use crate::transport::shm::connection::peer_process::Watcher;
use crate::transport::shm::fan_in::ring_receiver::{RingReader, RingReceiver, poll_briefly};
use crate::transport::shm::names::statistics::Label;
use crate::transport::shm::pool::mapped::{Location, MappedPool};
use crate::transport::shm::topic::broadcast_ring::{Reader, to_bytes};
use crate::transport::shm::topic::queue_policy::QueuePolicy;
use crate::wait::spin::WaitPolicy;

#[derive(Debug)]
pub struct TopicReader {
    pub slots: Reader<Region>,
    pub loss: RingLoss,
    /// The message that follows a gap, once `Lagged` has been given in its place.
    after_gap: Option<Message>,
    /// Whether the last slot had a large message, as the next then probably has. It stays set while
    /// one is `claimed`.
    expects_large: bool,
    /// The tag and the location of a large message that was claimed, and could not be copied yet.
    claimed: Option<(u8, Location)>,
    pub policy: QueuePolicy,
    /// The key of the publisher's name.
    pub publisher: u64,
    /// These two are from the [`publisher_info`].
    pub connected: u64,
    opened: u64,
    /// How many of the messages from before this ring have been counted as lost.
    skipped: u64,
    /// Whether they must be counted again before the first slot, as their number can rise until then.
    recounts_skipped: bool,
    /// The sequence of the first slot's message, which is known once that slot has been published.
    first_sequence: Option<u64>,
    has_stamps: bool,
    /// Whether the hot path may take messages: their sequence is known, and they have no stamps.
    is_plain: bool,
}

impl TopicReader {
    /// Counts the messages from before this ring as lost, if the publisher opened after `time`.
    pub fn count_skipped(&mut self, region: &Region, time: u64) {
        if self.opened > time {
            self.recounts_skipped = self.slots.position() == 0;
            self.add_skipped(region);
        }
    }

    fn add_skipped(&mut self, region: &Region) {
        let skipped = region.load(publisher_info::SKIPPED, Relaxed).clamp(self.skipped, 1 << 52);
        self.loss.add(skipped - std::mem::replace(&mut self.skipped, skipped));
    }

    #[inline(always)]
    fn must_report_gap(&self) -> bool {
        self.loss.has_unreported() && self.policy.reports_gaps()
    }
}

impl RingReader for TopicReader {
    const PEER: &str = "publisher";
    const MOST_HELD: usize = 256 << 20;
    const ORDERS_WRITERS: bool = true;

    fn new(region: Region, options: &Options) -> Self {
        let word = |at| region.load(at, Relaxed);
        let publishers_policy = QueuePolicy::decode(word(publisher_info::POLICY));
        let policy = QueuePolicy::chosen(options).unwrap_or(publishers_policy);
        Self {
            loss: RingLoss::default(),
            after_gap: None,
            expects_large: false,
            claimed: None,
            policy,
            publisher: Label::on(&region).map_or(0, |label| label.publisher),
            connected: word(publisher_info::CONNECTED),
            opened: word(publisher_info::OPENED),
            skipped: 0,
            recounts_skipped: false,
            first_sequence: None,
            has_stamps: word(publisher_info::STAMPS) != 0,
            is_plain: false,
            slots: Reader::new(region, if policy.blocks() { usize::MAX } else { policy.depth }),
        }
    }

    /// The same as in a spool, from which a publisher can move to a ring.
    fn writer_id(&self) -> u64 {
        self.publisher.max(1)
    }

    #[inline(always)]
    fn has_record(&self) -> bool {
        self.slots.header().is_some()
            || self.claimed.is_some()
            || self.after_gap.is_some()
            || self.must_report_gap()
    }

    fn position(&self) -> u64 {
        self.slots.position()
    }

    /// Takes a message that follows no gap, and is inline or large like the last one.
    #[inline(always)]
    fn take_short(
        receiver: &mut RingReceiver<Self>,
        options: &Options,
        slots: &mut Slots,
        wait_policy: Option<&mut WaitPolicy>,
    ) -> Option<Message> {
        if receiver.ring.expects_large {
            return receiver.take_large(options, slots, wait_policy);
        }
        // All that does not depend on the message is done before the wait for it.
        let free_slot = slots.free_slot()?;
        let limit = options.max_message.min(FIRST_LINE);
        let header = receiver.await_header(wait_policy)?;
        if header.kind() != slot_kind::INLINE || header.len() > limit {
            return receiver.take_small(header, options, slots);
        }
        let line = to_bytes(receiver.ring.slots.read(header)?);
        let message = free_slot.copy_line(header.tag(), &line, header.len());
        receiver.advance();
        Some(receiver.with_source(message))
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
            message = receiver.take_slot(options, slots, watcher)?;
        }
        let reader = &mut receiver.ring;
        if let Some((tag, location)) = reader.claimed {
            message = Some(receiver.pool.message(tag, location, options, slots)?);
            reader.claimed = None;
        }
        // A gap is reported when it has ended at a message, or when nothing newer was published.
        if reader.must_report_gap() && (message.is_some() || reader.slots.header().is_none()) {
            reader.after_gap = message;
            return Err(reader.loss.report());
        }
        let Some(message) = message else { return Ok(Some(Event::Nothing)) };
        let mut message = receiver.with_source(message);
        let reader = &mut receiver.ring;
        if reader.has_stamps {
            message.take_stamp();
        }
        if message.len() > options.max_message {
            reader.loss.add_reported(1);
            return Err(Limit::skipped(options, message.len()));
        }
        reader.loss.end_gap(&mut message);
        Ok(Some(Event::Message(message)))
    }

    /// Copies the last message again, if that was a small one.
    fn warm_up(receiver: &mut RingReceiver<Self>, options: &Options, slots: &mut Slots) {
        let (header, words) = receiver.ring.slots.last();
        drop(receiver.copy_small(header, Location::from_words(&words), options, slots));
    }

    fn handle_packet(
        &mut self,
        packet: &mut Packet,
        pool: &mut MappedPool,
        options: &Options,
        _: Watcher<'_>,
    ) -> Result<()> {
        pool.handle_packet(packet, options)
    }

    /// A topic has no promise that anybody takes a message, so leaving some is no loss.
    fn close(receiver: RingReceiver<Self>) -> Result<()> {
        Self::abandon(receiver);
        Ok(())
    }

    /// A publisher that saw a hang-up would reuse the memory of messages that are still held. So
    /// this sets the closed mark now, and hangs up when the last of those is dropped.
    fn abandon(mut receiver: RingReceiver<Self>) {
        receiver.ring.after_gap = None;
        // A publisher that has gone reuses nothing, and keeping its connection costs two
        // descriptors.
        if receiver.link.control.has_left_for_good() {
            return;
        }
        receiver.link.region.store(RECEIVER.closed, CLOSED, Release);
        receiver.link.control.shut_down(Shutdown::Read);
        if receiver.pool.holds_messages() {
            // No hang-up comes yet, so only this makes the publisher read the mark.
            receiver.link.control.wake();
        }
        receiver.pool.hang_up_when_released(receiver.link.control);
    }
}

impl RingReceiver<TopicReader> {
    /// Copies out the message that `header` stands for, if it is a small one in a segment that is
    /// mapped. In any other case it takes nothing, and leaves the slot to the slow path.
    #[inline(always)]
    fn take_small(
        &mut self,
        header: SlotHeader,
        options: &Options,
        slots: &mut Slots,
    ) -> Option<Message> {
        let location = Location::from_words(&self.ring.slots.read(header)?);
        let message = self.copy_small(header, location, options, slots)?;
        self.advance();
        Some(self.with_source(message))
    }

    /// Says who sent the message of the last slot, and which of that publisher's it is.
    #[inline(always)]
    fn with_source(&self, mut message: Message) -> Message {
        let first = self.ring.first_sequence.unwrap_or(0);
        let sequence = first.wrapping_add(self.ring.slots.position()).wrapping_sub(1);
        message.set_source((self.numbering.source, sequence));
        message
    }

    #[inline(never)]
    fn copy_small(
        &mut self,
        header: SlotHeader,
        location: Location,
        options: &Options,
        slots: &mut Slots,
    ) -> Option<Message> {
        if header.kind() != slot_kind::SMALL
            || location.len > options.max_message.min(LONGEST_SMALL)
            || !self.pool.has_segment(location.segment)
        {
            return None;
        }
        let message = self.pool.copy_unleased(header.tag(), location, slots).ok()?;
        // The publisher may have used the memory again during the copy.
        self.ring.slots.is_intact().then_some(message)
    }

    /// The hot path for a large message in a segment that is mapped.
    #[inline(never)]
    fn take_large(
        &mut self,
        options: &Options,
        slots: &mut Slots,
        wait_policy: Option<&mut WaitPolicy>,
    ) -> Option<Message> {
        self.ring.slots.prefetch();
        self.pool.prefetch();
        let header = self.await_header(wait_policy).filter(|_| self.ring.claimed.is_none())?;
        let location = Location::from_words(&self.ring.slots.read_large(header)?);
        if location.len > options.max_message
            || !self.pool.has_segment(location.segment)
            || !self.ring.slots.claim(header)
        {
            return None;
        }
        let message = self.pool.message(header.tag(), location, options, slots).ok();
        // After a failure the slow path tries the claimed message again, and reports the error.
        self.ring.claimed = message.is_none().then_some((header.tag(), location));
        self.advance();
        message.map(|message| self.with_source(message))
    }

    /// The next slot's header, unless a gap has to be shown on its message.
    #[inline(always)]
    fn await_header(&mut self, wait_policy: Option<&mut WaitPolicy>) -> Option<SlotHeader> {
        if self.ring.loss.has_gap() || !self.ring.is_plain {
            return None;
        }
        let slots = &self.ring.slots;
        poll_briefly(
            &self.link.region,
            &mut self.streak,
            wait_policy,
            #[inline(always)]
            || slots.header(),
        )
    }

    #[inline(always)]
    fn advance(&mut self) {
        let position = self.ring.slots.advance();
        self.wake_sender(position);
    }

    /// Moves past one slot. That gives a message, claims one, or widens the gap.
    fn take_slot(
        &mut self,
        options: &Options,
        slots: &mut Slots,
        watcher: Watcher<'_>,
    ) -> Result<Option<Message>> {
        let mut overwritten = 0;
        let slot = self.ring.slots.peek(&mut overwritten);
        self.ring.loss.add(overwritten);
        let Some((header, words)) = slot? else { return Ok(None) };
        if std::mem::take(&mut self.ring.recounts_skipped) {
            self.ring.add_skipped(&self.link.region);
        }
        if self.ring.first_sequence.is_none() {
            let first = self.link.region.load(publisher_info::FIRST_SEQUENCE, Relaxed);
            self.ring.first_sequence = Some(first);
            self.ring.is_plain = !self.ring.has_stamps;
        }
        let (kind, tag, location) = (header.kind(), header.tag(), Location::from_words(&words));
        let is_pooled = matches!(kind, slot_kind::SMALL | slot_kind::LARGE);
        if is_pooled && !self.pool.has_segment(location.segment) {
            // The segment was sent before the slot was published. If it is still missing after
            // this, the publisher has freed it, and the message turns out to be lost below.
            let handle = |packet: &mut _| self.pool.handle_packet(packet, options);
            self.link.control.read_packets_with(true, watcher, handle)?;
        }
        self.ring.expects_large = kind == slot_kind::LARGE;
        let message = match kind {
            slot_kind::INLINE if header.len() <= FIRST_LINE => {
                Some(slots.copy_small(tag, &to_bytes(words)[..header.len()]))
            }
            slot_kind::SMALL if location.len <= LONGEST_SMALL => {
                let copy = self.pool.copy_unleased(tag, location, slots);
                // If the slot was overwritten meanwhile, neither the copy nor its error counts.
                if self.ring.slots.is_intact() { Some(copy?) } else { None }
            }
            slot_kind::LARGE if self.ring.slots.claim(header) => {
                self.ring.claimed = Some((tag, location));
                None
            }
            slot_kind::LARGE | slot_kind::GONE => None,
            _ => return Err(Error::corrupt("record header")),
        };
        if message.is_none() && self.ring.claimed.is_none() {
            self.ring.loss.add(1);
        }
        self.advance();
        Ok(message)
    }

    /// When the publisher last sent, on the monotonic clock.
    pub fn last_active(&self) -> u64 {
        self.link.region.load(publisher_info::ACTIVE, Relaxed)
    }

    /// What to add to the subscriber's total of lost messages. It also shows this ring's own total
    /// to `nearwire ls`.
    pub fn take_uncounted_loss(&mut self) -> u64 {
        self.link.region.store(DROPS, self.ring.loss.total, Relaxed);
        std::mem::take(&mut self.ring.loss.uncounted)
    }
}
