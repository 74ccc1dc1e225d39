//! A receiver: serves its senders in turn, admits new ones, and sleeps when all are quiet.

mod taking;
mod topic;

use std::os::fd::AsFd;
use std::time::Duration;

use slab::Slab;

use super::bell::{Doubt, Fence};
use super::door::Door;
use super::exhibit::Board;
use super::inlet::{Inlet, Track};
use super::layout::{MESSAGES, PEERS, SENDER};
use super::link::Link;
use super::records::Records;
use super::region::Region;
use crate::deadline::Deadline;
use crate::departures::Departures;
use crate::end::Turn;
use crate::message::{Message, Slots};
use crate::options::Options;
use crate::spin::Patience;
use crate::sys::Tick;
use crate::sys::poller::Poller;
use crate::waiting::Nap;
use crate::{Error, ErrorKind, Result};

/// Up to this many senders are all polled. With more, the quiet ones are parked behind their
/// bells, so that they cost the busy ones nothing.
const POLLED: usize = 8;
/// While some are parked, the kernel is asked for their bells after this many messages or spins.
const SWEEP_EVERY: u32 = 512;
/// The door's key in the poller.
const DOOR: usize = usize::MAX;

#[derive(Debug)]
pub struct Inbox<T = Records> {
    inlets: Slab<Inlet<T>>,
    board: Board,
    /// The keys of the inlets that are not parked.
    active: Vec<usize>,
    /// Where in `active` the next scan starts.
    next: usize,
    swept: Tick,
    countdown: u32,
    /// The length of the last large message, if nothing smaller came since.
    last_len: usize,
    patience: Patience,
    slots: Slots,
    options: Options,
    poller: Poller,
    doubt: Doubt,
    /// The keys of the inlets that `doubt` is about.
    doubted: Vec<usize>,
    door: Option<Door>,
    departures: Departures,
    /// Whether a sender may have come or gone. Only a subscriber heeds and clears it.
    pub has_news: bool,
    /// Whether a sender is known that has no inlet, so that `Closed` would be wrong.
    pub awaits_others: bool,
    /// Why a sender could not be admitted. It is reported once there is nothing else to do.
    starved: Option<Error>,
    /// For a server or a client: the ways back to new senders, by key, until they are collected.
    /// Such an inbox reports no `Closed` of its own.
    pub returns: Option<Vec<(usize, Option<Link>)>>,
}

impl<T: Track> Inbox<T> {
    pub fn new(poller: Poller, board: Board, options: &Options) -> Self {
        Self {
            board,
            inlets: Slab::new(),
            active: Vec::new(),
            next: 0,
            swept: Tick::STALE,
            countdown: SWEEP_EVERY,
            last_len: 0,
            patience: Patience::new(options.wait),
            slots: Slots::default(),
            options: *options,
            poller,
            doubt: Doubt::default(),
            doubted: Vec::new(),
            door: None,
            departures: Departures::new(options),
            has_news: false,
            awaits_others: false,
            starved: None,
            returns: None,
        }
    }

    pub fn with_door(door: Door, options: &Options) -> Result<Self> {
        let mut inbox =
            Self::new(Poller::new()?, Board::new(&door.listener.claim.name, options)?, options);
        inbox.poller.add(&door, DOOR)?;
        inbox.door = Some(door);
        Ok(inbox)
    }

    pub fn with_link(poller: Poller, link: Link, options: &Options) -> Result<Self> {
        let mut inbox = Self::new(poller, Board::in_ring(link.region.clone()), options);
        inbox.add(link)?;
        Ok(inbox)
    }

    pub fn senders(&self) -> usize {
        self.inlets.len()
    }

    /// The only sender that is not parked, unless it is time to look for others.
    #[inline(always)]
    fn sole_sender(&mut self) -> Option<usize> {
        let &[key] = &self.active[..] else { return None };
        let due = self.door.is_some() && (self.swept != Tick::now() || self.parked_are_due());
        (!due).then_some(key)
    }

    /// It fails if messages are lost whose sender cannot learn of it.
    pub fn close(&mut self) -> Result<()> {
        // These go first, because turning callers away takes descriptors.
        let mut closed = Ok(());
        for inlet in self.inlets.drain() {
            closed = closed.and(T::close(inlet));
        }
        closed.and(self.door.iter_mut().try_for_each(Door::close))
    }

    /// Whether a receive is worth trying. It makes no system call.
    pub fn glance(&mut self) -> bool {
        self.unpark_few();
        self.active.iter().any(|&key| self.inlets[key].is_ready())
            || self.swept != Tick::now()
            || self.parked_are_due()
            || self.is_closed()
    }

