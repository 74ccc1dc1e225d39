//! Two-way connections to a name.

use std::fmt;
use std::time::Duration;

use crate::acceptor::Acceptor;
use crate::deadline::Deadline;
use crate::schemes::mechanism;
use crate::sys::fork::Origin;
use crate::wired::Socket;
use crate::{Address, Error, ErrorKind, Receiver, Result, Sender, shm};

/// Becomes the owner of a name that others [`connect`] to.
pub fn listen(address: impl AsRef<str>) -> Result<Listener> {
    let mut address = Address::two_way(address.as_ref(), "listen")?;
    let flavour = match mechanism(address.scheme()) {
        None => shm::Door::open(&address, true).map(Flavour::Shm),
        Some(mechanism) => mechanism.listen(&mut address).map(Flavour::Socket),
    };
    let flavour = flavour.map_err(|error| error.at(&address.text, "listen"))?;
    Ok(Listener { flavour, origin: Origin::here(), address })
}

/// Connects to a name on which someone listens, or will within 5 seconds (`?connect_timeout`). It
/// does not wait to be accepted.
pub fn connect(address: impl AsRef<str>) -> Result<(Sender, Receiver)> {
    let address = Address::two_way(address.as_ref(), "connect")?;
    let options = &address.options;
    let ends = match mechanism(address.scheme()) {
        None => shm::connect(&address).map(|ends| handles(ends, &address)),
        Some(mechanism) => {
            let ends =
                mechanism.connect(&address).and_then(|fd| Socket::new(fd, options)?.ends(options));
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
    flavour: Flavour,
    origin: Origin,
    address: Address,
}

enum Flavour {
    Shm(shm::Door),
    Socket(Acceptor),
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
        match self.admit("try_accept", Deadline::Now) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
            accepted => accepted.map(Some),
        }
    }

    /// Waits for the next connection, or fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn accept_timeout(&mut self, timeout: Duration) -> Result<(Sender, Receiver)> {
        self.admit("accept_timeout", Deadline::In(timeout))
    }

    fn admit(&mut self, call: &'static str, mut deadline: Deadline) -> Result<(Sender, Receiver)> {
        let (address, options) = (&self.address, &self.address.options);
        let ends = self.origin.check().and_then(|()| match &mut self.flavour {
            Flavour::Shm(door) => {
                shm::accept(door, options, &mut deadline).map(|ends| handles(ends, address))
            }
            Flavour::Socket(acceptor) => {
                acceptor.accept(options, &mut deadline).map(|ends| handles(ends, address))
            }
        });
        ends.map_err(|error| error.at(&address.text, call))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.origin.is_here() {
            match &mut self.flavour {
                Flavour::Shm(door) => door.close(),
                Flavour::Socket(acceptor) => acceptor.close(),
            }
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}
