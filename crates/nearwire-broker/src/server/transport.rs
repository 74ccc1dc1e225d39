//! The two kinds of connection. `socket.rs` and `shm.rs` do their I/O.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use nearwire::{Receiver, Sender};
use nearwire_net::{Outbox, Stream, peer_address};
use nearwire_proactor::{Bytes, Fd, Io, OpId};

use crate::engine::peer::{Transport, write_frame};

/// About how much memory an unsent message on shared memory takes beside its bytes.
pub const OVERHEAD: usize = 48;

pub enum Connection {
    Socket(Socket),
    Shm(Box<Shm>),
}

pub struct Socket {
    pub stream: Stream,
    pub reading: Option<OpId>,
    /// Whether the peer has sent anything, or with TLS, has begun a handshake.
    pub has_received: bool,
    /// Whether the peer has shut its sending side down.
    pub has_ended: bool,
}

pub struct Shm {
    pub tx: Sender,
    pub rx: Receiver,
    /// Readable when `rx` has something.
    pub ready: Fd,
    /// Tags and payloads that wait for room in the ring.
    pub unsent: VecDeque<(u8, Bytes)>,
    /// The memory that those take.
    pub backlog: usize,
    /// Always empty, since only NATS and HTTP write raw bytes.
    outbox: Outbox,
    /// The poll of `ready`, while the peer is not busy.
    pub polling: Option<OpId>,
    /// The timer after which a full ring is tried again.
    pub retrying: Option<OpId>,
    /// The length of the last such timer, or zero if a message has been sent since.
    pub pause: Duration,
    /// When it last sent or was sent a message, if it is busy.
    pub busy_at: Option<Instant>,
    /// Whether the peer has closed its sender.
    pub has_ended: bool,
}

impl Connection {
    pub fn socket(socket: Fd) -> Self {
        let stream = Stream::new(socket);
        Self::Socket(Socket { stream, reading: None, has_received: false, has_ended: false })
    }

    pub fn shm((tx, mut rx): (Sender, Receiver)) -> io::Result<Self> {
        let ready = Fd::new(rx.descriptor()?.try_clone_to_owned()?)?;
        Ok(Self::Shm(Box::new(Shm {
            tx,
            rx,
            ready,
            unsent: VecDeque::new(),
            backlog: 0,
            outbox: Outbox::default(),
            polling: None,
            retrying: None,
            pause: Duration::ZERO,
            busy_at: None,
            has_ended: false,
        })))
    }

    /// Cancels its operations, which would keep its descriptors open.
    pub fn close(self, io: &Io) {
        let ops = match &self {
            Self::Socket(socket) => {
                socket.stream.abandon(io);
                [socket.reading, None]
            }
            Self::Shm(shm) => [shm.polling, shm.retrying],
        };
        ops.into_iter().flatten().for_each(|op| io.cancel(op));
    }
}

impl Transport for Connection {
    fn outbox(&mut self) -> &mut Outbox {
        match self {
            Self::Socket(socket) => &mut socket.stream.outbox,
            Self::Shm(shm) => &mut shm.outbox,
        }
    }

    fn backlog(&self) -> usize {
        match self {
            Self::Socket(socket) => socket.stream.backlog(),
            Self::Shm(shm) => shm.backlog,
        }
    }

    fn describe(&self) -> String {
        let Self::Socket(socket) = self else { return "a peer on shared memory".into() };
        let address = peer_address(&socket.stream.socket);
        address.map_or("a local peer".into(), |address| format!("the peer at {address}"))
    }

    fn send_frame(&mut self, tag: u8, payload: Bytes) {
        match self {
            Self::Socket(socket) => write_frame(&mut socket.stream.outbox, tag, payload),
            Self::Shm(shm) => {
                shm.backlog += OVERHEAD + payload.len();
                shm.unsent.push_back((tag, payload));
            }
        }
    }

    fn discard(&mut self) {
        match self {
            Self::Socket(socket) => drop(socket.stream.outbox.take()),
            Self::Shm(shm) => {
                shm.unsent = VecDeque::new();
                shm.backlog = 0;
            }
        }
    }
}
