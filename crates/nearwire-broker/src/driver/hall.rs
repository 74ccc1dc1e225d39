//! The handler: it brings the hub its peers, their bytes and the time.

use std::task::Waker;
use std::time::{Duration, Instant};

use nearwire::embed::Access;
use nearwire_net::{Door, Link, Notice, Stopper, Tls};
use nearwire_proactor::{Done, Fd, Handler, Interest, Io, Op, OpId};

use super::Way;
use super::listen::SocketFile;
use super::memory::{self, Look, Memory};
use super::socket::{self, Socket};
use crate::hub::{FIRST_ID, Hub, Protocol, State};
use crate::router::PeerId;

/// The tags below a peer's. An entrance has its index.
const TICK: u64 = FIRST_ID - 1;
const STOP: u64 = FIRST_ID - 2;
const AGAIN: u64 = FIRST_ID - 3;
/// How long a peer on shared memory stays among the busy.
const BUSY: Duration = Duration::from_micros(200);
/// A yield that takes this long gave the CPU to a program that keeps it. Then nobody stays busy
/// for 50 times as long.
const CROWDED: Duration = Duration::from_millis(2);

pub enum Entrance {
    Sockets {
        door: Door,
        protocol: Protocol,
        tls: Option<Tls>,
        file: Option<SocketFile>,
        access: Option<Access>,
    },
    Memory {
        listener: Box<nearwire::Listener>,
        bell: Fd,
        op: Option<OpId>,
    },
    Closed,
}

pub struct Hall {
    hub: Hub<Way>,
    entrances: Vec<Entrance>,
    stopper: Stopper,
    stop_timeout: Duration,
    timer: Option<(Instant, OpId)>,
    /// Peers on shared memory that are looked at in every turn.
    busy: Vec<PeerId>,
    resting_until: Instant,
    again: Waker,
    scratch: Vec<u8>,
    in_batch: bool,
    notice: Notice,
}

impl Handler for Hall {
    fn start(&mut self, io: &Io) {
        self.stopper.register(io.waker(STOP));
        self.again = io.waker(AGAIN);
        for index in 0..self.entrances.len() {
            match &mut self.entrances[index] {
                Entrance::Sockets { door, .. } => door.open(io),
                _ => self.accept_memory(io, index),
            }
        }
    }

    fn complete(&mut self, io: &Io, tag: u64, done: Done) {
        if !std::mem::replace(&mut self.in_batch, true) {
            self.hub.now = Instant::now();
        }
        match tag {
            FIRST_ID.. => self.serve(io, tag, done),
            TICK if !done.is_cancelled() => {
                self.timer.take_if(|(at, _)| *at <= self.hub.now);
                self.hub.tick();
            }
            STOP => self.stop(io),
            TICK | AGAIN => {}
            index => self.accept(io, index as usize, done),
        }
    }

    fn flush(&mut self, io: &Io) {
        self.in_batch = false;
        self.flush_peers(io);
        if !self.busy.is_empty() {
            self.look_at_busy(io);
            self.flush_peers(io);
        }
        if !self.busy.is_empty() {
            self.again.wake_by_ref();
        }
        if self.hub.is_drained() {
            io.handle().stop();
        }
        if let Some(next) =
            self.hub.next_tick().filter(|&next| self.timer.is_none_or(|(at, _)| next < at))
        {
            let old = self.timer.replace((next, io.submit(TICK, Op::sleep_until(next))));
            old.inspect(|&(_, op)| io.cancel(op));
        }
    }
}

impl Hall {
    pub fn new(
        hub: Hub<Way>,
        entrances: Vec<Entrance>,
        stopper: Stopper,
        stop_timeout: Duration,
    ) -> Self {
        let (resting_until, again) = (hub.now, Waker::noop().clone());
        let (timer, busy, scratch, in_batch, notice) = Default::default();
        Self {
            hub,
            entrances,
            stopper,
            stop_timeout,
            timer,
            busy,
            resting_until,
            again,
            scratch,
            in_batch,
            notice,
        }
    }

