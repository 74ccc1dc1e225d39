//! A subscriber: receives from its live publishers in turn, and from each that has gone before any
//! that came after it.

use std::time::Duration;

use super::Tap;
use super::leftovers::{Leftover, Leftovers};
use super::roster::{Role, Roster};
use super::spool::{self, Spool};
use super::terms::Terms;
use crate::deadline::Deadline;
use crate::shm::control::Control;
use crate::shm::name::Dial;
use crate::shm::{Door, Inbox};
use crate::sys::{Tick, monotonic};
use crate::waiting::Nap;
use crate::{Address, Error, ErrorKind, Message, Result};

/// How soon a spool that was in use is read again. Its publishers ring no bell.
const SPOOL_RECHECK: Duration = Duration::from_millis(20);

/// The most rounds of looking for publishers before a receive goes on. Each admits up to 256.
const MOST_ROUNDS: usize = 64;

pub struct Subscription {
    pub inbox: Inbox<Tap>,
    /// Whether the next message can come straight from the inbox.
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
    // Last, so that the topic is left after the inbox has given up its name.
    roster: Roster,
}

impl Subscription {
    /// Joins a topic. Whatever is published after this returns reaches the subscriber.
    pub fn open(address: &Address) -> Result<Self> {
        let (roster, options) = (Roster::of(address.name())?, &address.options);
        let claim = roster.join(Role::Subscriber(Terms::chosen(options)))?;
        let spool = Spool::of(&claim.name);
        spool.create()?;
        let mut door = Door::open(claim, false, options)?;
        let knocked = knock(&roster, |key, socket| {
            let mut publisher = Control::new(socket);
            if publisher.is_alive()? { door.expect(key, publisher) } else { Ok(()) }
        })?;
        let inbox = Inbox::with_door(door, options)?;
        // A publisher answers its door before the first message of each tick.
        let tick = Tick::now();
        while knocked && tick == Tick::now() {
            std::thread::sleep(Duration::from_micros(250));
        }
        Ok(Self {
            inbox,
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
        if self.is_plain { self.inbox.recv_short(waits) } else { None }
    }

    pub fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        let received = self.next(deadline);
        if !self.is_plain || self.inbox.has_news {
            self.inbox.show_backlog(self.leftovers.messages());
            self.is_plain = !self.has_work();
        }
        received
    }

    /// Whether a receive is worth trying. It makes no system call.
    pub fn glance(&mut self) -> bool {
        self.has_work() || self.inbox.glance()
    }

    pub fn arm(&mut self) -> Option<Nap<'_>> {
        if self.has_work() { None } else { self.inbox.arm() }
    }

    fn has_work(&self) -> bool {
        self.inbox.has_news || self.leftovers.has_outcome()
    }

    fn next(&mut self, deadline: &mut Deadline) -> Result<Message> {
        loop {
            if self.has_work()
                && let Some(outcome) = self.next_leftover()?
            {
                return outcome;
            }
            let key = self.inbox.next_ready(deadline)?;
            // A publisher may have just gone whose messages come before this one's.
            if !self.inbox.has_news
                && let Some(message) = self.inbox.take(key)?
            {
                return Ok(message);
            }
        }
    }

