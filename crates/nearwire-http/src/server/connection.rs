//! One socket, and the protocol on it.

use std::io;
use std::time::{Duration, Instant};

use nearwire_net::{Stream, peer_address};
use nearwire_proactor::{Done, Io, Op, OpId};
use rustix::io::Errno;

use crate::config::AccessLog;
use crate::protocol::http1::{Ending, Http1};
use crate::protocol::http2::Http2;
use crate::protocol::responder::Phase;
use crate::site::responder::{Site, SiteResponder};
use crate::site::routes::Client;

/// One call sends no more of a file, so that other connections get their turn.
const MAX_SEND: u64 = 2 << 20;
/// How long a connection that is being closed or refused waits for its client.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

enum Protocol {
    Http1(Http1),
    Http2(Box<Http2>),
}

/// Which receive is under way.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    No,
    Once(OpId),
    Each(OpId),
    Ended,
}

/// The error that means that a connection is to be closed now.
pub struct Close;

impl From<io::Error> for Close {
    fn from(_: io::Error) -> Self {
        Self
    }
}

pub struct Connection {
    /// The tag of all its operations.
    pub tag: u64,
    pub client: Client,
    stream: Stream,
    protocol: Protocol,
    reading: Reading,
    /// The client has sent requests faster than they could be answered. From then on it gets one
    /// receive at a time, so that reading can pause.
    is_throttled: bool,
    /// TLS has failed or a timeout has passed. What is queued is sent, and nothing more is
    /// answered.
    is_broken: bool,
    is_stopping: bool,
    phase: Phase,
    /// When it last made progress or began a request. Timeouts count from here.
    since: Instant,
    progress: u64,
    /// The stream's `sent` and `undelivered` counts at the last tick.
    delivery: (u64, usize),
}

impl Connection {
    pub fn new(tag: u64, stream: Stream, client: Client, site: &Site) -> Self {
        Self {
            tag,
            client,
            protocol: Protocol::Http1(Http1::new(
                site.config.limits.header_size,
                !stream.is_secure(),
            )),
            stream,
            reading: Reading::No,
            is_throttled: false,
            is_broken: false,
            is_stopping: false,
            phase: Phase::Receiving,
            since: site.clock.instant,
            progress: 0,
            delivery: (0, 0),
        }
    }

    /// Finds out who the client is, if there is a log to say so.
    pub fn identify(&mut self, site: &Site) {
        if self.client.address.is_none() && site.config.access_log != AccessLog::Off {
            self.client.address = peer_address(&self.stream.socket).map(|address| address.ip());
        }
    }

