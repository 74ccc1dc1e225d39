//! A publisher's end of the ring to one subscriber, and the memory that this subscriber pins.

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Release;

use rustix::io::Errno;
use rustix::net::Shutdown;

use super::item::{Body, Item, Place};
use super::store::{BLOCK, Hold, Store};
use crate::memory::layout::{
    CLOSED, LINE, LONGEST_SMALL, RECEIVER, SENDER, SlotHeader, packet, slot_kind,
};
use crate::memory::pool::{Pool, SegmentInfo};
use crate::memory::region::Region;
use crate::memory::touch;
use crate::transport::shm::connection::control::Packet;
use crate::transport::shm::connection::link::Link;
use crate::transport::shm::connection::peer_process::Watcher;
use crate::transport::shm::connection::waker::Waker;
use crate::transport::shm::names::name::Name;
use crate::transport::shm::pool::large_queue::{LargeQueue, Queued};
use crate::transport::shm::pool::lent_chunks::LentChunks;
use crate::transport::shm::ring::streaming::prefetch_again;
use crate::transport::shm::topic::broadcast_ring::{Words, Writer};
use crate::transport::shm::topic::queue_policy::QueuePolicy;
use crate::transport::shm::topic::spool::Marker;

/// With more new segments than this unread in its socket, a subscriber is taken to have stopped.
const MOST_UNREAD_SEGMENTS: usize = 8;

/// The segment of a publisher with `?reserve`, and its file.
pub struct Reserved {
    pub segment: SegmentInfo,
    pub file: OwnedFd,
}

/// It has holds in the publisher's store, so it must [release](Self::release_all) them if it goes first.
#[derive(Debug)]
pub struct Subscription {
    /// Its key in the publisher's poller.
    pub key: usize,
    pub ring: Writer<Region>,
    pub waker: Waker,
    pub policy: QueuePolicy,
    /// The subscriber has closed. It gets nothing more, but may hold messages until it hangs up.
    pub has_left: bool,
    /// The subscriber has had the message that is open, so it takes no part in finishing that.
    pub has_open_message: bool,
    /// The subscriber has written something that the protocol rules out.
    is_corrupt: bool,
    /// The blocks from which it may yet copy, each with a position that no message in it comes after.
    /// The store itself holds the block that is being filled.
    blocks: VecDeque<(u64, Hold)>,
    /// The large messages that it may yet claim, each with its slot's header and its lease.
    unclaimed: LargeQueue<(SlotHeader, usize)>,
    /// The chunks of large messages, each with the ring's position after it.
    pub lent: LentChunks<(u64, Hold)>,
    /// The serials of the segments that the subscriber has.
    segments: BTreeSet<u32>,
    /// The serials of its segments that were freed, until it has been told.
    freed_segments: Vec<u32>,
    /// The segments sent since the subscriber was last known to have read every packet.
    unread_segments: usize,
    /// It is kept until the subscriber is known to have accepted the connection.
    marker: Option<Marker>,
    pub link: Link,
    pub name: Name,
}

impl Subscription {
    pub fn new(link: Link, name: Name, policy: QueuePolicy, marker: Marker) -> Self {
        Self {
            key: 0,
            ring: Writer::new(link.region.clone()),
            waker: Waker::new(&link),
            policy,
            has_left: false,
            has_open_message: false,
            is_corrupt: false,
            blocks: VecDeque::new(),
            unclaimed: LargeQueue::new(QueuePolicy::MOST_LARGE, policy.bytes),
            lent: LentChunks::new(link.region.clone()),
            segments: BTreeSet::new(),
            freed_segments: Vec::new(),
            unread_segments: 0,
            marker: Some(marker),
            link,
            name,
        }
    }

    /// Does for a new subscription all the work that later sends would do once.
    pub fn reserve(&mut self, reserved: &Reserved) {
        self.link.region.touch();
        // A block that was ended for being full has at least this many messages.
        let least_in_block = BLOCK / LONGEST_SMALL - 1;
        self.blocks = touch::vec(self.ring.capacity() / least_in_block + 2).into();
        self.unclaimed.reserve();
        self.lent.reserve((0, Hold::NONE));
        self.waker.offer_event(&self.link);
        // If the socket has no room now, the first message there tries again.
        self.send_new_segment(reserved.segment, Some(reserved.file.as_fd()));
    }

