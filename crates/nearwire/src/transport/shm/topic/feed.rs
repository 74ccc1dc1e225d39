//! A publisher's end of one subscriber's wheel.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::io::Errno;
use rustix::process::Pid;

use super::broadcast_ring::{Words, Writer};
use super::spool::Notice;
use super::terms::Terms;
use crate::memory::layout::{
    CLOSED, CROWDED, FIRST_LINE, LONGEST_SMALL, RECEIVER, SENDER, Stamp, form, greeting, packet,
};
use crate::memory::pool::{Chunk, Pool};
use crate::memory::region::{Access, Region, Shared};
use crate::transport::shm::connection::control::Packet;
use crate::transport::shm::connection::link::Link;
use crate::transport::shm::names::name::Name;
use crate::transport::shm::pool::lent_chunks::LentChunks;
use crate::transport::shm::ring::wake_flag::WakeFlag;
use crate::wait::poller::Poller;

/// The large messages that may wait for a subscriber. With those that it may hold, and the few
/// that are changing hands, they stay within the tickets.
pub const MOST_LARGE: usize = 500;
const MOST_UNHEARD: usize = 8;

/// A message as all feeds share it.
#[derive(Clone, Debug)]
pub struct Item {
    pub tag: u8,
    pub len: usize,
    pub body: Body,
}

#[derive(Clone, Debug)]
pub enum Body {
    Inline(Words),
    Pooled(Arc<Chunk>),
}

impl Item {
    pub fn is_large(&self) -> bool {
        self.len > LONGEST_SMALL
    }

    pub fn lend(&self, read: impl FnOnce(&[u8])) {
        match &self.body {
            Body::Inline(words) => read(&words.map(u64::to_ne_bytes).as_flattened()[..self.len]),
            Body::Pooled(chunk) => read(&chunk.bytes()[..self.len]),
        }
    }
}

/// The words of a payload that fits a line.
#[inline(always)]
pub fn words(payload: &[u8]) -> Words {
    let mut line = [0; FIRST_LINE];
    line[..payload.len()].copy_from_slice(payload);
    std::array::from_fn(|index| u64::from_ne_bytes(line.as_chunks().0[index]))
}

/// A large message that the subscriber may yet claim.
#[derive(Debug)]
struct Offer {
    position: u64,
    stamp: Stamp,
    ticket: usize,
    len: usize,
}

#[derive(Debug)]
pub struct Feed {
    pub wheel: Writer<Region>,
    pub wake_flag: WakeFlag<Region>,
    pub terms: Terms,
    /// The subscriber has closed. It gets nothing more, but may still hold messages.
    pub left: bool,
    /// The chunks of small messages, by position, while the subscriber may copy them.
    small: VecDeque<(u64, Arc<Chunk>)>,
    offers: VecDeque<Offer>,
    offered_bytes: usize,
    tickets: LentChunks<(u64, Arc<Chunk>)>,
    /// The serials of the segments that the subscriber has.
    segments: BTreeSet<u32>,
    /// Those of them that were given back, until it has been told.
    dropped: Vec<u32>,
    /// Segments sent since the subscriber was last known to have heard all.
    unheard: usize,
    /// The shared words make no sense.
    broken: bool,
    /// Until the subscriber is known to have taken the connection.
    notice: Option<Notice>,
    pub link: Link,
    pub name: Name,
}

impl Feed {
    pub fn new(link: Link, name: Name, terms: Terms, notice: Notice) -> Self {
        Self {
            wheel: Writer::new(link.region.clone()),
            wake_flag: link.wake_flag(SENDER, RECEIVER),
            terms,
            left: false,
            small: VecDeque::new(),
            offers: VecDeque::new(),
            offered_bytes: 0,
            tickets: LentChunks::new(link.region.clone()),
            segments: BTreeSet::new(),
            dropped: Vec::new(),
            unheard: 0,
            broken: false,
            notice: Some(notice),
            link,
            name,
        }
    }

    /// Whether the publisher has to wait for this subscriber.
    #[inline(always)]
    pub fn blocks(&self) -> bool {
        self.terms.blocks() && !self.left && !self.broken
    }

    /// The position that a blocking subscriber must reach before a message of `len` bytes fits.
    #[inline(always)]
    pub fn room_at(&self, len: usize) -> u64 {
        let mut room = (self.wheel.position() + 1).saturating_sub(self.terms.depth as u64);
        if len > LONGEST_SMALL {
            let (mut count, mut bytes) = (self.offers.len(), self.offered_bytes);
            for offer in &self.offers {
                if count < 2 || (count < MOST_LARGE && bytes + len <= self.terms.bytes) {
                    break;
                }
                (count, bytes, room) = (count - 1, bytes - offer.len, room.max(offer.position + 1));
            }
        }
        room
    }

    /// The subscriber's position once a quarter of its queue is free.
    pub fn batch_at(&self) -> u64 {
        self.wheel.position().saturating_sub((self.terms.depth - self.terms.depth / 4) as u64)
    }

    /// Whether the subscriber has reached `position`, or need not.
    pub fn has_reached(&mut self, position: u64) -> bool {
        if self.wheel.taken() < position {
            self.broken |= self.wheel.refresh().is_err();
        }
        self.wheel.taken() >= position || !self.blocks()
    }

    /// Gives the subscriber the segment of `chunk`, unless it has it. False if its socket has no
    /// room now.
    pub fn introduce(&mut self, chunk: &Chunk, pool: &mut Pool) -> bool {
        if self.segments.contains(&chunk.serial()) {
            return true;
        }
        self.report_dropped();
        self.unheard += 1;
        let bytes = Packet::numbered(packet::SEGMENT, chunk.serial());
        match self.link.control.try_send(&bytes, pool.share_file(chunk.segment()).as_slice()) {
            // A subscriber that has gone is in nobody's way.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(_) => return false,
        }
        self.notice.take_if(|notice| !notice.add(chunk.segment_len()));
        self.segments.insert(chunk.serial())
    }

