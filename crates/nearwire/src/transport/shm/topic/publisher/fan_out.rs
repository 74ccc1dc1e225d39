//! All the subscribers of one publisher, and the pool that they share. Nothing here waits.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::clock::{Tick, monotonic};
use rustix::process::Pid;
use slab::Slab;

use super::history::History;
use super::item::Item;
use super::spool_writer::SpoolWriter;
use super::subscription::Subscription;
use crate::address::options::Options;
use crate::error::Result;
use crate::memory::layout::{CPU_SHARED, MESSAGES, RECEIVER, SENDER, publisher_info};
use crate::memory::pool::{Chunk, Pool};
use crate::transport::shm::connection::peer_process::Signal;
use crate::transport::shm::names::socket::LISTENER;
use crate::transport::shm::names::statistics::Counters;
use crate::transport::shm::ring::cpu_hint::writer_shares_cpu;
use crate::transport::shm::topic::broadcast_ring::to_words;
use crate::transport::shm::topic::members::Members;
use crate::transport::shm::topic::spool;
use crate::wait::poller::Poller;

/// While the pool has room, chunks are reclaimed from the subscribers once in this many
/// allocations.
const RECLAIM_EVERY: u32 = 32;
/// For a message this long they are reclaimed every time. One more such chunk in rotation can push
/// them all out of the processor's cache, which makes each slower to fill by a half.
const ALWAYS_RECLAIM_LEN: usize = 1 << 20;

pub struct FanOut {
    /// By their keys in the poller.
    pub subscriptions: Slab<Subscription>,
    /// The keys of the subscriptions whose subscribers have not closed.
    live: Vec<usize>,
    /// The subscribers that get their messages through their spools, by the files of their names.
    pub spooled: BTreeMap<String, SpoolWriter>,
    pub history: History,
    pub pool: Pool,
    allocations: u32,
    pub counters: Counters,
    pub poller: Poller,
}

impl FanOut {
    pub fn new(poller: Poller, counters: Counters, options: &Options) -> Self {
        Self {
            subscriptions: Slab::new(),
            live: Vec::new(),
            spooled: BTreeMap::new(),
            history: History::new(options.retain),
            pool: Pool::new(options),
            allocations: 0,
            counters,
            poller,
        }
    }

    pub fn subscribers(&self) -> usize {
        self.live.len() + self.spooled.len()
    }

    /// Adds a subscriber, and sends it the last `retained` messages.
    pub fn add(&mut self, mut subscription: Subscription, retained: usize) -> Result<()> {
        let (link, key) = (&subscription.link, self.subscriptions.vacant_key());
        link.control.watch(&self.poller, key).inspect_err(|_| link.close(SENDER))?;
        self.history.last(retained).for_each(|item| subscription.push(item, &mut self.pool));
        self.live.push(self.subscriptions.insert(subscription));
        Ok(())
    }

    /// The hot path: publishes a message that fits a slot, unless a subscriber is spooled or full.
    /// It bypasses the history, which only a publisher behind a `LateJoinerThread` has.
    #[inline(always)]
    pub fn push_inline(&mut self, tag: u8, payload: &[u8]) -> bool {
        if !self.spooled.is_empty() || self.first_full(0).is_some() {
            return false;
        }
        let words = to_words(payload);
        for &key in &self.live {
            self.subscriptions[key].push_inline(tag, payload.len(), &words);
        }
        self.counters.add(MESSAGES, 1);
        true
    }

    /// Publishes any message. Every blocking subscriber must have room for it.
    pub fn push(&mut self, item: Item) {
        // Each push counts a reference, and that atomic operation waits for the store before it.
        // Prefetching all slots first lets their cache misses overlap.
        self.live.iter().for_each(|&key| self.subscriptions[key].ring.prefetch());
        for &key in &self.live {
            self.subscriptions[key].push(&item, &mut self.pool);
        }
        for spool in self.spooled.values_mut() {
            item.with_bytes(|bytes| spool.push(item.tag, bytes));
        }
        self.counters.add(MESSAGES, 1);
        self.history.push(item);
    }

    pub fn allocate(&mut self, len: usize) -> Result<Chunk> {
        let now = Tick::now();
        self.allocations = self.allocations.wrapping_add(1);
        let is_due = len >= ALWAYS_RECLAIM_LEN || self.allocations.is_multiple_of(RECLAIM_EVERY);
        if !is_due && let Some(chunk) = self.pool.reuse(len, now) {
            return Ok(chunk);
        }
        self.subscriptions.iter().for_each(|(_, subscription)| subscription.lent.prefetch());
        self.subscriptions.iter_mut().for_each(|(_, subscription)| subscription.reclaim());
        self.pool.allocate(len, now)
    }

