//! The thread of a connection to NATS: it reads, answers pings, and finds another server when one
//! is lost.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nearwire_wire::Parsed;
use nearwire_wire::nats::{Notice, parse_notice};
use rustix::event::{PollFd, PollFlags};
use serde_json::{Value, json};

use super::OWN_SUBJECTS;
use super::connection::{Role, Shared, State};
use crate::error::{Error, ErrorKind, Result};
use crate::transport::remote::servers::{Credentials, Host, Place};
use crate::transport::remote::socket::{Socket, lost};
use crate::transport::remote::tls::Trust;
use crate::wait::deadline::Deadline;
use crate::wait::poller::{poll, poll_one};

/// For one server to get through the handshake.
const ATTEMPT: Duration = Duration::from_secs(2);
/// The first and the longest pause between rounds of all servers.
const PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(500)];
/// A server that has been silent for this long is pinged, and is given as long again to answer.
const SILENCE: Duration = Duration::from_secs(5);
/// No server may be set up for more.
const LARGEST_MESSAGE: usize = 128 << 20;
const MOST_SERVERS: usize = 256;

pub struct Pump<R> {
    shared: Arc<Shared<R>>,
    /// Its hosts are those that were given and then those that the cluster named.
    place: Place,
    given: usize,
    /// The index of the server to try first.
    next: usize,
    trust: Option<Trust>,
}

pub struct Session {
    socket: Arc<Socket>,
    buffer: Vec<u8>,
    info: Option<Value>,
    pongs: u64,
    /// Until then anyone on the way can speak, and only the first INFO is heeded.
    is_set_up: bool,
}

fn is_lasting(error: &Error) -> bool {
    use ErrorKind::{Incompatible, InvalidAddress, PermissionDenied, Unsupported};
    matches!(error.kind(), Incompatible | InvalidAddress | PermissionDenied | Unsupported)
}

impl<R: Role> Pump<R> {
    pub fn new(shared: Arc<Shared<R>>, place: Place) -> Result<Self> {
        let trust = shared.address.options.tls.then(|| Trust::of(&shared.address)).transpose()?;
        Ok(Self { shared, given: place.hosts.len(), place, next: 0, trust })
    }

    pub fn first(&mut self) -> Result<Session> {
        let (mut deadline, mut pause) =
            (Deadline::In(self.shared.address.options.connect_timeout).started(), PAUSES[0]);
        loop {
            match self.round() {
                Ok(session) => return self.shared.lock().trouble.take().map_or(Ok(session), Err),
                Err(error) if is_lasting(&error) || error.kind() == ErrorKind::Exhausted => {
                    return Err(error);
                }
                Err(error) if deadline.passed() => return Err(self.shared.absence(Some(&error))),
                Err(error) => {
                    crate::wait::interrupt::pause(deadline.within(pause));
                    if crate::wait::interrupt::has_stopped() {
                        return Err(self.shared.absence(Some(&error)));
                    }
                }
            }
            pause = PAUSES[1].min(2 * pause);
        }
    }

    pub fn run(mut self, first: Session) {
        let mut session = Some(first);
        while let Some(mut current) = session {
            let failure = self.serve(&mut current).err();
            current.socket.shut_down();
            let mut state = self.shared.lock();
            state.lose_connection(failure);
            self.shared.announce(state);
            session = self.again();
        }
    }

    /// Tries until a server is found, or the handle has gone.
    fn again(&mut self) -> Option<Session> {
        let (since, mut pause, mut has_told) = (Instant::now(), PAUSES[0], false);
        loop {
            self.shared.nudge.take();
            if self.shared.lock().is_closed {
                return None;
            }
            let _ = poll_one(&self.shared.nudge, PollFlags::IN, Some(pause));
            let error = match self.round() {
                Ok(session) => return Some(session),
                Err(error) => error,
            };
            let mut state = self.shared.lock();
            let is_long = since.elapsed() >= self.shared.address.options.connect_timeout;
            if is_lasting(&error) {
                state.trouble = Some(error.clone());
            } else if is_long
                && state.role.minds_absence()
                && !std::mem::replace(&mut has_told, true)
            {
                let cause = self.shared.absence(Some(&error)).cause().to_owned();
                state.trouble = Some(
                    Error::new(ErrorKind::PeerLost, cause)
                        .remedy("receive again to go on waiting for one"),
                );
            }
            (state.last_failure, pause) = (Some(error), PAUSES[1].min(2 * pause));
            self.shared.announce(state);
        }
    }

