//! How a publisher finds its subscribers, and connects to them.
//!
//! It scans the topic's directory when it opens, and whenever something connects to its socket. A
//! new subscriber connects there only to cause that scan, and sends nothing.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::clock::monotonic;
use rustix::io::Errno;

use super::fan_out::FanOut;
use super::spool_writer::SpoolWriter;
use super::subscription::Subscription;
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{ErrorKind, Result};
use crate::memory::layout::{LINE, MESSAGES, publisher_info, region_kind};
use crate::memory::region::Region;
use crate::transport::shm::connection::control::Control;
use crate::transport::shm::connection::handshake::send_hello;
use crate::transport::shm::names::name::{Dial, Name};
use crate::transport::shm::names::socket::NamedSocket;
use crate::transport::shm::names::statistics::Label;
use crate::transport::shm::topic::broadcast_ring::slots_for;
use crate::transport::shm::topic::members::{Members, Role};
use crate::transport::shm::topic::queue_policy::QueuePolicy;
use crate::transport::shm::topic::spool::{Spool, kind};
use crate::wait::deadline::Deadline;
use crate::wait::poller::Poller;

/// What came of an attempt to connect to a subscriber.
enum Attempt {
    Connected,
    /// It has gone, or it does not listen yet and will cause another scan when it does.
    Absent,
    /// Too much is waiting for it already, so its messages have to go to its spool.
    Overloaded,
}

pub struct Discovery {
    /// Whether the directory may hold a subscriber that has no ring.
    pub must_scan: bool,
    /// Connections whose hellos could not be sent yet, by the files of the subscribers' names. A
    /// new connection for each attempt would fill the subscriber's queue.
    dialled: HashMap<String, Control>,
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
        let listener = NamedSocket::open(members.join(Role::Publisher)?, poller)?;
        Ok(Self {
            must_scan: true,
            dialled: HashMap::new(),
            options: address.options,
            key: listener.claim.name.key().unwrap_or(0),
            opened: monotonic(),
            has_scanned: false,
            listener,
            members,
        })
    }

    /// Accepts and drops the connections of new subscribers, and keeps this publisher's name in
    /// place.
    pub fn accept(&mut self, poller: &Poller) -> Result<()> {
        // Subscribers that came while the name was missing could not connect.
        self.must_scan |= self.listener.keep_name(poller)?;
        while self.listener.accept()?.is_some() {
            self.must_scan = true;
        }
        Ok(())
    }

    /// If a scan is due: gives a ring to each subscriber that has none, or else uses its spool.
    pub fn scan(&mut self, fan_out: &mut FanOut) -> Result<()> {
        if !self.must_scan {
            return Ok(());
        }
        let (mut publishers, mut subscribers) = (Vec::new(), Vec::new());
        for (name, role) in self.members.members()? {
            match role {
                Role::Subscriber(chosen) => subscribers.push((name, chosen)),
                Role::Publisher if Members::is_live(&name).unwrap_or(true) => publishers.push(name),
                Role::Publisher => {}
            }
        }
        fan_out.spooled.retain(|file, _| subscribers.iter().any(|(name, _)| name.file == *file));
        let fallback = QueuePolicy::chosen(&self.options).unwrap_or(QueuePolicy::DEFAULT);
        for (name, chosen) in subscribers {
            if !fan_out.subscriptions.iter().any(|(_, known)| known.name.file == name.file) {
                self.admit(fan_out, &name, chosen.unwrap_or(fallback), &publishers)?;
            }
        }
        self.dialled.retain(|file, _| fan_out.spooled.contains_key(file));
        self.must_scan = false;
        self.has_scanned = true;
        Ok(())
    }

    fn admit(
        &mut self,
        fan_out: &mut FanOut,
        name: &Name,
        policy: QueuePolicy,
        live_publishers: &[Name],
    ) -> Result<()> {
        let spool = Spool::of(name);
        let attempt = match spool.has_too_many_waiting(live_publishers) {
            Ok(true) => Ok(Attempt::Overloaded),
            Ok(false) => self.connect(fan_out, &spool, policy),
            Err(error) => Err(error),
        };
        let attempt = match attempt {
            // A subscriber whose files this publisher may not use is none of its subscribers.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Attempt::Absent,
            attempt => attempt?,
        };
        match attempt {
            Attempt::Connected => {
                fan_out
                    .spooled
                    .remove(&name.file)
                    .into_iter()
                    .for_each(|spool| spool.leave(kind::MOVED));
            }
            _ if !Members::is_live(name)? => drop(fan_out.spooled.remove(&name.file)),
            Attempt::Overloaded if !fan_out.spooled.contains_key(&name.file) => {
                self.start_spooling(fan_out, spool, policy)?;
            }
            _ => {}
        }
        Ok(())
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
        for item in fan_out.history.last(fan_out.history.count_for(policy)) {
            item.with_bytes(|bytes| writer.push(item.tag, bytes));
        }
        fan_out.spooled.insert(file, writer);
        Ok(())
    }

    /// Sends a subscriber a ring, with the retained messages unless its spool has had them.
    fn connect(
        &mut self,
        fan_out: &mut FanOut,
        spool: &Spool,
        policy: QueuePolicy,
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
        let (mut retained, mut skipped) = (0, 0);
        if !fan_out.spooled.contains_key(&name.file) {
            retained = fan_out.history.count_for(policy);
            skipped = fan_out.counters.get(MESSAGES).saturating_sub(retained as u64);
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
        };
        let link = match send_hello(control, false, &options, &mut Deadline::Now, prepare) {
            // This user has too many descriptors in flight.
            Err(error) if error.is_wait() => return Ok(Attempt::Overloaded),
            link => link?,
        };
        self.dialled.remove(&name.file);
        let Some(link) = link else { return Ok(Attempt::Absent) };
        fan_out.add(Subscription::new(link, name.clone(), policy, marker), retained)?;
        Ok(Attempt::Connected)
    }
}
