//! The receiving end of one sender's ring.

use nearwire_sys::barrier;

use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{RECEIVER, SENDER};
use crate::memory::region::Region;
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::transport::shm::connection::control::{Packet, Watcher};
use crate::transport::shm::connection::link::{Link, share_cpu};
use crate::transport::shm::pool::mapped::MappedPool;
use crate::transport::shm::ring::buffer::Corrupt;
use crate::transport::shm::ring::wake_flag::{Fence, WakeFlag};
use crate::wait::spin::Streak;

/// A kind of ring, as its reader sees it.
pub trait Track: Sized {
    /// What the writer is called in errors.
    const PEER: &str;
    /// The bytes of one writer's large messages that may be held before further ones are copied.
    const MOST_HELD: usize;

    /// Whether a wait ends when a writer comes or goes, so that their messages can be put in order.
    const ORDERS_WRITERS: bool = false;

    fn new(region: Region, options: &Options) -> Self;

    fn has_record(&self) -> bool;

    fn position(&self) -> u64;

    /// Checks that a ring that looks empty is so.
    fn audit(&self) -> Result<(), Corrupt>;

    /// Whether the reader stands exactly where a writer that has stopped left off.
    fn is_at_end(&self) -> bool;

    /// Takes a record of any kind, if there is one.
    fn take(
        receiver: &mut RingReceiver<Self>,
        options: &Options,
        slots: &mut Slots,
        watcher: Watcher<'_>,
    ) -> Result<Option<Event>>;

    /// Handles a packet that only this kind of writer sends.
    fn heed(_: &Packet, _: &mut MappedPool, _: &Options) -> Result<()> {
        Err(Error::corrupt("control packet"))
    }

    /// Leaves cleanly. It fails if messages are lost whose writer cannot learn of it.
    fn close(receiver: RingReceiver<Self>) -> Result<()>;

    /// Leaves a writer that has gone or broken the protocol.
    fn abandon(receiver: RingReceiver<Self>) {
        receiver.link.control.hang_up();
    }
}

#[derive(Debug)]
pub struct RingReceiver<T> {
    pub ring: T,
    pub wake_flag: WakeFlag<Region>,
    pub streak: Streak,
    /// Whether there is more to do than take records: the sender is gone, or `fault` is set.
    stirred: bool,
    fault: Option<Error>,
    /// Whether the flag is up, so that only the bell brings this receiver another turn.
    pub parked: bool,
    /// The position at the last [`is_idle`](Self::is_idle).
    seen: u64,
    pub link: Link,
    pub pool: MappedPool,
}

impl<T: Track> RingReceiver<T> {
    pub fn new(link: Link, options: &Options) -> Self {
        Self {
            ring: T::new(link.region.clone(), options),
            wake_flag: link.wake_flag(RECEIVER, SENDER),
            stirred: link.control.died_unseen(),
            streak: Streak::default(),
            fault: None,
            parked: false,
            seen: u64::MAX,
            pool: MappedPool::new(link.region.clone(), T::MOST_HELD),
            link,
        }
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.ring.has_record() || self.stirred
    }

    /// Whether nothing was taken since the last call.
    pub fn is_idle(&mut self) -> bool {
        std::mem::replace(&mut self.seen, self.ring.position()) == self.ring.position()
    }

    #[inline]
    pub fn shares_cpu(&self) -> bool {
        share_cpu(&self.link.region, RECEIVER, SENDER)
    }

    pub fn has_departed(&self) -> bool {
        self.link.control.is_gone() || self.link.control.died_unseen()
    }

    pub fn holds_messages(&self) -> bool {
        !self.pool.is_empty()
    }

    pub fn raise_flag(&mut self) -> Fence {
        self.wake_flag.raise(self.ring.position() + 1)
    }

    pub fn lower_flag(&mut self) {
        self.wake_flag.lower();
    }

    pub fn arrive(&mut self, watcher: Watcher<'_>) -> Result<()> {
        self.wake_flag.moved(barrier::enrol());
        self.link.control.find_process(watcher)?;
        self.stirred |= self.link.control.died_unseen();
        self.link.control.announce_move(true)
    }

    /// Looks for damage that would keep the ring empty for ever.
    pub fn audit(&mut self) {
        if self.ring.audit().is_err() {
            self.stir(Error::corrupt("record header"));
        }
    }

    /// Handles one packet, or if `thorough`, enough to know whether the sender has gone.
    pub fn hear(&mut self, thorough: bool, options: &Options, watcher: Watcher<'_>) {
        let heed = |packet: &Packet| T::heed(packet, &mut self.pool, options);
        match self.link.control.hear_with(thorough, watcher, heed) {
            // A sender publishes one parcel's record before it sends the next parcel.
            Ok(false) if !self.ring.has_record() => self.stir(Error::corrupt("order of packets")),
            Ok(_) => self.stirred |= self.link.control.is_gone(),
            Err(error) => self.stir(error),
        }
    }

    fn stir(&mut self, fault: Error) {
        self.fault = Some(fault);
        self.stirred = true;
    }

    /// Takes a record of any kind, or reports the sender's end. After an `Err` the receiver goes on.
    pub fn turn(
        &mut self,
        options: &Options,
        slots: &mut Slots,
        watcher: Watcher<'_>,
    ) -> Result<Event> {
        let turn = T::take(self, options, slots, watcher).transpose();
        match turn.unwrap_or_else(|| self.after_last_record(options, watcher)) {
            Ok(Event::Message(message)) if message.len() > options.max_message => {
                Err(Limit::skipped(options, message.len()))
            }
            Err(error)
                if !matches!(
                    error.kind(),
                    ErrorKind::Exhausted | ErrorKind::TooLarge | ErrorKind::Lagged
                ) =>
            {
                Ok(Event::Failed(error))
            }
            turn => turn,
        }
    }

    fn after_last_record(&mut self, options: &Options, watcher: Watcher<'_>) -> Result<Event> {
        // A lack of descriptors may have passed since it was noted.
        let starved = self.fault.take_if(|fault| fault.kind() == ErrorKind::Exhausted).is_some();
        if starved || self.link.control.died_unseen() {
            self.hear(true, options, watcher);
        }
        self.stirred = self.has_departed();
        if let Some(fault) = self.fault.take() {
            return Err(fault);
        }
        if !self.link.control.is_gone() {
            return Ok(Event::Nothing);
        }
        // The mark is read first: it makes the records before it visible.
        let closed = self.link.has_closed(SENDER)?;
        if self.ring.has_record() {
            return Ok(Event::Nothing);
        }
        if self.ring.audit().is_err() || (closed && !self.ring.is_at_end()) {
            return Err(Error::corrupt("record header"));
        }
        if closed {
            return Ok(Event::Closed);
        }
        Err(Error::died(&self.link.control.describe(T::PEER)))
    }
}
