//! Finding a server, and the thread that finds another whenever one is lost.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nearwire_sys::signals;
use rustix::event::PollFlags;

use super::handover;
use super::handshake::{Handshake, Joined};
use super::login::Login;
use super::session::Session;
use super::shared::{Handler, Shared, Stage, State};
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::transport::remote::servers::{Host, ServerList, is_permanent};
use crate::transport::remote::socket::Socket;
use crate::wait::absence::Absence;
use crate::wait::deadline::Deadline;
use crate::wait::interrupt;
use crate::wait::poller::poll_one;
use crate::wait::retry::Backoff;

/// The pauses between rounds of all servers.
const BACKOFF: Backoff = Backoff::between(Duration::from_millis(5), Duration::from_millis(500));

struct Dialer<H> {
    shared: Arc<Shared<H>>,
    /// The hosts that the address names. Those that the cluster has named are tried after them.
    given: Vec<Host>,
    /// The index of the host to try next.
    next_host: usize,
    login: Login,
}

/// Connects on the caller's thread, and then starts the connection's own.
pub fn start<H: Handler>(shared: Arc<Shared<H>>, given: ServerList) -> Result<()> {
    let login = Login::new(&shared.address, given.credentials)?;
    let mut dialer = Dialer { shared, given: given.hosts, next_host: 0, login };
    let session = dialer.connect()?;
    let thread = std::thread::Builder::new().name("nearwire-nats".into());
    // The thread inherits the mask, so that signals go to the program's own threads.
    signals::blocked(|| thread.spawn(move || dialer.run(session))).doing("start a thread")?;
    Ok(())
}

impl<H: Handler> Dialer<H> {
    /// Tries for `?connect_timeout`.
    fn connect(&mut self) -> Result<Session<H>> {
        let absence = Absence::begin(&self.shared.address.options);
        let mut backoff = BACKOFF;
        loop {
            let error = match self.try_to_begin() {
                // The server may have refused a subscription.
                Ok(session) => {
                    return self.shared.lock().pending_error.take().map_or(Ok(session), Err);
                }
                Err(error) if is_permanent(&error) || error.kind() == ErrorKind::Exhausted => {
                    return Err(error);
                }
                Err(error) => error,
            };
            let left = absence.time_left(&mut Deadline::Never);
            if !left.is_zero() {
                interrupt::pause(left.min(backoff.step()));
            }
            if left.is_zero() || interrupt::has_stopped() {
                return Err(self.shared.not_reached(Some(&error)));
            }
        }
    }

    /// The thread: it runs one session after another, until the end has gone.
    fn run(mut self, first: Session<H>) {
        let mut next = Some(first);
        while let Some(mut session) = next {
            // A handover must have settled before the next begins.
            let must_leave =
                |state: &State<H>| state.is_server_leaving && state.handover == Stage::Settled;
            let moved = match session.run_until(must_leave) {
                Ok(()) => handover::leave(session, || self.find_another()),
                Err(failure) => {
                    self.shared.lose_connection(failure);
                    None
                }
            };
            next = moved.or_else(|| self.reconnect());
        }
    }

    fn try_to_begin(&mut self) -> Result<Session<H>> {
        let joined = self.try_each_host()?;
        Session::begin(&self.shared, joined)
    }

    /// Tries for as long as the end has a connection, which is to a server that is shutting down.
    fn find_another(&mut self) -> Option<Joined> {
        let mut backoff = BACKOFF;
        while self.shared.lock().socket.is_some() {
            if let Ok(joined) = self.try_each_host() {
                return Some(joined);
            }
            std::thread::sleep(backoff.step());
        }
        None
    }

    /// Tries until a server is found, or the end has gone.
    fn reconnect(&mut self) -> Option<Session<H>> {
        let mut backoff = BACKOFF;
        let mut must_report = H::REPORTS_ABSENCE;
        loop {
            self.shared.wake_thread.take();
            if self.shared.lock().is_closed {
                return None;
            }
            let _ = poll_one(&self.shared.wake_thread, PollFlags::IN, Some(backoff.step()));
            let error = match self.try_to_begin() {
                Ok(session) => return Some(session),
                Err(error) => error,
            };
            let mut state = self.shared.lock();
            if is_permanent(&error) {
                state.pending_error = Some(error.clone());
            } else if must_report && state.absence.is_some_and(|absence| absence.is_too_long()) {
                must_report = false;
                let cause = self.shared.not_reached(Some(&error)).cause().to_owned();
                let remedy = "receive again to go on waiting for one";
                state.pending_error = Some(Error::new(ErrorKind::PeerLost, cause).remedy(remedy));
            }
            state.last_failure = Some(error);
            self.shared.notify(state);
        }
    }

    /// Tries each host once. If all fail, it gives the first permanent failure, or else the last.
    fn try_each_host(&mut self) -> Result<Joined> {
        let mut failure = Error::of(ErrorKind::NotFound);
        let mut note = |error| {
            if !is_permanent(&failure) {
                failure = error;
            }
        };
        let mut hosts = self.given.clone();
        hosts.extend(
            self.shared.lock().announced.iter().filter(|it| !self.given.contains(it)).cloned(),
        );
        for _ in 0..hosts.len() {
            let index = self.next_host % hosts.len();
            self.next_host = index + 1;
            for server in hosts[index].resolve().map_err(&mut note).unwrap_or_default() {
                if self.shared.lock().is_closed {
                    return Err(Error::of(ErrorKind::Closed));
                }
                match self.join(index, server) {
                    Ok(joined) => return Ok(joined),
                    Err(error) => note(error),
                }
            }
        }
        Err(failure)
    }

    /// Connects to `server`, which is an address of the host with this index.
    fn join(&mut self, index: usize, server: SocketAddr) -> Result<Joined> {
        let Self { shared, given, login, .. } = self;
        let address = &shared.address;
        // The cluster's names came in plain text, and so prove nothing. A server that only the
        // cluster named must have a certificate for the first name in the address.
        let name = &given.get(index).unwrap_or(&given[0]).name;
        let start_tls = |login: &Login, socket: &Socket| {
            login.trust.as_ref().map_or(Ok(()), |trust| socket.start_tls(trust, name))
        };
        let mut handshake = Handshake::new(Socket::dial(server)?);
        if address.options.tls_first {
            login.refresh(address);
            start_tls(login, &handshake.socket)?;
        }
        let info = handshake.await_info()?;
        if !address.options.tls_first {
            login.refresh(address);
            login.agree_on_tls(address, &info)?;
            start_tls(login, &handshake.socket)?;
        }
        let connect_line = login.connect_line(&info)?;

        let mut state = shared.lock();
        let is_handover = state.socket.is_some();
        if is_handover {
            if info.is_leaving() || info.server_id() == state.server_id.as_deref() {
                return Err(Error::new(ErrorKind::NotFound, "the server is shutting down"));
            }
            state.reach(Stage::Joining);
        }
        let subscriptions = state.subscriptions.clone();
        drop(state);
        let joined = handshake.log_in(info, &connect_line, &subscriptions);
        if is_handover && joined.is_err() {
            let mut state = shared.lock();
            state.reach(Stage::Settled);
            shared.notify(state);
        }
        joined
    }
}