    /// Whether a busy sender needs the CPU that this thread is on.
    pub fn is_crowded(&self) -> bool {
        self.active.iter().take(POLLED).any(|&key| self.inlets[key].shares_cpu())
    }

    /// Asks every sender for a bell. `None` if another receive is worth trying at once.
    pub fn arm(&mut self) -> Option<Nap<'_>> {
        self.park(|_| true);
        let quiet = self.active.is_empty() && !self.is_closed();
        quiet.then(|| Nap::on([self.poller.as_fd()]).within(self.doubt.cap(None)))
    }

    /// Whether a receive would give `Closed`.
    fn is_closed(&self) -> bool {
        self.inlets.is_empty()
            && self.returns.is_none()
            && self.door.as_ref().is_none_or(|door| {
                self.departures.are_complete() && !door.has_callers() && !self.awaits_others
            })
    }

    /// Waits for an inlet that has something to do, and gives its key.
    #[inline]
    fn ready(&mut self, deadline: &mut Deadline) -> Result<usize> {
        // Busy senders must not keep new and parked ones out.
        if self.door.is_some() && (self.swept != Tick::now() || self.parked_are_due()) {
            self.housekeep()?;
        }
        if let Some(key) = self.scan() {
            return Ok(key);
        }
        self.wait(deadline)
    }

    #[inline(always)]
    fn scan(&mut self) -> Option<usize> {
        for _ in 0..self.active.len() {
            if self.next >= self.active.len() {
                self.next = 0;
            }
            let key = self.active[self.next];
            self.next += 1;
            if self.inlets[key].is_ready() {
                return Some(key);
            }
        }
        None
    }

    #[inline(always)]
    fn parked_are_due(&mut self) -> bool {
        self.active.len() < self.inlets.len() && {
            self.countdown = self.countdown.saturating_sub(1);
            self.countdown == 0
        }
    }

    #[inline(never)]
    fn wait(&mut self, deadline: &mut Deadline) -> Result<usize> {
        self.unpark_few();
        loop {
            if self.inlets.is_empty() {
                self.check_closed()?;
            } else if let Some(key) = self.spin(deadline)? {
                return Ok(key);
            }
            if self.ends_for_news() {
                return Ok(DOOR);
            }
            let left = deadline.left();
            if left != Some(Duration::ZERO) && self.patience.sleeps() {
                self.sleep(left)?;
            } else if self.patience.sleeps()
                || !matches!(deadline, Deadline::Now)
                || self.swept != Tick::now()
            {
                self.sweep(Some(Duration::ZERO))?;
                self.active.iter().for_each(|&key| self.inlets[key].audit());
            }
            if let Some(key) = self.scan() {
                return Ok(key);
            }
            if let Some(error) = self.starved.take() {
                return Err(error);
            }
            if self.ends_for_news() {
                return Ok(DOOR);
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
        let Some(mut spin) = self.patience.begin(self.last_len, deadline) else { return Ok(None) };
        while spin.pause(deadline, || self.is_crowded()) {
            if let Some(key) = self.scan() {
                self.patience.hit(&spin);
                return Ok(Some(key));
            }
            if self.parked_are_due() {
                self.sweep(Some(Duration::ZERO))?;
            }
        }
        self.patience.miss();
        Ok(None)
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.park(|_| true);
        let slept = self.sweep(if self.active.is_empty() { timeout } else { Some(Duration::ZERO) });
        self.unpark_few();
        slept
    }

    #[inline]
    fn unpark_few(&mut self) {
        if self.inlets.len() <= POLLED && self.active.len() < self.inlets.len() {
            (0..self.inlets.capacity().min(2 * POLLED)).for_each(|key| self.unpark(key));
        }
    }

    /// Parks the chosen inlets, but for those that turn out to be ready.
    fn park(&mut self, mut choose: impl FnMut(&mut Inlet<T>) -> bool) {
        let mut fence: Option<Fence> = None;
        for &key in &self.active {
            let inlet = &mut self.inlets[key];
            inlet.parked = choose(inlet);
            if inlet.parked {
                let needed = inlet.raise_flag();
                fence = fence.max(Some(needed));
                if self.doubt.note(needed) && !self.doubted.contains(&key) {
                    self.doubted.push(key);
                }
            }
        }
        let Some(fence) = fence else { return };
        fence.then::<Region, _>(|| {
            self.active.retain(|&key| {
                let inlet = &mut self.inlets[key];
                inlet.audit();
                if inlet.parked && inlet.is_ready() {
                    inlet.lower_flag();
                    inlet.parked = false;
                }
                !inlet.parked
            });
        });
    }

    fn unpark(&mut self, key: usize) {
        if let Some(inlet) = self.inlets.get_mut(key).filter(|inlet| inlet.parked) {
            inlet.lower_flag();
            inlet.parked = false;
            inlet.shares_cpu();
            self.active.push(key);
        }
    }

    #[cold]
    fn housekeep(&mut self) -> Result<()> {
        if self.swept != Tick::now() && self.inlets.len() > POLLED {
            self.park(Inlet::is_idle);
        }
        self.sweep(Some(Duration::ZERO))
    }

    /// Waits up to `timeout` for the kernel to report bells, hang-ups, deaths and new senders.
    fn sweep(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.sweep_with(timeout, false)
    }

    /// If `thorough`, it reads each socket that has anything to its end.
    fn sweep_with(&mut self, timeout: Option<Duration>, thorough: bool) -> Result<()> {
        self.poller.wait(self.doubt.cap(timeout))?;
        for index in 0..self.doubted.len() {
            if self.inlets.get(self.doubted[index]).is_some_and(Inlet::is_ready) {
                self.unpark(self.doubted[index]);
            }
        }
        if self.doubt.is_over() {
            self.doubted.clear();
        }
        (self.swept, self.countdown, self.starved) = (Tick::now(), SWEEP_EVERY, None);
        let mut knocked = false;
        while let Some(event) = self.poller.next_key() {
            let key = event / 2;
            knocked |= event == DOOR;
            if let Some(inlet) = self.inlets.get_mut(key) {
                let is_process = event % 2 == 1;
                inlet.hear(thorough || is_process, &self.options, Some((&self.poller, key)));
                self.has_news |= inlet.has_departed();
                self.unpark(key);
            }
        }
        self.has_news |= knocked;
        if knocked { self.admit() } else { Ok(()) }
    }

    fn admit(&mut self) -> Result<()> {
        // A limit, so that a crowd of new senders does not starve those already here.
        for _ in 0..256 {
            match self.door.as_mut().map_or(Ok(None), Door::admit) {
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
        link.control.watch(&self.poller, self.inlets.vacant_key()).map_err(Error::dropped_peer)?;
        let key = self.inlets.insert(Inlet::new(link, &self.options));
        self.active.push(key);
        self.has_news = true;
        self.board.set(PEERS, self.inlets.len());
        Ok(key)
    }

    /// Hangs up on a sender.
    pub fn remove(&mut self, key: usize) {
        let inlet = self.inlets.remove(key);
        inlet.link.control.unwatch(&self.poller);
        T::abandon(inlet);
        self.has_news = true;
        self.active.retain(|&other| other != key);
        self.next = self.next.saturating_sub(1);
        self.board.set(PEERS, self.inlets.len());
    }

    /// Gives an inlet its turn, and removes it after its last.
    #[inline(never)]
    fn step(&mut self, key: usize) -> Result<Turn> {
        let watcher = Some((&self.poller, key));
        let turn = self.inlets[key].turn(&self.options, &mut self.slots, watcher)?;
        match &turn {
            Turn::Message(message) => {
                self.last_len = message.len();
                self.board.add(MESSAGES, 1);
            }
            Turn::Nothing => {}
            Turn::Closed | Turn::Failed(_) => self.remove(key),
        }
        Ok(turn)
    }

    #[inline(never)]
    fn turn(&mut self, key: usize) -> Result<Option<Message>> {
        self.step(key).and_then(|turn| self.outcome(turn))
    }

    fn outcome(&mut self, turn: Turn) -> Result<Option<Message>> {
        if let Turn::Closed | Turn::Failed(_) = turn {
            self.departures.note(matches!(turn, Turn::Closed));
        }
        match turn {
            Turn::Message(message) => Ok(Some(message)),
            Turn::Nothing | Turn::Closed => Ok(None),
            Turn::Failed(error) => Err(error),
        }
    }

    /// With no senders left: reports that, once for a name and from then on for any other end.
    fn check_closed(&mut self) -> Result<()> {
        if self.door.is_none() && self.returns.is_none() {
            return Err(Error::new(ErrorKind::Closed, "the sender has gone"));
        }
        if self.departures.are_complete() {
            self.admit()?;
            let awaited = self.awaits_others
                || self.ends_for_news()
                || self.door.as_ref().is_some_and(Door::has_callers);
            if self.inlets.is_empty() && !awaited && self.starved.is_none() {
                self.departures.reset();
                return Err(Error::all_closed(T::PEER));
            }
        }
        Ok(())
    }
}
