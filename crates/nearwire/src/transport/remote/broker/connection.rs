//! A connection to a broker that is made again when it is lost. Nothing here blocks past a
//! deadline, except to look a host up.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nearwire_wire::frame::Header;
use nearwire_wire::work::{self, CREDENTIALS, ERROR};

use super::link::{Reader, ShmReader, ShmWriter, Writer};
use crate::address::Address;
use crate::address::options::Wait;
use crate::address::scheme::Scheme;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::transport::remote::linger::linger;
use crate::transport::remote::servers::{Credentials, Place, decode};
use crate::transport::remote::socket::{Socket, lost};
use crate::transport::remote::tls::Trust;
use crate::transport::{Rx, Tx};
use crate::wait::deadline::Deadline;
use crate::wait::interrupt;
use crate::wait::retry::until_drained;
use crate::wait::spin::WaitPolicy;
use crate::wait::wakeup::Wakeup;

/// The first and the longest pause between attempts.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(250)];
/// For one attempt, with its handshake.
const ATTEMPT: Duration = Duration::from_secs(3);

/// A call that may not wait looks the hosts up no more often than this.
const LOOK_UP_AGAIN: Duration = Duration::from_secs(5);

/// How to reach a broker on this machine. Other transports do that, so `open` supplies it.
#[derive(Clone, Copy)]
pub struct LocalDial {
    pub unix: fn(&Address) -> Result<OwnedFd>,
    pub shm: fn(&Address) -> Result<(Tx, Rx)>,
}

enum State {
    /// Until the next attempt.
    Absent(Instant),
    /// Until it is given up.
    Opening(Writer, Reader, Instant),
    Open(Writer, Reader),
}

pub struct Connection {
    pub address: Address,
    place: Place,
    local: LocalDial,
    trust: Option<Trust>,
    greeting: Vec<(u8, Vec<u8>)>,
    /// The hosts' addresses with their names, and how many of those have been tried.
    found: Vec<(SocketAddr, String)>,
    tried: usize,
    looked_up: Instant,
    state: State,
    pause: Duration,
    /// Whether the broker has said anything on this connection.
    has_heard: bool,
    last_failure: Option<Error>,
}

impl Connection {
    pub fn open(address: &Address, role: u8, local: LocalDial) -> Result<Self> {
        let (place, queue) =
            (Place::of(address)?, address.option("queue").map(decode).unwrap_or_default());
        work::queue_name(queue.as_bytes())
            .map_err(|why| Error::new(ErrorKind::InvalidAddress, why))?;
        let shown = place.credentials.clone().map(|credentials| match credentials {
            Credentials::Token(token) => (CREDENTIALS, token.into()),
            Credentials::Password(user, password) => {
                (CREDENTIALS, format!("{user}\0{password}").into())
            }
        });
        let mut connection = Self {
            address: address.clone(),
            place,
            local,
            trust: address.options.tls.then(|| Trust::of(address)).transpose()?,
            greeting: [(role, queue.into())].into_iter().chain(shown).collect(),
            found: Vec::new(),
            tried: 0,
            looked_up: Instant::now(),
            state: State::Absent(Instant::now()),
            pause: PAUSES[0],
            has_heard: false,
            last_failure: None,
        };
        connection.reach(&mut Deadline::Never)?;
        Ok(connection)
    }

    pub fn absence(&self) -> Option<Error> {
        let waited = self.address.options.connect_timeout;
        let why = self
            .last_failure
            .as_ref()
            .map_or(String::new(), |error| format!(": {}", error.cause()));
        let error = || {
            Error::new(ErrorKind::NotFound, format!("no broker answered within {waited:?}{why}"))
        };
        (!matches!(self.state, State::Open(..))).then(|| {
            error().remedy("start nearwire broker, or wait longer with ?connect_timeout=30s")
        })
    }

    /// Like [`connect`](Self::connect), for `connect_timeout` at most.
    pub fn reach(&mut self, deadline: &mut Deadline) -> Result<Writer> {
        if let State::Open(writer, _) = &self.state {
            return Ok(writer.clone());
        }
        let patience = self.address.options.connect_timeout;
        let (start, mut wait) = (
            Instant::now(),
            Deadline::In(deadline.within(patience.max(Duration::from_millis(50)))),
        );
        self.connect(&mut wait).map_err(|error| match self.absence() {
            _ if error.kind() != ErrorKind::TimedOut => error,
            Some(absence) if start.elapsed() >= patience || matches!(deadline, Deadline::Never) => {
                absence
            }
            _ => Error::new(deadline.no_room().kind(), "no broker came in time"),
        })
    }

