//! One thread's listeners and connections.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nearwire_net::{Acceptor, Stopper, Stream, Warning};
use nearwire_proactor::{Done, Fd, Handler, Io, Op};
use slab::Slab;

use super::batching::Batching;
use super::connection::{Close, Connection};
use super::update::{Role, Update, Updates};
use crate::access_log::Writer;
use crate::quota::{Quota, Share};
use crate::site::opener::Opener;
use crate::site::responder::Site;
use crate::site::routes::Client;

/// A connection's tag is `serial * SERIAL + key`. Smaller tags are the worker's own.
const SERIAL: u64 = 1 << 32;
const TICK: u64 = SERIAL - 1;
const STOP: u64 = SERIAL - 2;
const UPDATE: u64 = SERIAL - 3;

/// What all threads share.
pub struct Shared {
    pub log: Arc<Writer>,
    pub stopper: Stopper,
    /// The connections that are served.
    pub served: Arc<Quota>,
    /// Further ones, whose request is read and answered with 503. Beyond these, a connection gets
    /// the acceptor's refusal and is closed at once.
    pub refused: Arc<Quota>,
}

struct Listener {
    acceptor: Acceptor,
    role: Role,
}

struct Slot {
    connection: Connection,
    /// Whether it is in `dirty`.
    is_dirty: bool,
    /// The last period in which [`Batching`] counted it.
    period: u32,
    _quota: Share,
}

pub struct Worker {
    shared: Arc<Shared>,
    site: Site,
    updates: Arc<Updates>,
    /// By tag.
    listeners: BTreeMap<u64, Listener>,
    connections: Slab<Slot>,
    /// The keys of the connections that need a flush.
    dirty: Vec<usize>,
    batching: Batching,
    serial: u32,
    scratch: Vec<u8>,
    in_batch: bool,
    is_ticking: bool,
    tick_is_due: bool,
    stop_is_due: bool,
    /// After a stop, when the remaining connections are cut short.
    stop_by: Option<Instant>,
    warning: Warning,
}

impl Handler for Worker {
    fn start(&mut self, io: &Io) {
        self.shared.stopper.register(io.waker(STOP));
        self.site.io = Some(io.clone());
        self.updates.waker.get_or_init(|| io.waker(UPDATE));
        self.updates.take().into_iter().for_each(|update| self.apply(io, update));
    }

    fn complete(&mut self, io: &Io, tag: u64, done: Done) {
        if !std::mem::replace(&mut self.in_batch, true) {
            self.site.clock.begin_batch();
        }
        match tag {
            SERIAL.. => {
                let key = (tag % SERIAL) as usize;
                // The operations of a closed connection end after its key may have been reused.
                if let Some(slot) = self.connections.get_mut(key)
                    && slot.connection.tag == tag
                {
                    self.batching.note(&mut slot.period);
                    let result = slot.connection.complete(done, &mut self.site, &mut self.scratch);
                    self.close_or_mark(io, key, result);
                }
            }
            TICK => (self.is_ticking, self.tick_is_due) = (false, true),
            STOP => self.stop_is_due = true,
            UPDATE => self.updates.take().into_iter().for_each(|update| self.apply(io, update)),
            _ => {
                let listener = self.listeners.get_mut(&tag);
                if let Some(socket) = listener.and_then(|it| it.acceptor.complete(io, done)) {
                    self.admit(io, socket, tag);
                }
                self.listeners.retain(|_, listener| !listener.acceptor.is_closed());
            }
        }
    }

    fn flush(&mut self, io: &Io) {
        self.in_batch = false;
        self.site.cache.accept_offers();
        self.flush_dirty(io);
        // These look at each connection's state, which is known only after its flush.
        if std::mem::take(&mut self.stop_is_due) {
            self.stop(io);
        }
        if std::mem::take(&mut self.tick_is_due) {
            self.tick(io);
        }
        self.flush_dirty(io);
        self.batching.tune(io, self.site.clock.instant);
        if !self.site.lines.is_empty() {
            self.shared.log.append(&self.site.lines);
            self.site.lines.clear();
        }
        if self.connections.is_empty() && self.listeners.is_empty() {
            io.handle().stop();
        }
        let is_idle = self.connections.is_empty() && self.site.cache.is_empty();
        if !self.is_ticking && !is_idle {
            let limits = &self.site.config.limits;
            let shortest = limits.header_timeout.min(limits.idle_timeout).min(limits.send_timeout);
            io.submit(TICK, Op::sleep(Duration::from_millis(500).min(shortest / 4)));
            self.is_ticking = true;
        }
    }
}

impl Worker {
    pub fn new(shared: Arc<Shared>, opener: Arc<Opener>, updates: Arc<Updates>) -> Self {
        Self {
            shared,
            site: Site::new(opener),
            updates,
            listeners: BTreeMap::new(),
            connections: Slab::new(),
            dirty: Vec::new(),
            batching: Batching::new(),
            serial: 0,
            scratch: Vec::new(),
            in_batch: false,
            is_ticking: false,
            tick_is_due: false,
            stop_is_due: false,
            stop_by: None,
            warning: Warning::default(),
        }
    }

