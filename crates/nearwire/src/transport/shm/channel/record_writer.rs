//! Publishes a channel's records and wakes the receiver, and waits while the ring is full.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nearwire_sys::clock::Tick;

use super::receiver_death::ReceiverWatch;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{FIRST_LINE, kind, packet};
use crate::memory::region::{Access, Region, SharedMemory};
use crate::transport::shm::connection::link::Link;
use crate::transport::shm::connection::waker::Waker;
use crate::transport::shm::ring::buffer::{Writer, batch_position};
use crate::transport::shm::ring::cpu_hint::writer_shares_cpu;
use crate::transport::shm::ring::streaming::prefetch_again;
use crate::transport::shm::ring::wake_flag::Recheck;
use crate::wait::deadline::Deadline;
use crate::wait::spin::{BATCH_WAIT, RoomWaitPolicy};
use crate::wait::wakeup::Wakeup;

#[derive(Debug)]
pub struct RecordWriter {
    pub ring: Writer<Region>,
    pub waker: Waker,
    /// The position after the last message. Records about segments may follow it.
    pub last_message: u64,
    /// The bits that the next message's kind needs, whatever it holds.
    pub flags: u8,
    pub receiver: ReceiverWatch,
    wait_policy: RoomWaitPolicy,
    recheck: Recheck,
    /// The receiver's position that the last wait was for.
    wanted: u64,
    /// Whether [`arm`](Self::arm) has left the wake-up flag raised.
    is_armed: bool,
}

impl RecordWriter {
    pub fn new(link: Link, options: &Options) -> Self {
        // A broker must pass a stamp on, and not take it off.
        let stamps = options.stamp && !options.is_brokered;
        Self {
            ring: Writer::new(link.region.clone()),
            waker: Waker::new(&link),
            last_message: 0,
            flags: if stamps { kind::STAMPED } else { 0 },
            receiver: ReceiverWatch::new(link),
            wait_policy: RoomWaitPolicy::new(options.wait),
            recheck: Recheck::default(),
            wanted: 0,
            is_armed: false,
        }
    }

    /// Publishes a record that is a message. False if there is no room.
    #[inline(always)]
    pub fn push_message(&mut self, kind: u8, tag: u8, payload: &[u8]) -> bool {
        let Some(position) = self.ring.push(kind, tag, payload) else { return false };
        self.last_message = position;
        self.wake_receiver(position);
        if payload.len() <= FIRST_LINE {
            prefetch_again(&self.receiver.link.region, position as usize);
        }
        true
    }

    /// Publishes a record about a segment, for which there must be room.
    pub fn push_segment(&mut self, kind: u8, segment: usize) {
        let position = self.ring.push(kind, 0, &(segment as u64).to_ne_bytes());
        self.wake_receiver(position.expect("there is room"));
    }

    #[inline(always)]
    fn wake_receiver(&mut self, position: u64) {
        if !self.waker.published(&self.receiver.link, position) {
            // The receiver has hung up, and the next check will find out why.
            self.receiver.checked = Tick::STALE;
        }
    }

