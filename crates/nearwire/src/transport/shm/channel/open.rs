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
use crate::memory::pool::Pool;
use crate::transport::shm::connection::control::Control;
use crate::transport::shm::connection::dial;
use crate::transport::shm::connection::handshake::{receive_hello, send_hello};
use crate::transport::shm::connection::link::Link;
use crate::transport::shm::connection::listener::Listener;
use crate::transport::shm::names::claim::Claim;
use crate::transport::shm::names::name::Name;
use crate::transport::{Incoming, Outgoing};
use crate::wait::deadline::Deadline;
use crate::wait::poller::{Poller, poll_one};

pub fn receiver(address: &Address) -> Result<ShmReceiver> {
    ShmReceiver::with_listener(Listener::open(claim(address)?, false, &address.options)?)
}

pub fn listen(address: &Address) -> Result<Listener> {
    Listener::open(claim(address)?, true, &address.options)
}

fn claim(address: &Address) -> Result<Claim> {
    Claim::acquire(Name::resolve(address.name())?)?.with_schema(address.schema())
}

pub fn sender(address: &Address) -> Result<RingSender> {
    // The pool comes first, so that the receiver never hears of a sender whose `open` fails.
    let pool = Pool::open(&address.options)?;
    let link = dial::connect(address, &Name::resolve(address.name())?, false)?;
    Ok(RingSender::new(link, pool, &address.options))
}

pub fn connect(address: &Address) -> Result<(RingSender, ShmReceiver)> {
    let pool = Pool::open(&address.options)?;
    let link = dial::connect(address, &Name::resolve(address.name())?, true)?;
    ends(link.split()?, pool, &address.options)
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
        if let Some(mut incoming) = listener.admit()? {
            let to_sender = |link| RingSender::new(link, Pool::for_admitted_peer(options), options);
            let sender = incoming.reverse.take().map(|link| to_sender(*link));
            return Ok((sender, ShmReceiver::with_link(poller, incoming, options)?));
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
    ends((link(ours), link(theirs)), Pool::open(options)?, options)
}

/// The parent's ends, and the descriptor for its child.
pub fn to_child(options: &Options) -> Result<((RingSender, ShmReceiver), Vec<OwnedFd>)> {
    if options.memory == Memory::Anon {
        return Err(Error::new(ErrorKind::Unsupported, "anonymous memory does not survive exec")
            .remedy("drop ?memory=anon, or use channel and into_token with a plain fork"));
    }
    let (ours, theirs) = socket::pair(SocketType::SEQPACKET)?;
    let mut control = Control::new(ours);
    // The other end is on its way to the child, which will say when it has arrived.
    control.peer.moved(None, None)?;
    let mut deadline = Deadline::In(options.connect_timeout);
    let link = send_hello(&mut control, true, options, &mut deadline, |_| ())?;
    let link = link.ok_or(Error::of(ErrorKind::PeerLost))?;
    Ok((ends(link.split()?, Pool::open(options)?, options)?, vec![theirs]))
}

pub fn from_parent(socket: OwnedFd, options: &Options) -> Result<(RingSender, ShmReceiver)> {
    let mut control = Control::new(socket);
    control.watch_process(None)?;
    let hello = match receive_hello(&mut control, options) {
        // Once the hello has been taken, the first packet can be of any other kind.
        Err(error) if error.kind() == ErrorKind::Corrupt => None,
        hello => hello?,
    };
    let Some(Ok((incoming, outgoing))) = hello.map(Link::split) else {
        return Err(Error::new(ErrorKind::InUse, "another process took the channel to the parent"));
    };
    let (mut sender, mut receiver) =
        ends((outgoing, incoming), Pool::for_admitted_peer(options), options)?;
    sender.arrive()?;
    receiver.arrive()?;
    Ok((sender, receiver))
}

fn ends(
    (outgoing, incoming): (Link, Link),
    pool: Pool,
    options: &Options,
) -> Result<(RingSender, ShmReceiver)> {
    let receiver = ShmReceiver::with_link(Poller::new()?, incoming, options)?;
    Ok((RingSender::new(outgoing, pool, options), receiver))
}