    /// Whether the message that is being published is for this subscriber.
    #[inline(always)]
    pub fn wants_message(&self) -> bool {
        !self.has_left && !self.has_open_message
    }

    /// Whether the publisher has to wait for this subscriber.
    #[inline(always)]
    pub fn blocks(&self) -> bool {
        self.policy.blocks() && self.wants_message() && !self.is_corrupt
    }

    /// The position that a blocking subscriber must reach before a message of `len` bytes fits.
    #[inline(always)]
    pub fn room_at(&self, len: usize) -> u64 {
        let room = (self.ring.position() + 1).saturating_sub(self.policy.depth as u64);
        if len > LONGEST_SMALL { room.max(self.unclaimed.room_at(len)) } else { room }
    }

    #[inline(always)]
    pub fn has_segment(&self, segment: SegmentInfo) -> bool {
        self.segments.contains(&segment.serial)
    }

    /// Gives the subscriber a segment, unless it has it. False if its socket has no room now.
    #[inline(always)]
    pub fn send_segment(&mut self, segment: SegmentInfo, pool: &mut Pool) -> bool {
        self.has_segment(segment) || self.send_new_segment(segment, pool.share_file(segment.id))
    }

    #[cold]
    fn send_new_segment(&mut self, segment: SegmentInfo, file: Option<BorrowedFd<'_>>) -> bool {
        self.report_freed_segments();
        self.unread_segments += 1;
        let bytes = Packet::numbered(packet::ADD_SEGMENT, segment.serial);
        match self.link.control.try_send(&bytes, file.as_slice()) {
            // A subscriber that has gone must not hold the publisher up.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(_) => return false,
        }
        if self.marker.as_mut().is_some_and(|marker| !marker.add(segment.len)) {
            self.marker = None;
        }
        self.segments.insert(segment.serial);
        true
    }

    /// Whether new segments are piling up in the socket.
    pub fn has_stopped_reading(&mut self) -> bool {
        if self.unread_segments > MOST_UNREAD_SEGMENTS && !self.link.control.has_unread_packets() {
            self.unread_segments = 0;
        }
        self.unread_segments > MOST_UNREAD_SEGMENTS
    }

    pub fn note_freed_segment(&mut self, serial: u32) {
        if self.segments.remove(&serial) && !self.has_left {
            self.freed_segments.push(serial);
        }
    }

    /// Tells the subscriber of as many freed segments as its socket has room for.
    pub fn report_freed_segments(&mut self) {
        while let Some(&serial) = self.freed_segments.last() {
            let bytes = Packet::numbered(packet::DROP_SEGMENT, serial);
            if self.link.control.try_send(&bytes, &[]).is_err() {
                return;
            }
            self.freed_segments.pop();
        }
    }

    /// The hot path: publishes a message that fits its slot.
    #[inline(always)]
    pub fn push_inline(&mut self, tag: u8, len: usize, words: &Words, store: &mut Store) {
        self.ring.push(slot_kind::INLINE, tag, len as u8, words);
        self.after_push(store);
    }

    /// The hot path for a message in the store's block, whose segment the subscriber has.
    #[inline(always)]
    pub fn push_small(&mut self, tag: u8, words: &[u64; 4], store: &mut Store) {
        self.ring.push(slot_kind::SMALL, tag, 0, words);
        self.after_push(store);
    }

    pub fn push(&mut self, item: &Item, store: &mut Store) {
        let place = match &item.body {
            Body::Inline(words) => return self.push_inline(item.tag, item.len, words, store),
            Body::Pooled(place) => *place,
        };
        let end = self.ring.position() + 1;
        if !self.send_segment(place.segment, &mut store.pool) {
            // The subscriber could not read the message, so it counts it as missed.
            self.ring.push(slot_kind::GONE, 0, 0, &[]);
        } else if !item.is_large() {
            self.ring.push(slot_kind::SMALL, item.tag, 0, &place.words(item.len, 0));
            self.hold_block(place, store);
        } else if self.lent.make_room(|(_, hold)| store.release(hold)).is_ok() {
            let lease = self.lent.chunks.insert((end, store.hold(place)));
            let header =
                self.ring.push(slot_kind::LARGE, item.tag, 0, &place.words(item.len, lease));
            self.unclaimed.push(end, item.len, (header, lease));
        } else {
            self.is_corrupt = true;
        }
        self.after_push(store);
    }

