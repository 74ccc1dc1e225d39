//! A publisher: hands each message to all its subscribers.
//!
//! ```text
//! ShmPublisher          waits for room at the subscribers that block
//! ├─ admission          says which thread runs the `discovery` of new subscribers
//! └─ fan_out            all subscribers; each message is an `item`
//!    ├─ subscription    one subscriber's ring
//!    ├─ spool_writer    in place of a ring, for a subscriber that has stopped
//!    ├─ history         the last messages, for `?retain`
//!    ├─ store           the messages in the pool, and who holds them
//!    └─ cpu_sharing     tells subscribers when not to spin
//! ```
//!
//! The first send of each timer tick *checks* for new subscribers, which takes system calls. At a
//! low rate that is every send. So a publisher whose subscribers keep waiting for it pushes the message
//! first and checks afterwards, and then gives the same message to whoever is new. If that fails, the
//! message stays open, and the next send, flush or close finishes it or gives the error.

mod admission;
mod cpu_sharing;
mod discovery;
mod fan_out;
mod history;
mod item;
mod spool_writer;
mod store;
mod subscription;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nearwire_sys::clock::Tick;

use self::admission::Admission;
use self::fan_out::FanOut;
use self::store::Kept;
use self::subscription::Subscription;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::LONGEST_SMALL;
use crate::memory::pool::{Chunk, SegmentInfo};
use crate::memory::region::Region;
use crate::message::loan::Loan;
use crate::transport::shm::ring::buffer::batch_position;
use crate::transport::shm::ring::cpu_hint::writer_shares_cpu;
use crate::transport::shm::ring::wake_flag::Recheck;
use crate::transport::{Outgoing, Publishing};
use crate::wait::deadline::Deadline;
use crate::wait::spin::{BATCH_WAIT, RoomWaitPolicy};
use crate::wait::wakeup::Wakeup;

/// What the last call that ran out of time was waiting for.
#[derive(Clone, Copy, Debug)]
enum BlockedOn {
    /// The subscriber with this key, to reach this position.
    Position(usize, u64),
    /// Room in a socket or a spool, for which no wake-up comes.
    Socket,
    NewSubscriber,
}

pub struct ShmPublisher {
    fan_out: FanOut,
    /// When [`check`](Self::check) last ran. `STALE` makes the next send run it.
    checked: Tick,
    /// Whether a send pushes its message before it checks.
    checks_later: bool,
    wait_policy: RoomWaitPolicy,
    recheck: Recheck,
    blocked_on: BlockedOn,
    /// The key of the subscription whose wake-up flag is raised.
    raised: Option<usize>,
    /// The error that left the last message open. The next send or flush gives it.
    unreported: Option<Error>,
    admission: Admission,
}

impl ShmPublisher {
    pub fn open(address: &Address) -> Result<Self> {
        let (admission, fan_out) = Admission::open(address)?;
        Ok(Self {
            fan_out,
            checked: Tick::STALE,
            checks_later: false,
            wait_policy: RoomWaitPolicy::new(address.options.wait),
            recheck: Recheck::default(),
            blocked_on: BlockedOn::NewSubscriber,
            raised: None,
            unreported: None,
            admission,
        })
    }

