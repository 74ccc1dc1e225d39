//! The receiving side of a topic.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::deadline::Deadline;
use crate::error::unless_timed_out;
use crate::shm::topic::{Subscription, subscribe};
use crate::sys::fork::Origin;
use crate::waiting::{Fetch, Nap, Watched, waitable};
use crate::{Address, Message, Result};

/// Receives from every [`Publisher`](crate::Publisher) of a topic, present and future.
///
/// When it falls behind, it keeps the newest `?depth` messages of each publisher, and
/// [`Message::missed`] tells how many it lost. With `?overflow=block` it loses nothing, and holds
/// the publishers back.
///
/// After a publisher's last message comes [`PeerLost`](crate::ErrorKind::PeerLost) if it died.
/// [`Closed`](crate::ErrorKind::Closed) comes when no publisher is left and at least one closed
/// cleanly. Each comes once, and the next receive waits for new publishers.
pub struct Subscriber {
    pub(crate) watched: Watched<Subscription>,
    origin: Origin,
    address: Address,
}

impl Fetch for Subscription {
    type Item = Message;

    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Message> {
        self.inbox.recv(deadline)
    }

    fn arm(&mut self) -> Option<Nap<'_>> {
        self.inbox.arm()
    }

    fn glance(&mut self) -> bool {
        self.inbox.glance()
    }

    fn crowding(&self) -> Option<bool> {
        Some(self.inbox.is_crowded())
    }
}

waitable!(Subscriber, origin);

impl Subscriber {
    /// Joins a topic, with or without publishers. It gets all that is published after this returns.
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Address::pattern(address.as_ref())?;
        let subscription = subscribe(&address).map_err(|error| error.at(&address.text, "open"))?;
        Ok(Self { watched: Watched::new(subscription), origin: Origin::here(), address })
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// How many publishers were connected during the last call.
    pub fn publishers(&self) -> usize {
        self.watched.end.inbox.senders()
    }

    /// How many messages were lost before the last receive, from all publishers together.
    pub fn missed(&self) -> u64 {
        self.watched.end.inbox.missed()
    }

    /// Waits for the next message.
    #[inline(always)]
    pub fn recv(&mut self) -> Result<Message> {
        self.receive("recv", Deadline::Never)
    }

    /// Takes the next message if there is one.
    #[inline]
    pub fn try_recv(&mut self) -> Result<Option<Message>> {
        unless_timed_out(self.receive("try_recv", Deadline::Now))
    }

    /// Waits for the next message, or fails with [`TimedOut`](crate::ErrorKind::TimedOut) after
    /// `timeout`.
    #[inline]
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Message> {
        self.receive("recv_timeout", Deadline::In(timeout))
    }

    /// A descriptor for another event loop. It is readable until [`try_recv`](Self::try_recv) gives
    /// `None`, and again when that may have changed.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let descriptor = self.origin.check().and_then(|()| self.watched.descriptor());
        descriptor.map_err(|error| error.at(&self.address.text, "descriptor"))
    }

    #[inline(always)]
    fn receive(&mut self, call: &'static str, deadline: Deadline) -> Result<Message> {
        if self.watched.ahead.is_none()
            && self.origin.is_here()
            && let Some(message) =
                self.watched.end.inbox.recv_short(!matches!(deadline, Deadline::Now))
        {
            return Ok(message);
        }
        self.receive_slowly(call, deadline)
    }

    #[inline(never)]
    fn receive_slowly(&mut self, call: &'static str, mut deadline: Deadline) -> Result<Message> {
        let message = self.origin.check().and_then(|()| self.watched.take(&mut deadline));
        message.map_err(|error| error.at(&self.address.text, call))
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        if self.origin.is_here() {
            self.watched.end.inbox.close();
        }
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subscriber").field(&self.address).finish()
    }
}
