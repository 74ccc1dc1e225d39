//! A receiver of kernel objects: one, or all the connections to a name, served in turn.

mod listening;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nearwire_sys::clock::Tick;
use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use slab::Slab;

use self::listening::{LISTENER, Listening};
use super::listener::{self, SocketListener};
use super::name::NAME_CHECK;
use super::socket::io::Socket;
use crate::address::options::{Options, Wait};
use crate::error::{Error, ErrorKind, Result};
use crate::message::slots::Slots;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::reader::Reader;
use crate::transport::{Event, Incoming, Rx};
use crate::wait::deadline::Deadline;
use crate::wait::interrupt;
use crate::wait::poller::poll;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// The least time between two looks whether a name's file is still there.
const NAME_CHECK_GAP: Duration = Duration::from_millis(50);
/// While a name's only sender is busy, its socket is read without the poller, which saves a system
/// call. Such a read blocks for this long, rounded up to a timer tick, before new senders get a look.
const BUSY_READ: Duration = Duration::from_millis(1);
/// Reads that a call may still make when its time is up, to finish a message that is already here.
const OVERTIME: usize = 1024;
/// How many deleted FIFOs or datagram sockets go on serving their senders.
const MOST_DELETED: usize = 16;

#[derive(Default)]
pub struct FanIn {
    readers: Slab<Box<dyn Reader>>,
    /// The keys of the readers that have an event, in the order in which they are served.
    ready: VecDeque<usize>,
    listening: Option<Listening>,
    /// Without a listener: the keys of the readers, oldest first. There are several only for a FIFO
    /// or a datagram socket with a path. The last has the path, and the others' files were deleted.
    by_age: VecDeque<usize>,
    /// Whether there is a listener or a path to look after.
    has_name: bool,
    /// When [`maintain_name`](Self::maintain_name) last ran, and when it last looked at the file.
    maintained_at: Option<Tick>,
    name_checked: Option<Instant>,
    /// A failure that concerns no sender, and is reported when no message is ready.
    deferred_error: Option<Error>,
    /// Whether the last read brought something.
    is_busy: bool,
    /// Whether a sender has gone since `NoSenders` was last given.
    has_lost_sender: bool,
    /// A reader that has ended, but is closed only with this receiver.
    ended: Option<Box<dyn Reader>>,
    slots: Slots,
    /// With `?wait=spin`.
    spins: bool,
    is_network: bool,
}

impl FanIn {
    /// Receives from one object.
    pub fn one(reader: Box<dyn Reader>, options: &Options) -> Rx {
        Box::new(Self::new(options).with(reader))
    }

    /// Like [`one`](Self::one), for an object whose file is [restored](Reader::restore_name).
    pub fn at_path(reader: Box<dyn Reader>, options: &Options) -> Rx {
        Box::new(Self { has_name: true, ..Self::new(options) }.with(reader))
    }

    /// Receives from every connection that a listener accepts.
    pub fn listening(listener: SocketListener) -> Result<Rx> {
        let new = Self::new(&listener.options);
        Ok(Box::new(Self { listening: Some(Listening::new(listener)?), has_name: true, ..new }))
    }

    fn new(options: &Options) -> Self {
        let is_network = options.scheme.capabilities().network;
        Self { spins: options.wait == Wait::Spin, is_network, ..Self::default() }
    }

    fn with(mut self, reader: Box<dyn Reader>) -> Self {
        self.by_age.push_back(self.readers.insert(reader));
        self
    }

    fn longest_sleep(&self) -> Option<Duration> {
        match &self.listening {
            Some(listening) => listening.longest_sleep(),
            None => self.has_name.then_some(NAME_CHECK),
        }
    }

