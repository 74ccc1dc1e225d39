//! A connection's output queue, and TLS in both directions.

use std::io::{self, BufRead, IoSlice, Write};
use std::net::SocketAddr;

use nearwire_proactor::{Bytes, Fd, Io, Op, OpId};
use rustls::ServerConnection;

use crate::outbox::Outbox;
use crate::tls::Tls;

/// A stream socket with at most one write under way. Its owner does the receiving.
pub struct Stream {
    /// The socket.
    pub socket: Fd,
    /// What the next [`flush`](Self::flush) sends.
    pub outbox: Outbox,
    tls: Option<Box<ServerConnection>>,
    /// What a short write left, as it goes on the wire.
    unsent: Vec<Bytes>,
    /// How many bytes have left the outbox.
    taken: u64,
    /// How many of those the kernel has accepted.
    sent: u64,
    writing: Option<OpId>,
    peer_has_closed: bool,
    ending: bool,
    is_lingering: bool,
}

impl Stream {
    /// It starts without TLS.
    pub fn new(socket: Fd) -> Self {
        Self {
            socket,
            outbox: Outbox::default(),
            tls: None,
            unsent: Vec::new(),
            taken: 0,
            sent: 0,
            writing: None,
            peer_has_closed: false,
            ending: false,
            is_lingering: false,
        }
    }

    /// Uses TLS from here on. Nothing may be in the outbox.
    pub fn secure(&mut self, tls: &Tls) -> io::Result<()> {
        let mut session = ServerConnection::new(tls.0.clone()).map_err(io::Error::other)?;
        // The owner limits the outbox, so rustls needs no limit of its own.
        session.set_buffer_limit(None);
        self.tls = Some(Box::new(session));
        Ok(())
    }

    /// Turns TLS off, so that a peer which has not begun a handshake can read why it is refused.
    pub fn disable_tls(&mut self) {
        self.tls = None;
    }

    /// Whether it uses TLS.
    pub fn is_secure(&self) -> bool {
        self.tls.is_some()
    }

    /// What ALPN has chosen.
    pub fn protocol(&self) -> Option<&[u8]> {
        self.tls.as_ref()?.alpn_protocol()
    }

    /// Whether TLS has records of its own to send, such as alerts, that wait behind a write.
    pub fn has_tls_output(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Whether the peer has said in TLS that it sends no more.
    pub fn peer_has_closed(&self) -> bool {
        self.peer_has_closed
    }

    /// Gives the plain text of received bytes. After an error, a flush sends the alert.
    pub fn decode<'a>(
        &mut self,
        mut received: &'a [u8],
        scratch: &'a mut Vec<u8>,
    ) -> io::Result<&'a [u8]> {
        let Some(tls) = &mut self.tls else { return Ok(received) };
        scratch.clear();
        while !received.is_empty() && tls.read_tls(&mut received)? > 0 {
            let state = tls.process_new_packets().map_err(io::Error::other)?;
            self.peer_has_closed |= state.peer_has_closed();
            let mut reader = tls.reader();
            while let Ok(plain @ [_, ..]) = reader.fill_buf() {
                let len = plain.len();
                scratch.extend_from_slice(plain);
                reader.consume(len);
            }
        }
        Ok(scratch)
    }

    /// How many bytes were put in the outbox that the kernel has not taken yet.
    pub fn backlog(&self) -> usize {
        self.outbox.len() + (self.taken - self.sent) as usize
    }

    /// How many bytes the kernel has accepted so far.
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// How many bytes the kernel holds that the peer has not acknowledged. This is a system call.
    pub fn undelivered(&self) -> usize {
        nearwire_sys::socket::queued(&self.socket).unwrap_or(0)
    }

    /// Whether a write is under way. Right after a flush, that is whether anything is unsent.
    pub fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    /// Says that nothing more will be put in the outbox, so that TLS can mark the end.
    pub fn end(&mut self) {
        self.ending = true;
    }

    /// Starts a write with `tag`, unless one is under way or there is nothing to send. `more` is
    /// for [`Op::more`].
    pub fn flush(&mut self, io: &Io, tag: u64, more: bool) {
        if self.writing.is_some() || self.is_lingering {
            return;
        }
        let mut parts = std::mem::take(&mut self.unsent);
        if parts.is_empty() {
            self.taken += self.outbox.len() as u64;
            parts = self.outbox.take();
            if let Some(tls) = &mut self.tls {
                parts = encrypt(tls, &parts, self.ending);
            }
        }
        if !parts.is_empty() {
            self.writing = Some(io.submit(tag, Op::write_vectored(&self.socket, parts).more(more)));
        }
    }

    /// Takes the completion of a flush's write.
    pub fn written(&mut self, count: io::Result<usize>, rest: Vec<Bytes>) -> io::Result<()> {
        self.writing = None;
        let count = count? as u64;
        if rest.is_empty() {
            self.sent = self.taken;
        } else {
            // With TLS, `count` includes the records' overhead, so `sent` runs a little ahead.
            self.sent = self.taken.min(self.sent + count);
            self.unsent = rest;
        }
        Ok(())
    }

    /// Starts to send part of a file with `tag`. TLS must be off, and all else must have been sent.
    pub fn send_file(&mut self, io: &Io, tag: u64, file: &Fd, offset: u64, len: usize) {
        self.writing = Some(io.submit(tag, Op::send_file(&self.socket, file, offset, len)));
    }

    /// Takes the completion of a `send_file`, and gives the count. A file that has shrunk is an
    /// error.
    pub fn file_sent(&mut self, count: io::Result<usize>) -> io::Result<u64> {
        self.writing = None;
        let count = count? as u64;
        self.taken += count;
        self.sent += count;
        if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
    }

    /// Begins a lingering close once all is written, by shutting down the sending side. False if
    /// that has been done already.
    ///
    /// Closing a socket while its peer still sends resets the connection, and the peer can lose the
    /// last bytes that were written. So the owner goes on receiving and discarding, and drops the
    /// stream when the input ends or its time is up.
    pub fn linger(&mut self) -> io::Result<bool> {
        if self.is_lingering {
            return Ok(false);
        }
        self.is_lingering = true;
        rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write)?;
        Ok(true)
    }

    /// Whether a [lingering close](Self::linger) has begun.
    pub fn is_lingering(&self) -> bool {
        self.is_lingering
    }

    /// Cancels any write, so that the socket closes when the stream is dropped.
    pub fn abandon(&self, io: &Io) {
        self.writing.inspect(|&op| io.cancel(op));
    }
}

/// The address of a TCP socket's peer.
pub fn peer_address(socket: &Fd) -> Option<SocketAddr> {
    let mut address: SocketAddr = rustix::net::getpeername(socket).ok()??.try_into().ok()?;
    // A listener for both families, which is systemd's default, gives `::ffff:127.0.0.1`.
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

fn encrypt(tls: &mut ServerConnection, plain: &[Bytes], is_last: bool) -> Vec<Bytes> {
    let parts: Vec<_> = plain.iter().map(|part| IoSlice::new(part)).collect();
    // With no buffer limit it takes everything, and writing to a vector cannot fail.
    let len = tls.writer().write_vectored(&parts).unwrap_or(0);
    if is_last {
        tls.send_close_notify();
    }
    if !tls.wants_write() {
        return Vec::new();
    }
    let mut records = Vec::with_capacity(len + len / 256 + 64);
    while tls.wants_write() && tls.write_tls(&mut records).is_ok() {}
    vec![records.into()]
}
