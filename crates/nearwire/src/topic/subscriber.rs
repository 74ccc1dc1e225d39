//! The receiving side of a topic.

use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::end::handle::waitable;
use crate::end::methods::receiving_methods;
use crate::end::receiving::{Receiving, ReceivingHandle};
use crate::error::Result;
use crate::message::Message;
use crate::transport::open::{self, AnySubscriber};
use crate::wait::deadline::Deadline;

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
#[derive(Debug)]
pub struct Subscriber(pub(crate) ReceivingHandle<AnySubscriber>);

waitable!(Subscriber, 0);
receiving_methods!(Subscriber, 0, Message, "message");

impl Subscriber {
    /// Joins a topic, with or without publishers. It gets all that is published after this returns.
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Pattern::Topic.parse(address.as_ref(), "open")?;
        let transport =
            open::subscriber(&address).map_err(|error| error.at(&address.redacted, "open"))?;
        Ok(Self(Receiving::handle(transport, "publisher", address)))
    }

    /// How many publishers were connected during the last call. On `nats` it is 0.
    pub fn publishers(&self) -> usize {
        self.0.inner.end.transport.senders()
    }

    /// How many messages were lost before the last receive, from all publishers together.
    pub fn missed(&self) -> u64 {
        self.0.inner.end.transport.missed()
    }

    /// Leaves the topic, as dropping it does. Messages that it has not taken are no loss to report.
    pub fn close(mut self) -> Result<()> {
        self.close_in_place()
    }

    fn close_in_place(&mut self) -> Result<()> {
        self.0.close(|watched| watched.end.transport.close())
    }

    #[inline(always)]
    pub(crate) fn receive(&mut self, call: &'static str, deadline: Deadline) -> Result<Message> {
        if self.0.is_direct()
            && let AnySubscriber::Shm(subscriber) = &mut self.0.inner.end.transport
            && let Some(message) = subscriber.recv_short(!matches!(deadline, Deadline::Now))
        {
            return Ok(message);
        }
        self.0.take(call, deadline)
    }
}
