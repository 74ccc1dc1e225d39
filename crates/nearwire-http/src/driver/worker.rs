//! One thread's listeners and connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use nearwire_net::{Door, Link, Notice, Stopper, Tls};
use nearwire_proactor::{Done, Fd, Handler, Io, Op};
use slab::Slab;

use super::connection::{Connection, Over};
use super::crowd::Crowd;
use crate::log::Writer;
use crate::site::{Client, Site};

/// A tag is a connection's serial number above its key. Those below are the worker's own.
const SERIAL: u64 = 1 << 32;
const TICK: u64 = SERIAL - 1;
const STOP: u64 = SERIAL - 2;

pub const REFUSAL: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

/// What all threads share.
pub struct Common {
    pub log: Option<Arc<Writer>>,
    pub stopper: Stopper,
    /// How many connections are served, and how many more are given a polite 503.
    pub limits: [usize; 2],
    pub counts: [AtomicUsize; 2],
}

/// A listener, whose tag is its index.
pub struct Entrance {
    pub door: Door,
    pub tls: Option<Tls>,
    pub redirect: Option<u16>,
}

struct Seat {
    connection: Connection,
    /// Whether it is in `touched`.
    is_touched: bool,
    /// For the crowd.
    period: u32,
}

pub struct Worker {
    common: Arc<Common>,
    site: Site,
    entrances: Vec<Entrance>,
    connections: Slab<Seat>,
    /// The keys of those that need a flush.
    touched: Vec<usize>,
    crowd: Crowd,
    serial: u32,
    scratch: Vec<u8>,
    in_batch: bool,
    is_ticking: bool,
    tick_is_due: bool,
    stop_is_due: bool,
    stop_by: Option<Instant>,
    notice: Notice,
}

impl Handler for Worker {
    fn start(&mut self, io: &Io) {
        self.common.stopper.register(io.waker(STOP));
        self.entrances.iter_mut().for_each(|entrance| entrance.door.open(io));
    }

    fn complete(&mut self, io: &Io, tag: u64, done: Done) {
        if !std::mem::replace(&mut self.in_batch, true) {
            self.site.clock.begin_batch();
        }
        match tag {
            SERIAL.. => {
                let key = (tag % SERIAL) as usize;
                // The operations of a closed connection end after its key may have been reused.
                if let Some(seat) =
                    self.connections.get_mut(key).filter(|seat| seat.connection.tag == tag)
                {
                    self.crowd.note(&mut seat.period);
                    let result = seat.connection.complete(done, &mut self.site, &mut self.scratch);
                    self.settle(io, key, result);
                }
            }
            TICK => (self.is_ticking, self.tick_is_due) = (false, true),
            STOP => self.stop_is_due = true,
            index => {
                if let Some(socket) = self.entrances[index as usize].door.complete(io, done) {
                    self.admit(io, socket, index as usize);
                }
            }
        }
    }

    fn flush(&mut self, io: &Io) {
        self.in_batch = false;
        self.flush_touched(io);
        // These look at each connection's state, which is known only after its flush.
        if std::mem::take(&mut self.stop_is_due) {
            self.stop(io);
        }
        if std::mem::take(&mut self.tick_is_due) {
            self.tick(io);
        }
        self.flush_touched(io);
        self.crowd.tune(io, self.site.clock.instant);
        if let Some(log) = self.common.log.as_ref().filter(|_| !self.site.lines.is_empty()) {
            log.append(&self.site.lines);
            self.site.lines.clear();
        }
        if self.connections.is_empty() {
            self.site.files.close_descriptors();
            if self.entrances.iter().all(|entrance| entrance.door.is_closed()) {
                io.handle().stop();
            }
        }
        let is_idle = self.connections.is_empty() && self.site.files.is_empty();
        if !self.is_ticking && !is_idle {
            let limits = &self.site.config.limits;
            let shortest = limits.header_timeout.min(limits.idle_timeout).min(limits.send_timeout);
            io.submit(TICK, Op::sleep(Duration::from_millis(500).min(shortest / 4)));
            self.is_ticking = true;
        }
    }
}