    fn next_leftover(&mut self) -> Result<Option<Result<Message>>> {
        self.is_plain = false;
        // Leftovers that may not be dropped hold back the next publishers, which bounds them.
        if self.leftovers.oldest().is_some_and(|oldest| oldest.terms.blocks()) {
            self.keep_name()?;
        } else {
            self.inbox.look_around()?;
            let settled = if self.inbox.has_news { self.settle() } else { Ok(()) };
            let dropped = self.leftovers.trim(|time| self.inbox.backlog_since(time));
            self.inbox.add_missed(dropped);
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
            && let Some(key) = self.inbox.ready_from_before(time)
            && let Some(message) = self.inbox.take(key)?
        {
            return Ok(Some(Ok(message)));
        }
        let outcome = self.leftovers.take();
        self.inbox.add_received(outcome.as_ref().is_some_and(Result::is_ok).into());
        let gaps = self.leftovers.open_gaps();
        if !gaps.is_empty() {
            self.inbox.show_gaps(&gaps);
        }
        Ok(outcome)
    }

    /// Admits the publishers that wait, and moves all that is left of those that have gone to the
    /// leftovers.
    fn settle(&mut self) -> Result<()> {
        // Both are looked at first, so that whatever they stand for is found below.
        let ended = self.inbox.door().map(|door| door.ended_expected()).unwrap_or_default();
        let notices = self.spool.notices().unwrap_or_default();
        let mut batch = Vec::new();
        let gathered = self.gather(&mut batch);
        if gathered.is_ok()
            && !self.inbox.is_starved()
            && let Some(door) = self.inbox.door()
        {
            for key in ended {
                let Some(control) = door.stop_expecting(key) else { continue };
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
                door.listener.check_in(SPOOL_RECHECK);
            }
        }
        self.leftovers.extend(batch);
        self.inbox.has_news = gathered.is_err();
        gathered
    }

    /// A publisher's successor may use the spool or a connection, whichever it used itself. So both
    /// are read until the connections have nothing new, and then no predecessor can be missing.
    fn gather(&mut self, batch: &mut Vec<Leftover>) -> Result<()> {
        for _ in 0..MOST_ROUNDS {
            // Those who cannot be admitted came before those who spool.
            if !self.inbox.is_starved() {
                self.read_spool(batch);
            }
            let has_admitted = self.inbox.catch_up()?;
            self.reappear();
            let has_drained = self.inbox.drain_departed(batch)?;
            if !has_admitted && !has_drained {
                break;
            }
        }
        Ok(())
    }

    fn read_spool(&mut self, batch: &mut Vec<Leftover>) {
        let found = self.reader.read(&self.spool, batch);
        self.inbox.add_missed(found.missed);
        self.inbox.awaits_others = found.has_writer;
        if found.missed > 0 {
            self.forget_departed();
        }
        if found.has_closed {
            self.inbox.note_clean_departure();
        }
        if !found.publishers.is_empty()
            && let Some(door) = self.inbox.door()
        {
            found.publishers.iter().for_each(|&key| drop(door.stop_expecting(key)));
            door.listener.check_in(SPOOL_RECHECK);
        }
    }

    /// Stops expecting the publishers that have gone. They may have said so in what the spool dropped.
    fn forget_departed(&mut self) {
        let (Ok(members), Some(door)) = (self.roster.members(), self.inbox.door()) else { return };
        let present: Vec<_> = members.iter().filter_map(|(name, _)| name.key()).collect();
        for key in door.expected().into_iter().filter(|key| !present.contains(key)) {
            door.stop_expecting(key);
        }
    }

    /// Looks after the name, once a tick, while no publisher is being admitted.
    fn keep_name(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.name_checked, Tick::now()) != Tick::now() {
            self.inbox.door().map_or(Ok(()), Door::keep_name)?;
            self.reappear();
        }
        Ok(())
    }

    /// After the name was put back: tells the publishers that came meanwhile, and counts what they
    /// published as missed.
    fn reappear(&mut self) {
        self.owes_knocks |= self.inbox.door().is_some_and(|door| door.take_restored());
        if self.owes_knocks {
            self.was_hidden = true;
            // What fails is tried again at the next look at the name.
            self.owes_knocks =
                self.spool.create().and_then(|()| knock(&self.roster, |_, _| Ok(()))).is_err();
        }
        if self.was_hidden {
            self.inbox.count_skipped(self.opened);
        }
    }
}

/// Connects to each live publisher, which makes it look for new subscribers. `reached` gets its key
/// and the connection. True if there was any.
fn knock(
    roster: &Roster,
    mut reached: impl FnMut(u64, std::os::fd::OwnedFd) -> Result<()>,
) -> Result<bool> {
    let mut knocked = false;
    for (name, role) in roster.members()? {
        let live = Roster::is_live(&name)? && role == Role::Publisher;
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
