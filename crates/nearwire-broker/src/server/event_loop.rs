//! The proactor's handler, which gives the engine its peers, their bytes and the time.

use std::sync::mpsc::Sender;
use std::task::Waker;
use std::time::{Duration, Instant};

use nearwire_net::{Stopper, Warning};
use nearwire_proactor::{Done, Handler, Interest, Io, Op, OpId};
use nearwire_sys::cpu_contention::Contention;

use super::listen::Listener;
use super::mailbox::{Letter, Mailbox};
use super::shm::{self, Check};
use super::socket;
use super::transport::Connection;
use crate::credentials::HashCheck;
use crate::engine::peer::{FIRST_ID, Protocol, State};
use crate::engine::state::Engine;
use crate::job::PeerId;

/// A peer's operations are tagged with its id, and a listener's with its index. These lie between.
const TICK: u64 = FIRST_ID - 1;
const STOP: u64 = FIRST_ID - 2;
const AGAIN: u64 = FIRST_ID - 3;
const MAIL: u64 = FIRST_ID - 4;
/// How long a peer on shared memory stays busy after a message.
const BUSY: Duration = Duration::from_micros(200);
/// A yield that takes this long gave the CPU to a program that keeps it.
const SLOW_YIELD: Duration = Duration::from_millis(2);

pub struct EventLoop {
    engine: Engine<Connection>,
    listeners: Vec<Listener>,
    stopper: Stopper,
    mailbox: Mailbox,
    /// To the thread that runs them.
    checks: Sender<HashCheck>,
    /// The timer that is set for the engine's next tick.
    timer: Option<(Instant, OpId)>,
    /// Peers on shared memory whose rings are checked in every turn.
    busy: Vec<PeerId>,
    contention: Contention,
    /// Wakes this handler, so that the proactor does not sleep while a peer is busy.
    again: Waker,
    scratch: Vec<u8>,
    in_batch: bool,
    warning: Warning,
}

impl Handler for EventLoop {
    fn start(&mut self, io: &Io) {
        self.stopper.register(io.waker(STOP));
        self.mailbox.register(io.waker(MAIL));
        self.again = io.waker(AGAIN);
        for index in 0..self.listeners.len() {
            match &mut self.listeners[index] {
                Listener::Socket { acceptor, .. } => acceptor.start(io),
                _ => self.accept_shm(io, index),
            }
        }
    }

    fn complete(&mut self, io: &Io, tag: u64, done: Done) {
        if !std::mem::replace(&mut self.in_batch, true) {
            self.engine.now = Instant::now();
        }
        match tag {
            FIRST_ID.. => self.serve(io, tag, done),
            TICK if !done.is_cancelled() => {
                self.timer.take_if(|(at, _)| *at <= self.engine.now);
                self.engine.tick();
            }
            STOP => self.stop(io),
            MAIL => self.read_mail(),
            TICK | AGAIN => {}
            index => self.accept(io, index as usize, done),
        }
    }

    fn flush(&mut self, io: &Io) {
        self.in_batch = false;
        self.flush_peers(io);
        if !self.busy.is_empty() {
            self.check_busy(io);
            self.flush_peers(io);
        }
        if !self.busy.is_empty() {
            self.again.wake_by_ref();
        }
        if let Some(check) = self.engine.next_check() {
            let _ = self.checks.send(check);
        }
        if self.engine.is_drained() {
            io.handle().stop();
        }
        if let Some(next) = self.engine.next_tick()
            && self.timer.is_none_or(|(at, _)| next < at)
        {
            let old = self.timer.replace((next, io.submit(TICK, Op::sleep_until(next))));
            old.inspect(|&(_, op)| io.cancel(op));
        }
    }
}

impl EventLoop {
    pub fn new(
        engine: Engine<Connection>,
        listeners: Vec<Listener>,
        stopper: Stopper,
        mailbox: Mailbox,
        checks: Sender<HashCheck>,
    ) -> Self {
        Self {
            engine,
            listeners,
            stopper,
            mailbox,
            checks,
            timer: None,
            busy: Vec::new(),
            contention: Contention::new(SLOW_YIELD),
            again: Waker::noop().clone(),
            scratch: Vec::new(),
            in_batch: false,
            warning: Warning::default(),
        }
    }

    fn read_mail(&mut self) {
        while let Some(letter) = self.mailbox.take() {
            match letter {
                Letter::Checked(check, has_passed) => self.engine.finish_check(&check, has_passed),
                // A file that is empty or half written must not open the broker to all.
                Letter::Reload { credentials: None, done, .. }
                    if self.engine.wants_credentials() =>
                {
                    let reason = "they have no [auth], and turning that off needs a restart";
                    let _ = done.send(Err(std::io::Error::other(reason)));
                }
                Letter::Reload { limits, credentials, tls, done } => {
                    for listener in &mut self.listeners {
                        if let (Listener::Socket { tls: Some(old), .. }, Some(new)) =
                            (listener, &tls)
                        {
                            *old = new.clone();
                        }
                    }
                    self.engine.reload(limits, credentials);
                    let _ = done.send(Ok(()));
                }
            }
        }
    }

