//! A fan-in's senders: it takes their events, admits new ones, and removes those that have gone.

use std::time::Duration;

use nearwire_sys::clock::Tick;

use super::ring_receiver::{RingReader, RingReceiver};
use super::ring_set::RingSet;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{MESSAGES, PEERS};
use crate::message::Message;
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::transport::shm::connection::link::Link;
use crate::transport::shm::connection::listener::Listener;
use crate::transport::shm::connection::peer_process::Signal;
use crate::transport::shm::names::socket::LISTENER;
use crate::transport::shm::names::statistics::Counters;
use crate::wait::early_wake::{Alarm, EarlyWake};
use crate::wait::poller::Poller;
use crate::wait::spin::WaitPolicy;

/// While rings are parked, their sockets are polled after this many messages or spins.
const POLL_EVERY: u32 = 512;
/// After this many receives in one timer tick, only one in [`CLOCK_EVERY`] reads the clock, which is
/// a tenth of the work for a short message.
const BUSY_TICK: u32 = 4096;
const CLOCK_EVERY: u32 = 16;
/// The most senders that are admitted at once, so that a crowd does not hold up those already here.
const MOST_ADMITTED: usize = 256;

#[derive(Debug)]
pub struct FanIn<T> {
    pub rings: RingSet<T>,
    pub counters: Counters,
    /// The owner sets this while it knows that more senders will come. A wait then goes on even if
    /// no sender is left.
    pub expects_senders: bool,
    /// Whether a sender may have come or gone since the owner last cleared this.
    pub has_changed: bool,
    /// Whether a sender has gone since `NoSenders` was last given.
    pub has_lost_sender: bool,
    /// Whether it has slept in its poller since the owner last cleared this.
    pub has_slept: bool,
    /// When the sockets were last polled.
    pub(super) polled: Tick,
    /// Counts down from [`POLL_EVERY`].
    until_poll: u32,
    /// The receives since the last poll, and how many more skip the clock.
    since_poll: u32,
    until_clock: u32,
    /// The length of the last message if it was large, and otherwise 0. It lengthens the next spin.
    pub last_len: usize,
    pub wait_policy: WaitPolicy,
    pub(super) early_wake: EarlyWake,
    /// An alarm whose sleep is over and whose spin is next, and the count of messages at that time.
    pub(super) alarm: Option<(Alarm, u64)>,
    pub slots: Slots,
    pub options: Options,
    /// An event with the key [`LISTENER`] sets `has_changed`, and admits the senders that wait.
    pub poller: Poller,
    pub listener: Option<Listener>,
    /// The lack of resources that keeps a sender out. It is reported when there is nothing else to
    /// do.
    pub(super) admit_error: Option<Error>,
}

impl<T: RingReader> FanIn<T> {
    pub fn new(poller: Poller, counters: Counters, options: &Options) -> Self {
        if options.reserve > 0 {
            counters.touch();
        }
        Self {
            rings: RingSet::new(options.wait),
            counters,
            expects_senders: false,
            has_changed: false,
            has_lost_sender: false,
            has_slept: false,
            polled: Tick::STALE,
            until_poll: POLL_EVERY,
            since_poll: 0,
            until_clock: 0,
            last_len: 0,
            wait_policy: WaitPolicy::new(options.wait),
            early_wake: EarlyWake::new(options.wait),
            alarm: None,
            slots: Slots::reserved(options.reserve),
            options: *options,
            poller,
            listener: None,
            admit_error: None,
        }
    }

    pub fn with_listener(listener: Listener) -> Result<Self> {
        let (name, options) = (&listener.socket.claim.name, &listener.options);
        let mut fan_in = Self::new(Poller::new()?, Counters::new(name, options)?, options);
        fan_in.poller.add(&listener, LISTENER)?;
        fan_in.listener = Some(listener);
        Ok(fan_in)
    }

    pub fn with_link(poller: Poller, link: Link, options: &Options) -> Result<Self> {
        let mut fan_in = Self::new(poller, Counters::in_ring(link.region.clone()), options);
        fan_in.add(link)?;
        Ok(fan_in)
    }

    /// The hot path: a message from the only active sender, after a brief spin if `waits`.
    #[inline(always)]
    pub fn recv_short(&mut self, waits: bool) -> Option<Message> {
        let key = self.sole_sender()?;
        self.take_short(key, waits)
    }

    /// The only sender that is not parked, unless it is time to check for others.
    #[inline(always)]
    pub fn sole_sender(&mut self) -> Option<usize> {
        let &[key] = &self.rings.active[..] else { return None };
        (!self.is_poll_due()).then_some(key)
    }

    #[inline(always)]
    pub fn take_short(&mut self, key: usize, waits: bool) -> Option<Message> {
        let receiver = self.rings.get_mut(key)?;
        let wait_policy = waits.then_some(&mut self.wait_policy);
        self.counters.counting(
            waits,
            #[inline(always)]
            || T::take_short(receiver, &self.options, &mut self.slots, wait_policy),
        )
    }

    /// Counts a message that was taken. `len` may be 0 for a small one.
    #[inline(always)]
    pub fn count_message(&mut self, len: usize) {
        self.last_len = len;
        self.counters.add(MESSAGES, 1);
    }

    /// Takes the next event of one ring, and removes the ring after its last.
    #[inline(never)]
    pub fn step(&mut self, key: usize) -> Result<Event> {
        let watcher = Some((&self.poller, key));
        let event = self.rings[key].next_event(&self.options, &mut self.slots, watcher)?;
        match &event {
            Event::Message(message) => self.count_message(message.len()),
            Event::Closed | Event::Failed(_) => {
                self.has_lost_sender = true;
                self.remove(key);
            }
            _ => {}
        }
        Ok(event)
    }

