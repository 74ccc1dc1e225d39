//! All the subscribers of one publisher, and the store that they share. Nothing here waits.
//!
//! A message is *pushed* to the subscribers, and then *committed*, which counts it and adds it to the
//! history. In between it may be left [open](FanOut::leave_open), so that subscribers who are
//! admitted meanwhile get it from a second push.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::clock::{Tick, monotonic};

use super::cpu_sharing::CpuSharing;
use super::history::History;
use super::item::{Body, Item, Place};
use super::spool_writer::SpoolWriter;
use super::store::{BLOCK, Kept, Store};
use super::subscription::Subscription;
use crate::address::options::Options;
use crate::error::Result;
use crate::memory::layout::{FIRST_LINE, LONGEST_SMALL, MESSAGES, SENDER, publisher_info};
use crate::memory::pool::{Chunk, SegmentInfo};
use crate::memory::touch;
use crate::transport::shm::connection::peer_process::Signal;
use crate::transport::shm::names::socket::LISTENER;
use crate::transport::shm::names::statistics::Counters;
use crate::transport::shm::ring::cpu_hint::writer_shares_cpu;
use crate::transport::shm::topic::broadcast_ring::to_words;
use crate::transport::shm::topic::queue_policy::QueuePolicy;
use crate::transport::shm::topic::spool;
use crate::wait::poller::Poller;

/// While the pool has room, chunks are reclaimed from the subscribers once in this many
/// allocations.
const RECLAIM_EVERY: u32 = 32;
/// For a message this long they are reclaimed every time. One more such chunk in rotation can push
/// them all out of the processor's cache, which makes each slower to fill by a half.
const ALWAYS_RECLAIM_LEN: usize = 1 << 20;
/// With `?reserve`, this many subscribers can be added without an allocation.
const RESERVED_SUBSCRIBERS: usize = 256;

pub struct FanOut {
    /// In the order of their keys.
    pub subscriptions: Vec<Subscription>,
    next_key: usize,
    /// The subscribers that get their messages through their spools, by the files of their names.
    pub spooled: BTreeMap<String, SpoolWriter>,
    /// Whether every subscriber has the segment of the store's block.
    is_block_shared: bool,
    /// The message that was pushed and is not committed yet. No spool has had it.
    open: Option<Kept>,
    pub history: History,
    pub store: Store,
    allocations: u32,
    cpu_sharing: CpuSharing,
    pub counters: Counters,
    pub poller: Poller,
}

impl FanOut {
    pub fn new(poller: Poller, counters: Counters, options: &Options) -> Result<Self> {
        let mut fan_out = Self {
            subscriptions: Vec::new(),
            next_key: 0,
            spooled: BTreeMap::new(),
            is_block_shared: false,
            open: None,
            history: History::new(options.retain),
            store: Store::new(options)?,
            allocations: 0,
            cpu_sharing: CpuSharing::default(),
            counters,
            poller,
        };
        if options.reserve > 0 {
            fan_out.subscriptions = touch::vec(RESERVED_SUBSCRIBERS);
            fan_out.cpu_sharing = CpuSharing::reserved(RESERVED_SUBSCRIBERS);
            fan_out.history.reserve();
            fan_out.counters.touch();
        }
        Ok(fan_out)
    }

    pub fn subscribers(&self) -> usize {
        self.subscriptions.iter().filter(|each| !each.has_left).count() + self.spooled.len()
    }

    pub fn get_mut(&mut self, key: usize) -> Option<&mut Subscription> {
        find(&mut self.subscriptions, key)
    }

    /// Gives a subscription its key, and watches it. After an error it must not be added.
    pub fn watch(&mut self, subscription: &mut Subscription) -> Result<()> {
        subscription.key = self.next_key;
        self.next_key += 1;
        let link = &subscription.link;
        link.control.watch(&self.poller, subscription.key).inspect_err(|_| link.close(SENDER))
    }

    /// How many retained messages a new ring gets, and how many of all messages come before those.
    /// A subscriber that moves from its spool has had them all.
    pub fn retained_for(&self, file: &str, policy: QueuePolicy) -> (usize, u64) {
        if self.spooled.contains_key(file) {
            return (0, 0);
        }
        let retained = self.history.count_for(policy);
        (retained, self.first_sequence(retained))
    }

    /// The sequence of a new subscriber's first message, if it gets this many retained ones.
    pub fn first_sequence(&self, retained: usize) -> u64 {
        self.counters.get(MESSAGES).saturating_sub(retained as u64)
    }

    /// Adds the subscription that was watched last, and sends it the retained messages.
    pub fn add(&mut self, mut subscription: Subscription) {
        let (retained, skipped) = self.retained_for(&subscription.name.file, subscription.policy);
        let region = &subscription.link.region;
        region.store(publisher_info::SKIPPED, skipped, Relaxed);
        region.store(publisher_info::FIRST_SEQUENCE, self.first_sequence(retained), Relaxed);
        for item in self.history.last(retained) {
            subscription.push(item, &mut self.store);
        }
        if let Some(spool) = self.spooled.remove(&subscription.name.file) {
            spool.leave(spool::kind::MOVED);
        }
        self.subscriptions.push(subscription);
        self.is_block_shared = false;
    }

