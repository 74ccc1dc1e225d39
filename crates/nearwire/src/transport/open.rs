//! From an address to a transport. This is the only file that names them all.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};

use super::calls::{Calling, Serving};
use super::kernel::schemes::{inet, mq, pipes, sysv, unix};
use super::remote::broker::dial::LocalDial;
use super::remote::nats::publisher::NatsPublisher;
use super::remote::nats::subscriber::NatsSubscriber;
use super::shm::channel::receiver::ShmReceiver;
use super::shm::channel::sender::RingSender;
use super::shm::connection::listener::Listener as ShmListener;
use super::shm::service::client::ShmClient;
use super::shm::service::server::ShmServer;
use super::shm::topic::late_joiners::LateJoinerThread;
use super::shm::topic::publisher::ShmPublisher;
use super::shm::topic::subscriber::ShmSubscriber;
use super::{
    Accepting, Incoming, Nowhere, Outgoing, Publishing, Rx, Subscribing, Transport, Tx,
    descriptors, file, remote, shm,
};
use crate::address::Address;
use crate::address::scheme::Scheme;
use crate::error::{Doing, Result};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;

/// The transport of a scheme's channels. `None` for `shm`, whose ends are types of their own. An
/// address on `nats` never gets this far, since it has no channels.
fn transport(scheme: Scheme) -> Option<&'static dyn Transport> {
    Some(match scheme {
        Scheme::Shm | Scheme::Nats => return None,
        Scheme::File => &file::File,
        Scheme::Pipe | Scheme::Fifo => &pipes::Pipes,
        Scheme::Unix => &unix::STREAM,
        Scheme::Seqpacket => &unix::SEQPACKET,
        Scheme::Dgram => &unix::DGRAM,
        Scheme::Tcp => &inet::TCP,
        Scheme::Udp => &inet::UDP,
        Scheme::Mq => &mq::Mq,
        Scheme::Sysv => &sysv::Sysv,
    })
}

/// Declares an end on any transport, which derefs to the trait `$calls`. The `shm` end is held by
/// value, so that a hot path can match on it and have its calls inlined.
macro_rules! any_transport {
    ($name:ident, $shm:ty, $calls:path) => {
        // Boxing the large variant would put a load on the hot path.
        #[allow(clippy::large_enum_variant)]
        pub enum $name {
            Shm($shm),
            Other(Box<dyn $calls>),
        }

        impl Deref for $name {
            type Target = dyn $calls;

            #[inline(always)]
            fn deref(&self) -> &Self::Target {
                match self {
                    Self::Shm(end) => end,
                    Self::Other(end) => &**end,
                }
            }
        }

        impl DerefMut for $name {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut Self::Target {
                match self {
                    Self::Shm(end) => end,
                    Self::Other(end) => &mut **end,
                }
            }
        }
    };
}

any_transport!(AnySender, RingSender, Outgoing);
any_transport!(AnyReceiver, ShmReceiver, Incoming);
any_transport!(AnyPublisher, ShmPublisher, Publishing);
any_transport!(AnySubscriber, ShmSubscriber, Subscribing);
any_transport!(AnyClient, ShmClient, Calling);
any_transport!(AnyServer, ShmServer, Serving);

/// A sender and a receiver: the two ends of a channel, or one side of a two-way connection.
pub type Ends = (AnySender, AnyReceiver);

fn shm_ends((sender, receiver): (RingSender, ShmReceiver)) -> Ends {
    (AnySender::Shm(sender), AnyReceiver::Shm(receiver))
}

fn other_ends((sender, receiver): (Tx, Rx)) -> Ends {
    (AnySender::Other(sender), AnyReceiver::Other(receiver))
}

pub fn sender(address: &Address) -> Result<AnySender> {
    match transport(address.scheme()) {
        None => shm::channel::open::sender(address).map(AnySender::Shm),
        Some(transport) => transport.open_sender(address).map(AnySender::Other),
    }
}

/// It may change the address, to show the port that the kernel chose.
pub fn receiver(address: &mut Address) -> Result<AnyReceiver> {
    match transport(address.scheme()) {
        None => shm::channel::open::receiver(address).map(AnyReceiver::Shm),
        Some(transport) => transport.open_receiver(address).map(AnyReceiver::Other),
    }
}

pub fn connect(address: &Address) -> Result<Ends> {
    match transport(address.scheme()) {
        None => shm::channel::open::connect(address).map(shm_ends),
        Some(transport) => transport.connect(address).map(other_ends),
    }
}

