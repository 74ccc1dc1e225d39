//! A subscriber: receives from its live publishers in turn, and from each that has gone before any
//! that came after it.

use std::time::Duration;

use nearwire_sys::clock::{Tick, monotonic};

use super::Tap;
use super::leftovers::{Leftover, Leftovers};
use super::members::{Members, Role};
use super::spool::{self, Spool};
use super::terms::Terms;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::transport::shm::connection::control::Control;
use crate::transport::shm::connection::listener::Listener;
use crate::transport::shm::fan_in::FanIn;
use crate::transport::shm::names::name::Dial;
use crate::transport::{Event, Incoming, Subscribing};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// How soon a spool that was in use is read again. Its publishers ring no wake_flag.
const SPOOL_RECHECK: Duration = Duration::from_millis(20);

/// The most rounds of looking for publishers before a receive goes on. Each admits up to 256.
const MOST_ROUNDS: usize = 64;

pub struct ShmSubscriber {
    fan_in: FanIn<Tap>,
    /// Whether the next message can come straight from the fan_in.
    is_plain: bool,
    leftovers: Leftovers,
    /// Whether a live publisher is served next, in place of a leftover.
    is_live_turn: bool,
    spool: Spool,
    reader: spool::Reader,
    /// When `open` returned, on the monotonic clock.
    opened: u64,
    /// Whether this subscriber's name has ever been missing, so that publishers could overlook it.
    was_hidden: bool,
    /// Whether the publishers have yet to be told that the name is back.
    owes_knocks: bool,
    name_checked: Tick,
    // Last, so that the topic is left after the fan_in has given up its name.
    roster: Members,
}

impl ShmSubscriber {
    /// Joins a topic. Whatever is published after this returns reaches the subscriber.
    pub fn open(address: &Address) -> Result<Self> {
        let (roster, options) = (Members::of(address.name())?, &address.options);
        let claim = roster.join(Role::Subscriber(Terms::chosen(options)))?;
        let spool = Spool::of(&claim.name);
        spool.create()?;
        let mut listener = Listener::open(claim, false, options)?;
        let knocked = knock(&roster, |key, socket| {
            let mut publisher = Control::new(socket);
            if publisher.is_alive()? { listener.expect(key, publisher) } else { Ok(()) }
        })?;
        let fan_in = FanIn::with_listener(listener, options)?;
        // A publisher answers its listener before the first message of each tick.
        let tick = Tick::now();
        while knocked && tick == Tick::now() {
            std::thread::sleep(Duration::from_micros(250));
        }
        Ok(Self {
            fan_in,
            is_plain: true,
            leftovers: Leftovers::default(),
            is_live_turn: false,
            spool,
            reader: spool::Reader::new(options),
            opened: monotonic(),
            was_hidden: false,
            owes_knocks: false,
            name_checked: Tick::STALE,
            roster,
        })
    }

    /// The hot path: a message from a sole publisher, after a brief spin if `waits`.
    #[inline(always)]
    pub fn recv_short(&mut self, waits: bool) -> Option<Message> {
        if self.is_plain { self.fan_in.recv_short(waits) } else { None }
    }

    fn has_work(&self) -> bool {
        self.fan_in.has_news || self.leftovers.has_outcome()
    }

    fn next_event(&mut self, deadline: &mut Deadline) -> Result<Event> {
        loop {
            if self.has_work()
                && let Some(outcome) = self.next_leftover()?
            {
                return outcome.map(Event::Message);
            }
            let key = self.fan_in.ready(deadline)?;
            // A publisher may have just gone whose messages come before this one's.
            if self.fan_in.has_news {
                continue;
            }
            match key {
                Some(key) => {
                    if let Some(message) = self.fan_in.take(key)? {
                        return Ok(Event::Message(message));
                    }
                }
                // Clean closes are reported last, when all that those publishers left has been taken.
                None if std::mem::take(&mut self.fan_in.owes_closed) => return Ok(Event::Closed),
                None => return Ok(self.fan_in.report_no_senders()),
            }
        }
    }

    fn next_leftover(&mut self) -> Result<Option<Result<Message>>> {
        self.is_plain = false;
        // Leftovers that may not be dropped hold back the next publishers, which bounds them.
        if self.leftovers.oldest().is_some_and(|oldest| oldest.terms.blocks()) {
            self.keep_name()?;
        } else {
            self.fan_in.look_around()?;
            let settled = if self.fan_in.has_news { self.settle() } else { Ok(()) };
            let dropped = self.leftovers.trim(|time| self.fan_in.backlog_since(time));
            self.fan_in.add_missed(dropped);
            // A lack of resources comes again, when there is nothing else to give.
            match settled {
                Err(error)
                    if error.kind() == ErrorKind::Exhausted && self.leftovers.has_outcome() => {}
                settled => settled?,
            }
        }
        // A publisher that was there beside the one that has gone must not starve.
        self.is_live_turn = !self.is_live_turn;
        if self.is_live_turn
            && let Some(time) = self.leftovers.oldest().map(|oldest| oldest.time)
            && let Some(key) = self.fan_in.ready_from_before(time)
            && let Some(message) = self.fan_in.take(key)?
        {
            return Ok(Some(Ok(message)));
        }
        let outcome = self.leftovers.take();
        self.fan_in.add_received(outcome.as_ref().is_some_and(Result::is_ok).into());
        let gaps = self.leftovers.open_gaps();
        if !gaps.is_empty() {
            self.fan_in.show_gaps(&gaps);
        }
        Ok(outcome)
    }

