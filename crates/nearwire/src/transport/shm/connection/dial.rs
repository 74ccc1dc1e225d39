//! Connecting to the owner of a name.

use super::control::Control;
use super::handshake::send_hello;
use super::link::Link;
use crate::address::Address;
use crate::error::{Error, Result};
use crate::memory::layout::region_kind;
use crate::transport::shm::names::name::{CHANNEL, Dial, Name, SERVERS, SERVICE, TOPIC};
use crate::transport::shm::names::schema;
use crate::transport::shm::names::statistics::Label;
use crate::wait::deadline::Deadline;
use crate::wait::retry::await_peer;

/// Waits for the name to have a live owner, and gives the outgoing link to it.
pub fn connect(address: &Address, name: &Name, two_way: bool) -> Result<Link> {
    let mut deadline = Deadline::In(address.options.connect_timeout).started();
    let mut hello_deadline = deadline;
    let attempt = || try_connect(address, name, two_way, &mut hello_deadline);
    await_peer(&mut deadline, attempt)?.ok_or_else(|| not_found(address, name))
}

/// Like [`connect`], if the name has a live owner now. `deadline` is for sending the hello.
pub fn try_connect(
    address: &Address,
    name: &Name,
    two_way: bool,
    deadline: &mut Deadline,
) -> Result<Option<Link>> {
    let Dial::Connected(socket) = name.connect()? else { return Ok(None) };
    let mut control = Control::new(socket);
    if !control.is_alive()? {
        return Ok(None);
    }
    // Without a hello, the owner never counts this end as a peer.
    if let (Some(ours), Some(owner)) = (address.schema(), control.peer.identity) {
        schema::compare(name, owner.user, "the name's owner", ours)?;
    }
    let label = |region: &_| Label::of(region_kind::RING, name).write(region);
    send_hello(&mut control, two_way, &address.options, deadline, label)
}

/// The error for a name with no owner. If another pattern uses the name, it says so.
pub fn not_found(address: &Address, name: &Name) -> Error {
    let uses = [
        (
            CHANNEL,
            "this name is a channel's; use Sender, connect or nearwire send, or ?queue=NAME if it is a broker's",
        ),
        (SERVICE, "this name is a server's; use Client or nearwire call"),
        (SERVERS, "this name is a service's; use Client or nearwire call"),
        (TOPIC, "this name is a topic's; use Publisher or nearwire pub"),
    ];
    let error = Error::not_found(address.options.connect_timeout);
    let is_own_use = |suffix| suffix == name.socket || (suffix, name.socket) == (SERVERS, SERVICE);
    let is_other_use = |suffix| !is_own_use(suffix) && name.path(suffix).exists();
    match uses.into_iter().find(|&(suffix, _)| is_other_use(suffix)) {
        Some((_, remedy)) => error.remedy(remedy),
        None => error,
    }
}
