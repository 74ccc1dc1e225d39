//! Sending a received message on, as `nearwire bridge` does.
//!
//! The message's stamp carries its past: its time, whether it may be trusted, and its *route*, which
//! names the topics that it has been taken from. On the kernel schemes another program would see a
//! stamp as part of the message, so there it is added only where it is needed.

use std::ops::DerefMut;
use std::time::{Duration, SystemTime};

use nearwire_wire::frame::Framing;
use rustix::event::PollFlags;

use crate::address::Address;
use crate::address::scheme::Scheme;
use crate::channel::sender::Sender;
use crate::end::sending::Sending;
use crate::error::{Error, ErrorKind, Result};
use crate::message::stamp::{self, Stamp};
use crate::message::{Message, parts};
use crate::topic::publisher::Publisher;
use crate::topic::subscriber::Subscriber;
use crate::transport::{Outgoing, open};
use crate::wait::poller::poll_one;

pub use crate::message::stamp::{LONGEST_ROUTE, TopicId};
pub use crate::transport::Location;

/// Whether messages that are forwarded to `address` keep their route. Those in a queue that outlives
/// its ends do not, since to take them back to their topic later is no loop.
pub fn carries_routes(address: &Address) -> bool {
    let options = &address.options;
    match address.scheme() {
        scheme if scheme.capabilities().persistent => false,
        Scheme::Seqpacket | Scheme::Dgram | Scheme::Udp => options.stamp || options.chunk,
        _ => options.framing == Framing::Frames,
    }
}

/// An address that messages are forwarded to.
#[derive(Clone, Debug)]
pub struct Destination {
    address: Address,
    /// Whether a message without a time gets the present one, as `?stamp` asks.
    adds_time: bool,
}

impl Destination {
    /// Takes the address that a user gave.
    pub fn new(address: Address) -> Result<Self> {
        let adds_time = address.options.stamp;
        let address = match address.scheme() {
            Scheme::Shm => address.with("stamp", true)?,
            Scheme::Nats if address.option("chunk").is_none() => address.with("chunk", true)?,
            _ => address,
        };
        Ok(Self { address, adds_time })
    }

    /// The address to open an end with.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Sends `message` with its tag and its past, and waits for room.
    pub fn send(&self, tx: &mut Sender, message: &Message, route: &[TopicId]) -> Result<()> {
        self.forward(&mut tx.0, message, route)
    }

    /// The same, on a topic.
    pub fn publish(&self, tx: &mut Publisher, message: &Message, route: &[TopicId]) -> Result<()> {
        self.forward(&mut tx.0, message, route)
    }

    /// Whether the receiver has closed its end of a TCP connection, which takes one more message all
    /// the same. Other schemes refuse the send. A program that reads lines may close only its output.
    pub fn has_hung_up(&self, tx: &Sender) -> bool {
        let shows_close = |fd| poll_one(fd, PollFlags::RDHUP, Some(Duration::ZERO));
        self.address.scheme() == Scheme::Tcp
            && self.address.options.framing == Framing::Frames
            && tx
                .0
                .transport()
                .fd()
                .is_some_and(|fd| shows_close(fd).is_ok_and(|it| !it.is_empty()))
    }

    fn forward<T: DerefMut<Target: Outgoing>>(
        &self,
        end: &mut Sending<T>,
        message: &Message,
        route: &[TopicId],
    ) -> Result<()> {
        let past = self.past(message, route).map_err(|e| e.at(&self.address.redacted, "send"))?;
        end.forward(message.tag(), message, past)
    }

    /// What the stamp of `message` should say, besides what the sending end adds.
    fn past<'a>(&self, message: &Message, route: &'a [TopicId]) -> Result<Stamp<'a>> {
        let scheme = self.address.scheme();
        let hides_stamps = matches!(scheme, Scheme::Shm | Scheme::File | Scheme::Nats);
        let route = if carries_routes(&self.address) { route } else { &[] };
        if route.len() > LONGEST_ROUTE {
            return Err(Error::new(
                ErrorKind::TooLarge,
                "the message has crossed too many bridges",
            ));
        }
        // Without the mark, a pickle from the network would arrive as one from this user.
        let is_untrusted = !message.is_trusted()
            && !scheme.capabilities().network
            && (hides_stamps || parts::may_have_parts(message));
        if is_untrusted && self.address.options.framing != Framing::Frames {
            let cause =
                "only frames can say that these parts came from the network or another user";
            let error = Error::new(ErrorKind::Unsupported, cause);
            return Err(error.remedy("drop ?framing, or add ?trust where they come from"));
        }
        let keeps_time = hides_stamps || self.adds_time || !route.is_empty();
        let time = message.time().or_else(|| self.adds_time.then(SystemTime::now));
        let time = time.filter(|_| keeps_time).map_or(0, stamp::nanoseconds);
        Ok(Stamp { time, route, is_untrusted, ..Stamp::default() })
    }
}

/// Where a publisher's topic is.
pub fn locate_publisher(end: &Publisher) -> Result<Location> {
    open::locate_topic(end.address(), end.0.transport().server_id())
}

/// Where a subscriber's topic is.
pub fn locate_subscriber(end: &Subscriber) -> Result<Location> {
    open::locate_topic(end.address(), end.0.inner.end.transport.server_id())
}