    /// The hot path: pushes a message that is copied, unless that takes a wait, a spool or new memory.
    #[inline(always)]
    pub fn push_at_once(&mut self, tag: u8, payload: &[u8]) -> bool {
        if !self.spooled.is_empty() || self.open.is_some() || self.first_full(0).is_some() {
            return false;
        }
        if payload.len() > FIRST_LINE {
            return self.push_small(tag, payload);
        }
        let words = to_words(payload);
        for subscription in self.subscriptions.iter_mut().filter(|each| !each.has_left) {
            subscription.push_inline(tag, payload.len(), &words, &mut self.store);
        }
        true
    }

    #[inline(always)]
    fn push_small(&mut self, tag: u8, payload: &[u8]) -> bool {
        if payload.len() > LONGEST_SMALL || !self.is_block_shared {
            return false;
        }
        let Some(place) = self.store.append(payload) else { return false };
        let words = place.words(payload.len(), 0);
        for subscription in self.subscriptions.iter_mut().filter(|each| !each.has_left) {
            subscription.push_small(tag, &words, &mut self.store);
        }
        self.store.prefetch(payload.len());
        true
    }

    /// Commits what [`push_at_once`](Self::push_at_once) has pushed. That bypasses the history, which
    /// only a publisher behind a `LateJoinerThread` has.
    #[inline(always)]
    pub fn commit_at_once(&mut self) {
        self.counters.add(MESSAGES, 1);
    }

    /// The message that [`push_at_once`](Self::push_at_once) has just pushed.
    pub fn keep_pushed(&mut self, tag: u8, payload: &[u8]) -> Kept {
        let place = self.store.last_appended().filter(|_| payload.len() > FIRST_LINE);
        let body = place.map_or_else(|| Body::Inline(to_words(payload)), Body::Pooled);
        self.store.keep(Item { tag, len: payload.len(), body })
    }

    /// Copies a message to where subscribers will read it.
    pub fn store_copy(&mut self, tag: u8, payload: &[u8]) -> Result<Kept> {
        let len = payload.len();
        if len > LONGEST_SMALL {
            let mut chunk = self.allocate(len)?;
            chunk.bytes_mut()[..len].copy_from_slice(payload);
            return Ok(self.store.insert_large(tag, len, chunk));
        }
        while len > FIRST_LINE && self.store.append(payload).is_none() {
            self.end_block();
            self.reclaim();
            let chunk = self.store.pool.allocate(BLOCK, Tick::now())?;
            self.store.start_block(chunk);
        }
        Ok(self.keep_pushed(tag, payload))
    }

    /// Until now the store has held the block for all the subscribers.
    fn end_block(&mut self) {
        self.is_block_shared = false;
        self.store.end_block(|store, block| {
            self.subscriptions.iter_mut().for_each(|each| each.hold_block(block, store));
        });
    }

    /// Pushes any message to all who have not had it. Each that blocks must have room for it.
    pub fn push(&mut self, item: &Item) {
        // A wake-up flag's fence waits for the store before it. Prefetching all slots first lets
        // their cache misses overlap.
        self.subscriptions.iter().for_each(|subscription| subscription.ring.prefetch());
        for subscription in self.subscriptions.iter_mut().filter(|each| each.wants_message()) {
            subscription.push(item, &mut self.store);
        }
        for spool in self.spooled.values_mut() {
            self.store.with_bytes(item, |bytes| spool.push(item.tag, bytes));
        }
        if !item.is_large() && !self.is_block_shared {
            let is_shared = |block: Place| {
                self.subscriptions
                    .iter()
                    .all(|each| each.has_left || each.has_segment(block.segment))
            };
            self.is_block_shared = self.store.last_appended().is_some_and(is_shared);
        }
    }

    pub fn commit(&mut self, kept: Kept) {
        self.counters.add(MESSAGES, 1);
        self.history.push(kept, &mut self.store);
    }

    /// Not with spools, which do not note who has had it. Nor with a history, which could fill a new
    /// subscriber's queue, so that the message would have to wait for the publisher's next call.
    pub fn may_leave_open(&self) -> bool {
        self.spooled.is_empty() && !self.history.is_kept()
    }

    /// Puts off the commit of a message that all present subscribers have.
    pub fn leave_open(&mut self, kept: Kept) {
        self.subscriptions.iter_mut().for_each(|each| each.has_open_message = true);
        self.open = Some(kept);
    }

    #[inline]
    pub fn open_item(&self) -> Option<Item> {
        self.open.as_ref().map(|kept| kept.item)
    }

