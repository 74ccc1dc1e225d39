//! The start of a connection: the server's INFO, TLS, the login and the subscriptions.

use std::time::Duration;

use nearwire_wire::nats::Notice;
use rustix::event::PollFlags;

use super::protocol::{LARGEST_MESSAGE, PING, PONG, ServerInfo, interpret_error, next_notice};
use crate::error::{Error, ErrorKind, Result};
use crate::transport::remote::socket::Socket;
use crate::wait::deadline::Deadline;

/// How long a server may be silent, and how long the whole handshake may take.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(10);
const READ_SIZE: usize = 16 << 10;

pub struct Handshake {
    pub socket: Socket,
    /// What has been read and not parsed.
    buffer: Vec<u8>,
    ends: Deadline,
}

/// A connection whose server has the subscriptions, and that no end uses yet.
pub struct Joined {
    pub socket: Socket,
    pub info: ServerInfo,
    /// From the latest INFO that has it.
    pub max_payload: Option<usize>,
    /// What the server has sent that is not part of the handshake.
    pub unread: Vec<u8>,
}

impl Handshake {
    pub fn new(socket: Socket) -> Self {
        Self { socket, buffer: Vec::new(), ends: Deadline::In(LONGEST_HANDSHAKE).started() }
    }

    /// Waits for the server's INFO. That can come before TLS starts, when anyone on the path could
    /// add lines to it. So all else that has come is dropped.
    pub fn await_info(&mut self) -> Result<ServerInfo> {
        loop {
            let Some((notice, len)) = next_notice(&self.buffer)? else {
                self.read("no INFO came; a server with handshake_first needs ?tls_first")?;
                continue;
            };
            match notice {
                Notice::Info(json) => {
                    let info = ServerInfo::parse(json);
                    // A server that is full says so at once, and closes.
                    if let Ok(Some((Notice::Error(text), _))) = next_notice(&self.buffer[len..]) {
                        interpret_error(text)?;
                    }
                    self.buffer.clear();
                    return Ok(info);
                }
                Notice::Error(text) => drop(interpret_error(text)?),
                _ => {}
            }
            self.buffer.drain(..len);
        }
    }

    /// Returns once the server has accepted the login, and has handled the subscriptions.
    pub fn log_in(
        mut self,
        info: ServerInfo,
        connect: &str,
        subscriptions: &str,
    ) -> Result<Joined> {
        // A server tells an account's own `max_payload` after its first pong, and so before the second.
        self.socket.queue([connect.as_bytes(), subscriptions.as_bytes(), PING, PING], 0);
        let (mut unread, mut used, mut pongs) = (Vec::new(), 0, 0);
        let mut max_payload = info.max_payload();
        while pongs < 2 {
            let Some((notice, len)) = next_notice(&self.buffer[used..])? else {
                self.buffer.drain(..std::mem::take(&mut used));
                if unread.len() > LARGEST_MESSAGE {
                    let cause = "the server sent too much during its handshake";
                    return Err(Error::new(ErrorKind::PeerLost, cause));
                }
                self.read("the server did not finish its handshake")?;
                continue;
            };
            match notice {
                Notice::Error(text) => drop(interpret_error(text)?),
                Notice::Info(json) => {
                    max_payload = ServerInfo::parse(json).max_payload().or(max_payload);
                }
                _ => {}
            }
            match notice {
                Notice::Ping => self.socket.queue([PONG], 0),
                Notice::Pong => pongs += 1,
                _ => unread.extend_from_slice(&self.buffer[used..][..len]),
            }
            used += len;
        }
        unread.extend_from_slice(&self.buffer[used..]);
        Ok(Joined { socket: self.socket, info, max_payload, unread })
    }

    /// Sends what is queued, and waits until something more has come.
    fn read(&mut self, if_silent: &'static str) -> Result<()> {
        let mut silence_ends = Deadline::In(self.ends.within(LONGEST_SILENCE)).started();
        self.buffer.reserve(READ_SIZE);
        while !silence_ends.passed() {
            // A failed write counts only once all is read, since the server may have said why.
            let flushed = self.socket.flush();
            if self.socket.read(&mut self.buffer)? {
                return Ok(());
            }
            flushed?;
            self.socket.wait(PollFlags::IN, Some(silence_ends.within(LONGEST_SILENCE)));
        }
        Err(Error::new(ErrorKind::TimedOut, if_silent))
    }
}
