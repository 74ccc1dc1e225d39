//! How a subscriber makes itself known to the publishers, which then connect to it.
//!
//! It connects to each publisher's socket and sends nothing. That makes the publisher scan the
//! topic's directory, before its first message of the next timer tick. A publisher that scans on a
//! thread closes the connection when it has done so.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nearwire_sys::clock::Tick;
use rustix::event::PollFlags;

use crate::error::Result;
use crate::transport::shm::connection::control::Control;
use crate::transport::shm::names::name::Dial;
use crate::transport::shm::names::socket::LISTENER;
use crate::transport::shm::topic::members::{ADMISSION_WAIT, Members, Role};
use crate::wait::interrupt::uninterrupted;
use crate::wait::poller::{Poller, poll_one};

/// A live publisher that has been told of this subscriber.
pub struct Notified {
    key: u64,
    /// `None` if its queue is full of other subscribers' connections, so that it will scan anyway.
    socket: Option<OwnedFd>,
    admits_on_thread: bool,
}

/// Notifies each live publisher.
pub fn notify_publishers(
    members: &Members,
    mut notified: impl FnMut(Notified) -> Result<()>,
) -> Result<()> {
    for (name, role) in members.members()? {
        // Subscribers are checked too, because that removes the files of dead ones.
        let (true, Role::Publisher { admits_on_thread }) = (Members::is_live(&name)?, role) else {
            continue;
        };
        let Some(key) = name.key() else { continue };
        let socket = match name.connect()? {
            Dial::Connected(socket) => Some(socket),
            Dial::Busy => None,
            Dial::Nobody => continue,
        };
        notified(Notified { key, socket, admits_on_thread })?;
    }
    Ok(())
}

/// Waits until a publisher's thread has closed the connection, or until `end`.
fn await_admission(publisher: Option<&Control>, end: Instant) -> Result<()> {
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        match publisher {
            Some(control) if !poll_one(&control.socket, PollFlags::IN, Some(left))?.is_empty() => {
                break;
            }
            Some(_) => {}
            None => std::thread::sleep(left),
        }
    }
    Ok(())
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
        let (mut has_any, mut with_threads) = (false, Vec::new());
        notify_publishers(members, |Notified { key, socket, admits_on_thread }| {
            has_any = true;
            if let Some(mut publisher) = socket.map(Control::new) {
                if !publisher.is_alive()? {
                    return Ok(());
                }
                if let Entry::Vacant(vacant) = expected.0.entry(key) {
                    publisher.peer.pidfd().map_or(Ok(()), |pidfd| poller.add(pidfd, LISTENER))?;
                    vacant.insert(publisher);
                }
            }
            with_threads.extend(admits_on_thread.then_some(key));
            Ok(())
        })?;
        let end = Instant::now() + ADMISSION_WAIT;
        for key in with_threads {
            uninterrupted(|| await_admission(expected.0.get(&key), end))?;
        }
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
