//! A plain NATS client, the same for `nearwire broker` and nats-server. It blocks, reads into one
//! buffer, and writes without copying.

use std::io::{IoSlice, Read, Write};
use std::net::TcpStream;

use anyhow::{Result, anyhow, bail, ensure};
use nearwire_wire::Parsed;
use nearwire_wire::nats::{Message, Notice, parse_notice};

use super::echo::Broker;

/// Where in the buffer reads start. Some processors copy from a socket several times slower to just
/// past the start of a page, which is where a large allocation begins.
const OFFSET: usize = 2048;

/// The port of a NATS server on loopback.
#[derive(Clone, Copy)]
pub struct Nats(pub u16);

impl Broker for Nats {
    fn client(&self, number: u64, size: usize) -> Result<impl FnMut(&[u8]) -> Result<bool>> {
        let inbox = format!("echo{}-{number}", std::process::id());
        let mut client = self.subscribe(&inbox, size)?;
        Ok(move |request: &[u8]| {
            publish(&client.socket, b"echo", inbox.as_bytes(), request)?;
            client.next_message(|_, reply| Ok(reply.payload == request))
        })
    }

    fn worker(&self, size: usize) -> Result<impl FnMut() -> Result<()>> {
        let mut worker = self.subscribe("echo workers", size)?;
        Ok(move || worker.next_message(|socket, it| publish(socket, it.reply, &[], it.payload)))
    }
}

impl Nats {
    /// Connects for messages of `size` bytes on `subject`, which may have a queue group after it.
    pub fn subscribe(self, subject: &str, size: usize) -> Result<Subscription> {
        let mut socket = TcpStream::connect(("127.0.0.1", self.0))?;
        socket.set_nodelay(true)?;
        let options = r#"{"verbose":false,"pedantic":false}"#;
        socket.write_all(format!("CONNECT {options}\r\nSUB {subject} 1\r\nPING\r\n").as_bytes())?;
        let buffer = vec![0; 2 * size + (128 << 10)];
        let mut subscription = Subscription { socket, buffer, start: OFFSET, end: OFFSET };
        subscription.read_until(|_, notice| (notice == Notice::Pong).then_some(()))?;
        Ok(subscription)
    }
}

pub struct Subscription {
    pub socket: TcpStream,
    buffer: Vec<u8>,
    /// The bounds of the bytes that have arrived and have not been parsed.
    start: usize,
    end: usize,
}

impl Subscription {
    /// Waits for a message, and lends it to `take`.
    pub fn next_message<T>(
        &mut self,
        take: impl Fn(&TcpStream, Message<'_>) -> Result<T>,
    ) -> Result<T> {
        self.read_until(|socket, notice| match notice {
            Notice::Message { message, .. } => Some(take(socket, message)),
            _ => None,
        })?
    }

    /// Reads what the server says, and answers its pings, until `take` gives a value.
    fn read_until<T>(&mut self, take: impl Fn(&TcpStream, Notice<'_>) -> Option<T>) -> Result<T> {
        loop {
            let unread = &self.buffer[self.start..self.end];
            match parse_notice(unread, usize::MAX).map_err(|fault| anyhow!("{fault:?}"))? {
                Parsed::Whole(Notice::Error(text), _) => {
                    bail!("the server says: {}", text.escape_ascii())
                }
                Parsed::Whole(notice, len) => {
                    self.start += len;
                    if notice == Notice::Ping {
                        self.socket.write_all(b"PONG\r\n")?;
                    } else if let Some(taken) = take(&self.socket, notice) {
                        return Ok(taken);
                    }
                }
                Parsed::Needs(len) => self.fill(len)?,
                Parsed::Partial => self.fill(unread.len() + 1)?,
            }
        }
    }

    /// Reads until `len` bytes are waiting to be parsed.
    fn fill(&mut self, len: usize) -> Result<()> {
        if self.start == self.end || self.start + len > self.buffer.len() {
            self.buffer.copy_within(self.start..self.end, OFFSET);
            (self.start, self.end) = (OFFSET, OFFSET + self.end - self.start);
        }
        while self.end - self.start < len {
            let count = self.socket.read(&mut self.buffer[self.end..])?;
            ensure!(count > 0, "the broker closed the connection");
            self.end += count;
        }
        Ok(())
    }
}

fn publish(mut socket: &TcpStream, subject: &[u8], reply: &[u8], payload: &[u8]) -> Result<()> {
    let mut head = Vec::with_capacity(64);
    Message { subject, reply, headers: &[], payload }.write_head(None, &mut head);
    let mut unsent = &mut [&head, payload, b"\r\n"].map(IoSlice::new)[..];
    while !unsent.is_empty() {
        let count = socket.write_vectored(unsent)?;
        IoSlice::advance_slices(&mut unsent, count);
    }
    Ok(())
}
