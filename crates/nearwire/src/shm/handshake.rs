//! The one packet that sets a connection up. The side that connects makes the rings, so it can
//! send before anyone accepts.

use std::os::fd::{AsFd, OwnedFd};

use rustix::net::SocketType;

use super::backing;
use super::control::{Control, Packet};
use super::layout::{VERSION, packet};
use super::link::Link;
use super::region::Region;
use crate::deadline::Deadline;
use crate::options::Options;
use crate::sys::socket;
use crate::{Error, ErrorKind, Result};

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
    region: Region,
    outgoing: Option<Link>,
}

impl Offer {
    /// Reads the offer, if it has come. After a lack of resources it can be read again.
    pub fn read(control: &mut Control, options: &Options) -> Result<Option<Self>> {
        let Some(mut hello) = control.peek()? else { return Ok(None) };
        if hello.bytes[0] != packet::HELLO {
            return Err(Error::corrupt("first packet"));
        }
        let regions = match hello.version() {
            VERSION => map_regions(&hello, options),
            _ => Err(hello.version_error()),
        };
        if regions.as_ref().is_err_and(|error| error.kind() == ErrorKind::Incompatible) {
            // The peer may be waiting on either direction. On a file this just fails.
            let refusal = Packet::versioned(packet::REFUSAL);
            let _ = control.try_send(&refusal, &[]);
            for other in hello.fds.drain(..) {
                let _ = Control::new(other).try_send(&refusal, &[]);
            }
        }
        let (region, back) = regions?;
        // Two programs that inherited one socket can both have seen the packet.
        if control.discard() != Some(packet::HELLO) {
            return Ok(None);
        }
        let link = |(region, socket)| Link { region, control: control.sibling(socket) };
        Ok(Some(Self { region, outgoing: back.zip(hello.fds.pop()).map(link) }))
    }

    pub fn accept(self, control: Control) -> Arrival {
        Arrival { incoming: Link { region: self.region, control }, outgoing: self.outgoing }
    }
}

fn map_regions(hello: &Packet, options: &Options) -> Result<(Region, Option<Region>)> {
    let map = |file: &OwnedFd| backing::map_region(file.as_fd(), options);
    match &hello.fds[..] {
        [file] => Ok((map(file)?, None)),
        [file, back, _socket] => Ok((map(file)?, Some(map(back)?))),
        _ => Err(Error::corrupt("first packet")),
    }
}
