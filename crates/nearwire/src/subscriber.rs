//! The receiving side of a topic.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::deadline::Deadline;
use crate::error::unless_timed_out;
use crate::shm::topic::Subscription;
use crate::sys::fork::Origin;
use crate::waiting::{Fetch, Nap, Watched, waitable};
use crate::{Address, Message, Result, remote};

/// Receives from every [`Publisher`](crate::Publisher) of a topic, present and future.
///
/// When it falls behind, it keeps the newest messages, and a receive fails once with
/// [`Lagged`](crate::ErrorKind::Lagged). With `?depth` or `?overflow=drop` there is no error, and
/// only [`Message::missed`] tells how many it lost. With `?overflow=block` it loses nothing, and
/// holds the publishers back.
///
/// After a publisher's last message comes [`PeerLost`](crate::ErrorKind::PeerLost) if it died.
/// [`Closed`](crate::ErrorKind::Closed) comes when no publisher is left and at least one closed
/// cleanly. Each comes once, and the next receive waits for new publishers.
pub struct Subscriber {
    pub(crate) watched: Watched<Flavour>,
    origin: Origin,
    address: Address,
}

// Boxing the large variant would put a load on the path that is worth its size.
#[allow(clippy::large_enum_variant)]
pub(crate) enum Flavour {
    Shm(Subscription),
    Nats(remote::Listening),
}

impl Fetch for Flavour {
    type Item = Message;

    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Message> {
        match self {
            Self::Shm(own) => own.recv(deadline),
            Self::Nats(listening) => listening.recv(deadline),
        }
    }

    fn arm(&mut self) -> Option<Nap<'_>> {
        match self {
            Self::Shm(own) => own.arm(),
            Self::Nats(listening) => listening.arm(),
        }
    }

    fn glance(&mut self) -> bool {
        if let Self::Shm(own) = self { own.glance() } else { false }
    }

    fn crowding(&self) -> Option<bool> {
        if let Self::Shm(own) = self { Some(own.inbox.is_crowded()) } else { None }
    }
}

waitable!(Subscriber, origin);

impl Subscriber {
    /// Joins a topic, with or without publishers. It gets all that is published after this returns.
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Address::topic(address.as_ref())?;
        let subscription = match address.is_remote() {
            true => remote::Listening::open(&address).map(Flavour::Nats),
            false => Subscription::open(&address).map(Flavour::Shm),
        };
        let subscription = subscription.map_err(|error| error.at(&address.text, "open"))?;
        Ok(Self { watched: Watched::new(subscription), origin: Origin::here(), address })
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// How many publishers were connected during the last call. On `nats` it is 0.
    pub fn publishers(&self) -> usize {
        if let Flavour::Shm(own) = &self.watched.end { own.inbox.senders() } else { 0 }
    }

    /// How many messages were lost before the last receive, from all publishers together.
    pub fn missed(&self) -> u64 {
        match &self.watched.end {
            Flavour::Shm(own) => own.inbox.missed(),
            Flavour::Nats(listening) => listening.missed,
        }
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
    pub(crate) fn receive(&mut self, call: &'static str, deadline: Deadline) -> Result<Message> {
        if self.watched.ahead.is_none()
            && self.origin.is_here()
            && let Flavour::Shm(own) = &mut self.watched.end
            && let Some(message) = own.recv_short(!matches!(deadline, Deadline::Now))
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
        if let (true, Flavour::Shm(own)) = (self.origin.is_here(), &mut self.watched.end) {
            let _ = own.inbox.close();
        }
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subscriber").field(&self.address).finish()
    }
}
