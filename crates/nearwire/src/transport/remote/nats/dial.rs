//! Finding a server, and the thread that finds another whenever one is lost.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nearwire_sys::signals;
use rustix::event::PollFlags;

use super::session::Session;
use super::shared::{Handler, Shared};
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::transport::remote::servers::{ServerList, is_permanent};
use crate::transport::remote::socket::Socket;
use crate::transport::remote::tls::Trust;
use crate::wait::absence::Absence;
use crate::wait::deadline::Deadline;
use crate::wait::interrupt;
use crate::wait::poller::poll_one;
use crate::wait::retry::Backoff;

/// The pauses between rounds of all servers.
const BACKOFF: Backoff = Backoff::between(Duration::from_millis(5), Duration::from_millis(500));

struct Dialer<H> {
    shared: Arc<Shared<H>>,
    /// What the address names. The shared state also has the hosts that the cluster has named.
    given: ServerList,
    /// The index of the host to try next.
    next_host: usize,
    trust: Option<Trust>,
}

/// Connects on the caller's thread, and then starts the connection's own.
pub fn start<H: Handler>(shared: Arc<Shared<H>>, given: ServerList) -> Result<()> {
    let trust = shared.address.options.tls.then(|| Trust::of(&shared.address)).transpose()?;
    let mut dialer = Dialer { shared, given, next_host: 0, trust };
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
            let error = match self.try_each_host() {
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
            let failure = session.run().err();
            session.socket.shut_down();
            self.shared.lose_connection(failure);
            next = self.reconnect();
        }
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
            let error = match self.try_each_host() {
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
    fn try_each_host(&mut self) -> Result<Session<H>> {
        let mut failure = Error::of(ErrorKind::NotFound);
        let mut note = |error| {
            if !is_permanent(&failure) {
                failure = error;
            }
        };
        let hosts = self.shared.lock().hosts.clone();
        for _ in 0..hosts.len() {
            let index = self.next_host % hosts.len();
            self.next_host = index + 1;
            for server in hosts[index].resolve().map_err(&mut note).unwrap_or_default() {
                if self.shared.lock().is_closed {
                    return Err(Error::of(ErrorKind::Closed));
                }
                match self.handshake(index, server) {
                    Ok(session) => return Ok(session),
                    Err(error) => note(error),
                }
            }
        }
        Err(failure)
    }

    /// Connects to `server`, which is an address of the host with this index.
    fn handshake(&mut self, index: usize, server: SocketAddr) -> Result<Session<H>> {
        let (mut session, info) = Session::start(Arc::clone(&self.shared), Socket::dial(server)?)?;
        if info.requires_tls() && self.trust.is_none() {
            self.trust = Some(Trust::of(&self.shared.address)?);
        }
        let connect_line =
            info.connect_line(self.given.credentials.clone(), self.trust.is_some())?;
        if let Some(trust) = &self.trust {
            // The cluster's names came in plain text, and so prove nothing. A server that only the
            // cluster named must have a certificate for the first name in the address.
            let host = self.given.hosts.get(index).unwrap_or(&self.given.hosts[0]);
            session.socket.start_tls(trust, &host.name)?;
        }
        session.log_in(&connect_line, &info)?;
        Ok(session)
    }
}