    /// Readable when a [`poll`](Self::poll) has something to do.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.fan_out.poller.as_fd()
    }

    /// The hot path: publishes a message that is copied, if that takes no wait and no check before it.
    #[inline(always)]
    pub fn push_at_once(&mut self, tag: u8, payload: &[u8], deadline: Deadline) -> bool {
        let may_push = self.checks_later || self.checked == Tick::now();
        if !may_push || !self.fan_out.push_at_once(tag, payload) {
            return false;
        }
        if !self.checks_later || self.checked == Tick::now() {
            self.fan_out.commit_at_once();
        } else {
            self.check_after_push_at_once(tag, payload, deadline);
        }
        true
    }

    #[inline(never)]
    fn check_after_push_at_once(&mut self, tag: u8, payload: &[u8], mut deadline: Deadline) {
        let kept = self.fan_out.keep_pushed(tag, payload);
        self.check_after_push(kept, &mut deadline);
    }

    fn check_after_push(&mut self, kept: Kept, deadline: &mut Deadline) {
        self.fan_out.leave_open(kept);
        // Some subscribers have the message, so this send has succeeded whatever happens now.
        if let Err(error) = self.finish_open(deadline)
            && !error.is_wait()
        {
            self.unreported = Some(error);
        }
    }

    /// Gives the open message, if there is one, to the subscribers that have not had it.
    #[inline]
    fn finish_open(&mut self, deadline: &mut Deadline) -> Result<()> {
        let Some(item) = self.fan_out.open_item() else { return Ok(()) };
        self.check()?;
        self.wait_for_all(item.len, item.place().map(|place| place.segment), deadline)?;
        self.fan_out.finish_open();
        Ok(())
    }

    /// The start of any send but the hot path's.
    #[inline]
    fn begin_send(&mut self, deadline: &mut Deadline) -> Result<()> {
        self.unreported.take().map_or(Ok(()), Err)?;
        self.finish_open(deadline)?;
        if self.checks_later { Ok(()) } else { self.check() }
    }

    /// Publishes a message for which every blocking subscriber has room.
    fn publish(&mut self, kept: Kept, deadline: &mut Deadline) {
        self.fan_out.push(&kept.item);
        if self.checks_later && self.checked != Tick::now() {
            self.check_after_push(kept, deadline);
        } else {
            self.fan_out.commit(kept);
        }
    }

    /// It fails if the last message was open, and a subscriber is left without it.
    fn leave(&mut self, is_clean: bool) -> Result<()> {
        // A subscriber that has opened by now must still get the history, and learn of this end.
        let mut admitted = self.admission.close(&mut self.fan_out);
        let is_open = self.fan_out.open_item().is_some();
        if is_open && admitted.is_err() {
            // The descriptors of those who have the message may be enough for those who do not.
            self.fan_out.leave_those_with_open_message(is_clean);
            admitted = self.admission.close(&mut self.fan_out);
        }
        // One that has no room for the open message counts it as missed.
        self.fan_out.finish_open();
        self.fan_out.leave(is_clean);
        let remedy = "a new subscriber has not had the last message";
        if is_open { admitted.map_err(|error| error.remedy(remedy)) } else { Ok(()) }
    }

    /// Waits until every blocking subscriber can take a message, so that all get it or none.
    fn wait_for_all(
        &mut self,
        len: usize,
        segment: Option<SegmentInfo>,
        deadline: &mut Deadline,
    ) -> Result<()> {
        let (mut is_first_wait, mut has_timed_out) = (true, false);
        loop {
            if let Some((key, room)) = self.fan_out.first_full(len) {
                let wants_batch = std::mem::take(&mut is_first_wait);
                if self.wait_for_one(key, room, wants_batch, deadline)? {
                    continue;
                }
                self.blocked_on = BlockedOn::Position(key, room);
            } else if segment.is_none_or(|segment| self.fan_out.send_segment(segment))
                && self.fan_out.spooled.values_mut().all(|spool| spool.has_room(len))
            {
                return Ok(());
            } else if !deadline.passed() {
                self.poll(Some(deadline.within(Wakeup::RETRY)))?;
                self.refresh_subscribers()?;
                continue;
            } else {
                self.blocked_on = BlockedOn::Socket;
            }
            if has_timed_out {
                return Err(deadline.no_room());
            }
            // The subscriber that is in the way may have died, so there is one more attempt.
            has_timed_out = true;
            self.refresh_subscribers()?;
        }
    }

    /// Waits for a subscriber to reach `room`, or for any event. With `wants_batch` it waits only a
    /// moment, and for a quarter of the subscriber's queue. False if the deadline had passed.
    fn wait_for_one(
        &mut self,
        key: usize,
        room: u64,
        wants_batch: bool,
        deadline: &mut Deadline,
    ) -> Result<bool> {
        let Some(subscription) = self.fan_out.get_mut(key) else { return Ok(true) };
        let has_room = subscription.has_reached(room);
        if has_room || deadline.passed() {
            return Ok(has_room);
        }
        let batch = batch_position(subscription.ring.position(), subscription.policy.depth);
        let is_batch = wants_batch && batch > room;
        let position = if is_batch { batch } else { room };
        let shares_cpu = |subscription: &Subscription| writer_shares_cpu(&subscription.link.region);
        let poll =
            |subscription: &mut Subscription| subscription.has_reached(position).then_some(());
        if self.wait_policy.spin(subscription, 0, deadline, shares_cpu, poll).is_some() {
            return Ok(true);
        }
        let timeout = if is_batch { Some(deadline.within(BATCH_WAIT)) } else { deadline.left() };
        if !self.wait_policy.sleeps() {
            self.poll(Some(Duration::ZERO))?;
        } else if self.request_wake(key, position) {
            let timeout = self.recheck.cap(timeout);
            self.poll(timeout)?;
        }
        self.lower_flag();
        Ok(true)
    }

    /// Asks a subscriber for a wake-up at `position`. False if it is there already, or has gone.
    fn request_wake(&mut self, key: usize, position: u64) -> bool {
        self.lower_flag();
        let Some(subscription) = self.fan_out.get_mut(key) else { return false };
        self.raised = Some(key);
        let fence = subscription.waker.flag.raise(position);
        self.recheck.note(fence);
        !fence.then::<Region, _>(|| subscription.has_reached(position))
    }

    fn lower_flag(&mut self) {
        let raised = self.raised.take().and_then(|key| self.fan_out.get_mut(key));
        if let Some(subscription) = raised {
            subscription.waker.flag.lower();
        }
    }

    /// Once a tick: admits new subscribers, removes dead ones, and frees idle memory.
    #[inline(always)]
    fn check(&mut self) -> Result<()> {
        let now = Tick::now();
        if self.checked == now { Ok(()) } else { self.check_at(now) }
    }

    #[cold]
    fn check_at(&mut self, now: Tick) -> Result<()> {
        self.fan_out.reclaim();
        self.checks_later = false;
        self.admission.keep_name(&self.fan_out)?;
        self.refresh_subscribers()?;
        self.fan_out.update_hints();
        self.fan_out.free_idle_memory(now);
        self.checked = now;
        self.checks_later = self.fan_out.may_leave_open() && self.fan_out.is_awaited();
        Ok(())
    }

    /// Learns who has come and gone, and tries again to connect to those that are spooled.
    fn refresh_subscribers(&mut self) -> Result<()> {
        self.poll_and_admit(Some(Duration::ZERO), true)
    }

    /// Waits up to `timeout` for the kernel to report wake-ups, hang-ups, deaths and new
    /// subscribers.
    pub fn poll(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.poll_and_admit(timeout, false)
    }

    fn poll_and_admit(&mut self, timeout: Option<Duration>, retries_spooled: bool) -> Result<()> {
        let mut timeout = if self.admission.is_due() { Some(Duration::ZERO) } else { timeout };
        let is_notified = loop {
            let has_all_events = self.fan_out.poller.wait(timeout)?;
            self.lower_flag();
            let is_notified = self.fan_out.handle_events(|gone| self.admission.forget(gone));
            if is_notified || has_all_events {
                break is_notified;
            }
            // One wait takes only so many events, and the listener's could be among the rest.
            timeout = Some(Duration::ZERO);
        };
        let admitted = self.admission.admit(&mut self.fan_out, is_notified, retries_spooled);
        self.checks_later &= self.fan_out.may_leave_open();
        // No message may be published past a subscriber that could not be admitted.
        admitted.inspect_err(|_| self.check_before_next_send())
    }

    fn check_before_next_send(&mut self) {
        (self.checked, self.checks_later) = (Tick::STALE, false);
    }
}

