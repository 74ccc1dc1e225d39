//! The `shm` scheme: a ring in shared memory for each sender, with a socket beside it.

mod backing;
mod bell;
mod control;
mod door;
mod extents;
mod handshake;
mod holdings;
mod inbox;
mod inlet;
pub mod layout;
mod link;
#[cfg(test)]
mod model;
mod name;
mod outlet;
mod pool;
mod region;
mod ring;

use std::os::fd::OwnedFd;

use rustix::event::PollFlags;
use rustix::net::SocketType;

pub use self::door::Door;
pub use self::holdings::Held;
pub use self::inbox::Inbox;
pub use self::outlet::Outlet;
pub use self::pool::Chunk;

use self::control::Control;
use self::handshake::{Arrival, Offer};
use self::link::Link;
use self::name::Name;
use crate::deadline::{Deadline, retry};
use crate::options::Options;
use crate::sys::poller::poll_one;
use crate::sys::socket;
use crate::{Address, Error, ErrorKind, Memory, Result};

pub fn open_receiver(address: &Address) -> Result<Inbox> {
    Inbox::with_door(Door::open(address, false)?, &address.options)
}

pub fn open_sender(address: &Address) -> Result<Outlet> {
    Ok(Outlet::new(call(address, false)?.0, &address.options))
}

pub fn connect(address: &Address) -> Result<(Outlet, Inbox)> {
    let (outgoing, incoming) = call(address, true)?;
    ends(outgoing, incoming, &address.options)
}

/// Waits for the name to have a live owner, and offers it the links.
fn call(address: &Address, two_way: bool) -> Result<(Link, Option<Link>)> {
    let name = Name::resolve(address.name())?;
    let mut deadline = Deadline::In(address.options.connect_timeout).started();
    let mut offer_deadline = deadline;
    let links = retry(&mut deadline, || {
        let Some(socket) = name.connect()? else { return Ok(None) };
        let mut control = Control::new(socket);
        control.find_process(None)?;
        // A killed owner's forked child keeps the socket listening, with nobody to accept.
        if control.process_ended()? {
            return Ok(None);
        }
        handshake::offer(control, two_way, &address.options, &mut offer_deadline)
    });
    links?.ok_or_else(|| crate::connection::not_found(address))
}

/// A peer that only sends gives no outlet.
pub fn accept(
    door: &mut Door,
    options: &Options,
    deadline: &mut Deadline,
) -> Result<(Option<Outlet>, Inbox)> {
    loop {
        // Made first: once a peer is admitted, a lack of descriptors would lose its messages.
        let inbox = Inbox::new(options)?;
        if let Some(Arrival { incoming, outgoing }) = door.admit()? {
            let outlet = outgoing.map(|link| Outlet::new(link, options));
            return Ok((outlet, inbox.with_link(incoming)?));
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
    let link = |socket| Link { region: region.clone(), control: Control::new(socket) };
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
    let links = handshake::offer(Control::to_child(ours), true, options, &mut deadline)?;
    let (outgoing, incoming) = links.ok_or(Error::of(ErrorKind::PeerLost))?;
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
    let mut inbox = Inbox::new(options)?;
    if let Some(link) = incoming {
        inbox = inbox.with_link(link)?;
    }
    Ok((Outlet::new(outgoing, options), inbox))
}