    /// Waits for a reader that is ready, and gives its key. `None` if no sender is left.
    fn next_ready(&mut self, deadline: &mut Deadline) -> Result<Option<usize>> {
        // A sender that always has more must not keep the others out. So once in each timer tick,
        // look at all of them, and at the listener.
        if self.has_name && self.maintained_at != Some(Tick::now()) {
            self.maintain_name();
            if self.listening.is_some() || self.readers.len() > 1 {
                // What fails here fails again, and is reported, when nothing else is left to do.
                let _ = self.read_all(Some(Duration::ZERO));
            }
        }
        let (mut expired, mut overtime) = (false, 0);
        loop {
            if let Some(key) = self.ready.pop_front() {
                return Ok(Some(key));
            }
            if let Some(error) = self.deferred_error.take() {
                return Err(error);
            }
            if self.has_ended() || (self.owes_no_senders() && !self.has_pending()) {
                return Ok(None);
            }
            if expired {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            let left = deadline.left();
            let timeout = if self.spins { Some(Duration::ZERO) } else { interrupt::cap(left) };
            self.is_busy = match self.read_any(timeout) {
                // Messages come first. The failure shows again once they are taken.
                Err(_) if !self.ready.is_empty() => true,
                read => read?,
            };
            if left == Some(Duration::ZERO) {
                overtime += 1;
                expired = !self.is_busy || overtime > OVERTIME;
            }
            if !self.is_busy && self.has_name {
                self.maintain_name();
            }
            if self.spins && !self.is_busy {
                std::thread::yield_now();
            }
        }
    }

    /// Waits for any reader to get something, in the cheapest way. True if one did.
    fn read_any(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let limited = timeout.into_iter().chain(self.longest_sleep()).min();
        let only_key = self.readers.iter().next().filter(|_| self.readers.len() == 1);
        let Some((key, _)) = only_key else { return self.read_all(limited) };
        match (timeout, self.listening.is_some()) {
            // A reader that has a name to look after puts its own bound on a blocking read.
            (None, false) => self.read(key, None),
            (None, true) if self.is_busy => self.read(key, None),
            (Some(_), false) => self.read(key, limited),
            (_, true) => self.read_all(limited),
        }
    }

    /// Puts a deleted name back, and goes on accepting after a pause.
    fn maintain_name(&mut self) {
        self.maintained_at = Some(Tick::now());
        let is_due = self.name_checked.is_none_or(|at| at.elapsed() >= NAME_CHECK_GAP);
        if is_due {
            self.name_checked = Some(Instant::now());
        }
        let maintained = match (&mut self.listening, is_due) {
            (Some(listening), true) => listening.restore_name(),
            (Some(listening), false) => listening.resume(false),
            (None, true) => self.restore_file(),
            (None, false) => Ok(()),
        };
        self.deferred_error = self.deferred_error.take().or(maintained.err());
    }

    /// If the file of a FIFO or a datagram socket was deleted, adds a reader of a new one.
    fn restore_file(&mut self) -> Result<()> {
        let Some(&key) = self.by_age.back() else { return Ok(()) };
        let was_ready = self.readers[key].is_ready();
        let restored = self.readers[key].restore_name();
        // A FIFO's reader reads during that call, to find out whether it has a sender.
        if !was_ready && self.readers[key].is_ready() {
            self.ready.push_back(key);
        }
        if let Some(reader) = restored? {
            self.by_age.push_back(self.readers.insert(reader));
        }
        if self.by_age.len() > MOST_DELETED + 1 {
            let oldest = self.by_age[0];
            self.ready.retain(|&key| key != oldest);
            return self.remove(oldest).close();
        }
        Ok(())
    }

    /// Reads from every reader that has bytes, and accepts a new connection. True if anything came.
    fn read_all(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let Some(listening) = &mut self.listening else { return self.read_files(timeout) };
        listening.poller.wait(timeout)?;
        let mut progress = Ok(false);
        while let Some(key) = self.listening.as_mut().and_then(|name| name.poller.next_key()) {
            let step =
                if key == LISTENER { self.accept() } else { self.read(key, Some(Duration::ZERO)) };
            // After a failure the others are still read, and the first error is the one given.
            progress = progress.and_then(|before| Ok(before | step?));
        }
        progress
    }

    /// The same without a listener, where the readers are too few to need an epoll set.
    fn read_files(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let fds = self.readers.iter().filter_map(|(_, reader)| reader.fd());
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        poll(&mut fds, timeout)?;
        let mut progress = false;
        for index in 0..self.by_age.len() {
            progress |= self.read(self.by_age[index], Some(Duration::ZERO))?;
        }
        Ok(progress)
    }

    fn accept(&mut self) -> Result<bool> {
        let Some(listening) = &mut self.listening else { return Ok(false) };
        let accepted = listening.try_accept().unwrap_or_else(|error| {
            self.deferred_error = Some(error);
            None
        });
        let Some(socket) = accepted else { return Ok(false) };
        let SocketListener { kind, options, .. } = &listening.listener;
        // The unused direction is not shut down, because programs such as socat would then leave.
        let socket = Socket::new(socket, *kind, options)?;
        let reader = listener::reader(socket.clone(), options)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(BUSY_READ))
            .map_err(|errno| Error::os("set a timeout", errno))
            .and_then(|()| listening.poller.add(&socket, self.readers.vacant_key()))
            .map_err(Error::dropped_peer)?;
        let key = self.readers.insert(reader);
        self.read(key, Some(Duration::ZERO)).map(|_| true)
    }

    /// Puts a reader that was just served behind the others, if it has more.
    fn requeue(&mut self, key: usize) {
        if self.readers[key].is_ready() {
            self.ready.push_back(key);
        } else if !self.ready.is_empty() {
            // Read it now, or it would wait until the others had run out. What fails here fails
            // again in `read_all`, and is reported there.
            let _ = self.read(key, Some(Duration::ZERO));
        }
    }

    fn read(&mut self, key: usize, timeout: Option<Duration>) -> Result<bool> {
        let reader = &mut self.readers[key];
        let progress = !reader.is_ready() && reader.fill(timeout)?;
        if progress && reader.is_ready() {
            self.ready.push_back(key);
        }
        Ok(progress)
    }

