//! What an address is used for, and which schemes, options and names each use accepts.

use nearwire_sys::kernel;

use super::Address;
use super::options::{COMMON_OPTIONS, Memory};
use super::scheme::Scheme;
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// `Sender::open` and `Receiver::open`.
    Channel,
    /// `listen` and `connect`.
    Connection,
    /// `channel` and `spawn`.
    Unnamed,
    Topic,
    Service,
}

impl Pattern {
    /// Parses the address that the public function `call` was given, and checks it for this use.
    /// Every end is opened through here, so this is also where a kernel that is too old is refused.
    pub fn parse(self, text: &str, call: &'static str) -> Result<Address> {
        let address = Address::parse(text)?;
        let checked = self
            .check_scheme(address.scheme())
            .and_then(|()| self.check_options(&address))
            .and_then(|()| self.check_name(&address))
            .and_then(|()| check_kernel());
        checked.map_err(|error| error.at(&address.redacted, call))?;
        Ok(address)
    }

    fn check_scheme(self, scheme: Scheme) -> Result<()> {
        use Scheme::{Nats, Shm, Tcp, Unix};
        let (cause, remedy) = match (self, scheme) {
            (Self::Topic, Shm | Nats) | (Self::Service, Shm | Nats | Tcp | Unix) => return Ok(()),
            (Self::Topic, _) => ("this scheme has no topics", "use shm:// or nats://"),
            (Self::Service, _) => (
                "this scheme has no services",
                "use shm:// or nats://, or a broker on tcp:// or unix://",
            ),
            (_, Nats) => {
                ("nats has no channels", "use Publisher and Subscriber, or Client and Server")
            }
            // A scheme without names is refused for that, by `check_name`.
            (Self::Connection, _)
                if scheme.capabilities().named && !scheme.capabilities().duplex =>
            {
                (
                    "this scheme goes one way only",
                    "use Sender::open and Receiver::open, or shm, unix, seqpacket or tcp",
                )
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Unsupported, cause).remedy(remedy))
    }

    /// Refuses an option that has no effect at either end, so that none is ever ignored.
    fn check_options(self, address: &Address) -> Result<()> {
        let scheme = address.scheme();
        let known = scheme.capabilities().options.iter().copied();
        let (used, unused): (Vec<_>, Vec<_>) = known.partition(|option| self.uses(option, scheme));
        let Some(option) = unused.into_iter().find(|option| address.option(option).is_some())
        else {
            return Ok(());
        };
        let cause = format!("the option {option} means nothing to {}", self.describe());
        let choices = [&COMMON_OPTIONS[..], &used].concat().join(", ");
        Err(Error::invalid_address(cause).remedy(format!("drop it; the choices are {choices}")))
    }

    fn check_name(self, address: &Address) -> Result<()> {
        let scheme = address.scheme().capabilities();
        let error = match self {
            Self::Unnamed if address.name.is_empty() => return Ok(()),
            Self::Unnamed => Error::invalid_address("this call takes no name")
                .remedy(format!("write just {:?}", scheme.name)),
            // Its transport checks the servers and the subject that make up the name.
            _ if address.scheme() == Scheme::Nats => return Ok(()),
            _ if !scheme.named => {
                Error::invalid_address(format!("a {} has no name to open", scheme.name)).remedy(
                    "use it with channel or spawn, or choose a named scheme such as shm://name",
                )
            }
            _ if address.name.is_empty() => Error::invalid_address("the address has no name")
                .remedy("write it as in shm://name, unix:///path or tcp://host:port"),
            _ if address.options.memory == Memory::Anon => {
                Error::invalid_address("anonymous memory cannot be opened by name")
                    .remedy("drop ?memory=anon, or use it with channel")
            }
            _ => return Ok(()),
        };
        Err(error)
    }

    /// Whether `option` has an effect at either end. One address serves both, so each end accepts
    /// the options of the other.
    fn uses(self, option: &str, scheme: Scheme) -> bool {
        use Pattern::{Channel, Service, Topic, Unnamed};
        match option {
            "senders" => self == Channel,
            "depth" if scheme == Scheme::Mq => true,
            "depth" | "overflow" | "retain" => self == Topic,
            "chunk" if scheme == Scheme::Nats => self == Topic,
            "queue" | "auth" | "prefetch" | "reply_timeout" => self == Service,
            "tls" | "ca" => self == Service || scheme == Scheme::Nats,
            "capacity" => self != Topic,
            "connect_timeout" if self == Topic => scheme == Scheme::Nats,
            "shared" if scheme == Scheme::Shm => self == Service,
            "connect_timeout" | "keep" | "shared" => self != Unnamed,
            "mode" => self != Unnamed && self != Service,
            "framing" => self != Service,
            _ => true,
        }
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Channel => "a channel",
            Self::Connection => "listen and connect",
            Self::Unnamed => "a channel without a name",
            Self::Topic => "a topic",
            Self::Service => "a service",
        }
    }
}

fn check_kernel() -> Result<()> {
    let Some(release) = kernel::too_old() else { return Ok(()) };
    let (major, minor) = kernel::OLDEST;
    let cause = format!("Nearwire needs Linux {major}.{minor} or later, and this is {release}");
    Err(Error::new(ErrorKind::Unsupported, cause)
        .remedy("upgrade the kernel; a container uses that of its host"))
}
