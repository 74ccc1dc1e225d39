//! One socket, and the protocol on it.

use std::io;
use std::time::{Duration, Instant};

use nearwire_net::Link;
use nearwire_proactor::{Done, Io, Op, OpId};

use crate::protocol::Phase;
use crate::protocol::http1::{Ending, Http1};
use crate::protocol::http2::Http2;
use crate::site::{Client, Site, Visit};

/// One call sends no more of a file, so that other connections get their turn.
const LONGEST_SEND: u64 = 2 << 20;
/// How long a connection that is being closed or refused waits for its client.
const BRIEF: Duration = Duration::from_secs(2);

enum Protocol {
    One(Http1),
    Two(Box<Http2>),
}

#[derive(Clone, Copy, PartialEq)]
enum Reading {
    No,
    Once(OpId),
    Each(OpId),
    Ended,
}

/// Says that a connection is to be closed.
pub struct Over;

impl From<io::Error> for Over {
    fn from(_: io::Error) -> Self {
        Self
    }
}

pub struct Connection {
    /// Of all its operations.
    pub tag: u64,
    pub client: Client,
    link: Link,
    protocol: Protocol,
    reading: Reading,
    /// It has sent more than could be answered, so it is read only on demand from now on.
    is_eager: bool,
    /// TLS has failed or a time has run out, and only the last words are left to send.
    is_broken: bool,
    /// Our side is shut down, and what still comes is discarded.
    is_lingering: bool,
    is_stopping: bool,
    phase: Phase,
    /// When it last got on, or began a request.
    since: Instant,
    progress: u64,
    /// What the kernel had taken and had not delivered, at the last look.
    delivery: (u64, usize),
}

impl Connection {
    pub fn new(tag: u64, link: Link, client: Client, site: &Site) -> Self {
        Self {
            tag,
            client,
            protocol: Protocol::One(Http1::new(site.config.limits.header_size, !link.is_secure())),
            link,
            reading: Reading::No,
            is_eager: false,
            is_broken: false,
            is_lingering: false,
            is_stopping: false,
            phase: Phase::Asking,
            since: site.clock.instant,
            progress: 0,
            delivery: (0, 0),
        }
    }

