//! The one packet that sets a connection up. The side that connects makes the rings, so it can
//! send before anyone accepts.

use std::os::fd::{AsFd, OwnedFd};

use nearwire_sys::socket;
use rustix::net::SocketType;

use super::control::{Control, Packet};
use super::link::Link;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::backing;
use crate::memory::layout::{VERSION, packet};
use crate::memory::region::Region;
use crate::transport::shm::names::statistics::{Exhibit, Label};
use crate::wait::deadline::Deadline;

/// The links of a connection, as the side that accepted it sees them.
#[derive(Debug)]
pub struct Arrival {
    pub incoming: Link,
    pub outgoing: Option<Link>,
}

/// Offers an outgoing link, and if `two_way` an incoming one. `None` if the peer is gone. With
/// `label`, which labels the outgoing region, onlookers can find it.
///
/// Each direction has a socket of its own, so that a sender and a receiver on different threads
/// never take each other's bells.
pub fn offer(
    control: &mut Control,
    two_way: bool,
    label: Option<&dyn Fn(&Region)>,
    options: &Options,
    deadline: &mut Deadline,
) -> Result<Option<Offered>> {
    let (file, region) = backing::create_region(options)?;
    label.inspect(|label| label(&region));
    let (mut back, mut incoming) = (Vec::new(), None);
    if two_way {
        let (file, region) = backing::create_region(options)?;
        let (ours, theirs) = socket::pair(SocketType::SEQPACKET)?;
        back.extend([file, theirs]);
        incoming = Some(Link::new(region, control.sibling(ours)));
    }
    let fds: Vec<_> = [&file].into_iter().chain(&back).map(AsFd::as_fd).collect();
    let sent = control.send(&Packet::numbered(packet::HELLO, VERSION), &fds, deadline)?;
    let exhibit = label.and_then(|_| Exhibit::keep(file));
    Ok(sent.then_some(Offered { region, exhibit, incoming }))
}

/// What an offer gave its maker besides the socket that it went on.
pub struct Offered {
    region: Region,
    exhibit: Option<Exhibit>,
    incoming: Option<Link>,
}

impl Offered {
    /// The outgoing link, and the incoming one if there is one.
    pub fn with(self, control: Control) -> (Link, Option<Link>) {
        (Link { region: self.region, control, _exhibit: self.exhibit }, self.incoming)
    }
}

/// What an offer holds besides the socket that it came on.
pub struct Offer {
    region: Region,
    file: OwnedFd,
    outgoing: Option<Link>,
}

impl Offer {
    /// Reads the offer, if it has come. After a lack of resources it can be read again.
    pub fn read(control: &mut Control, options: &Options) -> Result<Option<Self>> {
        let Some(mut hello) = control.peek()? else { return Ok(None) };
        if hello.bytes[0] != packet::HELLO {
            return Err(Error::corrupt("first packet"));
        }
        let regions = match hello.number() {
            VERSION => map_regions(&hello, options),
            _ => Err(hello.version_error()),
        };
        if regions.as_ref().is_err_and(|error| error.kind() == ErrorKind::Incompatible) {
            // The peer may be waiting on either direction. On a file this just fails.
            let refusal = Packet::numbered(packet::REFUSAL, VERSION);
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
        let file = hello.fds.remove(0);
        let link = |(region, socket)| Link::new(region, control.sibling(socket));
        Ok(Some(Self { region, file, outgoing: back.zip(hello.fds.pop()).map(link) }))
    }

    pub fn accept(self, control: Control) -> Arrival {
        let Self { region, file, outgoing } = self;
        let exhibit = Label::on(&region).and_then(|_| Exhibit::keep(file));
        Arrival { incoming: Link { region, control, _exhibit: exhibit }, outgoing }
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
