//! A receiver: serves its senders in turn, admits new ones, and sleeps when all are quiet.

use std::time::Duration;

use slab::Slab;

use super::bell::{Doubt, Fence};
use super::door::Door;
use super::inlet::Inlet;
use super::layout::{Header, RECEIVER, SENDER};
use super::link::Link;
use super::region::Region;
use crate::deadline::Deadline;
use crate::end::Turn;
use crate::message::{Message, Slots};
use crate::options::Options;
use crate::spin::Patience;
use crate::sys::Tick;
use crate::sys::poller::Poller;
use crate::{Error, ErrorKind, Result};

/// Up to this many senders are all polled. With more, the quiet ones are parked behind their
/// bells, so that they cost the busy ones nothing.
const POLLED: usize = 8;
/// While some are parked, the kernel is asked for their bells after this many messages or spins.
const SWEEP_EVERY: u32 = 512;
/// The door's key in the poller.
const DOOR: usize = usize::MAX;

#[derive(Debug)]
pub struct Inbox {
    inlets: Slab<Inlet>,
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
    /// Whether a sender has closed cleanly since `Closed` was last reported.
    owes_closed: bool,
    /// Why a sender could not be admitted. It is reported once there is nothing else to do.
    starved: Option<Error>,
}

impl Inbox {
    pub fn new(options: &Options) -> Result<Self> {
        Ok(Self {
            inlets: Slab::new(),
            active: Vec::new(),
            next: 0,
            swept: Tick::STALE,
            countdown: SWEEP_EVERY,
            last_len: 0,
            patience: Patience::new(options.wait),
            slots: Slots::default(),
            options: *options,
            poller: Poller::new()?,
            doubt: Doubt::default(),
            doubted: Vec::new(),
            door: None,
            owes_closed: false,
            starved: None,
        })
    }

    pub fn with_door(door: Door, options: &Options) -> Result<Self> {
        let mut inbox = Self::new(options)?;
        inbox.poller.add(&door, DOOR)?;
        inbox.door = Some(door);
        Ok(inbox)
    }

    pub fn with_link(mut self, link: Link) -> Result<Self> {
        self.add(link)?;
        Ok(self)
    }

    pub fn senders(&self) -> usize {
        self.inlets.len()
    }

    /// The hot path: a short message from a sole busy sender, after a brief spin if `waits`.
    #[inline(always)]
    pub fn recv_short(&mut self, waits: bool) -> Option<Message> {
        let key = self.sole_sender()?;
        let vacancy = self.slots.vacancy()?;
        let patience = waits.then_some(&mut self.patience);
        let copy = |header: Header, line: &_| vacancy.copy_line(header.tag(), line, header.len());
        self.inlets.get_mut(key)?.take_short(self.options.max_message, patience, copy)
    }

    /// The only sender that is not parked, unless it is time to look for others.
    #[inline(always)]
    fn sole_sender(&mut self) -> Option<usize> {
        let &[key] = &self.active[..] else { return None };
        let due = self.door.is_some() && (self.swept != Tick::now() || self.parked_are_due());
        (!due).then_some(key)
    }

