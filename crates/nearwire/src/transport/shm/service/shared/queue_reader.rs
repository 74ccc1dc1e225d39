//! A shared server's side of one client's queue.
//!
//! It takes the place of a ring in the server's fan-in. The connection's own ring stays empty, but its
//! region still has the wake-up flag, the closed mark and the released leases.

use std::os::fd::AsFd;

use nearwire_sys::edge_event::EdgeEvent;

use super::queue::{Entry, Queue, State};
use crate::address::options::Options;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::memory::layout::queue::{SLOTS, WAITING, WITHDRAWN};
use crate::memory::layout::{RECEIVER, kind, packet};
use crate::memory::region::Region;
use crate::message::Message;
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::transport::shm::connection::control::Packet;
use crate::transport::shm::connection::peer_process::{Signal, Watcher};
use crate::transport::shm::fan_in::FanIn;
use crate::transport::shm::fan_in::ring_receiver::{RingReader, RingReceiver};
use crate::transport::shm::pool::mapped::{Location, MappedPool};
use crate::wait::deadline::Deadline;
use crate::wait::poller::Poller;

#[derive(Debug, Default)]
pub struct QueueReader {
    /// `None` until the client's `QUEUE` packet has been read.
    queue: Option<Queue>,
    /// What this server writes into the requests that it claims.
    taker: u32,
    /// Wakes one of the client's servers.
    event: Option<EdgeEvent>,
    /// Every request before this position has a taker.
    next: u64,
    /// Whether the request at `next` lies in a segment that the client has yet to send.
    lacks_segment: bool,
    /// A request that is claimed, and for which there was no memory yet.
    claimed: Option<Box<Entry>>,
}

impl QueueReader {
    /// The number of the request that was taken last.
    pub fn last_taken(&self) -> u64 {
        self.next.wrapping_sub(1)
    }

    /// Claims the oldest request that waits, if this server can read it.
    #[inline]
    fn claim(&mut self, pool: &MappedPool) -> Option<Entry> {
        let queue = self.queue.as_ref()?;
        self.lacks_segment = false;
        // The limit keeps a client that writes nonsense from holding the server here.
        for _ in 0..2 * SLOTS {
            match queue.state(self.next) {
                State::Unwritten => break,
                State::Taken { .. } => self.next += 1,
                State::Overwritten { oldest } => self.next = oldest,
                State::Waiting => {
                    let entry = queue.copy(self.next);
                    let is_pooled = entry.kind & !kind::STAMPED == kind::POOLED;
                    if is_pooled && !pool.has_segment(entry.numbers()[0] as usize) {
                        self.lacks_segment = true;
                        break;
                    }
                    if queue.claim(self.next, self.taker) {
                        self.next += 1;
                        return Some(entry);
                    }
                }
            }
        }
        None
    }

    fn attach(
        &mut self,
        packet: &mut Packet,
        options: &Options,
        watcher: Watcher<'_>,
    ) -> Result<()> {
        let (taker, Some((poller, key))) = (packet.number(), watcher) else { return Ok(()) };
        let is_valid = self.queue.is_none() && taker != WAITING && taker < WITHDRAWN;
        let file =
            packet.fds.first().filter(|_| is_valid).ok_or_else(|| Error::corrupt("queue"))?;
        let queue = Queue::map(file.as_fd(), options)?;
        if let Some(fd) = packet.fds.drain(1..).next() {
            let event = EdgeEvent::received(fd).ok_or_else(|| Error::corrupt("queue"))?;
            event.watch_in_turn(poller, Signal::Event.key(key)).doing("watch a descriptor")?;
            self.event = Some(event);
        }
        (self.queue, self.taker) = (Some(queue), taker);
        Ok(())
    }
}

impl RingReader for QueueReader {
    const PEER: &str = "client";
    const MOST_HELD: usize = 1 << 30;

    fn new(_: Region, _: &Options) -> Self {
        Self::default()
    }

    #[inline(always)]
    fn has_record(&self) -> bool {
        match self.queue.as_ref().map(|queue| queue.state(self.next)) {
            None | Some(State::Unwritten) => self.claimed.is_some(),
            Some(State::Waiting) => !self.lacks_segment,
            Some(_) => true,
        }
    }

    fn position(&self) -> u64 {
        0
    }

    #[inline]
    fn take(
        receiver: &mut RingReceiver<Self>,
        options: &Options,
        slots: &mut Slots,
        _: Watcher<'_>,
    ) -> Result<Option<Event>> {
        let RingReceiver { ring: reader, pool, numbering, .. } = receiver;
        let earlier = reader.claimed.take().map(|entry| *entry);
        let Some(entry) = earlier.or_else(|| reader.claim(pool)) else { return Ok(None) };
        let mut message = match to_message(&entry, pool, options, slots) {
            Err(error) if error.kind() == ErrorKind::Exhausted => {
                reader.claimed = Some(entry.into());
                return Err(error);
            }
            message => message?,
        };
        message.set_source((numbering.source, reader.last_taken()));
        if entry.kind & kind::STAMPED != 0 {
            message.take_stamp();
        }
        Ok(Some(Event::Message(message)))
    }

    fn handle_packet(
        &mut self,
        packet: &mut Packet,
        pool: &mut MappedPool,
        options: &Options,
        watcher: Watcher<'_>,
    ) -> Result<()> {
        self.lacks_segment = false;
        match packet.bytes[0] {
            packet::QUEUE => self.attach(packet, options, watcher),
            _ => pool.handle_packet(packet, options),
        }
    }

    /// The event outlives this server's descriptor, so closing that would leave it in the poller.
    fn unwatch(&self, poller: &Poller) {
        self.event.iter().for_each(|event| poller.remove(event));
    }

    /// The requests that it leaves are for the other servers.
    fn close(mut receiver: RingReceiver<Self>) -> Result<()> {
        receiver.link.close(RECEIVER);
        receiver.link.close_reverse();
        Ok(())
    }

    fn abandon(mut receiver: RingReceiver<Self>) {
        receiver.link.control.hang_up();
        receiver.link.close_reverse();
    }
}

#[inline]
fn to_message(
    entry: &Entry,
    pool: &mut MappedPool,
    options: &Options,
    slots: &mut Slots,
) -> Result<Message> {
    match entry.kind & !kind::STAMPED {
        kind::PLAIN => Ok(slots.copy_small(0, entry.payload())),
        kind::POOLED => pool.message(0, Location::from_words(&entry.numbers()), options, slots),
        _ => Err(Error::corrupt("request")),
    }
}

/// The next event of any client, with its key.
#[inline]
pub fn recv_keyed(
    fan_in: &mut FanIn<QueueReader>,
    deadline: &mut Deadline,
) -> Result<(usize, Result<Event>)> {
    let key = fan_in.ready(deadline)?.ok_or(Error::of(ErrorKind::Closed))?;
    let event = fan_in.step(key);
    // A wake-up reaches one server, and this one may have used up several. It is busy from now on, so
    // it passes them on to the next for the requests that it leaves.
    let is_busy = matches!(event, Ok(Event::Message(_)) | Err(_));
    if is_busy && std::mem::take(&mut fan_in.has_slept) {
        let readers = fan_in.rings.active.iter().map(|&key| &fan_in.rings[key].ring);
        for event in readers.filter(|reader| reader.has_record()).flat_map(|reader| &reader.event) {
            event.wake();
        }
    }
    Ok((key, event))
}
