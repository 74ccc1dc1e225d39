//! A peer on a stream socket.

use std::net::SocketAddr;
use std::time::Duration;

use nearwire_net::Link;
use nearwire_proactor::{Done, Io, Op, OpId};

use super::Way;
use crate::hub::{Hub, State};
use crate::router::PeerId;

/// How long a peer that has been sent everything has to close its own side.
const LINGER: Duration = Duration::from_millis(500);
/// The first byte of a TLS connection.
const HANDSHAKE: u8 = 22;

pub struct Socket {
    pub link: Link,
    reading: Option<OpId>,
    has_received: bool,
    has_ended: bool,
    is_lingering: bool,
}

impl Socket {
    pub fn new(link: Link) -> Self {
        Self { link, reading: None, has_received: false, has_ended: false, is_lingering: false }
    }

    pub fn describe(&self) -> String {
        let peer = rustix::net::getpeername(&self.link.socket).ok().flatten();
        let peer = peer.and_then(|peer| SocketAddr::try_from(peer).ok());
        peer.map_or("a local peer".into(), |peer| format!("the peer at {peer}"))
    }

    pub fn abandon(&self, io: &Io) {
        self.reading.inspect(|&op| io.cancel(op));
        self.link.abandon(io);
    }
}

fn find(hub: &mut Hub<Way>, id: PeerId) -> Option<&mut Socket> {
    if let Way::Socket(socket) = &mut hub.peer(id)?.port { Some(socket) } else { None }
}

/// `None` if the peer is to be removed.
pub fn complete(hub: &mut Hub<Way>, id: PeerId, done: Done, scratch: &mut Vec<u8>) -> Option<()> {
    let socket = find(hub, id)?;
    let is_end = match done {
        Done::Written(count, rest) => {
            socket.link.written(count, rest).ok()?;
            hub.progress(id);
            return Some(());
        }
        Done::Read(count, message) => {
            socket.reading = None;
            let peer = hub.peer(id)?;
            if peer.state == State::Open {
                peer.input.restore(message);
            }
            hub.receive(id, &[]);
            count.ok()? == 0
        }
        Done::Received(chunk) => {
            let chunk = chunk.ok()?;
            socket.reading = None;
            let is_first = !chunk.is_empty() && !std::mem::replace(&mut socket.has_received, true);
            if is_first && socket.link.is_secure() && chunk[0] != HANDSHAKE {
                socket.has_received = false;
                hub.refuse_plain(id);
                return Some(());
            }
            match socket.link.decode(&chunk, scratch) {
                Ok(plain) => hub.receive(id, plain),
                Err(_) => hub.close(id),
            }
            chunk.is_empty()
        }
        _ => false,
    };
    find(hub, id)?.has_ended |= is_end;
    Some(())
}

/// Starts whichever read and write are due. `None` if the peer is to be removed.
pub fn flush(hub: &mut Hub<Way>, id: PeerId, io: &Io) -> Option<()> {
    let wants_input = hub.wants_input(id);
    let peer = hub.peer(id)?;
    let Way::Socket(socket) = &mut peer.port else { return None };
    let is_closing = peer.state == State::Closing;
    if is_closing {
        if !socket.has_received {
            socket.link.forgo_tls();
        }
        socket.link.end();
    }
    if !socket.is_lingering {
        socket.link.flush(io, id, false);
    }
    let has_ended = socket.has_ended || (socket.link.peer_has_closed() && !is_closing);
    if socket.reading.is_none()
        && !has_ended
        && wants_input
        && (is_closing || !socket.link.owes_records())
    {
        let fd = &socket.link.socket;
        let op = match (!socket.link.is_secure()).then(|| peer.input.lend()).flatten() {
            Some((message, missing)) => Op::read(fd, message, missing),
            None => Op::receive(fd),
        };
        socket.reading = Some(io.submit(id, op));
    }
    if is_closing && !socket.link.is_writing() {
        // Closing while the peer still sends would reset the connection, and with it the last words.
        if has_ended {
            return None;
        }
        if !std::mem::replace(&mut socket.is_lingering, true) {
            rustix::net::shutdown(&socket.link.socket, rustix::net::Shutdown::Write).ok()?;
            hub.set_due(id, Some(LINGER));
        }
    } else if has_ended && !is_closing && !peer.input.is_put_off() {
        hub.end_input(id);
    }
    Some(())
}
