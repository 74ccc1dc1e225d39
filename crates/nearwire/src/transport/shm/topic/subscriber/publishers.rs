//! A subscriber's publishers: admits new ones, and collects what those that have gone have left in
//! their rings and in the spool.

use std::collections::HashMap;
use std::time::Duration;

use nearwire_sys::clock::{Tick, monotonic};

use super::backlog::{Backlog, Pending};
use super::discovery::{Expected, notify_publishers};
use super::ring_reader::TopicReader;
use super::spool_reader::SpoolReader;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{DROPS, MESSAGES};
use crate::message::Message;
use crate::transport::Event;
use crate::transport::shm::connection::listener::Listener;
use crate::transport::shm::fan_in::FanIn;
use crate::transport::shm::fan_in::ring_receiver::RingReader;
use crate::transport::shm::topic::members::{Members, Role};
use crate::transport::shm::topic::queue_policy::QueuePolicy;
use crate::transport::shm::topic::spool::Spool;

/// How soon a spool that was in use is read again. Its publishers send no wake-up.
const SPOOL_RECHECK: Duration = Duration::from_millis(20);
/// The most rounds of admitting publishers before a receive goes on.
const MOST_ROUNDS: usize = 64;

pub struct Publishers {
    pub fan_in: FanIn<TopicReader>,
    /// Whether one has closed cleanly since the subscriber last reported that.
    pub has_clean_departure: bool,
    expected: Expected,
    spool: Spool,
    spool_reader: SpoolReader,
    /// When `open` returned, on the monotonic clock.
    opened: u64,
    /// Whether this subscriber's name has ever been missing, so that publishers could overlook it.
    was_hidden: bool,
    /// Whether the publishers have yet to be told that the name is back.
    must_notify: bool,
    name_checked: Tick,
    /// It comes last, so that the topic is left after the fan-in has given up the name.
    members: Members,
}

impl Publishers {
    pub fn open(address: &Address) -> Result<Self> {
        let (members, options) = (Members::of(address.name())?, &address.options);
        let claim =
            members.join(Role::Subscriber(QueuePolicy::chosen(options)), address.schema())?;
        let spool = Spool::of(&claim.name);
        spool.create()?;
        let mut fan_in = FanIn::with_listener(Listener::open(claim, false, options)?)?;
        let expected = Expected::notify_all(&members, &fan_in.poller)?;
        fan_in.expects_senders = !expected.is_empty();
        Ok(Self {
            fan_in,
            has_clean_departure: false,
            expected,
            spool,
            spool_reader: SpoolReader::new(options),
            opened: monotonic(),
            was_hidden: false,
            must_notify: false,
            name_checked: Tick::STALE,
            members,
        })
    }

    /// Takes one event from the ring with this key.
    #[inline]
    pub fn take(&mut self, key: usize) -> Result<Option<Message>> {
        let event = self.fan_in.step(key);
        let lost = self.fan_in.rings.get_mut(key).map_or(0, |ring| ring.take_uncounted_loss());
        self.fan_in.counters.add(DROPS, lost);
        match event? {
            Event::Message(message) => Ok(Some(message)),
            Event::Failed(error) => Err(error),
            event => {
                self.has_clean_departure |= matches!(event, Event::Closed);
                Ok(None)
            }
        }
    }

    /// The key of a live publisher that has a message, and had connected before `time`.
    pub fn ready_from_before(&mut self, time: u64) -> Option<usize> {
        let rings = &mut self.fan_in.rings;
        rings.unpark_if_few();
        for _ in 0..rings.active.len() {
            let key = rings.scan()?;
            let reader = &rings[key].ring;
            if reader.connected < time && reader.has_record() && !rings[key].has_departed() {
                return Some(key);
            }
        }
        None
    }

    /// How many messages wait in the rings of the publishers that have sent since `time`.
    pub fn queued_since(&self, time: u64) -> u64 {
        let newer = self.fan_in.rings.iter().filter(|(_, receiver)| receiver.last_active() > time);
        newer.map(|(_, receiver)| receiver.ring.slots.unread()).fold(0, u64::saturating_add)
    }

    /// Makes the next message of each of these publishers show a gap.
    pub fn show_gaps(&mut self, gaps: &HashMap<u64, u64>) {
        for (_, receiver) in self.fan_in.rings.iter_mut() {
            if let Some(&gap) = gaps.get(&receiver.ring.publisher) {
                receiver.ring.loss.show_in_next_message(gap);
            }
        }
    }

    /// Admits the publishers that wait, and moves all that is left of those that have gone to the
    /// backlog. After an error it is due again.
    pub fn update(&mut self, backlog: &mut Backlog) -> Result<()> {
        // Both are read first. Any publisher among them that did connect is then admitted below.
        let ended = self.expected.select(|_, control| control.peer.has_ended().unwrap_or(false));
        let markers = self.spool.markers().unwrap_or_default();
        let mut batch = Vec::new();
        let collected = self.collect(&mut batch);
        if collected.is_ok() && !self.fan_in.has_unadmitted() {
            for publisher in ended {
                let Some(control) = self.expected.remove(publisher, &self.fan_in.poller) else {
                    continue;
                };
                let outcome = Err(Error::died(&control.peer.describe("publisher")));
                let (time, policy) = (monotonic(), QueuePolicy::DEFAULT);
                batch.push(Pending { time, publisher, policy, outcome });
            }
            self.spool.remove_markers(&markers);
            // A publisher that saw the markers goes on spooling for the rest of its timer tick.
            if !markers.is_empty() {
                self.recheck_spool_soon();
            }
        }
        backlog.extend(batch);
        self.fan_in.expects_senders = self.spool_reader.has_writer() || !self.expected.is_empty();
        self.fan_in.has_changed = collected.is_err();
        collected
    }

