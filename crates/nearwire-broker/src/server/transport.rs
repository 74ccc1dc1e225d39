//! The two kinds of connection. `socket.rs` and `shm.rs` do their I/O.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use nearwire::{ErrorKind, Message, Receiver, Sender};
use nearwire_net::{Outbox, Stream, peer_address};
use nearwire_proactor::{Bytes, Fd, Io, OpId};
use nearwire_wire::work::{ID, encode_id};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::engine::peer::{Transport, write_frame, write_id};

/// About how much memory an unsent message on shared memory takes beside its bytes.
const OVERHEAD: usize = 48;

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
    /// A request that was taken from `rx`, and waits for room in its queue.
    pub deferred: Option<Message>,
    /// The messages that wait for room in the ring.
    pub unsent: VecDeque<Unsent>,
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

pub enum Unsent {
    Frame(u8, Bytes),
    /// It is kept in place, to save an allocation.
    Id([u8; 8]),
}

impl Unsent {
    /// Its tag and its payload.
    pub fn frame(&self) -> (u8, &[u8]) {
        match self {
            Self::Frame(tag, payload) => (*tag, payload),
            Self::Id(id) => (ID, id),
        }
    }

    pub fn memory(&self) -> usize {
        OVERHEAD + self.frame().1.len()
    }
}

impl Shm {
    fn queue(&mut self, message: Unsent) {
        self.backlog += message.memory();
        self.unsent.push_back(message);
    }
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
            deferred: None,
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

    fn undelivered(&self) -> Range<u64> {
        let Self::Socket(Socket { stream, .. }) = self else { return 0..0 };
        stream.sent().saturating_sub(stream.undelivered() as u64)..stream.sent()
    }

    fn describe(&self) -> String {
        let Self::Socket(socket) = self else { return "a peer on shared memory".into() };
        let address = peer_address(&socket.stream.socket);
        address.map_or("a local peer".into(), |address| format!("the peer at {address}"))
    }

    fn address(&self) -> Option<SocketAddr> {
        let Self::Socket(socket) = self else { return None };
        peer_address(&socket.stream.socket)
    }

    fn send_frame(&mut self, tag: u8, payload: Bytes) {
        match self {
            Self::Socket(socket) => write_frame(&mut socket.stream.outbox, tag, payload),
            Self::Shm(shm) => shm.queue(Unsent::Frame(tag, payload)),
        }
    }

    fn send_id(&mut self, id: u64) {
        match self {
            Self::Socket(socket) => write_id(&mut socket.stream.outbox, id),
            Self::Shm(shm) => shm.queue(Unsent::Id(encode_id(id))),
        }
    }

    fn has_gone(&mut self, counts_shutdown: bool) -> bool {
        match self {
            // A hang-up is always reported. On TCP there is one only after bytes have been refused.
            Self::Socket(socket) => {
                let events = if counts_shutdown { PollFlags::RDHUP } else { PollFlags::empty() };
                let mut fds = [PollFd::new(&socket.stream.socket, events)];
                poll(&mut fds, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
            }
            // A loan checks the receiver, and sends nothing.
            Self::Shm(shm) => shm.tx.loan(0).is_err_and(|error| {
                matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerLost)
            }),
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