    /// Fails only with `TimedOut`, or with what another attempt would meet again.
    pub fn connect(&mut self, deadline: &mut Deadline) -> Result<Writer> {
        loop {
            let advanced = match &mut self.state {
                State::Open(writer, _) => return Ok(writer.clone()),
                State::Absent(until) if Instant::now() < *until => {
                    interrupt::pause(
                        deadline.within(until.saturating_duration_since(Instant::now())),
                    );
                    Ok(())
                }
                State::Absent(_) => self.dial(!deadline.passed()),
                State::Opening(..) => self.shake(deadline),
            };
            if let Err(error) = advanced {
                self.hang_up();
                use ErrorKind::{Exhausted, Incompatible, InvalidAddress, PermissionDenied};
                if matches!(
                    error.kind(),
                    Exhausted | Incompatible | InvalidAddress | PermissionDenied
                ) {
                    return Err(error);
                }
                self.last_failure = Some(error);
            }
            if deadline.passed() && !matches!(self.state, State::Open(..)) {
                return Err(Error::of(ErrorKind::TimedOut));
            }
        }
    }

    /// Any error but `TimedOut`, `TooLarge` and `Exhausted` has ended the connection.
    pub fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        let (State::Open(_, reader) | State::Opening(_, reader, _)) = &mut self.state else {
            interrupt::pause(deadline.within(PAUSES[1]));
            return Err(Error::of(ErrorKind::TimedOut));
        };
        let error = match reader.recv(deadline) {
            Ok(message) => {
                let is_first = !std::mem::replace(&mut self.has_heard, true);
                let (cause, remedy) = match str::from_utf8(if is_first && message.tag() == ERROR {
                    &message
                } else {
                    b""
                }) {
                    Ok(work::UNAUTHORIZED) if self.address.scheme() == Scheme::Tcp => (
                        work::UNAUTHORIZED,
                        "write tcp://TOKEN@host:port or tcp://USER:PASSWORD@host:port",
                    ),
                    Ok(work::UNAUTHORIZED) => {
                        (work::UNAUTHORIZED, "add ?auth=TOKEN or ?auth=USER:PASSWORD")
                    }
                    Ok(work::NEEDS_TLS) => {
                        (work::NEEDS_TLS, "add ?tls to the address, or ?ca=PATH")
                    }
                    _ => {
                        self.pause = if message.tag() == ERROR { self.pause } else { PAUSES[0] };
                        return Ok(message);
                    }
                };
                Error::new(ErrorKind::PermissionDenied, cause).remedy(remedy)
            }
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::TimedOut | ErrorKind::TooLarge | ErrorKind::Exhausted
                ) =>
            {
                return Err(error);
            }
            Err(error) => error,
        };
        self.hang_up();
        Err(error)
    }

    /// Waits until the broker's machine has all that was sent. A connection that is lost is no
    /// error, since the broker then gives the job to another worker.
    pub fn settle(&self) -> Result<()> {
        let State::Open(Writer::Stream(socket), _) = &self.state else { return Ok(()) };
        // What a Unix socket has taken is with the peer already. A TCP socket would drop it, if a
        // request that came before the close made that a reset.
        let is_tcp = self.address.scheme() == Scheme::Tcp;
        linger(socket, |deadline| {
            until_drained(deadline, || {
                let Ok(is_flushed) = socket.flush() else { return Ok(true) };
                let is_on_its_way = is_tcp && socket.delivered() < socket.taken();
                Ok((is_flushed && !is_on_its_way) || socket.has_ended())
            })
        })
    }

    pub fn hang_up(&mut self) {
        if !matches!(self.state, State::Absent(until) if until > Instant::now()) {
            // Every address gets its turn before the pause.
            let pause = if self.tried < self.found.len() { Duration::ZERO } else { self.pause };
            (self.state, self.pause) =
                (State::Absent(Instant::now() + pause), PAUSES[1].min(self.pause + pause));
        }
    }

    /// A connection that is not open is looked after only if it is `wanted`.
    pub fn arm(&mut self, wanted: bool) -> Option<Wakeup<'_>> {
        match &mut self.state {
            State::Open(_, reader) => reader.arm(),
            _ if !wanted => Some(Wakeup::default()),
            State::Opening(..) => Some(Wakeup::timed(Wakeup::RETRY)),
            State::Absent(until) => {
                Some(Wakeup::timed(until.saturating_duration_since(Instant::now())))
            }
        }
    }

    fn dial(&mut self, may_wait: bool) -> Result<()> {
        let (mut once, options) = (self.address.clone(), self.address.options);
        once.options.connect_timeout = Duration::ZERO;
        self.has_heard = false;
        let socket = match self.address.scheme() {
            Scheme::Tcp => self.dial_tcp(may_wait)?,
            Scheme::Shm => {
                once.options.wait = Wait::Sleep;
                once.options.max_message = options.max_message.max(8 << 10);
                let (sender, receiver) = (self.local.shm)(&once)?;
                let (writer, reader) = (ShmWriter::new(sender), ShmReader::new(receiver));
                for (tag, payload) in &self.greeting {
                    writer.send(*tag, payload, Deadline::Never)?;
                }
                let reader = Reader::Memory(reader, WaitPolicy::new(options.wait));
                self.state = State::Opening(
                    Writer::Memory(Arc::new(writer)),
                    reader,
                    Instant::now() + ATTEMPT,
                );
                return Ok(());
            }
            _ => Socket::new((self.local.unix)(&once)?),
        };
        for (tag, payload) in &self.greeting {
            socket.queue([Header::new(payload.len(), *tag).as_bytes(), payload, &[]], 0);
        }
        let socket = Arc::new(socket);
        let (writer, reader) = (Writer::Stream(socket.clone()), Reader::stream(socket, options));
        self.state = State::Opening(writer, reader, Instant::now() + ATTEMPT);
        Ok(())
    }

    fn dial_tcp(&mut self, may_wait: bool) -> Result<Socket> {
        if self.tried >= self.found.len() {
            self.tried = 0;
            if may_wait || self.found.is_empty() || self.looked_up.elapsed() >= LOOK_UP_AGAIN {
                self.looked_up = Instant::now();
                let (mut found, mut failure) = (Vec::new(), None);
                for host in &self.place.hosts {
                    let places =
                        host.resolve().map_err(|error| failure = Some(error)).unwrap_or_default();
                    found.extend(places.into_iter().map(|place| (place, host.name.clone())));
                }
                if found.is_empty() {
                    return Err(failure.unwrap_or(Error::of(ErrorKind::NotFound)));
                }
                self.found = found;
            }
        }
        let (place, name) = &self.found[self.tried];
        self.tried += 1;
        let socket = Socket::dial(*place).map_err(lost)?;
        if let Some(trust) = &self.trust {
            socket.secure(trust.begin(name).map_err(lost)?);
        }
        Ok(socket)
    }

    /// Goes on with the connecting, TLS and the credentials, and waits a little for more.
    fn shake(&mut self, deadline: &mut Deadline) -> Result<()> {
        let State::Opening(writer, _, until) = &self.state else { return Ok(()) };
        let (writer, left) = (writer.clone(), until.saturating_duration_since(Instant::now()));
        let is_through = |writer: &Writer| match writer {
            Writer::Stream(socket) => Ok(socket.flush().map_err(lost)? && !socket.is_shaking()),
            Writer::Memory(_) => Ok::<_, Error>(true),
        };
        if self.place.credentials.is_some() {
            match self.recv(&mut Deadline::In(deadline.within(left))) {
                Ok(answer) if answer.tag() == CREDENTIALS => {}
                Ok(answer) => {
                    return Err(Error::new(ErrorKind::Rejected, answer.escape_ascii().to_string()));
                }
                Err(error) if error.is_wait() && !left.is_zero() => return Ok(()),
                Err(error) => return Err(error),
            }
        } else if let (false, Writer::Stream(socket)) = (is_through(&writer)?, &writer) {
            if left.is_zero() {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            socket.wait(true, false, Some(deadline.within(left)));
            // Nothing comes in plain text before the greeting has gone.
            if socket.is_shaking() {
                socket.read(&mut Vec::new()).map_err(lost)?;
            }
            return Ok(());
        }
        if let State::Opening(writer, reader, _) =
            std::mem::replace(&mut self.state, State::Absent(Instant::now()))
        {
            self.state = State::Open(writer, reader);
        }
        Ok(())
    }
}