    /// Whether it is time to poll the sockets. Otherwise busy senders would keep new and parked
    /// ones waiting for ever. It happens once a tick, and more often while rings are parked.
    #[inline(always)]
    pub(super) fn is_poll_due(&mut self) -> bool {
        if self.until_clock > 0 {
            self.until_clock -= 1;
            return false;
        }
        self.is_poll_due_by_clock()
    }

    #[inline(never)]
    fn is_poll_due_by_clock(&mut self) -> bool {
        if self.listener.is_none() {
            self.until_clock = u32::MAX;
            return false;
        }
        if self.polled != Tick::now() || self.are_parked_due() {
            return true;
        }
        self.since_poll += 1;
        // A subscriber must learn of a new publisher before it gives a message that this has outdated.
        if self.since_poll > BUSY_TICK && !T::ORDERS_WRITERS {
            self.until_clock = CLOCK_EVERY - 1;
        }
        false
    }

    #[inline(always)]
    pub(super) fn are_parked_due(&mut self) -> bool {
        if !self.rings.has_parked() {
            return false;
        }
        self.until_poll = self.until_poll.saturating_sub(1);
        self.until_poll == 0
    }

    #[inline(always)]
    pub(super) fn must_report_change(&self) -> bool {
        T::ORDERS_WRITERS && self.has_changed
    }

    pub fn poll_once_a_tick(&mut self) -> Result<()> {
        if self.polled == Tick::now() { Ok(()) } else { self.poll_now() }
    }

    #[cold]
    pub(super) fn poll_now(&mut self) -> Result<()> {
        if self.polled != Tick::now() {
            self.rings.park_idle();
        }
        self.poll(Some(Duration::ZERO), false)
    }

    /// Waits up to `timeout` for the kernel to report wake-ups, hang-ups, deaths and new senders.
    /// It reads one packet from each readable socket, or if `thorough`, all of them.
    pub fn poll(&mut self, timeout: Option<Duration>, thorough: bool) -> Result<()> {
        self.has_slept |= timeout != Some(Duration::ZERO);
        self.poller.wait(self.rings.cap(timeout))?;
        self.rings.recheck();
        self.polled = Tick::now();
        self.until_poll = POLL_EVERY;
        (self.since_poll, self.until_clock) = (0, 0);
        self.admit_error = None;
        let mut is_listener_ready = false;
        while let Some(event) = self.poller.next_key() {
            is_listener_ready |= event == LISTENER;
            let (key, signal) = Signal::of(event);
            if signal != Signal::Event
                && let Some(receiver) = self.rings.get_mut(key)
            {
                let watcher = Some((&self.poller, key));
                receiver.read_packets(thorough || signal == Signal::Pidfd, &self.options, watcher);
                self.has_changed |= receiver.has_departed();
            }
            self.rings.unpark(key);
        }
        self.has_changed |= is_listener_ready;
        if is_listener_ready { self.admit() } else { Ok(()) }
    }

    fn admit(&mut self) -> Result<()> {
        for _ in 0..MOST_ADMITTED {
            match self.listener.as_mut().map_or(Ok(None), Listener::admit) {
                Ok(None) => break,
                Ok(Some(link)) => _ = self.add(link)?,
                Err(error) if error.kind() == ErrorKind::Exhausted => {
                    self.admit_error = Some(error);
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Whether a sender waits that could not be admitted for lack of resources.
    pub fn has_unadmitted(&self) -> bool {
        self.admit_error.is_some()
    }

    pub fn add(&mut self, link: Link) -> Result<usize> {
        link.control.watch(&self.poller, self.rings.vacant_key()).map_err(Error::dropped_peer)?;
        let key = self.rings.insert(RingReceiver::new(link, &self.options));
        self.has_changed = true;
        self.counters.set(PEERS, self.rings.len());
        Ok(key)
    }

    /// Hangs up on a sender.
    pub fn remove(&mut self, key: usize) {
        let receiver = self.rings.remove(key);
        receiver.link.control.unwatch(&self.poller);
        receiver.ring.unwatch(&self.poller);
        T::abandon(receiver);
        self.has_changed = true;
        self.counters.set(PEERS, self.rings.len());
    }

    /// Whether it is time to say that no sender is left, as far as is known without a system call.
    pub(super) fn has_no_senders(&self) -> bool {
        let is_quiet = |listener: &Listener| self.has_lost_sender && !listener.has_pending();
        self.rings.is_empty()
            && !self.expects_senders
            && self.listener.as_ref().is_none_or(is_quiet)
    }

    /// Like [`has_no_senders`](Self::has_no_senders), but it admits any that wait first.
    pub(super) fn confirm_no_senders(&mut self) -> Result<bool> {
        if self.listener.is_some() && self.has_lost_sender && !self.expects_senders {
            self.admit()?;
        }
        Ok(self.has_no_senders() && !self.must_report_change() && !self.has_unadmitted())
    }

    /// The event for a wait that found no sender left.
    pub fn report_no_senders(&mut self) -> Event {
        self.has_lost_sender = false;
        if self.listener.is_some() { Event::NoSenders } else { Event::Ended }
    }

    /// It fails if messages are lost whose sender cannot learn of it.
    pub fn close(&mut self) -> Result<()> {
        // The rings go first, because the listener needs free descriptors to turn peers away.
        let closed = self.rings.drain().map(T::close).fold(Ok(()), Result::and);
        closed.and(self.listener.iter_mut().try_for_each(Listener::close))
    }
}
