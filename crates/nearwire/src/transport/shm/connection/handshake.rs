//! The one packet, `HELLO`, that sets a connection up. The side that connects makes the rings, so
//! it can send before anyone accepts.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use nearwire_sys::socket;
use rustix::net::SocketType;

use super::control::{Control, Packet};
use super::link::Link;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::backing;
use crate::memory::layout::{VERSION, packet};
use crate::memory::region::Region;
use crate::transport::shm::names::statistics::{Label, keep_inspectable};
use crate::wait::deadline::Deadline;

/// Makes a ring to the peer, and if `two_way` one back, and gives the outgoing link. `None` if the
/// peer is gone. `prepare` can write to the first region before the peer has it.
pub fn send_hello(
    control: &mut Control,
    two_way: bool,
    options: &Options,
    deadline: &mut Deadline,
    prepare: impl FnOnce(&Region),
) -> Result<Option<Link>> {
    let (file, region) = backing::create_region(options)?;
    prepare(&region);
    let (mut reverse_fds, mut reverse) = (Vec::new(), None);
    if two_way {
        let (file, region) = backing::create_region(options)?;
        // With one socket for both directions, a sender and a receiver on different threads
        // would take each other's wake-ups.
        let (ours, theirs) = socket::pair(SocketType::SEQPACKET)?;
        reverse_fds.extend([file, theirs]);
        reverse = Some(Link::new(region, control.sibling(ours.into())));
    }
    let fds: Vec<_> = [&file].into_iter().chain(&reverse_fds).map(AsFd::as_fd).collect();
    let is_sent = control.send(&Packet::numbered(packet::HELLO, VERSION), &fds, deadline)?;
    Ok(is_sent.then(|| link(control, region, file, reverse)))
}

/// The incoming link, if the hello has come. After a lack of resources it can be read again.
pub fn receive_hello(control: &mut Control, options: &Options) -> Result<Option<Link>> {
    let Some(mut hello) = control.peek()? else { return Ok(None) };
    if hello.bytes[0] != packet::HELLO {
        return Err(Error::corrupt("first packet"));
    }
    let regions = match hello.number() {
        VERSION => map_regions(&hello, options),
        _ => Err(hello.incompatibility()),
    };
    if regions.as_ref().is_err_and(|error| error.kind() == ErrorKind::Incompatible) {
        // The peer may be waiting on either direction's socket. Another version may order its
        // descriptors differently, so each is tried; on a file the send just fails.
        let refusal = Packet::numbered(packet::REFUSAL, VERSION);
        let _ = control.try_send(&refusal, &[]);
        for other in hello.fds.drain(..) {
            let _ = Control::new(other).try_send(&refusal, &[]);
        }
    }
    let (region, reverse_region) = regions?;
    // Two programs that inherited one socket can both have peeked. Only one removes the packet.
    if control.discard() != Some(packet::HELLO) {
        return Ok(None);
    }
    let file = hello.fds.remove(0);
    let reverse = reverse_region.zip(hello.fds.pop());
    let reverse = reverse.map(|(region, socket)| Link::new(region, control.sibling(socket.into())));
    Ok(Some(link(control, region, file, reverse)))
}

/// A link on the socket that the hello went over. The caller has no further use for `control`.
fn link(control: &Control, region: Region, file: OwnedFd, reverse: Option<Link>) -> Link {
    // Only a region with a label is of use to `nearwire ls`.
    let _file = Label::on(&region).and_then(|_| keep_inspectable(file));
    let control = control.sibling(Arc::clone(&control.socket));
    Link { region, control, reverse: reverse.map(Box::new), _file }
}

fn map_regions(hello: &Packet, options: &Options) -> Result<(Region, Option<Region>)> {
    let map = |file: &OwnedFd| backing::map_region(file.as_fd(), options);
    match &hello.fds[..] {
        [file] => Ok((map(file)?, None)),
        [file, reverse_file, _socket] => Ok((map(file)?, Some(map(reverse_file)?))),
        _ => Err(Error::corrupt("first packet")),
    }
}