    fn apply(&mut self, io: &Io, update: Update) {
        if self.stop_by.is_some() {
            return;
        }
        self.site.reload(update.opener);
        self.connections.iter_mut().for_each(|(_, slot)| slot.connection.identify(&self.site));
        for (tag, mut acceptor) in update.acceptors {
            acceptor.start(io);
            self.listeners.insert(tag, Listener { acceptor, role: Role::default() });
        }
        for (tag, listener) in &mut self.listeners {
            match update.roles.iter().find(|(open, _)| open == tag) {
                Some((_, role)) => listener.role = role.clone(),
                None => listener.acceptor.close(io),
            }
        }
    }

    fn admit(&mut self, io: &Io, socket: Fd, listener: u64) {
        let Listener { acceptor, role: Role { tls, redirect } } = &self.listeners[&listener];
        let served = self.shared.served.take(1);
        let refused = served.is_none();
        if refused {
            let limit = self.shared.served.limit();
            self.warning.print(format_args!(
                "at the limit of {limit} connections, so more get 503; \
                 raise limits.connections or ulimit -n"
            ));
        }
        let Some(quota) = served.or_else(|| self.shared.refused.take(1)) else {
            return acceptor.refuse(socket);
        };
        let client = Client { address: None, redirect: *redirect, refused };
        let mut stream = Stream::new(socket);
        let secured = tls.as_ref().map_or(Ok(()), |tls| stream.secure(tls));
        self.serial = self.serial.checked_add(1).unwrap_or(1);
        let key = self.connections.vacant_key();
        let tag = u64::from(self.serial) * SERIAL + key as u64;
        let mut connection = Connection::new(tag, stream, client, &self.site);
        connection.identify(&self.site);
        let result = match secured {
            Ok(()) if self.stop_by.is_some() || client.refused => connection.stop(&mut self.site),
            secured => secured.map_err(Close::from),
        };
        self.connections.insert(Slot { connection, is_dirty: false, period: 0, _quota: quota });
        self.close_or_mark(io, key, result);
    }

    fn flush_dirty(&mut self, io: &Io) {
        let mut dirty = std::mem::take(&mut self.dirty);
        for key in dirty.drain(..) {
            let Some(Slot { connection, is_dirty, .. }) = self.connections.get_mut(key) else {
                continue;
            };
            *is_dirty = false;
            if connection.flush(io, self.site.clock.instant).is_err() {
                self.close(io, key);
            }
        }
        self.dirty = dirty;
    }

    /// After a connection has run, closes it or marks it for a flush.
    fn close_or_mark(&mut self, io: &Io, key: usize, result: Result<(), Close>) {
        if result.is_err() {
            self.close(io, key);
        } else if !std::mem::replace(&mut self.connections[key].is_dirty, true) {
            self.dirty.push(key);
        }
    }

    fn close(&mut self, io: &Io, key: usize) {
        let Slot { connection, period, .. } = self.connections.remove(key);
        self.batching.forget(period);
        connection.close(io, &mut self.site);
    }

    fn keys(&self, chosen: impl Fn(&Connection) -> bool) -> Vec<usize> {
        self.connections
            .iter()
            .filter(|(_, slot)| chosen(&slot.connection))
            .map(|(key, _)| key)
            .collect()
    }

    /// Applies the timeouts.
    fn tick(&mut self, io: &Io) {
        let now = self.site.clock.instant;
        self.site.cache.expire(now);
        if self.stop_by.is_some_and(|deadline| deadline <= now) {
            let count = self.connections.len();
            if count > 0 {
                Warning::default()
                    .print(format_args!("connections cut short by limits.stop_timeout: {count}"));
            }
            return self.keys(|_| true).into_iter().for_each(|key| self.close(io, key));
        }
        self.connections.iter_mut().for_each(|(_, slot)| slot.connection.watch_delivery(now));
        for key in self.keys(|it| it.is_timed_out(&self.site)) {
            let result = self.connections[key].connection.time_out(&mut self.site);
            self.close_or_mark(io, key, result);
        }
    }

    /// Stops accepting, and gives responses `stop_timeout` to finish, or no time at a second stop.
    fn stop(&mut self, io: &Io) {
        let is_first = self.shared.stopper.count() == 1;
        let wait = if is_first { self.site.config.limits.stop_timeout } else { Duration::ZERO };
        self.stop_by = Some(self.site.clock.instant + wait);
        self.listeners.values_mut().for_each(|listener| listener.acceptor.close(io));
        for key in self.keys(|_| true) {
            let result = self.connections[key].connection.stop(&mut self.site);
            self.close_or_mark(io, key, result);
        }
    }
}