    pub fn complete(
        &mut self,
        done: Done,
        site: &mut Site,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Over> {
        let is_cancelled = done.is_cancelled();
        match done {
            Done::Received(_) if is_cancelled => self.reading = Reading::No,
            Done::Received(chunk) => return self.receive(&chunk?, site, scratch),
            Done::Written(count, rest) => self.link.written(count, rest)?,
            Done::Sent(count) => {
                let count = self.link.file_sent(count)?;
                if let Protocol::One(one) = &mut self.protocol {
                    one.file_sent(count);
                }
            }
            _ => {}
        }
        self.advance(&[], site)
    }

    fn receive(
        &mut self,
        chunk: &[u8],
        site: &mut Site,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Over> {
        match self.reading {
            _ if chunk.is_empty() => self.reading = Reading::Ended,
            Reading::Once(_) => self.reading = Reading::No,
            _ => {}
        }
        if self.is_broken || self.is_lingering {
            return Ok(());
        }
        let Ok(plain) = self.link.decode(chunk, scratch) else {
            self.is_broken = true;
            return Ok(());
        };
        if matches!(self.protocol, Protocol::One(_)) && self.link.protocol() == Some(b"h2") {
            self.protocol = Protocol::Two(Box::new(Http2::new(site.config.limits.header_size)));
            if self.is_stopping {
                self.stop(site)?;
            }
        }
        self.advance(plain, site)?;
        if chunk.is_empty() || self.link.peer_has_closed() {
            match &mut self.protocol {
                Protocol::One(one) => one.end_input(),
                Protocol::Two(two) => two.end_input(),
            }
            self.advance(&[], site)?;
        }
        Ok(())
    }

    fn advance(&mut self, received: &[u8], site: &mut Site) -> Result<(), Over> {
        let (sent, visit) = (self.link.sent(), &mut Visit(site, self.client));
        match &mut self.protocol {
            _ if self.is_broken => {}
            Protocol::One(one) => one.advance(received, &mut self.link.outbox, sent, visit)?,
            Protocol::Two(two) => two.advance(received, &mut self.link.outbox, visit),
        }
        Ok(())
    }

    /// Starts whichever read and write are due.
    pub fn flush(&mut self, io: &Io, now: Instant) -> Result<(), Over> {
        let sent = self.link.sent();
        let (phase, progress, is_finished, is_backed_up) = match &self.protocol {
            Protocol::One(one) => (one.phase(sent), sent, one.is_finished(), one.is_backed_up()),
            Protocol::Two(two) => {
                (two.phase(), two.progress, two.is_finished(), two.is_backed_up())
            }
        };
        let was_idle = std::mem::replace(&mut self.phase, phase) == Phase::Idle;
        if std::mem::replace(&mut self.progress, progress) != progress
            || (was_idle && phase != Phase::Idle)
        {
            self.since = now;
        }
        let is_finished = is_finished || self.is_broken;
        if !self.is_lingering {
            self.write(io, is_finished);
        }
        if is_finished && !self.link.is_writing() {
            self.linger(now)?;
        }
        // TLS can owe answers of its own, which must not pile up for a client that takes none.
        let is_backed_up = (is_backed_up || self.link.owes_records()) && !self.is_lingering;
        self.is_eager |= is_backed_up;
        let socket = &self.link.socket;
        match self.reading {
            Reading::Each(op) if self.is_eager => io.cancel(op),
            Reading::No if is_backed_up || (self.is_agreed() && !self.is_lingering) => {}
            // Many connections carry one request, and would only have to cancel.
            Reading::No if self.is_eager || progress == 0 => {
                self.reading = Reading::Once(io.submit(self.tag, Op::receive(socket)));
            }
            Reading::No => {
                self.reading = Reading::Each(io.submit(self.tag, Op::receive_each(socket)))
            }
            _ => {}
        }
        Ok(())
    }

    fn is_agreed(&self) -> bool {
        matches!(&self.protocol, Protocol::One(one) if one.ending == Some(Ending::Agreed))
    }

    fn write(&mut self, io: &Io, is_finished: bool) {
        if is_finished {
            self.link.end();
        }
        let file = match &self.protocol {
            Protocol::One(one) => one.file(),
            Protocol::Two(_) => None,
        };
        self.link.flush(io, self.tag, is_finished || file.is_some());
        if let Some((file, range)) = file.filter(|_| !self.link.is_writing()) {
            if self.is_agreed() {
                // The end of the file then waits for the close, and shares its packet.
                let _ = rustix::net::sockopt::set_tcp_cork(&self.link.socket, true);
            }
            let len = LONGEST_SEND.min(range.end - range.start) as usize;
            self.link.send_file(io, self.tag, file, range.start, len);
        }
    }

    /// Closing while the client still sends would reset the connection, and with it the end of the
    /// last response.
    fn linger(&mut self, now: Instant) -> Result<(), Over> {
        let has_unread = || rustix::io::ioctl_fionread(&self.link.socket).is_ok_and(|len| len > 0);
        let is_clean = self.is_agreed() && !self.is_lingering && !has_unread();
        if is_clean || self.reading == Reading::Ended {
            return Err(Over);
        }
        if !std::mem::replace(&mut self.is_lingering, true) {
            rustix::net::shutdown(&self.link.socket, rustix::net::Shutdown::Write)
                .map_err(|_| Over)?;
            self.since = now;
        }
        Ok(())
    }

    /// A slow client can take a long time over what the kernel holds, with no completion to show it.
    pub fn watch_delivery(&mut self, now: Instant) {
        let matters = self.phase == Phase::Sending
            || self.link.is_writing()
            || self.is_lingering
            || self.is_stopping;
        let delivery = (self.link.sent(), if matters { self.link.undelivered() } else { 0 });
        if std::mem::replace(&mut self.delivery, delivery) != delivery && delivery.1 > 0 {
            self.since = now;
        }
    }

    /// Whether it has waited for longer than it may.
    pub fn is_late(&self, site: &Site) -> bool {
        let limits = &site.config.limits;
        let allowed = match self.phase {
            _ if self.delivery.1 > 0 => limits.send_timeout,
            _ if self.is_lingering || self.is_broken || self.client.refused => BRIEF,
            Phase::Sending => limits.send_timeout,
            _ if self.link.is_writing() => limits.send_timeout,
            _ if self.is_stopping => BRIEF.min(limits.header_timeout),
            Phase::Asking => limits.header_timeout,
            Phase::Idle => limits.idle_timeout,
        };
        site.clock.instant.saturating_duration_since(self.since) >= allowed
    }

    /// Says goodbye, unless the client is not listening.
    pub fn time_out(&mut self, site: &mut Site) -> Result<(), Over> {
        if self.is_lingering || self.is_broken || self.link.is_writing() {
            return Err(Over);
        }
        match &mut self.protocol {
            Protocol::One(one) => {
                let visit = &mut Visit(site, self.client);
                if !one.time_out(&mut self.link.outbox, visit) && !self.link.is_secure() {
                    return Err(Over);
                }
            }
            Protocol::Two(two) => two.time_out(),
        }
        self.advance(&[], site)?;
        (self.is_broken, self.since) = (true, site.clock.instant);
        Ok(())
    }

    /// Ends after the requests that have begun.
    pub fn stop(&mut self, site: &mut Site) -> Result<(), Over> {
        self.is_stopping = true;
        let is_delivered = || !self.link.is_writing() && self.link.undelivered() == 0;
        match &mut self.protocol {
            Protocol::One(_) if self.phase == Phase::Idle && is_delivered() => return Err(Over),
            Protocol::One(one) => one.stop(),
            Protocol::Two(two) => two.stop(),
        }
        self.advance(&[], site)
    }

    pub fn close(mut self, io: &Io, site: &mut Site) {
        if let Reading::Once(op) | Reading::Each(op) = self.reading {
            io.cancel(op);
        }
        self.link.abandon(io);
        let visit = &mut Visit(site, self.client);
        match &mut self.protocol {
            Protocol::One(one) => one.abandon(self.link.sent(), visit),
            Protocol::Two(two) => two.abandon(visit),
        }
    }
}
