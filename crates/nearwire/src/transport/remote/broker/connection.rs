//! A connection to a broker that is made again when it is lost. Nothing here blocks past a
//! deadline, except to look a host up.

use std::time::{Duration, Instant};

use nearwire_wire::work::{CREDENTIALS, ERROR, NEEDS_TLS, NO_IDS, UNAUTHORIZED};
use rustix::event::PollFlags;

use super::dial::{Dialer, LocalDial};
use super::link::{Link, Writer};
use crate::address::Address;
use crate::address::scheme::Scheme;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::transport::remote::servers::{is_permanent, not_reached};
use crate::wait::absence::Absence;
use crate::wait::deadline::Deadline;
use crate::wait::interrupt;
use crate::wait::retry::{Backoff, until_drained};
use crate::wait::wakeup::Wakeup;

/// The pauses between rounds of attempts.
const BACKOFF: Backoff = Backoff::between(Duration::from_millis(2), Duration::from_millis(250));
/// How long one attempt may take, with its handshake.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
/// The time that even `?connect_timeout=0` allows, so that a broker that is there can be reached.
const SHORTEST_WAIT: Duration = Duration::from_millis(50);

enum State {
    Closed { next_attempt: Instant },
    Opening { link: Link, gives_up: Instant },
    Open(Link),
}

pub struct Connection {
    dialer: Dialer,
    state: State,
    backoff: Backoff,
    /// Whether the broker has sent a frame on this connection.
    has_received: bool,
    last_failure: Option<Error>,
}

/// Whether a receive that failed has used up nothing, and can be repeated.
pub fn is_transient(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Exhausted)
}

fn time_until(instant: Instant) -> Duration {
    instant.saturating_duration_since(Instant::now())
}

impl Connection {
    pub fn open(address: &Address, role: u8, local: LocalDial) -> Result<Self> {
        let mut connection = Self {
            dialer: Dialer::new(address, role, local)?,
            state: State::Closed { next_attempt: Instant::now() },
            backoff: BACKOFF,
            has_received: false,
            last_failure: None,
        };
        connection.reach(&mut Deadline::Never)?;
        Ok(connection)
    }

