//! A receiver: serves its senders in turn, admits new ones, and sleeps when all are quiet.

pub mod ring_receiver;

use std::os::fd::AsFd;
use std::time::Duration;

use nearwire_sys::clock::Tick;
use slab::Slab;

use self::ring_receiver::{RingReceiver, Track};
use super::connection::link::Link;
use super::connection::listener::Listener;
use super::names::statistics::Board;
use super::ring::wake_flag::{Fence, Recheck};
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{MESSAGES, PEERS, SENDER};
use crate::memory::region::Region;
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::wait::deadline::Deadline;
use crate::wait::poller::Poller;
use crate::wait::spin::WaitPolicy;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// Up to this many senders are all polled. With more, the quiet ones are parked behind their
/// bells, so that they cost the busy ones nothing.
const POLLED: usize = 8;
/// While some are parked, the kernel is asked for their bells after this many messages or spins.
const SWEEP_EVERY: u32 = 512;
/// The listener's key in the poller.
const LISTENER: usize = usize::MAX;

#[derive(Debug)]
pub struct FanIn<T> {
    pub receivers: Slab<RingReceiver<T>>,
    pub board: Board,
    /// The keys of the receivers that are not parked.
    pub active: Vec<usize>,
    /// Where in `active` the next scan starts.
    next: usize,
    pub swept: Tick,
    countdown: u32,
    /// The length of the last large message, if nothing smaller came since.
    pub last_len: usize,
    pub wait_policy: WaitPolicy,
    pub slots: Slots,
    pub options: Options,
    pub poller: Poller,
    recheck: Recheck,
    /// The keys of the receivers that `recheck` is about.
    rechecked: Vec<usize>,
    pub listener: Option<Listener>,
    /// Whether a sender has gone since `NoSenders` was last given.
    pub has_lost_sender: bool,
    /// For a subscriber: whether one of those closed cleanly, and `Closed` has yet to say so.
    pub owes_closed: bool,
    /// Whether a sender may have come or gone. Only a subscriber heeds and clears it.
    pub has_news: bool,
    /// Whether a sender is known that has no receiver, so that `Closed` would be wrong.
    pub awaits_others: bool,
    /// Why a sender could not be admitted. It is reported once there is nothing else to do.
    pub starved: Option<Error>,
    /// For a server or a client: the ways back to new senders, by key, until they are collected.
    /// Such an fan_in reports no `Closed` of its own.
    pub returns: Option<Vec<(usize, Option<Link>)>>,
}

impl<T: Track> FanIn<T> {
    pub fn new(poller: Poller, board: Board, options: &Options) -> Self {
        Self {
            board,
            receivers: Slab::new(),
            active: Vec::new(),
            next: 0,
            swept: Tick::STALE,
            countdown: SWEEP_EVERY,
            last_len: 0,
            wait_policy: WaitPolicy::new(options.wait),
            slots: Slots::default(),
            options: *options,
            poller,
            recheck: Recheck::default(),
            rechecked: Vec::new(),
            listener: None,
            has_lost_sender: false,
            owes_closed: false,
            has_news: false,
            awaits_others: false,
            starved: None,
            returns: None,
        }
    }

    pub fn with_listener(listener: Listener, options: &Options) -> Result<Self> {
        let mut fan_in =
            Self::new(Poller::new()?, Board::new(&listener.socket.claim.name, options)?, options);
        fan_in.poller.add(&listener, LISTENER)?;
        fan_in.listener = Some(listener);
        Ok(fan_in)
    }

    pub fn with_link(poller: Poller, link: Link, options: &Options) -> Result<Self> {
        let mut fan_in = Self::new(poller, Board::in_ring(link.region.clone()), options);
        fan_in.add(link)?;
        Ok(fan_in)
    }

    /// The only sender that is not parked, unless it is time to look for others.
    #[inline(always)]
    pub fn sole_sender(&mut self) -> Option<usize> {
        let &[key] = &self.active[..] else { return None };
        let due = self.listener.is_some() && (self.swept != Tick::now() || self.parked_are_due());
        (!due).then_some(key)
    }

    /// It fails if messages are lost whose sender cannot learn of it.
    pub fn close(&mut self) -> Result<()> {
        // These go first, because turning callers away takes descriptors.
        let mut closed = Ok(());
        for receiver in self.receivers.drain() {
            closed = closed.and(T::close(receiver));
        }
        closed.and(self.listener.iter_mut().try_for_each(Listener::close))
    }

    /// Whether a busy sender needs the CPU that this thread is on.
    pub fn is_crowded(&self) -> bool {
        self.active.iter().take(POLLED).any(|&key| self.receivers[key].shares_cpu())
    }

    /// Whether a receive would find that no sender is left.
    fn seems_deserted(&self) -> bool {
        self.receivers.is_empty()
            && self.returns.is_none()
            && self.listener.as_ref().is_none_or(|listener| {
                self.has_lost_sender && !listener.has_callers() && !self.awaits_others
            })
    }

