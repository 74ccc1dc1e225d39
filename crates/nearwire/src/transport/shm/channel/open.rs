//! Opening the ends of a channel: by name, in one process, or between a parent and its child.

use std::os::fd::OwnedFd;

use nearwire_sys::socket;
use rustix::event::PollFlags;
use rustix::net::SocketType;

use super::receiver::ShmReceiver;
use super::sender::RingSender;
use crate::address::Address;
use crate::address::options::{Memory, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::backing;
use crate::transport::shm::connection::control::Control;
use crate::transport::shm::connection::dial::reach;
use crate::transport::shm::connection::handshake::{self, Arrival, Offer};
use crate::transport::shm::connection::link::Link;
use crate::transport::shm::connection::listener::Listener;
use crate::transport::shm::fan_in::FanIn;
use crate::transport::shm::names::name::Name;
use crate::transport::{Incoming, Outgoing};
use crate::wait::deadline::Deadline;
use crate::wait::poller::{Poller, poll_one};

pub fn receiver(address: &Address) -> Result<ShmReceiver> {
    let listener =
        Listener::open(Name::resolve(address.name())?.claim()?, false, &address.options)?;
    FanIn::with_listener(listener, &address.options)
}

pub fn listen(address: &Address) -> Result<Listener> {
    Listener::open(Name::resolve(address.name())?.claim()?, true, &address.options)
}

pub fn sender(address: &Address) -> Result<RingSender> {
    let name = Name::resolve(address.name())?;
    Ok(RingSender::new(reach(address, &name, false)?.0, &address.options))
}

pub fn connect(address: &Address) -> Result<(RingSender, ShmReceiver)> {
    let (outgoing, incoming) = reach(address, &Name::resolve(address.name())?, true)?;
    ends(outgoing, incoming, &address.options)
}

/// A peer that only sends gives no sender.
pub fn accept(
    listener: &mut Listener,
    deadline: &mut Deadline,
) -> Result<(Option<RingSender>, ShmReceiver)> {
    let options = &listener.options.clone();
    loop {
        // Made first: once a peer is admitted, a lack of descriptors would lose its messages.
        let poller = Poller::new()?;
        if let Some(Arrival { incoming, outgoing }) = listener.admit()? {
            let sender = outgoing.map(|link| RingSender::new(link, options));
            return Ok((sender, FanIn::with_link(poller, incoming, options)?));
        }
        if deadline.passed() {
            return Err(Error::of(ErrorKind::TimedOut));
        }
        poll_one(&*listener, PollFlags::IN, deadline.left())?;
    }
}

pub fn unnamed(options: &Options) -> Result<(RingSender, ShmReceiver)> {
    let region = backing::create_unnamed_region(options)?;
    let (ours, theirs) = socket::pair(SocketType::SEQPACKET)?;
    let link = |socket| Link::new(region.clone(), Control::new(socket));
    ends(link(ours), Some(link(theirs)), options)
}

/// The parent's ends, and the descriptor for its child.
pub fn to_child(options: &Options) -> Result<((RingSender, ShmReceiver), Vec<OwnedFd>)> {
    if options.memory == Memory::Anon {
        return Err(Error::new(ErrorKind::Unsupported, "anonymous memory does not survive exec")
            .remedy("drop ?memory=anon, or use channel and into_token with a plain fork"));
    }
    let (ours, theirs) = socket::pair(SocketType::SEQPACKET)?;
    let mut deadline = Deadline::In(options.connect_timeout);
    let mut control = Control::to_child(ours);
    let offered = handshake::offer(&mut control, true, None, options, &mut deadline)?;
    let (outgoing, incoming) = offered.ok_or(Error::of(ErrorKind::PeerLost))?.with(control);
    Ok((ends(outgoing, incoming, options)?, vec![theirs]))
}

pub fn from_parent(socket: OwnedFd, options: &Options) -> Result<(RingSender, ShmReceiver)> {
    let mut control = Control::new(socket);
    control.find_process(None)?;
    let offer = match Offer::read(&mut control, options) {
        Err(error) if error.kind() == ErrorKind::Corrupt => None,
        offer => offer?,
    };
    let Some(Arrival { incoming, outgoing: Some(outgoing) }) =
        offer.map(|offer| offer.accept(control))
    else {
        return Err(Error::new(ErrorKind::InUse, "another process took the channel to the parent"));
    };
    let (mut sender, mut fan_in) = ends(outgoing, Some(incoming), options)?;
    sender.arrive()?;
    fan_in.arrive()?;
    Ok((sender, fan_in))
}

fn ends(
    outgoing: Link,
    incoming: Option<Link>,
    options: &Options,
) -> Result<(RingSender, ShmReceiver)> {
    let incoming = incoming.ok_or(Error::of(ErrorKind::Unsupported))?;
    let fan_in = FanIn::with_link(Poller::new()?, incoming, options)?;
    Ok((RingSender::new(outgoing, options), fan_in))
}
