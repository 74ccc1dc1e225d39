//! The receiving end of one sender's ring. This is where a receiver learns that a sender has closed
//! or died. That is reported only after the sender's last record has been taken.

use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::barrier;

use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{DUE, RECEIVER, SENDER, WATCHES_EVENT};
use crate::memory::region::{Region, SharedMemory};
use crate::message::Message;
use crate::message::limit::Limit;
use crate::message::peer::{Numbering, Source, new_id};
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::transport::shm::connection::control::Packet;
use crate::transport::shm::connection::link::Link;
use crate::transport::shm::connection::peer_process::Watcher;
use crate::transport::shm::pool::mapped::MappedPool;
use crate::transport::shm::ring::buffer::{hides_record, written};
use crate::transport::shm::ring::cpu_hint::reader_shares_cpu;
use crate::transport::shm::ring::streaming::Streak;
use crate::transport::shm::ring::wake_flag::WakeFlag;
use crate::wait::poller::Poller;
use crate::wait::spin::WaitPolicy;

/// What differs between reading a channel's ring, a topic's, and the queue of a shared service.
pub trait RingReader: Sized {
    /// What the writer is called in errors.
    const PEER: &str;
    /// The bytes of one writer's large messages that may be held before further ones are copied.
    const MOST_HELD: usize;
    /// Whether a wait ends when a writer comes or goes, so that their messages can be put in order.
    const ORDERS_WRITERS: bool = false;

    fn new(region: Region, options: &Options) -> Self;

    /// The id of the writer's messages.
    fn writer_id(&self) -> u64 {
        new_id()
    }

    fn has_record(&self) -> bool;

    fn position(&self) -> u64;

    /// The hot path: takes the next message if it is of the most common kind, and otherwise leaves
    /// it to [`take`](Self::take). With a `wait_policy`, it spins a few microseconds for one.
    fn take_short(
        _: &mut RingReceiver<Self>,
        _: &Options,
        _: &mut Slots,
        _wait_policy: Option<&mut WaitPolicy>,
    ) -> Option<Message> {
        None
    }

    /// Takes a record of any kind, if there is one.
    fn take(
        receiver: &mut RingReceiver<Self>,
        options: &Options,
        slots: &mut Slots,
        watcher: Watcher<'_>,
    ) -> Result<Option<Event>>;

    /// Loads what taking the next message will need into the caches, and has no other effect.
    fn warm_up(_: &mut RingReceiver<Self>, _: &Options, _: &mut Slots) {}

    /// Handles a packet that only this kind of writer sends.
    fn handle_packet(
        &mut self,
        _: &mut Packet,
        _: &mut MappedPool,
        _: &Options,
        _: Watcher<'_>,
    ) -> Result<()> {
        Err(Error::corrupt("control packet"))
    }

    /// Removes what [`handle_packet`](Self::handle_packet) has added to the poller.
    fn unwatch(&self, _: &Poller) {}

    /// Leaves cleanly. It fails if messages are lost whose writer cannot learn of it.
    fn close(receiver: RingReceiver<Self>) -> Result<()>;

    /// Leaves a writer that has gone or broken the protocol.
    fn abandon(receiver: RingReceiver<Self>);
}

#[derive(Debug)]
pub struct RingReceiver<T> {
    pub ring: T,
    pub numbering: Numbering,
    pub wake_flag: WakeFlag<Region>,
    pub streak: Streak,
    /// Whether there is more to report than records: the sender is gone, or `fault` is set.
    has_event: bool,
    /// An error that is reported after the records that are in the ring.
    fault: Option<Error>,
    /// Whether the wake-up flag is raised and the ring is not polled.
    pub is_parked: bool,
    /// The position at the last [`is_idle`](Self::is_idle).
    seen: u64,
    pub link: Link,
    pub pool: MappedPool,
}

/// The start of a hot path: the header that `poll` finds at once, or with a `wait_policy`, within a
/// few microseconds.
#[inline(always)]
pub fn poll_briefly<H>(
    region: &Region,
    streak: &mut Streak,
    wait_policy: Option<&mut WaitPolicy>,
    poll: impl Fn() -> Option<H>,
) -> Option<H> {
    if let Some(header) = poll() {
        streak.found();
        return Some(header);
    }
    let wait_policy = wait_policy.filter(|wait_policy| wait_policy.would_spin())?;
    if reader_shares_cpu(region) {
        return None;
    }
    streak.caught_up(region);
    wait_policy.spin_briefly(poll)
}

impl<T: RingReader> RingReceiver<T> {
    pub fn new(link: Link, options: &Options) -> Self {
        let mut pool = MappedPool::new(link.region.clone(), T::MOST_HELD);
        if options.reserve > 0 {
            link.region.touch();
            pool.reserve(options.reserve);
        }
        let ring = T::new(link.region.clone(), options);
        Self {
            numbering: Numbering::new(Source::on_shm(
                ring.writer_id(),
                link.control.peer.identity,
                options,
            )),
            ring,
            wake_flag: link.wake_flag(RECEIVER, SENDER),
            streak: Streak::default(),
            has_event: link.control.peer.died_unwatched(),
            fault: None,
            is_parked: false,
            seen: u64::MAX,
            pool,
            link,
        }
    }