    /// Waits for an receiver that has something to do, and gives its key. `None` if
    /// no sender is left, or for a subscriber, if there is [news](Self::has_news).
    #[inline]
    pub fn ready(&mut self, deadline: &mut Deadline) -> Result<Option<usize>> {
        // Busy senders must not keep new and parked ones out.
        if self.listener.is_some() && (self.swept != Tick::now() || self.parked_are_due()) {
            self.housekeep()?;
        }
        if let Some(key) = self.scan() {
            return Ok(Some(key));
        }
        self.wait(deadline)
    }

    #[inline(always)]
    pub fn scan(&mut self) -> Option<usize> {
        for _ in 0..self.active.len() {
            if self.next >= self.active.len() {
                self.next = 0;
            }
            let key = self.active[self.next];
            self.next += 1;
            if self.receivers[key].is_ready() {
                return Some(key);
            }
        }
        None
    }

    #[inline(always)]
    fn parked_are_due(&mut self) -> bool {
        self.active.len() < self.receivers.len() && {
            self.countdown = self.countdown.saturating_sub(1);
            self.countdown == 0
        }
    }

    #[inline(never)]
    fn wait(&mut self, deadline: &mut Deadline) -> Result<Option<usize>> {
        self.unpark_few();
        loop {
            if self.receivers.is_empty() {
                if self.is_deserted()? {
                    return Ok(None);
                }
            } else if let Some(key) = self.spin(deadline)? {
                return Ok(Some(key));
            }
            if self.ends_for_news() {
                return Ok(None);
            }
            let left = deadline.left();
            if left != Some(Duration::ZERO) && self.wait_policy.sleeps() {
                self.sleep(left)?;
            } else if self.wait_policy.sleeps()
                || !matches!(deadline, Deadline::Now)
                || self.swept != Tick::now()
            {
                self.sweep(Some(Duration::ZERO))?;
                self.active.iter().for_each(|&key| self.receivers[key].audit());
            }
            if let Some(key) = self.scan() {
                return Ok(Some(key));
            }
            if let Some(error) = self.starved.take() {
                return Err(error);
            }
            if self.ends_for_news() {
                return Ok(None);
            }
            if left == Some(Duration::ZERO) {
                return Err(Error::of(ErrorKind::TimedOut));
            }
        }
    }

    #[inline(always)]
    fn ends_for_news(&self) -> bool {
        T::ORDERS_WRITERS && self.has_news
    }

    #[inline(always)]
    fn spin(&mut self, deadline: &mut Deadline) -> Result<Option<usize>> {
        // The spin borrows all of `self`, so it works on a copy of the policy.
        let mut policy = self.wait_policy;
        let found = policy.spin(
            self,
            self.last_len,
            deadline,
            Self::is_crowded,
            #[inline(always)]
            |fan_in| match fan_in.scan() {
                None if fan_in.parked_are_due() => {
                    fan_in.sweep(Some(Duration::ZERO)).err().map(Err)
                }
                key => key.map(Ok),
            },
        );
        self.wait_policy = policy;
        found.transpose()
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.park(|_| true);
        let slept = self.sweep(if self.active.is_empty() { timeout } else { Some(Duration::ZERO) });
        self.unpark_few();
        slept
    }

    #[inline]
    pub fn unpark_few(&mut self) {
        if self.receivers.len() <= POLLED && self.active.len() < self.receivers.len() {
            (0..self.receivers.capacity().min(2 * POLLED)).for_each(|key| self.unpark(key));
        }
    }

    /// Parks the chosen receivers, but for those that turn out to be ready.
    fn park(&mut self, mut choose: impl FnMut(&mut RingReceiver<T>) -> bool) {
        let mut fence: Option<Fence> = None;
        for &key in &self.active {
            let receiver = &mut self.receivers[key];
            receiver.parked = choose(receiver);
            if receiver.parked {
                let needed = receiver.raise_flag();
                fence = fence.max(Some(needed));
                if self.recheck.note(needed) && !self.rechecked.contains(&key) {
                    self.rechecked.push(key);
                }
            }
        }
        let Some(fence) = fence else { return };
        fence.then::<Region, _>(|| {
            self.active.retain(|&key| {
                let receiver = &mut self.receivers[key];
                receiver.audit();
                if receiver.parked && receiver.is_ready() {
                    receiver.lower_flag();
                    receiver.parked = false;
                }
                !receiver.parked
            });
        });
    }

    fn unpark(&mut self, key: usize) {
        if let Some(receiver) = self.receivers.get_mut(key).filter(|receiver| receiver.parked) {
            receiver.lower_flag();
            receiver.parked = false;
            receiver.shares_cpu();
            self.active.push(key);
        }
    }