    /// Admits the publishers that wait, and moves all that is left of those that have gone to the
    /// leftovers.
    fn settle(&mut self) -> Result<()> {
        // Both are looked at first, so that whatever they stand for is found below.
        let ended =
            self.fan_in.listener().map(|listener| listener.ended_expected()).unwrap_or_default();
        let notices = self.spool.notices().unwrap_or_default();
        let mut batch = Vec::new();
        let gathered = self.gather(&mut batch);
        if gathered.is_ok()
            && !self.fan_in.is_starved()
            && let Some(listener) = self.fan_in.listener()
        {
            for key in ended {
                let Some(control) = listener.stop_expecting(key) else { continue };
                let outcome = Err(Error::died(&control.describe("publisher")));
                batch.push(Leftover {
                    time: monotonic(),
                    publisher: key,
                    terms: Terms::DEFAULT,
                    outcome,
                });
            }
            self.spool.remove_notices(&notices);
            // A publisher that saw the notices goes on spooling for the rest of its timer tick.
            if !notices.is_empty() {
                listener.socket.check_in(SPOOL_RECHECK);
            }
        }
        self.leftovers.extend(batch);
        self.fan_in.has_news = gathered.is_err();
        gathered
    }

    /// A publisher's successor may use the spool or a connection, whichever it used itself. So both
    /// are read until the connections have nothing new, and then no predecessor can be missing.
    fn gather(&mut self, batch: &mut Vec<Leftover>) -> Result<()> {
        for _ in 0..MOST_ROUNDS {
            // Those who cannot be admitted came before those who spool.
            if !self.fan_in.is_starved() {
                self.read_spool(batch);
            }
            let has_admitted = self.fan_in.catch_up()?;
            self.reappear();
            let has_drained = self.fan_in.drain_departed(batch)?;
            if !has_admitted && !has_drained {
                break;
            }
        }
        Ok(())
    }

    fn read_spool(&mut self, batch: &mut Vec<Leftover>) {
        let found = self.reader.read(&self.spool, batch);
        self.fan_in.add_missed(found.missed);
        self.fan_in.awaits_others = found.has_writer;
        if found.missed > 0 {
            self.forget_departed();
        }
        if found.has_closed {
            self.fan_in.note_clean_departure();
        }
        if !found.publishers.is_empty()
            && let Some(listener) = self.fan_in.listener()
        {
            found.publishers.iter().for_each(|&key| drop(listener.stop_expecting(key)));
            listener.socket.check_in(SPOOL_RECHECK);
        }
    }

    /// Stops expecting the publishers that have gone. They may have said so in what the spool dropped.
    fn forget_departed(&mut self) {
        let (Ok(members), Some(listener)) = (self.roster.members(), self.fan_in.listener()) else {
            return;
        };
        let present: Vec<_> = members.iter().filter_map(|(name, _)| name.key()).collect();
        for key in listener.expected().into_iter().filter(|key| !present.contains(key)) {
            listener.stop_expecting(key);
        }
    }

    /// Looks after the name, once a tick, while no publisher is being admitted.
    fn keep_name(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.name_checked, Tick::now()) != Tick::now() {
            self.fan_in.listener().map_or(Ok(()), Listener::keep_name)?;
            self.reappear();
        }
        Ok(())
    }

    /// After the name was put back: tells the publishers that came meanwhile, and counts what they
    /// published as missed.
    fn reappear(&mut self) {
        self.owes_knocks |= self.fan_in.listener().is_some_and(|listener| listener.take_restored());
        if self.owes_knocks {
            self.was_hidden = true;
            // What fails is tried again at the next look at the name.
            self.owes_knocks =
                self.spool.create().and_then(|()| knock(&self.roster, |_, _| Ok(()))).is_err();
        }
        if self.was_hidden {
            self.fan_in.count_skipped(self.opened);
        }
    }
}

impl Incoming for ShmSubscriber {
    fn next(&mut self, deadline: &mut Deadline) -> Result<Event> {
        let received = self.next_event(deadline);
        if !self.is_plain || self.fan_in.has_news {
            self.fan_in.show_backlog(self.leftovers.messages());
            self.is_plain = !self.has_work();
        }
        received
    }

    fn senders(&self) -> usize {
        self.fan_in.receivers.len()
    }

    fn may_fetch_unasked(&self) -> bool {
        true
    }

    fn close(&mut self) -> Result<()> {
        // A topic has no promise that anybody takes a message, so leaving some is no loss.
        let _ = self.fan_in.close();
        Ok(())
    }
}

impl Subscribing for ShmSubscriber {
    fn missed(&self) -> u64 {
        self.fan_in.missed()
    }
}

impl Pollable for ShmSubscriber {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        if self.has_work() { None } else { self.fan_in.arm() }
    }

    fn may_be_ready(&mut self) -> bool {
        self.has_work() || self.fan_in.may_be_ready()
    }

    fn shares_cpu(&self) -> Option<bool> {
        self.fan_in.shares_cpu()
    }
}

/// Connects to each live publisher, which makes it look for new subscribers. `reached` gets its key
/// and the connection. True if there was any.
fn knock(
    roster: &Members,
    mut reached: impl FnMut(u64, std::os::fd::OwnedFd) -> Result<()>,
) -> Result<bool> {
    let mut knocked = false;
    for (name, role) in roster.members()? {
        let live = Members::is_live(&name)? && role == Role::Publisher;
        let Some(key) = live.then(|| name.key()).flatten() else { continue };
        match name.connect()? {
            Dial::Connected(socket) => reached(key, socket)?,
            // Its queue is full of knocks already.
            Dial::Busy => {}
            Dial::Nobody => continue,
        }
        knocked = true;
    }
    Ok(knocked)
}
