//! A peer on a stream socket.

use std::time::Duration;

use nearwire_proactor::{Done, Io, Op};

use super::transport::{Connection, Socket};
use crate::engine::peer::{Protocol, State};
use crate::engine::state::Engine;
use crate::job::PeerId;

/// How long a peer that has been sent everything has to close its own side.
const LINGER: Duration = Duration::from_millis(500);
/// The first byte of a TLS connection.
const HANDSHAKE: u8 = 22;

pub fn find(engine: &mut Engine<Connection>, id: PeerId) -> Option<&mut Socket> {
    if let Connection::Socket(socket) = &mut engine.peer(id)?.transport {
        Some(socket)
    } else {
        None
    }
}

/// Takes a completion of the peer's socket. `None` if the peer is to be removed.
pub fn complete(
    engine: &mut Engine<Connection>,
    id: PeerId,
    done: Done,
    scratch: &mut Vec<u8>,
) -> Option<()> {
    let is_nats = engine.peer(id)?.protocol == Protocol::Nats;
    let socket = find(engine, id)?;
    let is_end = match done {
        Done::Written(count, rest) => {
            if socket.stream.written(count, rest).is_err() {
                return engine.end_output(id);
            }
            engine.progress(id);
            return Some(());
        }
        Done::Read(count, message) => {
            socket.reading = None;
            let peer = engine.peer(id)?;
            if peer.state == State::Open {
                peer.input.restore(message);
            }
            engine.receive(id, &[]);
            count.ok()? == 0
        }
        Done::Received(chunk) => {
            let chunk = chunk.ok()?;
            socket.reading = None;
            // A publisher need not read, and only a failed write tells it that its messages go
            // nowhere. So the linger ends as soon as its machine has the reason for the close.
            if is_nats && socket.stream.is_lingering() && socket.stream.undelivered() == 0 {
                return None;
            }
            if !socket.has_received
                && let Some(&first) = chunk.first()
            {
                if socket.stream.is_secure() && first != HANDSHAKE {
                    engine.refuse_plain(id);
                    return Some(());
                }
                socket.has_received = true;
            }
            match socket.stream.decode(&chunk, scratch) {
                Ok(plain) => engine.receive(id, plain),
                Err(_) => engine.close(id),
            }
            chunk.is_empty()
        }
        _ => false,
    };
    find(engine, id)?.has_ended |= is_end;
    Some(())
}

/// Starts whichever read and write are due. `None` if the peer is to be removed.
pub fn flush(engine: &mut Engine<Connection>, id: PeerId, io: &Io) -> Option<()> {
    let wants_input = engine.wants_input(id);
    let peer = engine.peer(id)?;
    let Connection::Socket(socket) = &mut peer.transport else { return None };
    let is_closing = peer.state == State::Closing;
    if is_closing {
        if !socket.has_received {
            // It has not begun TLS, so it can only read its error as plain text.
            socket.stream.disable_tls();
        }
        socket.stream.end();
    }
    socket.stream.flush(io, id, false);
    let has_ended = socket.has_ended || (socket.stream.peer_has_closed() && !is_closing);
    // TLS answers some input by itself, and those answers must not pile up.
    let is_backed_up = socket.stream.has_tls_output() && !is_closing;
    if socket.reading.is_none() && wants_input && !has_ended && !is_backed_up {
        let fd = &socket.stream.socket;
        // Without TLS, the rest of a large message is read straight into its buffer.
        let unfinished = if socket.stream.is_secure() { None } else { peer.input.lend() };
        let op = match unfinished {
            Some((message, missing)) => Op::read(fd, message, missing),
            None => Op::receive(fd),
        };
        socket.reading = Some(io.submit(id, op));
    }
    if is_closing && !socket.stream.is_writing() {
        if has_ended {
            return None;
        }
        if socket.stream.linger().ok()? {
            engine.set_timer(id, Some(LINGER));
        }
    } else if has_ended && !is_closing && !peer.input.is_deferred() {
        engine.end_input(id);
    }
    Some(())
}
