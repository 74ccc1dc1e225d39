//! The epoll back end: it tries each operation, and tries again when the descriptor is ready.
//!
//! A descriptor is registered once, edge-triggered, and never removed: its close does that. If a
//! duplicate keeps the registration alive, its events only cause attempts that find nothing.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;

use crate::backend::nonblocking::try_now;
use crate::backend::table::{Stage, Table};
use crate::op::completion::{Outcome, Value};
use crate::op::fd::{Fd, Kind};
use crate::op::pool::Pool;
use crate::op::submission::{Interest, Work};

/// An operation that repeats lets the others have their turn after this many completions.
const BURST: usize = 16;
/// A short read from TCP usually shows that the socket is empty. After one of these events it does
/// not, because an error, urgent data or the end of the stream may be waiting.
const EXCEPTIONAL: EventFlags =
    EventFlags::RDHUP.union(EventFlags::HUP).union(EventFlags::ERR).union(EventFlags::PRI);

pub struct Epoll {
    fd: OwnedFd,
    pool: Rc<Pool>,
    /// By descriptor number.
    watches: Vec<Watch>,
    events: Vec<Event>,
    woken: Vec<usize>,
}

/// What is known of one registered descriptor.
#[derive(Default)]
struct Watch {
    /// The [`Fd::id`] that is registered. If it differs, the number has been closed and used again.
    id: u64,
    /// The slots of the operations that wait for it.
    parked: Vec<(usize, Interest)>,
    /// The socket was found empty, so more input is sure to raise an event.
    drained: bool,
    /// Whether it has had one of the [`EXCEPTIONAL`] events.
    exceptional: bool,
}

impl Epoll {
    pub fn new(pool: Rc<Pool>) -> io::Result<Self> {
        let fd = epoll::create(CreateFlags::CLOEXEC)?;
        let events = Vec::with_capacity(256);
        Ok(Self { fd, pool, watches: Vec::new(), events, woken: Vec::new() })
    }

    pub fn cancel(&mut self, table: &mut Table, key: usize) {
        if let Some(watch) = table.slots[key].work.awaits().and_then(|(fd, _)| self.watch(fd)) {
            watch.parked.retain(|&(parked, _)| parked != key);
        }
        table.complete(key, Err(Errno::CANCELED));
    }

    pub fn start(&mut self, table: &mut Table) {
        for _ in 0..table.queued.len() {
            let Some(key) = table.queued.pop_front() else { break };
            match table.slots[key].cancelled {
                true => _ = table.complete(key, Err(Errno::CANCELED)),
                false => self.advance(table, key),
            }
        }
    }

    pub fn collect(&mut self, table: &mut Table, timeout: Duration) -> io::Result<()> {
        let mut events = std::mem::take(&mut self.events);
        let timeout = Timespec::try_from(timeout).ok();
        let waited = epoll::wait(&self.fd, spare_capacity(&mut events), timeout.as_ref());
        let mut woken = std::mem::take(&mut self.woken);
        for Event { flags, data, .. } in events.drain(..) {
            let Some(watch) = self.watches.get_mut(data.u64() as usize) else { continue };
            let readable = flags.intersects(EventFlags::IN | EXCEPTIONAL);
            let writable = flags.intersects(EventFlags::OUT | EventFlags::HUP | EventFlags::ERR);
            watch.drained &= !readable;
            watch.exceptional |= flags.intersects(EXCEPTIONAL);
            let ready = watch.parked.extract_if(.., |(_, interest)| match interest {
                Interest::Readable => readable,
                Interest::Writable => writable,
            });
            woken.extend(ready.map(|(key, _)| key));
        }
        woken.drain(..).for_each(|key| self.advance(table, key));
        (self.events, self.woken) = (events, woken);
        match waited {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn watch(&mut self, fd: &Fd) -> Option<&mut Watch> {
        self.watches.get_mut(fd.as_raw_fd() as usize).filter(|watch| watch.id == fd.id())
    }

    /// Runs an operation until it ends, has to wait, or has had its [`BURST`].
    fn advance(&mut self, table: &mut Table, key: usize) {
        for _ in 0..BURST {
            let Some(outcome) = self.try_or_skip(&mut table.slots[key].work) else {
                table.slots[key].stage = Stage::Parked;
                if let Err(errno) = self.park(&table.slots[key].work, key) {
                    table.complete(key, Err(errno));
                }
                return;
            };
            if !table.complete(key, outcome) {
                return;
            }
        }
        table.queue(key);
    }

    /// Tries an operation, but saves the system call of a read from TCP that would find nothing.
    fn try_or_skip(&mut self, work: &mut Work) -> Option<Outcome> {
        let (fd, wanted) = match &*work {
            Work::Receive { fd, .. } if fd.kind() == Kind::Tcp => (fd, self.pool.size),
            Work::Read { fd, len, .. } if fd.kind() == Kind::Tcp => (fd, *len),
            _ => return try_now(work, &self.pool),
        };
        let watch = self.watches.get_mut(fd.as_raw_fd() as usize);
        let Some(watch) = watch.filter(|watch| watch.id == fd.id()) else {
            return try_now(work, &self.pool);
        };
        if watch.drained {
            return None;
        }
        let outcome = try_now(work, &self.pool);
        watch.drained = match &outcome {
            None => true,
            Some(Ok(Value::Chunk(chunk))) => {
                !watch.exceptional && (1..wanted).contains(&chunk.len())
            }
            Some(Ok(Value::Count(count))) => !watch.exceptional && (1..wanted).contains(count),
            Some(_) => false,
        };
        outcome
    }

    /// Has an operation wait for its descriptor, and registers that if it is new.
    fn park(&mut self, work: &Work, key: usize) -> Result<(), Errno> {
        let (fd, interest) = work.awaits().ok_or(Errno::AGAIN)?;
        let number = fd.as_raw_fd() as usize;
        if self.watches.len() <= number {
            self.watches.resize_with(number + 1, Watch::default);
        }
        let watch = &mut self.watches[number];
        if watch.id != fd.id() {
            let flags = EventFlags::IN | EventFlags::OUT | EXCEPTIONAL | EventFlags::ET;
            let data = EventData::new_u64(number as u64);
            match epoll::add(&self.fd, fd, data, flags) {
                Err(Errno::EXIST) => epoll::modify(&self.fd, fd, data, flags)?,
                added => added?,
            }
            watch.id = fd.id();
            watch.drained = false;
            watch.exceptional = false;
        }
        watch.parked.push((key, interest));
        Ok(())
    }
}
