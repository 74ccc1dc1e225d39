//! Two-way connections to a name.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::acceptor::Acceptor;
use crate::deadline::Deadline;
use crate::error::unless_timed_out;
use crate::schemes::mechanism;
use crate::sys::fork::Origin;
use crate::token::Tenure;
use crate::waiting::{Fetch, Nap, Watched, waitable};
use crate::wired::Socket;
use crate::{Address, Error, ErrorKind, Receiver, Result, Sender, shm};

/// Becomes the owner of a name that others [`connect`] to.
pub fn listen(address: impl AsRef<str>) -> Result<Listener> {
    let mut address = Address::two_way(address.as_ref(), "listen")?;
    let flavour = match mechanism(address.scheme()) {
        None => shm::listen(&address).map(|door| Flavour::Shm(door.into())),
        Some(mechanism) => {
            mechanism.listen(&mut address).map(|acceptor| Flavour::Socket(acceptor.into()))
        }
    };
    let flavour = flavour.map_err(|error| error.at(&address.text, "listen"))?;
    let watched = Watched::new(Entrance { flavour, address: address.clone() });
    Ok(Listener { watched, tenure: Tenure::Of(Origin::here()), address })
}

/// Connects to a name on which someone listens, or will within 5 seconds (`?connect_timeout`). It
/// does not wait to be accepted.
pub fn connect(address: impl AsRef<str>) -> Result<(Sender, Receiver)> {
    let address = Address::two_way(address.as_ref(), "connect")?;
    let options = &address.options;
    let ends = match mechanism(address.scheme()) {
        None => shm::connect(&address).map(|ends| handles(ends, &address)),
        Some(mechanism) => {
            let ends = mechanism
                .connect_to_owner(&address)
                .and_then(|fd| Socket::new(fd, options)?.ends(options));
            ends.map(|ends| handles(ends, &address))
        }
    };
    ends.map_err(|error| error.at(&address.text, "connect"))
}

pub(crate) fn handles(
    (sender, receiver): (impl Into<crate::sender::Flavour>, impl Into<crate::receiver::Flavour>),
    address: &Address,
) -> (Sender, Receiver) {
    (Sender::new(sender, address), Receiver::new(receiver, address))
}

pub(crate) fn not_found(address: &Address) -> Error {
    let waited = address.options.connect_timeout;
    Error::new(ErrorKind::NotFound, format!("nobody opened this name within {waited:?}"))
}

/// The owner of a name, made by [`listen`]. Dropping it frees the name; accepted ends live on.
pub struct Listener {
    pub(crate) watched: Watched<Entrance>,
    tenure: Tenure,
    address: Address,
}

waitable!(Listener, tenure);

pub(crate) struct Entrance {
    flavour: Flavour,
    address: Address,
}

impl Fetch for Entrance {
    type Item = (Sender, Receiver);

    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Self::Item> {
        let (address, options) = (&self.address, &self.address.options);
        match &mut self.flavour {
            Flavour::Shm(door) => {
                shm::accept(door, options, deadline).map(|ends| handles(ends, address))
            }
            Flavour::Socket(acceptor) => {
                acceptor.accept(deadline).map(|ends| handles(ends, address))
            }
        }
    }

    fn arm(&mut self) -> Option<Nap<'_>> {
        Some(match &self.flavour {
            Flavour::Shm(door) => Nap::on([door.as_fd()]),
            Flavour::Socket(acceptor) => Nap::on([acceptor.as_fd()]).within(acceptor.name_check()),
        })
    }
}

enum Flavour {
    Shm(Box<shm::Door>),
    Socket(Box<Acceptor>),
}

impl Listener {
    /// The address that is listened on. For port 0, it has the port that the kernel chose.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Waits for the next connection.
    pub fn accept(&mut self) -> Result<(Sender, Receiver)> {
        self.admit("accept", Deadline::Never)
    }

    /// Takes the next connection if one is waiting.
    pub fn try_accept(&mut self) -> Result<Option<(Sender, Receiver)>> {
        unless_timed_out(self.admit("try_accept", Deadline::Now))
    }

    /// Waits for the next connection, or fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn accept_timeout(&mut self, timeout: Duration) -> Result<(Sender, Receiver)> {
        self.admit("accept_timeout", Deadline::In(timeout))
    }

    /// A descriptor for another event loop. It is readable until
    /// [`try_accept`](Self::try_accept) gives `None`, and again when that may have changed.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let descriptor = self.tenure.check().and_then(|()| self.watched.descriptor());
        descriptor.map_err(|error| error.at(&self.address.text, "descriptor"))
    }

    /// Frees the name, as dropping it does. It fails if that loses messages from a peer that was
    /// never accepted and cannot be told.
    pub fn close(mut self) -> Result<()> {
        self.close_in_place()
    }

    fn close_in_place(&mut self) -> Result<()> {
        if !self.tenure.end() {
            return Ok(());
        }
        let fetched_ahead = self.watched.ahead.take().and_then(|ahead| ahead.ok());
        let closed_ahead = fetched_ahead.map_or(Ok(()), |(_, receiver)| receiver.close());
        let closed = match &mut self.watched.end.flavour {
            Flavour::Shm(door) => door.close(),
            Flavour::Socket(acceptor) => acceptor.close(),
        };
        closed.and(closed_ahead).map_err(|error| error.at(&self.address.text, "close"))
    }

    pub(crate) fn admit(
        &mut self,
        call: &'static str,
        mut deadline: Deadline,
    ) -> Result<(Sender, Receiver)> {
        let ends = self.tenure.check().and_then(|()| self.watched.take(&mut deadline));
        ends.map_err(|error| error.at(&self.address.text, call))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.close_in_place();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}