    /// Sends a message's descriptors ahead of it, and gives the bits that its kind needs. Its record
    /// must be the next.
    pub fn prepare_message(
        &mut self,
        fds: &[BorrowedFd<'_>],
        deadline: &mut Deadline,
    ) -> Result<u8> {
        let bits = self.send_fds(fds, deadline)? | self.flags;
        self.flags &= !kind::AFTER_MOVE;
        Ok(bits)
    }

    /// Sends descriptors ahead of their record, and gives the bit that its kind then needs.
    pub fn send_fds(&mut self, fds: &[BorrowedFd<'_>], deadline: &mut Deadline) -> Result<u8> {
        if fds.is_empty() {
            return Ok(0);
        }
        if self.receiver.link.control.send(&[packet::FDS], fds, deadline)? {
            return Ok(kind::WITH_FDS);
        }
        self.receiver.poll()?;
        self.fail_if_gone()?;
        Err(self.receiver.fail(Error::of(ErrorKind::PeerLost)))
    }

    /// Reads the receiver's position again.
    pub fn refresh(&mut self) -> Result<u64> {
        self.ring.refresh().map_err(|error| self.receiver.fail(error))
    }

    /// Whether the receiver has reached `position`. It reads the shared word only if it must.
    pub fn has_taken(&mut self, position: u64) -> Result<bool> {
        Ok(self.ring.taken() >= position || self.refresh()? >= position)
    }

    /// Whether the last message was still in the ring at the last [`refresh`](Self::refresh).
    pub fn has_untaken(&self) -> bool {
        self.ring.taken() < self.last_message
    }

    pub fn fail_if_gone(&mut self) -> Result<()> {
        self.receiver.fail_if_gone(|| Ok(self.ring.refresh()? < self.last_message))
    }

    /// Waits until the receiver reaches `room`. If it has to wait at all, it first waits a moment
    /// until the receiver reaches `batch` and a quarter of the ring is free.
    pub fn wait_for_room(
        &mut self,
        room: u64,
        batch: u64,
        last_len: usize,
        deadline: &mut Deadline,
    ) -> Result<()> {
        if room <= self.ring.taken() {
            return Ok(());
        }
        let capacity = self.receiver.link.region.view().capacity();
        let batch = batch.max(batch_position(self.ring.position(), capacity));
        let moment = deadline.within(BATCH_WAIT);
        if batch > room && !moment.is_zero() && self.refresh()? < room {
            self.wait_until(batch, last_len, &mut Deadline::In(moment))?;
        }
        if !self.wait_until(room, last_len, deadline)? {
            return Err(deadline.no_room());
        }
        // The receiver may have made room and then gone.
        self.fail_if_gone()
    }

    /// Waits until the receiver reaches `position`. False if the deadline passes first. `last_len`
    /// is the length of the last message, which the receiver may need a while to copy.
    pub fn wait_until(
        &mut self,
        position: u64,
        last_len: usize,
        deadline: &mut Deadline,
    ) -> Result<bool> {
        self.wanted = position;
        loop {
            // The position is read second. Otherwise a receiver that took its last message and
            // closed between the two reads would seem to have left that message.
            let is_there = self.fail_if_gone();
            if self.has_taken(position)? {
                return Ok(true);
            }
            is_there?;
            let shares_cpu = |_: &_| writer_shares_cpu(&self.receiver.link.region);
            let poll = |ring: &mut Writer<Region>| match ring.refresh() {
                Ok(taken) if taken < position => None,
                refreshed => Some(refreshed),
            };
            let ring = &mut self.ring;
            let spun = self.wait_policy.spin(ring, last_len, deadline, shares_cpu, poll);
            if let Some(refreshed) = spun {
                return refreshed.map(|_| true).map_err(|error| self.receiver.fail(error));
            }
            let left = deadline.left();
            if left == Some(Duration::ZERO) {
                // A dead receiver is a better error than a timeout.
                if self.receiver.checked != Tick::now() {
                    self.receiver.poll()?;
                }
                if !self.receiver.link.control.is_gone {
                    return Ok(false);
                }
            } else if self.wait_policy.sleeps() {
                let must_sleep = self.request_wake();
                let timeout = self.recheck.cap(left);
                let slept = if must_sleep { self.receiver.sleep(timeout) } else { Ok(()) };
                self.waker.flag.lower();
                slept?;
            } else {
                self.receiver.poll()?;
            }
        }
    }

    /// Asks for a wake-up at the wanted position. True if the caller should now sleep.
    fn request_wake(&mut self) -> bool {
        let fence = self.waker.flag.raise(self.wanted);
        self.recheck.note(fence);
        // An error is final, so the caller finds it with its next `fail_if_gone`.
        !fence.then::<Region, _>(|| self.has_taken(self.wanted).unwrap_or(true))
    }

    /// What to sleep on after a wait ran out of time. `None` if another is worth trying at once.
    pub fn arm(&mut self) -> Option<Wakeup<'_>> {
        let was_reported = self.receiver.has_reported_failure();
        if self.receiver.poll().and_then(|()| self.fail_if_gone()).is_err() {
            // The error is dropped here, so a close must still report it.
            self.receiver.is_failure_unreported = self.receiver.has_failed() && !was_reported;
            return None;
        }
        // If the ring had room, it was the socket that had none, and no wake-up comes for that.
        if self.wanted <= self.ring.taken() {
            return Some(Wakeup::timed(Wakeup::RETRY));
        }
        // The next send must take the slow path, which calls `disarm`.
        self.is_armed = true;
        self.receiver.checked = Tick::STALE;
        self.request_wake()
            .then(|| Wakeup::on(self.receiver.link.control.fds()).within(self.recheck.cap(None)))
    }

    pub fn disarm(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.waker.flag.lower();
        }
    }
}