    /// Whether [`next_event`](Self::next_event) has something to do.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.ring.has_record() || self.has_event
    }

    /// Whether nothing was taken since the last call.
    pub fn is_idle(&mut self) -> bool {
        let position = self.ring.position();
        std::mem::replace(&mut self.seen, position) == position
    }

    /// When the sender expects to send next, if it has a steady rate and a CPU of its own.
    pub fn due(&self) -> Option<u64> {
        let due = self.link.region.load(DUE, Relaxed);
        (due != 0 && !reader_shares_cpu(&self.link.region)).then_some(due)
    }

    pub fn has_departed(&self) -> bool {
        self.link.control.is_gone || self.link.control.peer.died_unwatched()
    }

    /// Call after the reader has moved to `position`. It wakes a sender that waits for that room.
    #[inline(always)]
    pub fn wake_sender(&mut self, position: u64) {
        if self.wake_flag.must_wake(position) {
            self.link.control.wake();
        }
    }

    /// Carries on in this process, after the end has moved here as a token.
    pub fn arrive(&mut self, watcher: Watcher<'_>) -> Result<()> {
        self.wake_flag.moved(barrier::enrol());
        self.link.control.watch_process(watcher)?;
        self.has_event |= self.link.control.peer.died_unwatched();
        self.link.control.announce_move(true, 0)
    }

    /// Checks for damage that would make the ring look empty for ever.
    pub fn verify_empty(&mut self) {
        if self.hides_record() {
            self.set_fault(Error::corrupt("record header"));
        }
    }

    fn hides_record(&self) -> bool {
        hides_record(&self.link.region.view(), self.ring.position(), || self.ring.has_record())
    }

    /// Handles one packet, or if `thorough`, enough to know whether the sender has gone.
    pub fn read_packets(&mut self, thorough: bool, options: &Options, watcher: Watcher<'_>) {
        let handle =
            |packet: &mut Packet| self.ring.handle_packet(packet, &mut self.pool, options, watcher);
        match self.link.control.read_packets_with(thorough, watcher, handle) {
            // A sender publishes the record of one `FDS` packet before it sends the next.
            Ok(false) if !self.ring.has_record() => {
                self.set_fault(Error::corrupt("order of packets"));
            }
            Ok(_) => self.has_event |= self.link.control.is_gone,
            Err(error) => self.set_fault(error),
        }
        self.link.region.update_hint(WATCHES_EVENT, self.link.control.watches_event.into());
    }

    fn set_fault(&mut self, fault: Error) {
        self.fault = Some(fault);
        self.has_event = true;
    }

    /// Takes a record of any kind, or reports the sender's end. After an `Err` the ring goes on,
    /// and after `Closed` or `Failed` it must be removed.
    pub fn next_event(
        &mut self,
        options: &Options,
        slots: &mut Slots,
        watcher: Watcher<'_>,
    ) -> Result<Event> {
        let taken = T::take(self, options, slots, watcher).transpose();
        match taken.unwrap_or_else(|| self.after_last_record(options, watcher)) {
            Ok(Event::Message(message)) if message.len() > options.max_message => {
                Err(Limit::skipped(options, message.len()))
            }
            Err(error) => match error.kind() {
                ErrorKind::Exhausted | ErrorKind::TooLarge | ErrorKind::Lagged => Err(error),
                _ => Ok(Event::Failed(error)),
            },
            event => event,
        }
    }

    fn after_last_record(&mut self, options: &Options, watcher: Watcher<'_>) -> Result<Event> {
        // A packet that could not be read for lack of descriptors is tried again, since some may
        // have been closed meanwhile.
        let exhausted = self.fault.take_if(|fault| fault.kind() == ErrorKind::Exhausted);
        if exhausted.is_some() || self.link.control.peer.died_unwatched() {
            self.read_packets(true, options, watcher);
        }
        self.has_event = self.has_departed();
        if let Some(fault) = self.fault.take() {
            return Err(fault);
        }
        if !self.link.control.is_gone {
            return Ok(Event::Nothing);
        }
        // The closed mark is read first, because that makes the records before it visible.
        let has_closed = self.link.has_closed(SENDER)?;
        if self.ring.has_record() {
            return Ok(Event::Nothing);
        }
        // Only after a clean close must the positions agree. A sender that was killed may have
        // published a record and not yet stored its position.
        let is_at_end = written(&self.link.region.view()) == self.ring.position();
        if self.hides_record() || (has_closed && !is_at_end) {
            return Err(Error::corrupt("record header"));
        }
        if has_closed {
            return Ok(Event::Closed);
        }
        Err(Error::died(&self.link.control.peer.describe(T::PEER)))
    }
}
