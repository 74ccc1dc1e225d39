//! How a publisher finds its subscribers, and connects to them.
//!
//! It scans the topic's directory when it opens, and whenever something connects to its socket. A
//! new subscriber connects there only to cause that scan, and sends nothing.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::clock::monotonic;
use rustix::io::Errno;

use super::fan_out::FanOut;
use super::spool_writer::SpoolWriter;
use super::subscription::{Reserved, Subscription};
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{ErrorKind, Result};
use crate::memory::layout::{LINE, publisher_info, region_kind};
use crate::memory::region::Region;
use crate::transport::shm::connection::control::Control;
use crate::transport::shm::connection::handshake::send_hello;
use crate::transport::shm::names::name::{Dial, Name};
use crate::transport::shm::names::socket::NamedSocket;
use crate::transport::shm::names::statistics::Label;
use crate::transport::shm::topic::broadcast_ring::slots_for;
use crate::transport::shm::topic::members::{Members, Role};
use crate::transport::shm::topic::queue_policy::QueuePolicy;
use crate::transport::shm::topic::spool::Spool;
use crate::wait::deadline::Deadline;
use crate::wait::poller::Poller;

/// What came of an attempt to connect to a subscriber.
enum Attempt {
    Connected(Box<Subscription>),
    /// It has gone, or it does not listen yet and will cause another scan when it does.
    Absent,
    /// Too much is waiting for it already, so its messages have to go to its spool.
    Overloaded,
}

/// The members of the topic that matter to a publisher.
#[derive(Default)]
struct Listing {
    live_publishers: Vec<Name>,
    /// The subscribers that have no ring from this publisher.
    unconnected: Vec<(Name, QueuePolicy)>,
}

pub struct Discovery {
    /// Whether the directory may hold a subscriber that has no ring.
    pub must_scan: bool,
    /// Connections whose hellos could not be sent yet, by the files of the subscribers' names. A
    /// new connection for each attempt would fill the subscriber's queue.
    dialled: HashMap<String, Control>,
    /// The files of the names of the subscribers that have rings.
    connected: HashSet<String>,
    /// Whether the last scan left any subscriber with a spool.
    has_spooled: bool,
    /// What each new subscriber is given at once, with `?reserve`.
    pub reserved: Option<Reserved>,
    options: Options,
    /// The [key](Name::key) of this publisher's name.
    key: u64,
    /// When it opened, on the monotonic clock.
    opened: u64,
    /// Whether the subscribers that were there before this publisher have been admitted.
    has_scanned: bool,
    pub listener: NamedSocket,
    /// It comes after the listener, so that the topic is left after the name is given up.
    members: Members,
}

impl Discovery {
    /// Joins the topic. The poller then reports when it is time to [`accept`](Self::accept).
    pub fn join(address: &Address, poller: &Poller) -> Result<Self> {
        let members = Members::of(address.name())?;
        let role = Role::Publisher { admits_on_thread: address.options.reserve > 0 };
        let listener = NamedSocket::open(members.join(role, address.schema())?, poller)?;
        Ok(Self {
            must_scan: true,
            dialled: HashMap::new(),
            connected: HashSet::new(),
            has_spooled: false,
            reserved: None,
            options: address.options,
            key: listener.claim.name.key().unwrap_or(0),
            opened: monotonic(),
            has_scanned: false,
            listener,
            members,
        })
    }

    /// As [`NamedSocket::keep_name`]. Subscribers that came while the name was missing could not
    /// connect, so putting it back calls for a scan.
    pub fn keep_name(&mut self, poller: &Poller) -> Result<()> {
        self.must_scan |= self.listener.keep_name(poller)?;
        Ok(())
    }

    /// The same for [`NamedSocket::keep_name_now`].
    pub fn keep_name_now(&mut self, poller: &Poller) -> Result<()> {
        self.must_scan |= self.listener.keep_name_now(poller)?;
        Ok(())
    }