/// It may change the address, to show the port that the kernel chose.
pub fn listen(address: &mut Address) -> Result<AnyListener> {
    match transport(address.scheme()) {
        None => Ok(AnyListener::Shm(shm::channel::open::listen(address)?.into())),
        Some(transport) => transport.listen(address).map(AnyListener::Other),
    }
}

/// Both ends of a channel without a name.
pub fn channel(address: &Address) -> Result<Ends> {
    match transport(address.scheme()) {
        None => shm::channel::open::unnamed(&address.options).map(shm_ends),
        Some(transport) => descriptors::channel(transport, &address.options).map(other_ends),
    }
}

/// A parent's side of a connection to a new program, and the descriptors that the child inherits.
pub fn to_child(address: &Address) -> Result<(Ends, Vec<OwnedFd>)> {
    let options = &address.options;
    match transport(address.scheme()) {
        None => shm::channel::open::to_child(options).map(|(ends, fds)| (shm_ends(ends), fds)),
        Some(transport) => {
            descriptors::to_child(transport, options).map(|(ends, fds)| (other_ends(ends), fds))
        }
    }
}

/// The child's side of what [`to_child`] made.
pub fn from_parent(address: &Address, mut fds: Vec<OwnedFd>) -> Result<Ends> {
    let options = &address.options;
    match transport(address.scheme()) {
        None => shm::channel::open::from_parent(fds.remove(0), options).map(shm_ends),
        Some(transport) => descriptors::ends(transport, fds, options).map(other_ends),
    }
}

pub fn publisher(address: &Address) -> Result<AnyPublisher> {
    if address.is_remote() {
        return Ok(AnyPublisher::Other(Box::new(NatsPublisher::open(address)?)));
    }
    let publisher = ShmPublisher::open(address)?;
    Ok(match address.options.retain {
        0 => AnyPublisher::Shm(publisher),
        _ => AnyPublisher::Other(Box::new(LateJoinerThread::start(publisher)?)),
    })
}

pub fn subscriber(address: &Address) -> Result<AnySubscriber> {
    if address.is_remote() {
        return Ok(AnySubscriber::Other(Box::new(NatsSubscriber::open(address)?)));
    }
    ShmSubscriber::open(address).map(AnySubscriber::Shm)
}

/// Where the topic of an open end is. `server_id` is what that end gives.
pub fn locate_topic(address: &Address, server_id: Option<String>) -> Result<super::Location> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let boot = boot.doing("read this machine's boot id")?;
    if address.is_remote() {
        return remote::nats::location::locate(address, &boot, server_id);
    }
    shm::topic::location::locate(address, &boot)
}

pub fn client(address: &Address) -> Result<AnyClient> {
    if address.is_remote() {
        return remote::client(address, TO_LOCAL_BROKER).map(AnyClient::Other);
    }
    ShmClient::open(address).map(AnyClient::Shm)
}

pub fn server(address: &Address) -> Result<AnyServer> {
    if address.is_remote() {
        return remote::server(address, TO_LOCAL_BROKER).map(AnyServer::Other);
    }
    if address.options.shared {
        return Ok(AnyServer::Other(Box::new(ShmServer::join(address)?)));
    }
    ShmServer::open(address).map(AnyServer::Shm)
}

/// A broker on this machine is reached over one of the other transports.
const TO_LOCAL_BROKER: LocalDial = LocalDial {
    unix: unix::dial,
    shm: |address| {
        let (sender, receiver) = shm::channel::open::connect(address)?;
        Ok((Box::new(sender), Box::new(receiver)))
    },
};

/// The owner of a name that takes two-way connections.
pub enum AnyListener {
    Shm(Box<ShmListener>),
    Other(Box<dyn Accepting>),
}

impl AnyListener {
    pub fn accept(&mut self, deadline: &mut Deadline) -> Result<Ends> {
        match self {
            Self::Shm(listener) => {
                let (sender, receiver) = shm::channel::open::accept(listener, deadline)?;
                // A peer that used `Sender::open` has no ring for the way back.
                let sender =
                    sender.map_or_else(|| AnySender::Other(Box::new(Nowhere)), AnySender::Shm);
                Ok((sender, AnyReceiver::Shm(receiver)))
            }
            Self::Other(listener) => listener.accept(deadline).map(other_ends),
        }
    }

    /// What to sleep on after an accept found nobody.
    pub fn wakeup(&self) -> Wakeup<'_> {
        match self {
            Self::Shm(listener) => Wakeup::on([listener.as_fd()]),
            Self::Other(listener) => listener.wakeup(),
        }
    }

    pub fn close(&mut self) -> Result<()> {
        match self {
            Self::Shm(listener) => listener.close(),
            Self::Other(listener) => listener.close(),
        }
    }
}