    fn remove(&mut self, key: usize) -> Box<dyn Reader> {
        let reader = self.readers.remove(key);
        self.by_age.retain(|&other| other != key);
        if let (Some(listening), Some(fd)) = (&mut self.listening, reader.fd()) {
            listening.poller.remove(fd);
            // A descriptor is about to be free, so accepting may work again. A failure here only
            // prolongs the pause.
            let _ = listening.resume(true);
        }
        reader
    }

    /// Lets go of a reader after its last message.
    fn retire(&mut self, key: usize, failure: Option<&Error>) {
        let mut reader = self.remove(key);
        let is_refused = failure.is_some_and(|error| error.kind() == ErrorKind::TooLarge);
        if self.listening.is_none() && self.is_network && !is_refused {
            // The close may wait for this side's output to arrive, and a receive must not do that.
            self.ended = Some(reader);
        } else {
            // This can lose a message only after a failure, and that is being reported.
            let _ = reader.close();
        }
        self.has_lost_sender |= self.listening.is_some();
    }

    /// Whether no sender is left and none can come.
    fn has_ended(&self) -> bool {
        self.readers.is_empty() && self.listening.is_none()
    }

    /// Whether `NoSenders` is due, unless a new sender waits to be accepted.
    fn owes_no_senders(&self) -> bool {
        self.has_lost_sender && !self.readers.iter().any(|(_, reader)| reader.is_connected())
    }

    fn has_pending(&self) -> bool {
        self.listening.as_ref().is_some_and(|listening| listening.listener.has_pending())
    }

    /// The reader that new senders reach, unless they come through a listener.
    fn newest(&self) -> Option<&dyn Reader> {
        self.by_age.back().map(|&key| &*self.readers[key])
    }
}

impl Incoming for FanIn {
    fn next(&mut self, deadline: &mut Deadline) -> Result<Event> {
        // Chunks that complete no message must not keep a call going for long past its deadline.
        let mut chunks = 0;
        loop {
            let Some(key) = self.next_ready(deadline)? else {
                self.has_lost_sender = false;
                return Ok(if self.has_ended() { Event::Ended } else { Event::NoSenders });
            };
            let event = self.readers[key].next_event(&mut self.slots);
            if !matches!(event, Ok(Event::Closed | Event::Failed(_))) {
                self.requeue(key);
            }
            // Returning the result as it is saves a copy for each message.
            if let Ok(Event::Message(_)) = event {
                return event;
            }
            match event? {
                Event::Nothing if chunks > OVERTIME && deadline.passed() => {
                    return Err(Error::of(ErrorKind::TimedOut));
                }
                Event::Nothing => chunks += 1,
                // A deleted FIFO has no more to give. Its senders were reported when they left.
                Event::Closed if self.has_name && self.listening.is_none() => {
                    self.retire(key, None)
                }
                Event::Closed => {
                    self.retire(key, None);
                    return Ok(Event::Closed);
                }
                Event::Failed(error) => {
                    self.retire(key, Some(&error));
                    return Ok(Event::Failed(error));
                }
                // One FIFO's senders have closed, but a deleted one at the same path may still have some.
                Event::NoSenders => {
                    self.has_lost_sender = true;
                    return Ok(Event::Closed);
                }
                event => return Ok(event),
            }
        }
    }

    fn senders(&self) -> usize {
        self.readers.iter().filter(|(_, reader)| reader.is_connected()).count()
    }

    fn close(&mut self) -> Result<()> {
        let mut closed = Ok(());
        // Close these first, to free descriptors for the connections that wait to be accepted.
        for mut reader in self.readers.drain().chain(self.ended.take()) {
            closed = closed.and(reader.close());
        }
        if let Some(Listening { mut listener, poller, .. }) = self.listening.take() {
            drop(poller);
            closed = closed.and(listener.close());
        }
        self.ready.clear();
        self.by_age.clear();
        closed
    }

    fn put_back(&mut self) -> bool {
        self.by_age.back().is_some_and(|&key| self.readers[key].put_back())
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        self.newest()?.abort_flag()
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.newest()?.fd()
    }
}

impl Pollable for FanIn {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        let is_paused = self.listening.as_ref().is_some_and(|name| name.paused_until.is_some());
        if !self.ready.is_empty()
            || self.deferred_error.is_some()
            || (self.owes_no_senders() && !is_paused)
        {
            return None;
        }
        let wakeup = match &self.listening {
            Some(listening) => Wakeup::on([listening.poller.as_fd()]),
            None => {
                let fds = self.readers.iter().filter_map(|(_, reader)| reader.fd());
                // A wakeup holds only two descriptors, so any more must be looked at on a timer.
                let timer = (self.readers.len() > 2).then_some(Wakeup::RETRY);
                Wakeup::on(fds).within(timer.or(self.newest()?.longest_sleep()))
            }
        };
        Some(wakeup.within(self.longest_sleep()))
    }
}