    /// Accepts the connections of new subscribers.
    pub fn accept(&mut self, mut accepted: impl FnMut(OwnedFd)) -> Result<()> {
        while let Some(socket) = self.listener.accept()? {
            self.must_scan = true;
            accepted(socket);
        }
        Ok(())
    }

    /// Drops the subscription of a subscriber that has gone.
    pub fn forget(&mut self, subscription: Subscription) {
        self.connected.remove(&subscription.name.file);
        // This removes the files of a subscriber that was killed.
        let _ = Members::is_live(&subscription.name);
    }

    /// Drops a subscription that could not be added, so that the next scan makes another.
    pub fn retry(&mut self, subscription: Subscription) {
        self.forget(subscription);
        self.must_scan = true;
    }

    /// If a scan is due: gives a ring to each subscriber that has none, or else uses its spool.
    pub fn scan(&mut self, fan_out: &mut FanOut) -> Result<()> {
        if !self.must_scan {
            return Ok(());
        }
        let Listing { live_publishers, unconnected } = self.list()?;
        fan_out.spooled.retain(|file, _| unconnected.iter().any(|(name, _)| name.file == *file));
        // It stays set if the scan fails halfway.
        self.has_spooled = true;
        for (name, policy) in unconnected {
            self.admit(fan_out, &name, policy, &live_publishers)?;
        }
        self.dialled.retain(|file, _| fan_out.spooled.contains_key(file));
        self.has_spooled = !fan_out.spooled.is_empty();
        self.must_scan = false;
        self.has_scanned = true;
        Ok(())
    }

    /// A scan for a thread that does not have the fan-out. It gives each new subscription to
    /// `connected`, if there is room. False if it leaves something that only [`scan`](Self::scan) can do.
    pub fn connect_all(
        &mut self,
        has_room: impl Fn() -> bool,
        mut connected: impl FnMut(Subscription),
    ) -> Result<bool> {
        if !self.must_scan || self.has_spooled {
            return Ok(!self.has_spooled);
        }
        let Listing { live_publishers, unconnected } = self.list()?;
        for (name, policy) in unconnected {
            if !has_room() {
                return Ok(false);
            }
            // The history may be full by the time that the subscription is added.
            let retained = if policy.blocks() { self.options.retain } else { 0 };
            match self.attempt(&Spool::of(&name), policy, (retained, 0), &live_publishers)? {
                Attempt::Connected(subscription) => connected(*subscription),
                Attempt::Absent => drop(Members::is_live(&name)?),
                Attempt::Overloaded => return Ok(false),
            }
        }
        self.dialled.clear();
        self.must_scan = false;
        Ok(true)
    }

    fn list(&self) -> Result<Listing> {
        let fallback = QueuePolicy::chosen(&self.options).unwrap_or(QueuePolicy::DEFAULT);
        let mut listing = Listing::default();
        for (name, role) in self.members.members()? {
            match role {
                Role::Subscriber(chosen) if !self.connected.contains(&name.file) => {
                    listing.unconnected.push((name, chosen.unwrap_or(fallback)));
                }
                Role::Publisher { .. } if Members::is_live(&name).unwrap_or(true) => {
                    listing.live_publishers.push(name);
                }
                _ => {}
            }
        }
        Ok(listing)
    }