    /// Tries each server once. A lasting failure counts before any other.
    fn round(&mut self) -> Result<Session> {
        let mut failure = Error::of(ErrorKind::NotFound);
        for _ in 0..self.place.hosts.len() {
            let index = self.next % self.place.hosts.len();
            self.next = index + 1;
            let mut note =
                |error: Error| failure = if is_lasting(&failure) { failure.clone() } else { error };
            for place in self.place.hosts[index].resolve().map_err(&mut note).unwrap_or_default() {
                if self.shared.lock().is_closed {
                    return Err(Error::of(ErrorKind::Closed));
                }
                match self.shake(index, place) {
                    Ok(session) => return Ok(session),
                    Err(error) => note(error),
                }
            }
        }
        Err(failure)
    }

    fn shake(&mut self, index: usize, place: SocketAddr) -> Result<Session> {
        let socket = Arc::new(Socket::dial(place).map_err(lost)?);
        let (mut session, mut deadline) = (
            Session { socket, buffer: Vec::new(), info: None, pongs: 0, is_set_up: false },
            Deadline::In(ATTEMPT).started(),
        );
        self.until(&mut session, &mut deadline, |session| session.info.is_some())?;
        let info = session.info.take().unwrap_or_default();
        session.buffer.clear();
        session.is_set_up = true;
        let says = |key| info[key] == true;
        if says("tls_required") && self.trust.is_none() {
            self.trust = Some(Trust::of(&self.shared.address)?);
        }
        if let Some(trust) = &self.trust {
            if !says("tls_required") && !says("tls_available") {
                let error =
                    Error::new(ErrorKind::PermissionDenied, "the server does not offer TLS");
                return Err(error.remedy("set it up there, or drop ?tls and ?ca"));
            }
            // The names of further servers came in plain text, so they prove nothing.
            let name = &self.place.hosts[if index < self.given { index } else { 0 }].name;
            session.socket.secure(trust.begin(name).map_err(lost)?);
        }
        if !says("headers") {
            let error = Error::new(ErrorKind::Incompatible, "the server has no message headers");
            return Err(error.remedy("use nats-server 2.2 or later"));
        }
        let mut connect = json!({
            "verbose": false,
            "pedantic": false,
            "tls_required": self.trust.is_some(),
            "name": "nearwire",
            "lang": "rust",
            "version": env!("CARGO_PKG_VERSION"),
            "protocol": 1,
            "headers": true,
            "no_responders": true,
        });
        match self.place.credentials.clone() {
            Some(Credentials::Token(token)) => connect["auth_token"] = token.into(),
            Some(Credentials::Password(user, password)) => {
                (connect["user"], connect["pass"]) = (user.into(), password.into())
            }
            None => {}
        }
        let lines = format!("CONNECT {connect}\r\n{}PING\r\n", self.shared.lock().subscriptions);
        session.socket.queue([lines.as_bytes(), &[], &[]], 0);
        self.until(&mut session, &mut deadline, |session| session.pongs > 0)?;

        let mut state = self.shared.lock();
        state.max_payload = info["max_payload"].as_u64().map_or(1 << 20, |most| most as usize);
        (state.socket, state.pings, state.pongs) =
            (Some(Arc::clone(&session.socket)), session.pongs, session.pongs);
        self.shared.announce(state);
        Ok(session)
    }

    fn until(
        &mut self,
        session: &mut Session,
        deadline: &mut Deadline,
        reached: fn(&Session) -> bool,
    ) -> Result<()> {
        while !reached(session) {
            if deadline.passed() {
                return Err(Error::new(
                    ErrorKind::TimedOut,
                    "the server did not finish its handshake",
                ));
            }
            // A server that refuses says why before it closes.
            let flushed = session.socket.flush();
            session.socket.wait(true, false, deadline.left());
            if !self.read(session)? {
                flushed.map_err(lost)?;
            }
        }
        Ok(())
    }

