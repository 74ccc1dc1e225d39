//! Connecting to the owner of a name.

use super::control::Control;
use super::handshake;
use super::link::Link;
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Error, Result};
use crate::memory::layout::shape;
use crate::transport::shm::names::name::{CHANNEL, Dial, Name, SERVICE, TOPIC};
use crate::transport::shm::names::statistics::Label;
use crate::wait::deadline::Deadline;
use crate::wait::retry::await_peer;

/// An outgoing link, and for a two-way connection an incoming one.
pub type Links = (Link, Option<Link>);

/// Waits for the name to have a live owner, and offers it the links.
pub fn reach(address: &Address, name: &Name, two_way: bool) -> Result<Links> {
    let mut deadline = Deadline::In(address.options.connect_timeout).started();
    let mut offer_deadline = deadline;
    let links =
        await_peer(&mut deadline, || dial(name, two_way, &address.options, &mut offer_deadline));
    links?.ok_or_else(|| not_found(address, name))
}

/// Offers the links if the name has a live owner now.
pub fn dial(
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
pub fn not_found(address: &Address, name: &Name) -> Error {
    let uses = [
        (
            CHANNEL,
            "this name is a channel's; use Sender, connect or nearwire send, or ?queue=NAME if it is a broker's",
        ),
        (SERVICE, "this name is a server's; use Client or nearwire call"),
        (TOPIC, "this name is a topic's; use Publisher or nearwire pub"),
    ];
    let error = Error::not_found(address.options.connect_timeout);
    match uses.into_iter().find(|&(suffix, _)| suffix != name.socket && name.path(suffix).exists())
    {
        Some((_, remedy)) => error.remedy(remedy),
        None => error,
    }
}