    fn admit(
        &mut self,
        fan_out: &mut FanOut,
        name: &Name,
        policy: QueuePolicy,
        live_publishers: &[Name],
    ) -> Result<()> {
        let (spool, retained) = (Spool::of(name), fan_out.retained_for(&name.file, policy));
        match self.attempt(&spool, policy, retained, live_publishers)? {
            Attempt::Connected(mut subscription) => {
                if let Err(error) = fan_out.watch(&mut subscription) {
                    self.retry(*subscription);
                    return Err(error);
                }
                fan_out.add(*subscription);
            }
            _ if !Members::is_live(name)? => drop(fan_out.spooled.remove(&name.file)),
            Attempt::Overloaded if !fan_out.spooled.contains_key(&name.file) => {
                self.start_spooling(fan_out, spool, policy)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// `retained` is as from [`FanOut::retained_for`].
    fn attempt(
        &mut self,
        spool: &Spool,
        policy: QueuePolicy,
        retained: (usize, u64),
        live_publishers: &[Name],
    ) -> Result<Attempt> {
        let attempt = match spool.has_too_many_waiting(live_publishers) {
            Ok(true) => Ok(Attempt::Overloaded),
            Ok(false) => self.connect(spool, policy, retained),
            Err(error) => Err(error),
        };
        match attempt {
            // A subscriber whose files this publisher may not use is none of its subscribers.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(Attempt::Absent),
            attempt => attempt,
        }
    }

    fn start_spooling(
        &self,
        fan_out: &mut FanOut,
        spool: Spool,
        policy: QueuePolicy,
    ) -> Result<()> {
        let file = spool.subscriber.file.clone();
        let mut writer = match SpoolWriter::open(spool, policy, self.key) {
            // The subscriber is leaving, and has removed its spool.
            Err(error) if error.raw_os_error() == Some(Errno::NOENT.raw_os_error()) => {
                return Ok(());
            }
            writer => writer?,
        };
        // A subscriber that opened after this publisher has seen it, and waits to learn of its end.
        writer.is_known = self.has_scanned;
        let retained = fan_out.history.count_for(policy);
        writer.first_sequence = fan_out.first_sequence(retained);
        writer.has_stamps = self.options.stamp;
        for item in fan_out.history.last(retained) {
            fan_out.store.with_bytes(item, |bytes| writer.push(item.tag, bytes));
        }
        fan_out.spooled.insert(file, writer);
        Ok(())
    }

    /// Sends a subscriber a ring that has room for the retained messages.
    fn connect(
        &mut self,
        spool: &Spool,
        policy: QueuePolicy,
        (retained, skipped): (usize, u64),
    ) -> Result<Attempt> {
        let name = &spool.subscriber;
        let marker = spool.leave_marker(&self.listener.claim.name);
        let control = match self.dialled.entry(name.file.clone()) {
            Entry::Occupied(dialled) => dialled.into_mut(),
            Entry::Vacant(vacant) => match name.connect()? {
                Dial::Connected(socket) => vacant.insert(Control::new(socket)),
                Dial::Busy => return Ok(Attempt::Overloaded),
                Dial::Nobody => return Ok(Attempt::Absent),
            },
        };
        if !control.is_alive()? {
            return Ok(Attempt::Absent);
        }
        let depth = policy.depth.max(retained);
        let mut options = self.options;
        options.capacity = slots_for(depth) * LINE;
        let label = Label::of(region_kind::BROADCAST, name);
        let prepare = |region: &Region| {
            Label { publisher: self.key, depth: depth as u64, ..label }.write(region);
            let now = monotonic();
            region.store(publisher_info::POLICY, policy.encode(), Relaxed);
            region.store(publisher_info::OPENED, self.opened, Relaxed);
            region.store(publisher_info::CONNECTED, now, Relaxed);
            region.store(publisher_info::SKIPPED, skipped, Relaxed);
            region.store(publisher_info::ACTIVE, now, Relaxed);
            region.store(publisher_info::STAMPS, options.stamp.into(), Relaxed);
        };
        let link = match send_hello(control, false, &options, &mut Deadline::Now, prepare) {
            // This user has too many descriptors in flight.
            Err(error) if error.is_wait() => return Ok(Attempt::Overloaded),
            link => link?,
        };
        self.dialled.remove(&name.file);
        let Some(link) = link else { return Ok(Attempt::Absent) };
        let mut subscription = Subscription::new(link, name.clone(), policy, marker);
        self.reserved.iter().for_each(|reserved| subscription.reserve(reserved));
        self.connected.insert(name.file.clone());
        Ok(Attempt::Connected(subscription.into()))
    }
}