    /// Says that the publisher is about to send, at `time` on the monotonic clock.
    pub fn set_active(&self, time: u64) {
        self.link.region.view().store(greeting::ACTIVE, time, Relaxed);
    }

    /// The CPU that the subscriber last waited on, or 0, and its process.
    pub fn seat(&self) -> (u64, i32) {
        (self.link.region.view().load(RECEIVER.cpu, Relaxed), Pid::as_raw(self.link.control.pid()))
    }

    pub fn set_crowded(&self, crowded: bool) {
        // The subscriber reads this line for every message, so it is written only on a change.
        if self.link.region.view().load(CROWDED, Relaxed) != u64::from(crowded) {
            self.link.region.view().store(CROWDED, crowded.into(), Relaxed);
        }
    }

    /// Whether segments are piling up in the socket.
    pub fn is_deaf(&mut self) -> bool {
        if self.unheard > MOST_UNHEARD && !self.link.control.is_unheard() {
            self.unheard = 0;
        }
        self.unheard > MOST_UNHEARD
    }

    pub fn drop_segment(&mut self, serial: u32) {
        if self.segments.remove(&serial) && !self.left {
            self.dropped.push(serial);
        }
    }

    pub fn report_dropped(&mut self) {
        while let Some(&serial) = self.dropped.last()
            && self.link.control.try_send(&Packet::numbered(packet::UNSEGMENT, serial), &[]).is_ok()
        {
            self.dropped.pop();
        }
    }

    /// The hot path: publishes a message that fits its line.
    #[inline(always)]
    pub fn push_inline(&mut self, tag: u8, len: usize, words: &Words) {
        self.wheel.push(form::INLINE, tag, len as u8, words);
        self.pushed();
    }

    pub fn push(&mut self, item: &Item, pool: &mut Pool) {
        let chunk = match &item.body {
            Body::Inline(words) => return self.push_inline(item.tag, item.len, words),
            Body::Pooled(chunk) => chunk,
        };
        let position = self.wheel.position();
        let mut place = [chunk.serial().into(), chunk.offset() as u64, item.len as u64, 0];
        if !self.introduce(chunk, pool) {
            self.wheel.push(form::GONE, 0, 0, &[]);
        } else if !item.is_large() {
            self.wheel.push(form::SMALL, item.tag, 0, &place);
            self.small.push_back((position, Arc::clone(chunk)));
        } else if let Ok(ticket) = self.tickets.issue((position, Arc::clone(chunk))) {
            place[3] = ticket as u64;
            let stamp = self.wheel.push(form::LARGE, item.tag, 0, &place);
            self.offers.push_back(Offer { position, stamp, ticket, len: item.len });
            self.offered_bytes += item.len;
        } else {
            self.broken = true;
        }
        self.pushed();
    }

    #[inline(always)]
    fn pushed(&mut self) {
        if self.wake_flag.must_wake(self.wheel.position()) {
            self.link.control.wake();
        }
        if !self.offers.is_empty() || !self.small.is_empty() {
            self.let_go();
        }
    }

    /// Lets go of what the subscriber has passed, or no longer wants.
    #[inline(never)]
    fn let_go(&mut self) {
        while self
            .small
            .front()
            .is_some_and(|&(position, _)| self.left || self.wheel.is_past(position))
        {
            self.small.pop_front();
        }
        while let Some(offer) = self.offers.front() {
            let out = self.tickets.get(offer.ticket).is_some_and(|sent| sent.0 == offer.position);
            let too_old = offer.position + (self.terms.depth as u64) < self.wheel.position()
                || self.offers.len() > MOST_LARGE
                || (self.offers.len() > 1 && self.offered_bytes > self.terms.bytes);
            if out
                && !self.left
                && !self.wheel.is_past(offer.position)
                && (self.terms.blocks() || !too_old)
            {
                break;
            }
            if out && self.wheel.revoke(offer.position, offer.stamp) {
                self.tickets.cancel(offer.ticket);
            }
            self.offered_bytes -= offer.len;
            self.offers.pop_front();
        }
    }

    pub fn prefetch_returns(&self) {
        self.tickets.prefetch();
    }

    /// Lets go of every chunk that the subscriber is done with.
    pub fn reclaim(&mut self) {
        if self.tickets.len() > 0 {
            self.broken |= self.tickets.reclaim().is_err();
        }
        if !self.small.is_empty() {
            self.broken |= self.wheel.refresh().is_err();
        }
        self.let_go();
    }

    /// Handles an event on the socket or the pidfd.
    pub fn hear(&mut self, watcher: (&Poller, usize)) {
        let heard = self.link.control.hear(true, Some(watcher));
        let closed = self.link.has_closed(RECEIVER);
        self.broken |= closed.is_err();
        self.left |= matches!(closed, Ok(true));
        if !matches!(heard, Ok(true)) {
            self.link.control.give_up();
        }
    }

    /// Stops feeding a subscriber after damage. What it holds stays its own until it hangs up.
    pub fn leave_if_broken(&mut self) {
        if self.broken && !std::mem::replace(&mut self.left, true) {
            // A mark that is neither open nor closed makes it report `Corrupt`.
            self.link.region.view().store(SENDER.closed, !CLOSED, Release);
            self.link.control.stop_speaking();
        }
    }
}
