//! The one packet that sets a connection up. The side that connects makes the rings, so it can
//! send before anyone accepts.

use std::os::fd::AsFd;

use rustix::net::SocketType;

use super::backing;
use super::control::{Control, Packet};
use super::layout::{VERSION, packet};
use super::link::Link;
use crate::deadline::Deadline;
use crate::options::Options;
use crate::sys::socket;
use crate::{Error, Result};

/// The links of a connection, as the side that accepted it sees them.
#[derive(Debug)]
pub struct Arrival {
    pub incoming: Link,
    pub outgoing: Option<Link>,
}

/// Offers an outgoing link, and if `two_way` an incoming one. `None` if the peer is gone.
///
/// Each direction has a socket of its own, so that a sender and a receiver on different threads
/// never take each other's bells.
pub fn offer(
    mut control: Control,
    two_way: bool,
    options: &Options,
    deadline: &mut Deadline,
) -> Result<Option<(Link, Option<Link>)>> {
    let (file, region) = backing::create_region(options)?;
    let mut fds = vec![file];
    let mut incoming = None;
    if two_way {
        let (file, region) = backing::create_region(options)?;
        let (ours, theirs) = socket::pair(SocketType::SEQPACKET)?;
        fds.extend([file, theirs]);
        incoming = Some(Link { region, control: control.sibling(ours) });
    }
    let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
    let sent = control.send(&Packet::versioned(packet::HELLO), &fds, deadline)?;
    Ok(sent.then_some((Link { region, control }, incoming)))
}

/// What an offer holds besides the socket that it came on.
pub struct Offer {
    region: super::region::Region,
    outgoing: Option<Link>,
}

impl Offer {
    /// Reads the offer, if it has come. After a lack of resources it can be read again.
    pub fn read(control: &mut Control, options: &Options) -> Result<Option<Self>> {
        let Some(mut hello) = control.peek()? else { return Ok(None) };
        if hello.bytes[0] != packet::HELLO {
            return Err(Error::corrupt("first packet"));
        }
        if hello.version() != VERSION {
            let _ = control.try_send(&Packet::versioned(packet::REFUSAL), &[]);
            return Err(hello.version_error());
        }
        let outgoing = match hello.fds.len() {
            1 => None,
            3 => Some(Link {
                region: backing::map_region(hello.fds[1].as_fd(), options)?,
                control: control.sibling(hello.fds.remove(2)),
            }),
            _ => return Err(Error::corrupt("first packet")),
        };
        let region = backing::map_region(hello.fds[0].as_fd(), options)?;
        control.discard();
        Ok(Some(Self { region, outgoing }))
    }

    pub fn accept(self, control: Control) -> Arrival {
        Arrival { incoming: Link { region: self.region, control }, outgoing: self.outgoing }
    }
}