    /// A publisher may use the spool or a ring, whichever its predecessor used. So both are read
    /// until the rings bring nothing new. Then no predecessor of a publisher found can be missing.
    fn collect(&mut self, batch: &mut Vec<Pending>) -> Result<()> {
        for _ in 0..MOST_ROUNDS {
            // Publishers that could not be admitted came before those in the spool.
            if !self.fan_in.has_unadmitted() {
                self.read_spool(batch);
            }
            let before = self.fan_in.rings.len();
            let polled = self.fan_in.poll(Some(Duration::ZERO), true);
            for (_, receiver) in self.fan_in.rings.iter() {
                self.expected.remove(receiver.ring.publisher, &self.fan_in.poller);
            }
            polled?;
            let has_admitted = self.fan_in.rings.len() > before;
            self.recover_from_lost_name();
            let has_drained = self.drain_departed(batch)?;
            if !has_admitted && !has_drained {
                break;
            }
        }
        Ok(())
    }

    /// Empties and removes the rings of the publishers that have gone. True if there were any.
    fn drain_departed(&mut self, batch: &mut Vec<Pending>) -> Result<bool> {
        let departed = self.fan_in.rings.iter().filter(|(_, receiver)| receiver.has_departed());
        let mut departed: Vec<_> =
            departed.map(|(key, receiver)| (receiver.last_active(), key)).collect();
        departed.sort_unstable();
        for &(time, key) in &departed {
            self.drain(key, time, batch)?;
        }
        Ok(!departed.is_empty())
    }

    fn drain(&mut self, key: usize, time: u64, batch: &mut Vec<Pending>) -> Result<()> {
        let TopicReader { policy, publisher, ref slots, .. } = self.fan_in.rings[key].ring;
        // Each slot gives at most a gap and a message. A peer that has hung up and still writes
        // must not keep the subscriber here.
        for _ in 0..2 * slots.capacity() {
            match self.take(key).transpose() {
                Some(Err(error)) if error.kind() == ErrorKind::Exhausted => return Err(error),
                Some(outcome) => {
                    // A message is counted when it leaves the backlog.
                    self.fan_in.counters.subtract(MESSAGES, outcome.is_ok().into());
                    batch.push(Pending { time, publisher, policy, outcome });
                }
                None => {}
            }
            if !self.fan_in.rings.contains(key) {
                return Ok(());
            }
        }
        self.fan_in.remove(key);
        Ok(())
    }

    fn read_spool(&mut self, batch: &mut Vec<Pending>) {
        let found = self.spool_reader.read(&self.spool, batch);
        self.fan_in.counters.add(DROPS, found.missed);
        if found.missed > 0 {
            self.stop_expecting_departed();
        }
        if found.has_closed {
            self.fan_in.has_lost_sender = true;
            self.has_clean_departure = true;
        }
        for &publisher in &found.publishers {
            self.expected.remove(publisher, &self.fan_in.poller);
        }
        if !found.publishers.is_empty() {
            self.recheck_spool_soon();
        }
    }

    /// The listener's timer makes the fan-in report a change, which leads to an update.
    fn recheck_spool_soon(&mut self) {
        self.fan_in.listener.as_mut().inspect(|listener| listener.socket.check_in(SPOOL_RECHECK));
    }

    /// Stops expecting the publishers that have left the topic. The records of their closes may be
    /// among what the spool has dropped.
    fn stop_expecting_departed(&mut self) {
        let Ok(members) = self.members.members() else { return };
        let present: Vec<_> = members.iter().filter_map(|(name, _)| name.key()).collect();
        for key in self.expected.select(|key, _| !present.contains(&key)) {
            self.expected.remove(key, &self.fan_in.poller);
        }
    }

    /// Keeps the name in place, once a tick. It is for when no publisher may be admitted, since
    /// admitting does the same.
    pub fn keep_name(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.name_checked, Tick::now()) != Tick::now() {
            self.fan_in.listener.as_mut().map_or(Ok(()), Listener::keep_name)?;
            self.recover_from_lost_name();
        }
        Ok(())
    }

    /// After the name was put back: notifies the publishers that opened meanwhile, and counts what
    /// they have published as lost.
    fn recover_from_lost_name(&mut self) {
        let listener = self.fan_in.listener.as_mut();
        self.must_notify |=
            listener.is_some_and(|listener| std::mem::take(&mut listener.was_restored));
        if self.must_notify {
            self.was_hidden = true;
            let notify = |()| notify_publishers(&self.members, |_| Ok(()));
            // What fails is tried again at the next check of the name.
            self.must_notify = self.spool.create().and_then(notify).is_err();
        }
        if self.was_hidden {
            for (_, receiver) in self.fan_in.rings.iter_mut() {
                receiver.ring.count_skipped(&receiver.link.region, self.opened);
                self.fan_in.counters.add(DROPS, receiver.take_uncounted_loss());
            }
        }
    }
}