    fn serve(&mut self, io: &Io, id: PeerId, done: Done) {
        match (self.hub.peer(id).map(|peer| &mut peer.port), done) {
            (None, _) => {}
            (Some(Way::Memory(memory)), done) => {
                *if let Done::Ready(_) = done {
                    &mut memory.polling
                } else {
                    &mut memory.retrying
                } = None;
                self.hub.touch(id);
            }
            (Some(Way::Socket(_)), done) => {
                match socket::complete(&mut self.hub, id, done, &mut self.scratch) {
                    Some(()) => self.hub.touch(id),
                    None => self.remove(io, id),
                }
            }
        }
    }

    fn flush_peers(&mut self, io: &Io) {
        while let Some(id) = self.hub.next_touched() {
            let now = self.hub.now;
            let Some(peer) = self.hub.peer(id) else { continue };
            let goes_on = match &mut peer.port {
                _ if peer.state == State::Over => None,
                Way::Socket(_) => socket::flush(&mut self.hub, id, io),
                Way::Memory(memory) => {
                    self.busy.extend(memory.busy_at.replace(now).is_none().then_some(id));
                    memory::flush(&mut self.hub, id, io)
                }
            };
            if goes_on.is_none() {
                self.remove(io, id);
            }
        }
    }

    fn look_at_busy(&mut self, io: &Io) {
        let now = self.hub.now;
        let quiet_since =
            now.checked_sub(BUSY).filter(|_| now >= self.resting_until).unwrap_or(now);
        let (mut busy, mut found_any) = (std::mem::take(&mut self.busy), false);
        busy.retain(|&id| match memory::look(&mut self.hub, id, io, quiet_since) {
            Some(Look::Messages) => {
                found_any = true;
                true
            }
            Some(Look::Nothing) => true,
            Some(Look::Quiet) => false,
            None => {
                self.remove(io, id);
                false
            }
        });
        if !found_any && !busy.is_empty() {
            // The peer may be waiting for this very CPU.
            std::thread::yield_now();
            let taken = now.elapsed();
            if taken >= CROWDED {
                self.resting_until = now + 50 * taken.min(10 * CROWDED);
            }
        }
        self.busy = busy;
    }

    fn remove(&mut self, io: &Io, id: PeerId) {
        match self.hub.remove(id) {
            Some(Way::Socket(socket)) => socket.abandon(io),
            Some(Way::Memory(memory)) => memory.abandon(io),
            None => {}
        }
    }

    fn accept(&mut self, io: &Io, index: usize, done: Done) {
        let Entrance::Sockets { door, protocol, tls, access, .. } = &mut self.entrances[index]
        else {
            return self.accept_memory(io, index);
        };
        let Some(fd) = door.complete(io, done) else { return };
        if access.is_some_and(|access| !access.admits_peer(&fd)) {
            return;
        }
        let id = self.hub.add(Way::Socket(Socket::new(Link::new(fd))), *protocol, tls.is_some());
        if let (Some(tls), Some(Way::Socket(socket))) =
            (tls, self.hub.peer(id).map(|peer| &mut peer.port))
        {
            // NATS greets in plain text.
            socket.link.flush(io, id, false);
            if socket.link.secure(tls).is_err() {
                self.remove(io, id);
            }
        }
    }

    fn accept_memory(&mut self, io: &Io, index: usize) {
        let Entrance::Memory { listener, bell, op } = &mut self.entrances[index] else { return };
        let next = match listener
            .try_accept()
            .map_err(Into::into)
            .and_then(|ends| ends.map(Memory::new).transpose())
        {
            Ok(memory) => {
                memory.map(|memory| {
                    self.hub.add(Way::Memory(memory.into()), Protocol::Frames, false)
                });
                Op::poll(bell, Interest::Readable)
            }
            Err(error) => {
                self.notice.give(format_args!("cannot take a peer on shared memory: {error}"));
                Op::sleep(Duration::from_millis(20))
            }
        };
        *op = Some(io.submit(index as u64, next));
    }

    fn stop(&mut self, io: &Io) {
        for entrance in &mut self.entrances {
            match entrance {
                // Health checks are to see that it is stopping.
                Entrance::Sockets { protocol: Protocol::Probe, .. } | Entrance::Closed => {}
                Entrance::Sockets { door, file, .. } => {
                    door.close(io);
                    *file = None;
                }
                Entrance::Memory { op, .. } => {
                    op.inspect(|&op| io.cancel(op));
                    *entrance = Entrance::Closed;
                }
            }
        }
        self.hub.drain(if self.stopper.count() == 1 { self.stop_timeout } else { Duration::ZERO });
    }
}