    pub fn complete(
        &mut self,
        done: Done,
        site: &mut Site,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Close> {
        let is_cancelled = done.is_cancelled();
        match done {
            Done::Received(_) if is_cancelled => self.reading = Reading::No,
            Done::Received(chunk) => return self.receive(&chunk?, site, scratch),
            Done::Written(count, rest) => self.stream.written(count, rest)?,
            Done::Sent(count) => match (self.stream.file_sent(count), &mut self.protocol) {
                (Ok(count), Protocol::Http1(http1)) => http1.file_sent(count),
                (Err(error), Protocol::Http1(http1)) if is_refusal(&error) => {
                    http1.leaves_files = false;
                }
                _ => return Err(Close),
            },
            _ => {}
        }
        self.advance(&[], site);
        Ok(())
    }

    fn receive(
        &mut self,
        chunk: &[u8],
        site: &mut Site,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Close> {
        match self.reading {
            _ if chunk.is_empty() => self.reading = Reading::Ended,
            Reading::Once(_) => self.reading = Reading::No,
            _ => {}
        }
        if self.is_broken || self.stream.is_lingering() {
            return Ok(());
        }
        let Ok(plain) = self.stream.decode(chunk, scratch) else {
            self.is_broken = true;
            return Ok(());
        };
        if matches!(self.protocol, Protocol::Http1(_)) && self.stream.protocol() == Some(b"h2") {
            self.protocol = Protocol::Http2(Box::new(Http2::new(site.config.limits.header_size)));
            if self.is_stopping {
                self.stop(site)?;
            }
        }
        self.advance(plain, site);
        if chunk.is_empty() || self.stream.peer_has_closed() {
            match &mut self.protocol {
                Protocol::Http1(http1) => http1.end_input(),
                Protocol::Http2(http2) => http2.end_input(),
            }
            self.advance(&[], site);
        }
        Ok(())
    }

    fn advance(&mut self, received: &[u8], site: &mut Site) {
        let sent = self.stream.sent();
        let responder = &mut SiteResponder { site, client: self.client, tag: self.tag };
        match &mut self.protocol {
            _ if self.is_broken => {}
            Protocol::Http1(http1) => {
                http1.advance(received, &mut self.stream.outbox, sent, responder)
            }
            Protocol::Http2(http2) => http2.advance(received, &mut self.stream.outbox, responder),
        }
    }

    /// Starts whichever read and write are due.
    pub fn flush(&mut self, io: &Io, now: Instant) -> Result<(), Close> {
        let sent = self.stream.sent();
        let (phase, progress, is_finished, is_backed_up) = match &self.protocol {
            Protocol::Http1(http1) => {
                (http1.phase(sent), sent, http1.is_finished(), http1.is_backed_up())
            }
            Protocol::Http2(http2) => {
                (http2.phase(), http2.progress, http2.is_finished(), http2.is_backed_up())
            }
        };
        let has_begun_request = self.phase == Phase::Idle && phase != Phase::Idle;
        if progress != self.progress || has_begun_request {
            self.since = now;
        }
        self.phase = phase;
        self.progress = progress;
        let is_finished = is_finished || self.is_broken;
        if !self.stream.is_lingering() {
            self.write(io, is_finished);
        }
        if is_finished && !self.stream.is_writing() {
            self.linger(now)?;
        }
        // TLS can owe answers of its own, which must not pile up for a client that takes none.
        let is_backed_up =
            (is_backed_up || self.stream.has_tls_output()) && !self.stream.is_lingering();
        self.is_throttled |= is_backed_up;
        let socket = &self.stream.socket;
        match self.reading {
            Reading::Each(op) if self.is_throttled => io.cancel(op),
            Reading::No
                if is_backed_up || (self.is_last_request() && !self.stream.is_lingering()) => {}
            // The first receive does not repeat. Many connections carry only one request, and a
            // repeating receive would have to be cancelled.
            Reading::No if self.is_throttled || progress == 0 => {
                self.reading = Reading::Once(io.submit(self.tag, Op::receive(socket)));
            }
            Reading::No => {
                self.reading = Reading::Each(io.submit(self.tag, Op::receive_each(socket)))
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether the client has said that it sends no further request.
    fn is_last_request(&self) -> bool {
        matches!(&self.protocol, Protocol::Http1(http1) if http1.ending == Some(Ending::Agreed))
    }

    fn write(&mut self, io: &Io, is_finished: bool) {
        if is_finished {
            self.stream.end();
        }
        let file = match &self.protocol {
            Protocol::Http1(http1) => http1.file(),
            Protocol::Http2(_) => None,
        };
        self.stream.flush(io, self.tag, is_finished || file.is_some());
        if let Some((file, range)) = file.filter(|_| !self.stream.is_writing()) {
            if self.is_last_request() {
                // The end of the file then waits for the close, and shares its packet.
                let _ = rustix::net::sockopt::set_tcp_cork(&self.stream.socket, true);
            }
            let len = MAX_SEND.min(range.end - range.start) as usize;
            self.stream.send_file(io, self.tag, file, range.start, len);
        }
    }

    /// Ends a connection that has written all. It closes at once if no more input can come, and
    /// lingers otherwise.
    fn linger(&mut self, now: Instant) -> Result<(), Close> {
        let has_unread =
            || rustix::io::ioctl_fionread(&self.stream.socket).is_ok_and(|len| len > 0);
        let is_clean = self.is_last_request() && !self.stream.is_lingering() && !has_unread();
        if is_clean || self.reading == Reading::Ended {
            return Err(Close);
        }
        if self.stream.linger()? {
            self.since = now;
        }
        Ok(())
    }

    /// Counts it as progress if the client has taken bytes out of the kernel's buffer. A slow
    /// client can take minutes over those, and no completion shows it.
    pub fn watch_delivery(&mut self, now: Instant) {
        let matters = self.phase == Phase::Sending
            || self.stream.is_writing()
            || self.stream.is_lingering()
            || self.is_stopping;
        let undelivered = if matters { self.stream.undelivered() } else { 0 };
        let delivery = (self.stream.sent(), undelivered);
        if undelivered > 0 && delivery != self.delivery {
            self.since = now;
        }
        self.delivery = delivery;
    }

    /// Whether it has waited for longer than it may.
    pub fn is_timed_out(&self, site: &Site) -> bool {
        let limits = &site.config.limits;
        let allowed = match self.phase {
            _ if self.delivery.1 > 0 => limits.send_timeout,
            _ if self.stream.is_lingering() || self.is_broken || self.client.refused => {
                CLOSE_TIMEOUT
            }
            Phase::Sending => limits.send_timeout,
            _ if self.stream.is_writing() => limits.send_timeout,
            _ if self.is_stopping => CLOSE_TIMEOUT.min(limits.header_timeout),
            Phase::Receiving => limits.header_timeout,
            Phase::Idle => limits.idle_timeout,
        };
        site.clock.instant.saturating_duration_since(self.since) >= allowed
    }

    /// Queues a 408, a GOAWAY or the end of TLS. If the client is not reading, it closes at once.
    pub fn time_out(&mut self, site: &mut Site) -> Result<(), Close> {
        if self.stream.is_lingering() || self.is_broken || self.stream.is_writing() {
            return Err(Close);
        }
        match &mut self.protocol {
            Protocol::Http1(http1) => {
                let responder = &mut SiteResponder { site, client: self.client, tag: self.tag };
                if !http1.time_out(&mut self.stream.outbox, responder) && !self.stream.is_secure() {
                    return Err(Close);
                }
            }
            Protocol::Http2(http2) => http2.time_out(),
        }
        self.advance(&[], site);
        self.is_broken = true;
        self.since = site.clock.instant;
        Ok(())
    }

    /// Ends after the requests that have begun.
    pub fn stop(&mut self, site: &mut Site) -> Result<(), Close> {
        self.is_stopping = true;
        let is_delivered = || !self.stream.is_writing() && self.stream.undelivered() == 0;
        match &mut self.protocol {
            Protocol::Http1(_) if self.phase == Phase::Idle && is_delivered() => return Err(Close),
            Protocol::Http1(http1) => http1.stop(),
            Protocol::Http2(http2) => http2.stop(),
        }
        self.advance(&[], site);
        Ok(())
    }

    pub fn close(mut self, io: &Io, site: &mut Site) {
        if let Reading::Once(op) | Reading::Each(op) = self.reading {
            io.cancel(op);
        }
        self.stream.abandon(io);
        let responder = &mut SiteResponder { site, client: self.client, tag: self.tag };
        match &mut self.protocol {
            Protocol::Http1(http1) => http1.abandon(self.stream.sent(), responder),
            Protocol::Http2(http2) => http2.abandon(responder),
        }
    }
}

/// Whether `sendfile` has failed because the kernel or a sandbox does not offer it for this file.
fn is_refusal(error: &io::Error) -> bool {
    let refusals = [Errno::INVAL, Errno::NOSYS, Errno::OPNOTSUPP, Errno::PERM];
    Errno::from_io_error(error).is_some_and(|errno| refusals.contains(&errno))
}