    /// Holds a block until the subscriber is past all that has been pushed so far.
    pub fn hold_block(&mut self, block: Place, store: &mut Store) {
        let Some(last) = self.ring.position().checked_sub(1) else { return };
        match self.blocks.back_mut() {
            Some((position, hold)) if hold.is_of(block) => *position = last,
            _ => self.blocks.push_back((last, store.hold(block))),
        }
    }

    #[inline(always)]
    fn after_push(&mut self, store: &mut Store) {
        self.waker.published(&self.link, self.ring.position());
        prefetch_again(&self.link.region, (self.ring.position() as usize).wrapping_mul(LINE));
        if !self.unclaimed.entries.is_empty() {
            self.revoke_old_messages(store);
        }
    }

    /// Revokes the large messages that are beyond the subscriber's limits. So none is left to claim in
    /// a slot that is about to be reused.
    #[inline(never)]
    fn revoke_old_messages(&mut self, store: &mut Store) {
        while let Some(&Queued { end, value: (header, lease), .. }) = self.unclaimed.entries.front()
        {
            // If the subscriber has taken and released it, a later message may have its lease.
            let is_lent = self.lent.chunks.get(lease).is_some_and(|&(after, _)| after == end);
            let is_too_old = end + self.policy.depth as u64 <= self.ring.position();
            let is_within_limits =
                self.policy.blocks() || !(is_too_old || self.unclaimed.is_over_limit());
            if is_lent && is_within_limits && !self.has_left && !self.ring.is_past(end - 1) {
                break;
            }
            if is_lent && self.ring.revoke(end - 1, header) {
                store.release(self.lent.chunks.remove(lease).1);
            }
            self.unclaimed.pop_front();
        }
    }

    /// Releases every chunk that the subscriber is done with.
    #[inline(always)]
    pub fn reclaim(&mut self, store: &mut Store) {
        if !self.lent.chunks.is_empty() {
            self.is_corrupt |= self.lent.reclaim(|(_, hold)| store.release(hold)).is_err();
        }
        if !self.blocks.is_empty() {
            self.is_corrupt |= self.ring.refresh().is_err();
            let is_done = |&&(last, _): &&(u64, Hold)| self.has_left || self.ring.is_past(last);
            let done = self.blocks.iter().take_while(is_done).count();
            self.blocks.drain(..done).for_each(|(_, hold)| store.release(hold));
        }
        self.revoke_old_messages(store);
    }

    /// Releases all its chunks, once the subscriber has hung up.
    pub fn release_all(&mut self, store: &mut Store) {
        let holds = self.blocks.drain(..).chain(self.lent.chunks.drain());
        holds.for_each(|(_, hold)| store.release(hold));
    }

    /// Handles an event on the socket or the pidfd. This is how a publisher learns that the
    /// subscriber has closed or died.
    pub fn read_packets(&mut self, watcher: Watcher<'_>) {
        if !matches!(self.link.control.read_packets(true, watcher), Ok(true)) {
            self.link.control.is_gone = true;
        }
        match self.link.has_closed(RECEIVER) {
            Ok(has_closed) => self.has_left |= has_closed,
            Err(_) => self.is_corrupt = true,
        }
    }

    /// Stops sending to a subscriber after damage. What it holds stays its own until it hangs up.
    pub fn leave_if_corrupt(&mut self) {
        if self.is_corrupt && !self.has_left {
            self.has_left = true;
            // A mark that is neither open nor closed makes the subscriber report `Corrupt`.
            self.link.region.store(SENDER.closed, !CLOSED, Release);
            self.link.control.shut_down(Shutdown::Write);
        }
    }

    /// Tells the subscriber that the publisher has closed, or has aborted.
    pub fn leave(&self, is_clean: bool) {
        if is_clean { self.link.close(SENDER) } else { self.link.control.hang_up() }
    }

    /// Whether a wait is over: the subscriber has reached `position`, or no longer blocks.
    pub fn has_reached(&mut self, position: u64) -> bool {
        if self.ring.taken() < position {
            self.is_corrupt |= self.ring.refresh().is_err();
        }
        self.ring.taken() >= position || !self.blocks()
    }
}