    #[cold]
    pub fn housekeep(&mut self) -> Result<()> {
        if self.swept != Tick::now() && self.receivers.len() > POLLED {
            self.park(RingReceiver::is_idle);
        }
        self.sweep(Some(Duration::ZERO))
    }

    /// Waits up to `timeout` for the kernel to report bells, hang-ups, deaths and new senders.
    fn sweep(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.sweep_with(timeout, false)
    }

    /// If `thorough`, it reads each socket that has anything to its end.
    pub fn sweep_with(&mut self, timeout: Option<Duration>, thorough: bool) -> Result<()> {
        self.poller.wait(self.recheck.cap(timeout))?;
        for index in 0..self.rechecked.len() {
            if self.receivers.get(self.rechecked[index]).is_some_and(RingReceiver::is_ready) {
                self.unpark(self.rechecked[index]);
            }
        }
        if self.recheck.is_over() {
            self.rechecked.clear();
        }
        (self.swept, self.countdown, self.starved) = (Tick::now(), SWEEP_EVERY, None);
        let mut knocked = false;
        while let Some(event) = self.poller.next_key() {
            let key = event / 2;
            knocked |= event == LISTENER;
            if let Some(receiver) = self.receivers.get_mut(key) {
                let is_process = event % 2 == 1;
                receiver.hear(thorough || is_process, &self.options, Some((&self.poller, key)));
                self.has_news |= receiver.has_departed();
                self.unpark(key);
            }
        }
        self.has_news |= knocked;
        if knocked { self.admit() } else { Ok(()) }
    }

    fn admit(&mut self) -> Result<()> {
        // A limit, so that a crowd of new senders does not starve those already here.
        for _ in 0..256 {
            match self.listener.as_mut().map_or(Ok(None), Listener::admit) {
                Ok(None) => break,
                Ok(Some(arrival)) => {
                    let key = self.add(arrival.incoming)?;
                    match &mut self.returns {
                        Some(returns) => returns.push((key, arrival.outgoing)),
                        // A two-way peer learns that nothing will come back.
                        None => arrival.outgoing.iter().for_each(|link| link.close(SENDER)),
                    }
                }
                Err(error) if error.kind() == ErrorKind::Exhausted => {
                    self.starved = Some(error);
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub fn add(&mut self, link: Link) -> Result<usize> {
        link.control
            .watch(&self.poller, self.receivers.vacant_key())
            .map_err(Error::dropped_peer)?;
        let key = self.receivers.insert(RingReceiver::new(link, &self.options));
        self.active.push(key);
        self.has_news = true;
        self.board.set(PEERS, self.receivers.len());
        Ok(key)
    }

    /// Hangs up on a sender.
    pub fn remove(&mut self, key: usize) {
        let receiver = self.receivers.remove(key);
        receiver.link.control.unwatch(&self.poller);
        T::abandon(receiver);
        self.has_news = true;
        self.active.retain(|&other| other != key);
        self.next = self.next.saturating_sub(1);
        self.board.set(PEERS, self.receivers.len());
    }

    /// Gives an receiver its turn, and removes it after its last.
    #[inline(never)]
    pub fn step(&mut self, key: usize) -> Result<Event> {
        let watcher = Some((&self.poller, key));
        let turn = self.receivers[key].turn(&self.options, &mut self.slots, watcher)?;
        match &turn {
            Event::Message(message) => {
                self.last_len = message.len();
                self.board.add(MESSAGES, 1);
            }
            Event::Closed | Event::Failed(_) => {
                self.has_lost_sender = self.returns.is_none();
                self.remove(key);
            }
            _ => {}
        }
        Ok(turn)
    }

    /// With no sender connected: whether it is time to say so, since none waits to be admitted.
    fn is_deserted(&mut self) -> Result<bool> {
        if self.listener.is_none() {
            return Ok(self.returns.is_none());
        }
        if !self.has_lost_sender {
            return Ok(false);
        }
        self.admit()?;
        Ok(self.seems_deserted() && !self.ends_for_news() && self.starved.is_none())
    }

    /// The event for a wait that found no sender left.
    pub fn report_no_senders(&mut self) -> Event {
        self.has_lost_sender = false;
        if self.listener.is_some() { Event::NoSenders } else { Event::Ended }
    }
}

impl<T: Track> Pollable for FanIn<T> {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.park(|_| true);
        let quiet = self.active.is_empty() && !self.seems_deserted();
        quiet.then(|| Wakeup::on([self.poller.as_fd()]).within(self.recheck.cap(None)))
    }

    fn may_be_ready(&mut self) -> bool {
        self.unpark_few();
        self.active.iter().any(|&key| self.receivers[key].is_ready())
            || self.swept != Tick::now()
            || self.parked_are_due()
            || self.seems_deserted()
    }

    fn shares_cpu(&self) -> Option<bool> {
        Some(self.is_crowded())
    }
}