    /// Returns when the handle has gone, and fails when the connection has.
    fn serve(&mut self, session: &mut Session) -> Result<()> {
        let (mut due, mut has_pinged) = (Instant::now() + SILENCE, false);
        // The bytes that were ahead of the ping and not delivered, at the last look.
        let mut ahead = 0..0;
        loop {
            let mut state = self.shared.lock();
            let is_full = state.role.is_full();
            if state.is_closed {
                return Ok(());
            }
            let is_due = Instant::now() >= due;
            if is_due && has_pinged {
                // A server that still takes what was sent before the ping cannot have answered.
                let delivered = session.socket.delivered();
                if ahead.is_empty() || delivered <= ahead.start {
                    return Err(Error::new(ErrorKind::PeerLost, "the server stopped answering"));
                }
                (due, ahead.start) = (Instant::now() + SILENCE, delivered);
            } else if is_due {
                ahead = session.socket.delivered()..session.socket.taken();
                // While nothing is read, the server's pings are answered unseen.
                session
                    .socket
                    .queue([if is_full { b"PONG\r\n" } else { b"PING\r\n" }, &[], &[]], 0);
                state.pings += u64::from(!is_full);
                (due, has_pinged) = (Instant::now() + SILENCE, !is_full);
            }
            let mut flags = if is_full { PollFlags::empty() } else { PollFlags::IN };
            flags.set(PollFlags::OUT, session.socket.unsent() > 0);
            drop(state);
            let mut fds = [
                PollFd::new(&*session.socket, flags),
                PollFd::new(&self.shared.nudge, PollFlags::IN),
            ];
            poll(&mut fds, Some(due.saturating_duration_since(Instant::now())))?;
            let [happened, nudged] = fds.map(|fd| fd.revents());
            if !nudged.is_empty() {
                self.shared.nudge.take();
            }
            let has_come = !(happened - PollFlags::OUT).is_empty() && self.read(session)?;
            if happened.contains(PollFlags::OUT) {
                // What the server has said before closing matters more than a write that fails.
                session
                    .socket
                    .flush()
                    .or_else(|error| if has_come { Ok(false) } else { Err(lost(error)) })?;
                self.shared.announce(self.shared.lock());
            }
            if has_come {
                (due, has_pinged) = (Instant::now() + SILENCE, false);
            }
        }
    }

    /// False if nothing had come.
    fn read(&mut self, session: &mut Session) -> Result<bool> {
        session.buffer.reserve(64 << 10);
        if !session.socket.read(&mut session.buffer).map_err(lost)? {
            return Ok(false);
        }
        let (shared, buffer) = (Arc::clone(&self.shared), std::mem::take(&mut session.buffer));
        let (mut state, mut start, mut answers) = (shared.lock(), 0, Vec::new());
        let taken = loop {
            match parse_notice(&buffer[start..], LARGEST_MESSAGE) {
                Ok(Parsed::Whole(notice, len)) => {
                    start += len;
                    if let Err(error) = self.take(notice, session, &mut state, &mut answers) {
                        break Err(error);
                    }
                }
                Ok(_) => break Ok(true),
                Err(_) => {
                    break Err(Error::new(ErrorKind::Corrupt, "the server does not speak NATS"));
                }
            }
        };
        session.socket.queue([&answers, &[], &[]], 0);
        shared.announce(state);
        session.buffer = buffer;
        session.buffer.drain(..start);
        if session.buffer.is_empty() {
            session.buffer.shrink_to(4 << 20);
        }
        taken
    }

    fn take(
        &mut self,
        notice: Notice<'_>,
        session: &mut Session,
        state: &mut State<R>,
        answers: &mut Vec<u8>,
    ) -> Result<()> {
        match notice {
            Notice::Message { .. } | Notice::Ping | Notice::Pong if !session.is_set_up => {}
            Notice::Message { sid, message } => state.role.take(sid, message, answers),
            Notice::Ping => answers.extend_from_slice(b"PONG\r\n"),
            Notice::Pong => (session.pongs, state.pongs) = (session.pongs + 1, session.pongs + 1),
            Notice::Info(text) => {
                let info: Value = serde_json::from_slice(text).unwrap_or_default();
                let named = info["connect_urls"].as_array().into_iter().flatten();
                for host in named.filter_map(|url| Host::parse(url.as_str()?, None)) {
                    if !self.place.hosts.contains(&host) && self.place.hosts.len() < MOST_SERVERS {
                        self.place.hosts.push(host);
                    }
                }
                session.info = Some(info);
            }
            Notice::Error(text) => {
                let (said, lower) =
                    (text.escape_ascii(), String::from_utf8_lossy(text).to_lowercase());
                let refusal =
                    Error::new(ErrorKind::PermissionDenied, format!("the server says: {said}"));
                if lower.starts_with("authorization violation") {
                    return Err(refusal.remedy("write nats://TOKEN@… or nats://USER:PASSWORD@…"));
                }
                // After these the connection goes on.
                if !["permissions violation", "invalid subject", "maximum subscriptions"]
                    .iter()
                    .any(|it| lower.starts_with(it))
                {
                    return Err(Error::new(ErrorKind::PeerLost, refusal.cause().to_owned()));
                }
                if !lower.contains(&OWN_SUBJECTS.to_lowercase()) {
                    state.trouble = Some(refusal.remedy("have the server allow it"));
                }
            }
            Notice::Ok => {}
        }
        Ok(())
    }
}
