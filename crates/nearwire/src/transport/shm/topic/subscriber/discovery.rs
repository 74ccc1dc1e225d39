//! How a subscriber makes itself known to the publishers, which then connect to it.
//!
//! It connects to each publisher's socket and sends nothing. That makes the publisher scan the
//! topic's directory, before its first message of the next timer tick.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::Duration;

use nearwire_sys::clock::Tick;

use crate::error::Result;
use crate::transport::shm::connection::control::Control;
use crate::transport::shm::names::name::Dial;
use crate::transport::shm::names::socket::LISTENER;
use crate::transport::shm::topic::members::{Members, Role};
use crate::wait::poller::Poller;

/// Notifies each live publisher, and gives its key and the connection to `connected`. True if there
/// was any.
pub fn notify_publishers(
    members: &Members,
    mut connected: impl FnMut(u64, OwnedFd) -> Result<()>,
) -> Result<bool> {
    let mut has_any = false;
    for (name, role) in members.members()? {
        // Subscribers are checked too, because that removes the files of dead ones.
        if !Members::is_live(&name)? || role != Role::Publisher {
            continue;
        }
        let Some(key) = name.key() else { continue };
        match name.connect()? {
            Dial::Connected(socket) => connected(key, socket)?,
            // Its queue is full of other subscribers' connections, so it will scan anyway.
            Dial::Busy => {}
            Dial::Nobody => continue,
        }
        has_any = true;
    }
    Ok(has_any)
}

/// The publishers that were notified and have not connected yet, by key. An idle one connects only
/// with its next message, and its death must be reported all the same.
#[derive(Default)]
pub struct Expected(BTreeMap<u64, Control>);

impl Expected {
    /// Notifies the publishers, and makes `poller` watch their processes. Whatever they publish
    /// after this returns reaches the subscriber.
    pub fn notify_all(members: &Members, poller: &Poller) -> Result<Self> {
        let mut expected = Self::default();
        let has_any = notify_publishers(members, |key, socket| {
            let mut publisher = Control::new(socket);
            if publisher.is_alive()? && !expected.0.contains_key(&key) {
                publisher.peer.pidfd().map_or(Ok(()), |pidfd| poller.add(pidfd, LISTENER))?;
                expected.0.insert(key, publisher);
            }
            Ok(())
        })?;
        // A publisher may send without a check for the rest of this tick.
        let tick = Tick::now();
        while has_any && tick == Tick::now() {
            std::thread::sleep(Duration::from_micros(250));
        }
        Ok(expected)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The keys of those that `choose` picks.
    pub fn select(&self, choose: impl Fn(u64, &Control) -> bool) -> Vec<u64> {
        self.0.keys().copied().filter(|&key| choose(key, &self.0[&key])).collect()
    }

    pub fn remove(&mut self, key: u64, poller: &Poller) -> Option<Control> {
        let publisher = self.0.remove(&key)?;
        publisher.peer.pidfd().inspect(|&pidfd| poller.remove(pidfd));
        Some(publisher)
    }
}