impl Outgoing for ShmPublisher {
    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        _: &[BorrowedFd<'_>],
        mut deadline: Deadline,
    ) -> Result<()> {
        let (len, deadline) = (payload.len(), &mut deadline);
        self.begin_send(deadline)?;
        // This wait comes before the copy, so that the chunks that it frees can be reused.
        self.wait_for_all(len, None, deadline)?;
        let kept = self.fan_out.store_copy(tag, payload)?;
        if let Some(place) = kept.item.place()
            && let Err(error) = self.wait_for_all(len, Some(place.segment), deadline)
        {
            self.fan_out.store.discard(kept);
            return Err(error);
        }
        self.publish(kept, deadline);
        Ok(())
    }

    fn loan(&mut self, len: usize) -> Result<Loan> {
        self.check()?;
        Ok(Loan::shared(self.fan_out.allocate(len)?, len))
    }

    fn send_loan(&mut self, loan: &mut Loan, mut deadline: Deadline) -> Result<()> {
        let (tag, len) = (loan.tag, loan.len);
        let is_shareable =
            |chunk: &&Chunk| len > LONGEST_SMALL && self.fan_out.store.pool.owns(chunk);
        let Some(segment) = loan.chunk().filter(is_shareable).map(Chunk::segment_info) else {
            return self.send(tag, loan, &[], deadline);
        };
        self.begin_send(&mut deadline)?;
        self.wait_for_all(len, Some(segment), &mut deadline)?;
        if let Some(chunk) = loan.take_chunk() {
            let kept = self.fan_out.store.insert_large(tag, len, chunk);
            self.publish(kept, &mut deadline);
        }
        Ok(())
    }

    fn flush(&mut self, deadline: &mut Deadline) -> Result<()> {
        self.unreported.take().map_or(Ok(()), Err)?;
        self.finish_open(deadline)
    }

    fn arm(&mut self) -> Option<Wakeup<'_>> {
        let limit = match self.blocked_on {
            BlockedOn::Position(key, position) => {
                if !self.request_wake(key, position) {
                    return None;
                }
                self.recheck.cap(None)
            }
            BlockedOn::Socket => Some(Wakeup::RETRY),
            BlockedOn::NewSubscriber => None,
        };
        // The next call then polls, which lowers the flag.
        self.check_before_next_send();
        Some(Wakeup::on([self.events()]).within(limit))
    }

    fn close(&mut self) -> Result<()> {
        self.leave(true)
    }

    fn abort(&mut self) {
        let _ = self.leave(false);
    }
}

impl Publishing for ShmPublisher {
    fn subscribers(&mut self) -> Result<usize> {
        self.refresh_subscribers()?;
        Ok(self.fan_out.subscribers())
    }

    fn wait_for_subscribers(&mut self, count: usize, mut deadline: Deadline) -> Result<()> {
        self.refresh_subscribers()?;
        while self.fan_out.subscribers() < count {
            self.blocked_on = BlockedOn::NewSubscriber;
            if deadline.passed() {
                let present = self.fan_out.subscribers();
                let cause = format!("only {present} of {count} subscribers came in time");
                return Err(Error::new(ErrorKind::TimedOut, cause));
            }
            self.poll(deadline.left())?;
        }
        Ok(())
    }
}