    fn serve(&mut self, io: &Io, id: PeerId, done: Done) {
        match (self.engine.peer(id).map(|peer| &mut peer.transport), done) {
            (None, _) => {}
            (Some(Connection::Shm(shm)), done) => {
                match done {
                    Done::Ready(_) => shm.polling = None,
                    _ => shm.retrying = None,
                }
                self.engine.mark_dirty(id);
            }
            (Some(Connection::Socket(_)), done) => {
                match socket::complete(&mut self.engine, id, done, &mut self.scratch) {
                    Some(()) => self.engine.mark_dirty(id),
                    None => self.remove(io, id),
                }
            }
        }
    }

    fn flush_peers(&mut self, io: &Io) {
        while let Some(id) = self.engine.next_dirty() {
            let now = self.engine.now;
            let Some(peer) = self.engine.peer(id) else { continue };
            let goes_on = match &mut peer.transport {
                _ if peer.state == State::Aborted => None,
                Connection::Socket(_) => socket::flush(&mut self.engine, id, io),
                Connection::Shm(shm) => {
                    if shm.busy_at.replace(now).is_none() {
                        self.busy.push(id);
                    }
                    shm::flush(&mut self.engine, id, io)
                }
            };
            if goes_on.is_none() {
                self.remove(io, id);
            }
        }
    }

    /// One step of a spin on the busy peers' rings. The proactor's turns are the loop around it, so
    /// that sockets are served between the steps.
    fn check_busy(&mut self, io: &Io) {
        let now = self.engine.now;
        let budget = if self.contention.allows_spin(now) { BUSY } else { Duration::ZERO };
        let quiet_since = now.checked_sub(budget).unwrap_or(now);
        let mut busy = std::mem::take(&mut self.busy);
        let mut found_any = false;
        busy.retain(|&id| match shm::check(&mut self.engine, id, io, quiet_since) {
            Some(Check::Messages) => {
                found_any = true;
                true
            }
            Some(Check::Nothing) => true,
            Some(Check::Quiet) => false,
            None => {
                self.remove(io, id);
                false
            }
        });
        if !found_any && !busy.is_empty() {
            // The peer may be waiting for this very CPU.
            std::thread::yield_now();
            self.contention.record(now, now.elapsed());
        }
        self.busy = busy;
    }

    fn remove(&mut self, io: &Io, id: PeerId) {
        if let Some(transport) = self.engine.remove(id) {
            transport.close(io);
        }
    }

    fn accept(&mut self, io: &Io, index: usize, done: Done) {
        let Listener::Socket { acceptor, protocol, tls, access, .. } = &mut self.listeners[index]
        else {
            return self.accept_shm(io, index);
        };
        let Some(fd) = acceptor.complete(io, done) else { return };
        if access.is_some_and(|access| !access.admits_peer(&fd)) {
            return;
        }
        if acceptor.has_early_connections() {
            // This fails on a Unix socket, which has no need of it.
            let _ = nearwire_sys::tcp::drop_unresponsive_peer(&fd);
        }
        let id = self.engine.add(Connection::socket(fd), *protocol, tls.is_some());
        if let Some(tls) = tls
            && let Some(socket) = socket::find(&mut self.engine, id)
        {
            // NATS sends its INFO in plain text, before TLS begins.
            socket.stream.flush(io, id, false);
            if socket.stream.secure(tls).is_err() {
                self.remove(io, id);
            }
        }
    }

    fn accept_shm(&mut self, io: &Io, index: usize) {
        let Listener::Shm { listener, ready, op } = &mut self.listeners[index] else { return };
        let accepted = listener.try_accept().map_err(Into::into);
        let next = match accepted.and_then(|ends| ends.map(Connection::shm).transpose()) {
            Ok(transport) => {
                if let Some(transport) = transport {
                    self.engine.add(transport, Protocol::Frames, false);
                }
                Op::poll(ready, Interest::Readable)
            }
            Err(error) => {
                self.warning.print(format_args!("cannot take a peer on shared memory: {error}"));
                Op::sleep(Duration::from_millis(20))
            }
        };
        *op = Some(io.submit(index as u64, next));
    }

    fn stop(&mut self, io: &Io) {
        for listener in &mut self.listeners {
            match listener {
                // The metrics listener stays open, so that health checks see that it is stopping.
                Listener::Socket { protocol: Protocol::Metrics, .. } | Listener::Closed => {}
                Listener::Socket { acceptor, file, .. } => {
                    acceptor.close(io);
                    *file = None;
                }
                Listener::Shm { op, .. } => {
                    op.inspect(|&op| io.cancel(op));
                    *listener = Listener::Closed;
                }
            }
        }
        let is_first = self.stopper.count() == 1;
        self.engine.drain(if is_first { self.engine.limits.stop_timeout } else { Duration::ZERO });
    }
}