    /// Pushes the open message to the subscribers that have come since, and commits it.
    pub fn finish_open(&mut self) {
        let Some(kept) = self.open.take() else { return };
        self.push(&kept.item);
        self.subscriptions.iter_mut().for_each(|each| each.has_open_message = false);
        self.commit(kept);
    }

    pub fn allocate(&mut self, len: usize) -> Result<Chunk> {
        let now = Tick::now();
        self.allocations = self.allocations.wrapping_add(1);
        let is_due = len >= ALWAYS_RECLAIM_LEN || self.allocations.is_multiple_of(RECLAIM_EVERY);
        if !is_due && let Some(chunk) = self.store.pool.reuse(len, now) {
            return Ok(chunk);
        }
        self.subscriptions.iter().for_each(|subscription| subscription.lent.prefetch());
        self.reclaim();
        self.store.pool.allocate(len, now)
    }

    /// The key of a blocking subscriber that had no room for `len` bytes when its position was last
    /// read, and the position at which it will.
    #[inline(always)]
    pub fn first_full(&self, len: usize) -> Option<(usize, u64)> {
        self.subscriptions.iter().find_map(|subscription| {
            let room = subscription.blocks().then(|| subscription.room_at(len))?;
            (room > subscription.ring.taken()).then_some((subscription.key, room))
        })
    }

    /// Sends a segment to every blocking subscriber. False if a socket has no room.
    pub fn send_segment(&mut self, segment: SegmentInfo) -> bool {
        let mut blocking = self.subscriptions.iter_mut().filter(|each| each.blocks());
        blocking.all(|subscription| subscription.send_segment(segment, &mut self.store.pool))
    }

    /// Releases the chunks that subscribers are done with.
    pub fn reclaim(&mut self) {
        self.subscriptions.iter_mut().for_each(|each| each.reclaim(&mut self.store));
    }

    /// Tells each subscriber that the publisher is sending now, and who runs on which CPU.
    pub fn update_hints(&mut self) {
        let time = monotonic();
        for Subscription { link, .. } in &self.subscriptions {
            link.region.store(publisher_info::ACTIVE, time, Relaxed);
            writer_shares_cpu(&link.region);
        }
        self.cpu_sharing.update(&self.subscriptions);
    }

    /// Whether a subscriber will probably be waiting for the next message when it comes.
    pub fn is_awaited(&self) -> bool {
        self.subscriptions.iter().any(|subscription| subscription.waker.is_often_awaited())
    }

    pub fn free_idle_memory(&mut self, now: Tick) {
        if self.store.is_block_idle(now) {
            self.end_block();
            self.reclaim();
        }
        let pool = &mut self.store.pool;
        // Segments that come and go would fill the socket of a subscriber that has stopped.
        if !self.subscriptions.iter_mut().any(|each| !each.has_left && each.has_stopped_reading()) {
            pool.free_idle_segments(now);
        }
        pool.free_idle_pages(now);
        while let Some((_, serial)) = pool.next_dropped() {
            self.subscriptions.iter_mut().for_each(|each| each.note_freed_segment(serial));
        }
        self.subscriptions.iter_mut().for_each(Subscription::report_freed_segments);
    }

    /// Handles what the poller has reported, and gives the subscribers that have gone to `departed`.
    /// True if the poller also reported [`LISTENER`].
    pub fn handle_events(&mut self, mut departed: impl FnMut(Subscription)) -> bool {
        let mut is_listener_ready = false;
        while let Some(event) = self.poller.next_key() {
            is_listener_ready |= event == LISTENER;
            let (key, _) = Signal::of(event);
            if let Some(subscription) = find(&mut self.subscriptions, key) {
                subscription.read_packets(Some((&self.poller, key)));
            }
        }
        self.subscriptions.iter_mut().for_each(Subscription::leave_if_corrupt);
        for mut gone in self.subscriptions.extract_if(.., |each| each.link.control.is_gone) {
            gone.link.control.unwatch(&self.poller);
            gone.link.control.hang_up();
            gone.release_all(&mut self.store);
            departed(gone);
        }
        is_listener_ready
    }

    /// Tells every subscriber that the publisher has closed, or has aborted.
    pub fn leave(&mut self, is_clean: bool) {
        let end = if is_clean { spool::kind::CLOSED } else { spool::kind::ABORTED };
        std::mem::take(&mut self.spooled).into_values().for_each(|spool| spool.leave(end));
        self.subscriptions.iter().for_each(|subscription| subscription.leave(is_clean));
    }

    /// The same for some, whose descriptors are then closed. The chunks that they hold stay held.
    pub fn leave_those_with_open_message(&mut self, is_clean: bool) {
        let served = self.subscriptions.extract_if(.., |each| each.has_open_message);
        served.for_each(|subscription| subscription.leave(is_clean));
    }
}

fn find(subscriptions: &mut [Subscription], key: usize) -> Option<&mut Subscription> {
    let index = subscriptions.binary_search_by_key(&key, |each| each.key).ok()?;
    Some(&mut subscriptions[index])
}