    #[inline]
    pub fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        loop {
            let key = self.ready(deadline)?;
            if let Some(plain) = self.inlets[key].plain(self.options.max_message) {
                self.last_len = 0;
                return Ok(plain.copy_out(&mut self.slots));
            }
            if let Some(message) = self.turn(key)? {
                return Ok(message);
            }
        }
    }

    #[inline]
    pub fn recv_with<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        if self.options.copy {
            return self.recv(&mut Deadline::Never).map(|message| read(&message));
        }
        if let Some(message) = self.recv_short(true) {
            return Ok(read(&message));
        }
        loop {
            let key = self.ready(&mut Deadline::Never)?;
            if let Some(plain) = self.inlets[key].plain(self.options.max_message) {
                self.last_len = 0;
                return Ok(plain.lend(read));
            }
            if let Some(message) = self.turn(key)? {
                return Ok(read(&message));
            }
        }
    }

    pub fn close(&mut self) {
        // These go first, because turning callers away takes descriptors.
        self.inlets.drain().for_each(|inlet| inlet.link.close(RECEIVER));
        self.door.iter_mut().for_each(Door::close);
    }

    /// Prepares this end to go on in another process.
    pub fn depart(&mut self) -> Result<()> {
        if self.inlets.iter().any(|(_, inlet)| inlet.holds_messages()) {
            let cause = "large messages from this end are still in use";
            return Err(Error::new(ErrorKind::InUse, cause).remedy("drop them first"));
        }
        self.inlets.iter_mut().try_for_each(|(_, inlet)| inlet.link.control.announce_move(false))
    }

    pub fn arrive(&mut self) -> Result<()> {
        self.inlets.iter_mut().try_for_each(|(key, inlet)| inlet.arrive(Some((&self.poller, key))))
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
        loop {
            if self.inlets.is_empty() {
                self.check_closed()?;
            } else if let Some(key) = self.spin(deadline)? {
                return Ok(key);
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
            if left == Some(Duration::ZERO) {
                return Err(Error::of(ErrorKind::TimedOut));
            }
        }
    }

    #[inline(always)]
    fn spin(&mut self, deadline: &mut Deadline) -> Result<Option<usize>> {
        let Some(mut spin) = self.patience.begin(self.last_len, deadline) else { return Ok(None) };
        while spin.pause(deadline, || {
            self.active.iter().take(POLLED).any(|&key| self.inlets[key].shares_cpu())
        }) {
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
        if self.inlets.len() <= POLLED {
            (0..self.inlets.capacity().min(2 * POLLED)).for_each(|key| self.unpark(key));
        }
        slept
    }

    /// Parks the chosen inlets, but for those that turn out to be ready.
    fn park(&mut self, mut choose: impl FnMut(&mut Inlet) -> bool) {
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
                inlet.hear(event % 2 == 1, Some((&self.poller, key)));
                self.unpark(key);
            }
        }
        if knocked { self.admit() } else { Ok(()) }
    }

    fn admit(&mut self) -> Result<()> {
        // A limit, so that a crowd of new senders does not starve those already here.
        for _ in 0..256 {
            match self.door.as_mut().map_or(Ok(None), Door::admit) {
                Ok(None) => break,
                Ok(Some(arrival)) => {
                    // A two-way peer learns that nothing will come back.
                    arrival.outgoing.inspect(|link| link.close(SENDER));
                    self.add(arrival.incoming)?;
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

    fn add(&mut self, link: Link) -> Result<()> {
        link.control.watch(&self.poller, self.inlets.vacant_key()).map_err(Error::dropped_peer)?;
        self.active.push(self.inlets.insert(Inlet::new(link)));
        Ok(())
    }

    #[inline(never)]
    fn turn(&mut self, key: usize) -> Result<Option<Message>> {
        let watcher = Some((&self.poller, key));
        let failure = match self.inlets[key].turn(&self.options, &mut self.slots, watcher)? {
            Turn::Message(message) => {
                self.last_len = message.len();
                return Ok(Some(message));
            }
            Turn::Nothing => return Ok(None),
            Turn::Closed => None,
            Turn::Failed(error) => Some(error),
        };
        let control = self.inlets.remove(key).link.control;
        control.unwatch(&self.poller);
        control.hang_up();
        self.active.retain(|&other| other != key);
        self.next = self.next.saturating_sub(1);
        self.owes_closed |= failure.is_none();
        failure.map_or(Ok(None), Err)
    }

    /// With no senders left: reports that, once for a name and from then on for any other end.
    fn check_closed(&mut self) -> Result<()> {
        if self.door.is_none() {
            return Err(Error::new(ErrorKind::Closed, "the sender has gone"));
        }
        if self.owes_closed {
            self.admit()?;
            let awaited = self.door.as_ref().is_some_and(Door::has_callers);
            if self.inlets.is_empty() && !awaited && self.starved.is_none() {
                self.owes_closed = false;
                return Err(Error::all_closed());
            }
        }
        Ok(())
    }
}