    pub fn address(&self) -> &Address {
        &self.dialer.address
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    pub fn not_reached(&self) -> Error {
        not_reached("broker", self.address(), self.last_failure.as_ref())
            .remedy("start nearwire broker, or wait longer with ?connect_timeout=30s")
    }

    /// Sends a short frame without waiting. If there is no room, it goes during later calls. If the
    /// connection is lost, the next receive says so.
    pub fn post(&self, tag: u8, payload: &[u8]) {
        if let State::Open(link) = &self.state {
            let _ = link.writer.queue(tag, payload).and_then(|()| link.writer.flush());
        }
    }

    /// Like [`connect`](Self::connect), but it gives up after `?connect_timeout`.
    pub fn reach(&mut self, deadline: &mut Deadline) -> Result<Writer> {
        if let State::Open(link) = &self.state {
            return Ok(link.writer.clone());
        }
        let absence = Absence::begin(&self.address().options);
        let timeout = absence.time_left(deadline).max(deadline.within(SHORTEST_WAIT));
        match self.connect(&mut Deadline::In(timeout)) {
            Err(error) if error.is_wait() => absence.fail(*deadline, "broker", self.not_reached()),
            connected => connected,
        }
    }

    /// Makes attempts until the connection is open. It fails only with `TimedOut`, or with an error
    /// that another attempt would meet again.
    pub fn connect(&mut self, deadline: &mut Deadline) -> Result<Writer> {
        loop {
            let step = match &self.state {
                State::Open(link) => return Ok(link.writer.clone()),
                State::Opening { .. } => self.continue_handshake(deadline),
                State::Closed { next_attempt } if Instant::now() < *next_attempt => {
                    interrupt::pause(deadline.within(time_until(*next_attempt)));
                    Ok(())
                }
                State::Closed { .. } => self.dialer.dial(!deadline.passed()).map(|link| {
                    self.has_received = false;
                    self.state =
                        State::Opening { link, gives_up: Instant::now() + ATTEMPT_TIMEOUT };
                }),
            };
            if let Err(error) = step {
                self.hang_up();
                if is_permanent(&error) || error.kind() == ErrorKind::Exhausted {
                    return Err(error);
                }
                self.last_failure = Some(error);
            }
            if deadline.passed() && !self.is_open() {
                return Err(Error::of(ErrorKind::TimedOut));
            }
        }
    }

    /// Opens the connection if TCP, TLS and the credentials are all through. Otherwise it waits for
    /// one step of those, or until the deadline.
    fn continue_handshake(&mut self, deadline: &mut Deadline) -> Result<()> {
        let State::Opening { link, gives_up } = &self.state else { return Ok(()) };
        let left = time_until(*gives_up);
        if self.dialer.servers.credentials.is_some() {
            // The broker's answer to the credentials shows that all before them is through too.
            match self.recv(&mut Deadline::In(deadline.within(left))) {
                Ok(answer) if answer.tag() == CREDENTIALS => {}
                Ok(other) => {
                    return Err(Error::new(ErrorKind::Rejected, other.escape_ascii().to_string()));
                }
                Err(error) if error.is_wait() && !left.is_zero() => return Ok(()),
                Err(error) => return Err(error),
            }
        } else if let Writer::Socket(socket) = &link.writer
            && (!socket.flush()? || socket.is_handshaking())
        {
            if left.is_zero() {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            socket.wait(PollFlags::IN, Some(deadline.within(left)));
            if socket.is_handshaking() {
                // This drops no frame, since the broker sends none before it has the greeting.
                socket.read(&mut Vec::new())?;
            }
            return Ok(());
        }
        let closed = State::Closed { next_attempt: Instant::now() };
        if let State::Opening { link, .. } = std::mem::replace(&mut self.state, closed) {
            self.state = State::Open(link);
        }
        Ok(())
    }

    /// Receives a frame. An error that is neither [transient](is_transient) nor `TooLarge` has ended
    /// the connection. Without a connection it is `TimedOut` at once.
    pub fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        let (State::Open(link) | State::Opening { link, .. }) = &mut self.state else {
            return Err(Error::of(ErrorKind::TimedOut));
        };
        let received = link.reader.recv(deadline).and_then(|frame| self.check_refusal(frame));
        if received.as_ref().is_err_and(|it| !is_transient(it) && it.kind() != ErrorKind::TooLarge)
        {
            self.hang_up();
        }
        received
    }

    /// Fails if `frame` is the broker's first, and says that this end is not let in.
    fn check_refusal(&mut self, frame: Message) -> Result<Message> {
        let is_first = !std::mem::replace(&mut self.has_received, true);
        if frame.tag() != ERROR {
            // Only now is the connection known to work. A broker that accepts each one and then
            // closes it must not be called again without a pause.
            self.backoff = BACKOFF;
            return Ok(frame);
        }
        let (cause, remedy) = match str::from_utf8(&frame) {
            _ if !is_first => return Ok(frame),
            Ok(NO_IDS) => {
                let cause = "the broker is of an older version, without ids for calls or ?prefetch";
                return Err(Error::new(ErrorKind::Incompatible, cause).remedy("upgrade the broker"));
            }
            Ok(UNAUTHORIZED) if self.address().scheme() == Scheme::Tcp => {
                (UNAUTHORIZED, "write tcp://TOKEN@host:port or tcp://USER:PASSWORD@host:port")
            }
            Ok(UNAUTHORIZED) => (UNAUTHORIZED, "add ?auth=TOKEN or ?auth=USER:PASSWORD"),
            Ok(NEEDS_TLS) => (NEEDS_TLS, "add ?tls to the address, or ?ca=PATH"),
            _ => return Ok(frame),
        };
        Err(Error::new(ErrorKind::PermissionDenied, cause).remedy(remedy))
    }

    /// Waits until the broker's machine has all that was sent. A connection that is lost is no
    /// error, since the broker then gives the job to another worker.
    pub fn linger(&self) -> Result<()> {
        let socket = match &self.state {
            State::Open(Link { writer: Writer::Socket(socket), .. }) => socket,
            State::Open(Link { writer: Writer::Ring(ring), .. }) => return ring.linger(),
            _ => return Ok(()),
        };
        // What a Unix socket has taken is with the peer already. But if a request is left unread, the
        // close of a TCP socket is a reset, which discards the bytes that are still on their way.
        let is_tcp = self.address().scheme() == Scheme::Tcp;
        socket.linger(|deadline| {
            until_drained(deadline, || {
                let Ok(is_flushed) = socket.flush() else { return Ok(true) };
                let is_on_its_way = is_tcp && !socket.undelivered().is_empty();
                Ok((is_flushed && !is_on_its_way) || socket.has_ended())
            })
        })
    }

    /// Drops the connection and plans the next attempt, unless one is planned already.
    pub fn hang_up(&mut self) {
        let now = Instant::now();
        if matches!(self.state, State::Closed { next_attempt } if next_attempt > now) {
            return;
        }
        // Each of the hosts' addresses is tried before the pause.
        let pause = if self.dialer.has_untried() { Duration::ZERO } else { self.backoff.step() };
        self.state = State::Closed { next_attempt: now + pause };
    }

    /// What to sleep on until a frame may have come, or connecting can go on.
    pub fn arm(&mut self) -> Option<Wakeup<'_>> {
        match &mut self.state {
            State::Open(link) => link.reader.arm(),
            State::Opening { .. } => Some(Wakeup::timed(Wakeup::RETRY)),
            State::Closed { next_attempt } => Some(Wakeup::timed(time_until(*next_attempt))),
        }
    }
}
