//! A publisher: hands each message to all its subscribers.
//!
//! ```text
//! ShmPublisher          waits for room at the subscribers that block
//! ├─ discovery          finds new subscribers, and adds them to the fan-out
//! └─ fan_out            all subscribers, and the pool; each message is an `item`
//!    ├─ subscription    one subscriber's ring
//!    ├─ spool_writer    in place of a ring, for a subscriber that has stopped
//!    └─ history         the last messages, for `?retain`
//! ```

mod discovery;
mod fan_out;
mod history;
mod item;
mod spool_writer;
mod subscription;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nearwire_sys::clock::Tick;

use self::discovery::Discovery;
use self::fan_out::FanOut;
use self::item::{Body, Item};
use self::subscription::Subscription;
use super::broadcast_ring::to_words;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::FIRST_LINE;
use crate::memory::pool::Chunk;
use crate::memory::region::Region;
use crate::message::loan::Loan;
use crate::transport::shm::names::statistics::Counters;
use crate::transport::shm::ring::buffer::batch_position;
use crate::transport::shm::ring::cpu_hint::writer_shares_cpu;
use crate::transport::shm::ring::wake_flag::Recheck;
use crate::transport::{Outgoing, Publishing};
use crate::wait::deadline::Deadline;
use crate::wait::poller::Poller;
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
    wait_policy: RoomWaitPolicy,
    recheck: Recheck,
    blocked_on: BlockedOn,
    /// The key of the subscription whose wake-up flag is raised.
    raised: Option<usize>,
    discovery: Discovery,
}

impl ShmPublisher {
    pub fn open(address: &Address) -> Result<Self> {
        let (poller, options) = (Poller::new()?, &address.options);
        let discovery = Discovery::join(address, &poller)?;
        let counters = Counters::new(&discovery.listener.claim.name, options)?;
        let mut publisher = Self {
            fan_out: FanOut::new(poller, counters, options),
            checked: Tick::STALE,
            wait_policy: RoomWaitPolicy::new(options.wait),
            recheck: Recheck::default(),
            blocked_on: BlockedOn::NewSubscriber,
            raised: None,
            discovery,
        };
        publisher.discovery.scan(&mut publisher.fan_out).inspect_err(|_| publisher.leave(true))?;
        Ok(publisher)
    }

    /// Readable when a [`poll`](Self::poll) has something to do.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.fan_out.poller.as_fd()
    }

    /// The hot path: publishes a message that fits a slot, if that takes no check and no wait.
    #[inline(always)]
    pub fn push_at_once(&mut self, tag: u8, payload: &[u8]) -> bool {
        payload.len() <= FIRST_LINE
            && self.checked == Tick::now()
            && self.fan_out.push_inline(tag, payload)
    }

    fn leave(&mut self, is_clean: bool) {
        // A subscriber that has opened by now must still get the history, and learn of this end.
        self.discovery.listener.shut_down();
        self.discovery.must_scan = true;
        let _ = self.discovery.scan(&mut self.fan_out);
        self.fan_out.leave(is_clean);
    }

    /// Waits until every blocking subscriber can take a message, so that all get it or none.
    fn wait_for_all(
        &mut self,
        len: usize,
        chunk: Option<&Chunk>,
        deadline: &mut Deadline,
    ) -> Result<()> {
        self.check()?;
        let (mut is_first_wait, mut has_timed_out) = (true, false);
        loop {
            if let Some((key, room)) = self.fan_out.first_full(len) {
                let wants_batch = std::mem::take(&mut is_first_wait);
                if self.wait_for_one(key, room, wants_batch, deadline)? {
                    continue;
                }
                self.blocked_on = BlockedOn::Position(key, room);
            } else if chunk.is_none_or(|chunk| self.fan_out.send_segment(chunk))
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
        let subscription = &mut self.fan_out.subscriptions[key];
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
        let Some(subscription) = self.fan_out.subscriptions.get_mut(key) else { return false };
        self.raised = Some(key);
        let fence = subscription.waker.flag.raise(position);
        self.recheck.note(fence);
        !fence.then::<Region, _>(|| subscription.has_reached(position))
    }

    fn lower_flag(&mut self) {
        let raised = self.raised.take().and_then(|key| self.fan_out.subscriptions.get_mut(key));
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
        // While the name is missing, a new subscriber cannot say that it is there.
        self.discovery.must_scan |= self.discovery.listener.keep_name_now(&self.fan_out.poller)?;
        self.refresh_subscribers()?;
        self.fan_out.update_hints();
        self.fan_out.free_idle_memory(now);
        self.checked = now;
        Ok(())
    }

    /// Learns who has come and gone, and tries again to connect to those that are spooled.
    fn refresh_subscribers(&mut self) -> Result<()> {
        self.discovery.must_scan |= !self.fan_out.spooled.is_empty();
        self.poll(Some(Duration::ZERO))
    }

    /// Waits up to `timeout` for the kernel to report wake-ups, hang-ups, deaths and new
    /// subscribers.
    pub fn poll(&mut self, timeout: Option<Duration>) -> Result<()> {
        let mut timeout = if self.discovery.must_scan { Some(Duration::ZERO) } else { timeout };
        let accepted = loop {
            let has_all_events = self.fan_out.poller.wait(timeout)?;
            self.lower_flag();
            if self.fan_out.handle_events() {
                break self.discovery.accept(&self.fan_out.poller);
            }
            if has_all_events {
                break Ok(());
            }
            // One wait takes only so many events, and the listener's could be among the rest.
            timeout = Some(Duration::ZERO);
        };
        let admitted = accepted.and_then(|()| self.discovery.scan(&mut self.fan_out));
        // No message may be published past a subscriber that could not be admitted.
        admitted.inspect_err(|_| self.checked = Tick::STALE)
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
        let len = payload.len();
        // This wait comes before the allocation, so that the chunks that it frees can be reused.
        self.wait_for_all(len, None, &mut deadline)?;
        let body = if len <= FIRST_LINE {
            Body::Inline(to_words(payload))
        } else {
            let mut chunk = self.fan_out.allocate(len)?;
            chunk.bytes_mut()[..len].copy_from_slice(payload);
            self.wait_for_all(len, Some(&chunk), &mut deadline)?;
            Body::Pooled(Arc::new(chunk))
        };
        self.fan_out.push(Item { tag, len, body });
        Ok(())
    }

    fn loan(&mut self, len: usize) -> Result<Loan> {
        self.check()?;
        Ok(Loan::shared(self.fan_out.allocate(len)?, len))
    }

    fn send_loan(&mut self, loan: &mut Loan, mut deadline: Deadline) -> Result<()> {
        let (tag, len) = (loan.tag, loan.len);
        let chunk = loan.chunk().filter(|chunk| len > FIRST_LINE && self.fan_out.pool.owns(chunk));
        if chunk.is_none() {
            return self.send(tag, loan, &[], deadline);
        }
        self.wait_for_all(len, chunk, &mut deadline)?;
        if let Some(chunk) = loan.take_chunk() {
            self.fan_out.push(Item { tag, len, body: Body::Pooled(Arc::new(chunk)) });
        }
        Ok(())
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
        self.checked = Tick::STALE;
        Some(Wakeup::on([self.events()]).within(limit))
    }

    fn close(&mut self) -> Result<()> {
        self.leave(true);
        Ok(())
    }

    fn abort(&mut self) {
        self.leave(false);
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
