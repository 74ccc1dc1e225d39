//! Two-way connections to a name.

use super::receiver::Receiver;
use super::sender::Sender;
use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::end::handle::{Handle, waitable};
use crate::end::methods::receiving_methods;
use crate::end::sending::Sending;
use crate::error::Result;
use crate::transport::open::{self, AnyListener, Ends};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::{Fetch, Pollable, Watched};

/// Becomes the owner of a name that others [`connect`] to.
pub fn listen(address: impl AsRef<str>) -> Result<Listener> {
    let mut address = Pattern::Connection.parse(address.as_ref(), "listen")?;
    let transport =
        open::listen(&mut address).map_err(|error| error.at(&address.redacted, "listen"))?;
    let connections = Connections { transport, address: address.clone() };
    Ok(Listener(Handle::new(Watched::new(connections), address)))
}

/// Connects to a name on which someone listens, or will within 5 seconds (`?connect_timeout`). It
/// does not wait to be accepted.
pub fn connect(address: impl AsRef<str>) -> Result<(Sender, Receiver)> {
    let address = Pattern::Connection.parse(address.as_ref(), "connect")?;
    let ends = open::connect(&address).map_err(|error| error.at(&address.redacted, "connect"))?;
    Ok(public_ends(ends, &address))
}

pub(super) fn public_ends((sender, receiver): Ends, address: &Address) -> (Sender, Receiver) {
    (Sender(Sending::new(sender, address.clone())), Receiver::new(receiver, address.clone()))
}

/// The owner of a name, made by [`listen`]. Dropping it frees the name; accepted ends live on.
#[derive(Debug)]
pub struct Listener(pub(crate) Handle<Watched<Connections>>);

waitable!(Listener, 0);
receiving_methods!(
    Listener,
    0,
    (Sender, Receiver),
    "connection",
    accept,
    try_accept,
    accept_timeout
);

/// The connections that come to a name.
pub(crate) struct Connections {
    transport: AnyListener,
    address: Address,
}

impl Fetch for Connections {
    type Item = (Sender, Receiver);

    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Self::Item> {
        Ok(public_ends(self.transport.accept(deadline)?, &self.address))
    }
}

impl Pollable for Connections {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        Some(self.transport.wakeup())
    }
}

impl Listener {
    /// Frees the name, as dropping it does. It fails if that loses messages from a peer that was
    /// never accepted and cannot be told.
    pub fn close(mut self) -> Result<()> {
        self.close_in_place()
    }

    pub(crate) fn receive(
        &mut self,
        call: &'static str,
        deadline: Deadline,
    ) -> Result<(Sender, Receiver)> {
        self.0.take(call, deadline)
    }

    fn close_in_place(&mut self) -> Result<()> {
        self.0.close(|watched| {
            // A wait set may have accepted a connection that the program has not seen.
            let unseen = watched.ahead.take().and_then(|ahead| ahead.ok());
            let closed_unseen = unseen.map_or(Ok(()), |(_, receiver)| receiver.close());
            watched.end.transport.close().and(closed_unseen)
        })
    }
}
