//! A plain NATS client, the same for both servers.

use anyhow::{Result, anyhow, bail};
use nearwire_wire::Parsed;
use nearwire_wire::nats::{Message, Notice, parse_notice};

use super::Talker;
use super::stream::Stream;

pub struct Nats {
    pub stream: Stream,
    inbox: String,
}

impl Nats {
    /// It subscribes to `subject`, which may have a queue group after it.
    pub fn connect(port: u16, subject: &str, size: usize) -> Result<Self> {
        let mut nats = Self { stream: Stream::connect(port, size)?, inbox: subject.into() };
        nats.stream.send(&[format!(
            "CONNECT {{\"verbose\":false,\"pedantic\":false}}\r\nSUB {subject} 1\r\nPING\r\n"
        )
        .as_bytes()])?;
        while nats.notice(|_, notice| Ok((notice == Notice::Pong).then_some(())))?.is_none() {}
        Ok(nats)
    }

    pub fn message<T>(&mut self, take: impl Fn(&Stream, Message<'_>) -> Result<T>) -> Result<T> {
        loop {
            let taken = self.notice(|stream, notice| match notice {
                Notice::Message { message, .. } => take(stream, message).map(Some),
                _ => Ok(None),
            });
            if let Some(taken) = taken? {
                return Ok(taken);
            }
        }
    }

    fn notice<T>(
        &mut self,
        take: impl Fn(&Stream, Notice<'_>) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        loop {
            let unread = self.stream.unread();
            match parse_notice(unread, usize::MAX).map_err(|fault| anyhow!("{fault:?}"))? {
                Parsed::Whole(Notice::Error(text), _) => {
                    bail!("the server says: {}", text.escape_ascii())
                }
                Parsed::Whole(notice, len) => {
                    if notice == Notice::Ping {
                        self.stream.send(&[b"PONG\r\n"])?;
                    }
                    return take(&self.stream, notice).inspect(|_| self.stream.consume(len));
                }
                Parsed::Needs(len) => self.stream.fill(len)?,
                Parsed::Partial => self.stream.fill(unread.len() + 1)?,
            }
        }
    }
}

fn publish(stream: &Stream, subject: &[u8], reply: &[u8], payload: &[u8]) -> Result<()> {
    let mut head = Vec::with_capacity(64);
    Message { subject, reply, headers: &[], payload }.write_head(None, &mut head);
    stream.send(&[&head, payload, b"\r\n"])
}

impl Talker for Nats {
    fn call(&mut self, request: &[u8]) -> Result<bool> {
        publish(&self.stream, b"echo", self.inbox.as_bytes(), request)?;
        self.message(|_, reply| Ok(reply.payload == request))
    }

    fn echo(&mut self) -> Result<()> {
        self.message(|stream, request| publish(stream, request.reply, &[], request.payload))
    }
}
