//! The `shm` scheme: a ring in shared memory for each sender, with a socket beside it.

mod backing;
mod bell;
pub mod census;
mod control;
mod copies;
mod directory;
mod door;
mod exhibit;
mod extents;
mod handshake;
mod holdings;
mod inbox;
mod inlet;
pub mod layout;
mod link;
mod listener;
#[cfg(test)]
mod model;
mod name;
mod outlet;
mod pool;
mod records;
mod region;
mod ring;
pub mod service;
mod tickets;
pub mod topic;

use std::os::fd::OwnedFd;

use rustix::event::PollFlags;
use rustix::net::SocketType;

pub use self::door::Door;
pub use self::holdings::Held;
pub use self::inbox::Inbox;
pub use self::outlet::Outlet;
pub use self::pool::Chunk;

use self::control::Control;
use self::exhibit::Label;
use self::handshake::{Arrival, Offer};
use self::layout::shape;
use self::link::Link;
use self::name::{CHANNEL, Dial, Name, SERVICE, TOPIC};
use crate::deadline::{Deadline, await_peer};
use crate::options::Options;
use crate::sys::poller::{Poller, poll_one};
use crate::sys::socket;
use crate::{Address, Error, ErrorKind, Memory, Result};

pub fn open_receiver(address: &Address) -> Result<Inbox> {
    let door = Door::open(Name::resolve(address.name())?.claim()?, false, &address.options)?;
    Inbox::with_door(door, &address.options)
}

pub fn listen(address: &Address) -> Result<Door> {
    Door::open(Name::resolve(address.name())?.claim()?, true, &address.options)
}

pub fn open_sender(address: &Address) -> Result<Outlet> {
    let name = Name::resolve(address.name())?;
    Ok(Outlet::new(reach(address, &name, false)?.0, &address.options))
}

pub fn connect(address: &Address) -> Result<(Outlet, Inbox)> {
    let (outgoing, incoming) = reach(address, &Name::resolve(address.name())?, true)?;
    ends(outgoing, incoming, &address.options)
}

/// An outgoing link, and for a two-way connection an incoming one.
type Links = (Link, Option<Link>);

/// Waits for the name to have a live owner, and offers it the links.
fn reach(address: &Address, name: &Name, two_way: bool) -> Result<Links> {
    let mut deadline = Deadline::In(address.options.connect_timeout).started();
    let mut offer_deadline = deadline;
    let links =
        await_peer(&mut deadline, || dial(name, two_way, &address.options, &mut offer_deadline));
    links?.ok_or_else(|| not_found(address, name))
}

/// Offers the links if the name has a live owner now.
fn dial(
    name: &Name,
    two_way: bool,
    options: &Options,
    deadline: &mut Deadline,
) -> Result<Option<Links>> {
    let Dial::Connected(socket) = name.connect()? else { return Ok(None) };
    let mut control = Control::new(socket);
    if !control.is_alive()? {
        return Ok(None);
    }
    let label = |region: &_| Label::of(shape::RING, name).write(region);
    let offered = handshake::offer(&mut control, two_way, Some(&label), options, deadline)?;
    Ok(offered.map(|offered| offered.with(control)))
}

/// Says so if the name is in use for another pattern.
fn not_found(address: &Address, name: &Name) -> Error {
    let uses = [
        (
            CHANNEL,
            "this name is a channel's; use Sender, connect or nearwire send, or ?queue=NAME if it is a broker's",
        ),
        (SERVICE, "this name is a server's; use Client or nearwire call"),
        (TOPIC, "this name is a topic's; use Publisher or nearwire pub"),
    ];
    let error = crate::connection::not_found(address);
    match uses.into_iter().find(|&(suffix, _)| suffix != name.socket && name.path(suffix).exists())
    {
        Some((_, remedy)) => error.remedy(remedy),
        None => error,
    }
}

/// A peer that only sends gives no outlet.
pub fn accept(
    door: &mut Door,
    options: &Options,
    deadline: &mut Deadline,
) -> Result<(Option<Outlet>, Inbox)> {
    loop {
        // Made first: once a peer is admitted, a lack of descriptors would lose its messages.
        let poller = Poller::new()?;
        if let Some(Arrival { incoming, outgoing }) = door.admit()? {
            let outlet = outgoing.map(|link| Outlet::new(link, options));
            return Ok((outlet, Inbox::with_link(poller, incoming, options)?));
        }
        if deadline.passed() {
            return Err(Error::of(ErrorKind::TimedOut));
        }
        poll_one(&*door, PollFlags::IN, deadline.left())?;
    }
}

pub fn channel(options: &Options) -> Result<(Outlet, Inbox)> {
    let region = backing::create_unnamed_region(options)?;
    let (ours, theirs) = socket::pair(SocketType::SEQPACKET)?;
    let link = |socket| Link::new(region.clone(), Control::new(socket));
    ends(link(ours), Some(link(theirs)), options)
}

/// The parent's ends, and the descriptor for its child.
pub fn for_child(options: &Options) -> Result<((Outlet, Inbox), Vec<OwnedFd>)> {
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

pub fn from_parent(socket: OwnedFd, options: &Options) -> Result<(Outlet, Inbox)> {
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
    let (mut outlet, mut inbox) = ends(outgoing, Some(incoming), options)?;
    outlet.arrive()?;
    inbox.arrive()?;
    Ok((outlet, inbox))
}

fn ends(outgoing: Link, incoming: Option<Link>, options: &Options) -> Result<(Outlet, Inbox)> {
    let incoming = incoming.ok_or(Error::of(ErrorKind::Unsupported))?;
    let inbox = Inbox::with_link(Poller::new()?, incoming, options)?;
    Ok((Outlet::new(outgoing, options), inbox))
}