impl Worker {
    pub fn new(common: Arc<Common>, site: Site, entrances: Vec<Entrance>) -> Self {
        Self {
            common,
            site,
            entrances,
            connections: Slab::new(),
            touched: Vec::new(),
            crowd: Crowd::new(),
            serial: 0,
            scratch: Vec::new(),
            in_batch: false,
            is_ticking: false,
            tick_is_due: false,
            stop_is_due: false,
            stop_by: None,
            notice: Notice::default(),
        }
    }

    fn admit(&mut self, io: &Io, socket: Fd, index: usize) {
        let (Entrance { door, tls, redirect }, common) = (&self.entrances[index], &self.common);
        let take = |&class: &usize| {
            let one_more = |count| (count < common.limits[class]).then_some(count + 1);
            common.counts[class]
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more)
                .is_ok()
        };
        let class = [0, 1].into_iter().find(take);
        if class != Some(0) {
            let limit = common.limits[0];
            self.notice.give(format_args!("at the limit of {limit} connections, so more get 503; raise limits.connections or ulimit -n"));
        }
        let Some(class) = class else { return door.refuse(socket) };
        let address = common.log.as_ref().and_then(|_| rustix::net::getpeername(&socket).ok()?);
        let address = address.and_then(|address| Some(SocketAddr::try_from(address).ok()?.ip()));
        let client = Client { address, redirect: *redirect, refused: class == 1 };
        let mut link = Link::new(socket);
        let secured = tls.as_ref().map_or(Ok(()), |tls| link.secure(tls));
        self.serial = self.serial.checked_add(1).unwrap_or(1);
        let key = self.connections.vacant_key();
        let mut connection =
            Connection::new(u64::from(self.serial) * SERIAL + key as u64, link, client, &self.site);
        let result = match secured {
            Ok(()) if self.stop_by.is_some() || client.refused => connection.stop(&mut self.site),
            secured => secured.map_err(Over::from),
        };
        self.connections.insert(Seat { connection, is_touched: false, period: 0 });
        self.settle(io, key, result);
    }

    fn flush_touched(&mut self, io: &Io) {
        let mut touched = std::mem::take(&mut self.touched);
        for key in touched.drain(..) {
            let Some(Seat { connection, is_touched, .. }) = self.connections.get_mut(key) else {
                continue;
            };
            *is_touched = false;
            if connection.flush(io, self.site.clock.instant).is_err() {
                self.close(io, key);
            }
        }
        self.touched = touched;
    }

    fn settle(&mut self, io: &Io, key: usize, result: Result<(), Over>) {
        if result.is_err() {
            self.close(io, key);
        } else if !std::mem::replace(&mut self.connections[key].is_touched, true) {
            self.touched.push(key);
        }
    }

    fn close(&mut self, io: &Io, key: usize) {
        let Seat { connection, period, .. } = self.connections.remove(key);
        self.crowd.forget(period);
        self.common.counts[usize::from(connection.client.refused)].fetch_sub(1, Ordering::Relaxed);
        connection.close(io, &mut self.site);
    }

    fn keys(&self, chosen: impl Fn(&Connection) -> bool) -> Vec<usize> {
        self.connections
            .iter()
            .filter(|(_, seat)| chosen(&seat.connection))
            .map(|(key, _)| key)
            .collect()
    }

    fn tick(&mut self, io: &Io) {
        let now = self.site.clock.instant;
        self.site.files.expire(now);
        if self.stop_by.is_some_and(|deadline| deadline <= now) {
            let count = self.connections.len();
            if count > 0 {
                Notice::default()
                    .give(format_args!("connections cut short by limits.stop_timeout: {count}"));
            }
            return self.keys(|_| true).into_iter().for_each(|key| self.close(io, key));
        }
        self.connections.iter_mut().for_each(|(_, seat)| seat.connection.watch_delivery(now));
        for key in self.keys(|it| it.is_late(&self.site)) {
            let result = self.connections[key].connection.time_out(&mut self.site);
            self.settle(io, key, result);
        }
    }

    /// A second stop does not wait.
    fn stop(&mut self, io: &Io) {
        let is_first = self.common.stopper.count() == 1;
        let wait = if is_first { self.site.config.limits.stop_timeout } else { Duration::ZERO };
        self.stop_by = Some(self.site.clock.instant + wait);
        self.entrances.iter_mut().for_each(|entrance| entrance.door.close(io));
        for key in self.keys(|_| true) {
            let result = self.connections[key].connection.stop(&mut self.site);
            self.settle(io, key, result);
        }
    }
}