    /// The key of a blocking subscriber that had no room for `len` bytes when its position was last
    /// read, and the position at which it will.
    #[inline(always)]
    pub fn first_full(&self, len: usize) -> Option<(usize, u64)> {
        self.live.iter().find_map(|&key| {
            let subscription = &self.subscriptions[key];
            let room = subscription.blocks().then(|| subscription.room_at(len))?;
            (room > subscription.ring.taken()).then_some((key, room))
        })
    }

    /// Sends the segment of `chunk` to every blocking subscriber. False if a socket has no room.
    pub fn send_segment(&mut self, chunk: &Chunk) -> bool {
        self.live.iter().all(|&key| {
            let subscription = &mut self.subscriptions[key];
            !subscription.blocks() || subscription.send_segment(chunk, &mut self.pool)
        })
    }

    /// Drops the chunks that subscribers are done with, and tells each which CPU this thread is on.
    pub fn reclaim(&mut self) {
        for (_, subscription) in &mut self.subscriptions {
            subscription.reclaim();
            writer_shares_cpu(&subscription.link.region);
        }
    }

    /// Tells each subscriber that the publisher is sending now, and whether a subscriber in another
    /// process shares its CPU. It then sleeps, since spinning would hold the other up.
    pub fn update_hints(&self) {
        let region = |key: usize| &self.subscriptions[key].link.region;
        let time = monotonic();
        self.live.iter().for_each(|&key| region(key).store(publisher_info::ACTIVE, time, Relaxed));
        if let [only] = self.live[..] {
            return region(only).update_hint(CPU_SHARED, 0);
        }
        let pid = |key: usize| Pid::as_raw(self.subscriptions[key].link.control.peer.pid);
        let locate = |&key: &usize| (region(key).load(RECEIVER.cpu, Relaxed), pid(key), key);
        let mut by_cpu: Vec<_> = self.live.iter().map(locate).collect();
        by_cpu.sort_unstable();
        for together in by_cpu.chunk_by(|a, b| a.0 == b.0) {
            let (cpu, first_pid, _) = together[0];
            // A CPU of 0 means that the subscriber has not waited yet.
            let is_shared = cpu != 0 && together.iter().any(|&(_, pid, _)| pid != first_pid);
            for &(.., key) in together {
                region(key).update_hint(CPU_SHARED, is_shared.into());
            }
        }
    }

    pub fn free_idle_memory(&mut self, now: Tick) {
        // Segments that come and go would fill the socket of a subscriber that has stopped.
        if !self.live.iter().any(|&key| self.subscriptions[key].has_stopped_reading()) {
            self.pool.free_idle_segments(now);
        }
        self.pool.free_idle_pages(now);
        while let Some((_, serial)) = self.pool.next_dropped() {
            self.subscriptions.iter_mut().for_each(|(_, each)| each.note_freed_segment(serial));
        }
        self.subscriptions.iter_mut().for_each(|(_, each)| each.report_freed_segments());
    }

    /// Handles what the poller has reported, and removes the subscribers that have gone. True if
    /// the poller also reported the publisher's own socket.
    pub fn handle_events(&mut self) -> bool {
        let mut is_listener_ready = false;
        while let Some(event) = self.poller.next_key() {
            is_listener_ready |= event == LISTENER;
            let (key, _) = Signal::of(event);
            if let Some(subscription) = self.subscriptions.get_mut(key) {
                subscription.read_packets(Some((&self.poller, key)));
            }
        }
        self.subscriptions.retain(|_, subscription| {
            subscription.leave_if_corrupt();
            let control = &subscription.link.control;
            if control.is_gone {
                control.unwatch(&self.poller);
                control.hang_up();
                // This removes the files of a subscriber that was killed.
                let _ = Members::is_live(&subscription.name);
            }
            !control.is_gone
        });
        self.live.retain(|&key| self.subscriptions.get(key).is_some_and(|each| !each.has_left));
        is_listener_ready
    }

    /// Tells every subscriber that the publisher has closed, or has aborted.
    pub fn leave(&mut self, is_clean: bool) {
        let end = if is_clean { spool::kind::CLOSED } else { spool::kind::ABORTED };
        std::mem::take(&mut self.spooled).into_values().for_each(|spool| spool.leave(end));
        for (_, Subscription { link, .. }) in &self.subscriptions {
            if is_clean { link.close(SENDER) } else { link.control.hang_up() }
        }
    }
}
