//! A receiver of kernel objects: one, or all the connections to a name, served in turn.

pub mod listening;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nearwire_sys::clock::Tick;
use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use slab::Slab;

use self::listening::{LISTENER, Listening};
use super::listener::SocketListener;
use super::socket::Socket;
use crate::address::options::{Options, Wait};
use crate::address::scheme::Scheme;
use crate::error::{Error, ErrorKind, Result};
use crate::message::slots::Slots;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::source::Source;
use crate::transport::{Accepting, Event, Incoming, Rx};
use crate::wait::deadline::Deadline;
use crate::wait::poller::poll;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// How long the owner of a path sleeps before it looks whether its file is still there.
pub const NAME_CHECK: Duration = Duration::from_millis(500);
/// A busy owner looks no more often than this.
const BUSY_NAME_CHECK: Duration = Duration::from_millis(50);
/// A name's only sender is read directly while it is busy, which saves a system call. A read
/// blocks for this long, rounded up to a timer tick, before new senders get a look.
const BUSY_READ: Duration = Duration::from_millis(1);
/// Reads that a call may still make when its time is up, to finish a message that is already here.
const OVERTIME: usize = 1024;
/// How many deleted FIFOs or datagram sockets go on serving their senders.
const MOST_DELETED: usize = 16;

pub struct FanIn {
    sources: Slab<Box<dyn Source>>,
    /// The sources that are ready, in the order of their turns.
    turns: VecDeque<usize>,
    listening: Option<Listening>,
    /// For a FIFO or a datagram socket with a path: the keys of the sources, oldest first. The last
    /// has the path, and the files of the others were deleted.
    generations: VecDeque<usize>,
    swept: Tick,
    name_checked: Option<Instant>,
    /// Whether the last attempt to put a source's file back failed.
    is_nameless: bool,
    /// A failure that concerns no sender, and is reported when no message is ready.
    trouble: Option<Error>,
    /// Whether the last read brought something.
    busy: bool,
    /// Whether a sender has gone since `NoSenders` was last given.
    has_lost_sender: bool,
    /// A source that has ended, and is closed with this end.
    spent: Option<Box<dyn Source>>,
    slots: Slots,
    options: Options,
}

impl FanIn {
    pub fn one(source: Box<dyn Source>, options: &Options) -> Rx {
        let mut gather = Self::new(None, options);
        gather.sources.insert(source);
        gather
    }

    /// Like [`one`](Self::one), for a source that has a [successor](Source::successor).
    pub fn at_path(source: Box<dyn Source>, options: &Options) -> Rx {
        let mut gather = Self::new(None, options);
        let key = gather.sources.insert(source);
        gather.generations.push_back(key);
        gather
    }

    pub fn all(listener: SocketListener, options: &Options) -> Result<Rx> {
        Ok(Self::new(Some(Listening::new(listener)?), options))
    }

    fn new(listening: Option<Listening>, options: &Options) -> Box<Self> {
        Box::new(Self {
            sources: Slab::new(),
            turns: VecDeque::new(),
            listening,
            generations: VecDeque::new(),
            swept: Tick::STALE,
            name_checked: None,
            is_nameless: false,
            trouble: None,
            busy: false,
            has_lost_sender: false,
            spent: None,
            slots: Slots::default(),
            options: *options,
        })
    }

    fn has_name(&self) -> bool {
        self.listening.is_some() || !self.generations.is_empty()
    }

    /// The only source there can be, until the name is next checked.
    fn sole(&self) -> Option<usize> {
        let is_sole = self.listening.is_none() && self.sources.len() == 1;
        self.sources.iter().next().filter(|_| is_sole).map(|(key, _)| key)
    }

    fn longest_sleep(&self) -> Option<Duration> {
        match &self.listening {
            Some(listening) => listening.longest_sleep(),
            None => self.has_name().then_some(NAME_CHECK),
        }
    }

    /// Waits for a source that is ready, and gives its key. `None` if no sender is left.
    fn next_turn(&mut self, deadline: &mut Deadline) -> Result<Option<usize>> {
        // Senders that always have more must not keep the others out.
        if self.has_name() && self.swept != Tick::now() {
            self.tend_name();
            // What fails here fails again, and is reported, when nothing else is left to do.
            let _ = self.sole().is_none().then(|| self.sweep(Some(Duration::ZERO)));
        }
        let (mut expired, mut overtime) = (false, 0);
        loop {
            if let Some(key) = self.turns.pop_front() {
                return Ok(Some(key));
            }
            if let Some(trouble) = self.trouble.take() {
                return Err(trouble);
            }
            if self.has_ended() || (self.owes_no_senders() && !self.has_callers()) {
                return Ok(None);
            }
            if expired {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            let left = deadline.left();
            let spins = self.options.wait == Wait::Spin;
            let timeout =
                if spins { Some(Duration::ZERO) } else { crate::wait::interrupt::cap(left) };
            let read = self.read_any(timeout);
            self.busy =
                read.or_else(|error| if self.turns.is_empty() { Err(error) } else { Ok(true) })?;
            overtime += usize::from(left == Some(Duration::ZERO));
            expired = overtime > if self.busy { OVERTIME } else { 0 };
            if !self.busy && self.has_name() {
                self.tend_name();
            }
            if spins && !self.busy {
                std::thread::yield_now();
            }
        }
    }

    fn read_any(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let is_single = self.sources.len() == 1;
        let direct = is_single && (self.listening.is_none() || (self.busy && timeout.is_none()));
        match self.sources.iter().next() {
            // A source with a name bounds its own blocking read.
            Some((key, _)) if direct && timeout.is_none() => self.read(key, None),
            Some((key, _)) if direct => self.read(key, shorter(timeout, self.longest_sleep())),
            _ => self.sweep(shorter(timeout, self.longest_sleep())),
        }
    }

    /// Puts a deleted name back, and goes on accepting after a pause.
    fn tend_name(&mut self) {
        self.swept = Tick::now();
        let is_due = self.name_checked.is_none_or(|at| at.elapsed() >= BUSY_NAME_CHECK);
        if is_due {
            self.name_checked = Some(Instant::now());
        }
        let tended = match (&mut self.listening, is_due) {
            (Some(listening), true) => listening.restore_name(),
            (Some(listening), false) => listening.resume(false),
            (None, true) => self.add_successor(),
            (None, false) => Ok(()),
        };
        self.trouble = self.trouble.take().or(tended.err());
    }

    fn add_successor(&mut self) -> Result<()> {
        let Some(&key) = self.generations.back() else { return Ok(()) };
        let was_ready = self.sources[key].is_ready();
        let successor = self.sources[key].successor();
        if !was_ready && self.sources[key].is_ready() {
            self.turns.push_back(key);
        }
        let is_repeat = std::mem::replace(&mut self.is_nameless, successor.is_err());
        match successor {
            Ok(Some(source)) => self.generations.push_back(self.sources.insert(source)),
            Err(error) if !is_repeat => return Err(error),
            _ => {}
        }
        if self.generations.len() > MOST_DELETED + 1 {
            let oldest = self.generations[0];
            self.turns.retain(|&key| key != oldest);
            return self.remove(oldest).close();
        }
        Ok(())
    }

    /// Reads from every source that has bytes, and admits new ones. True if anything came.
    fn sweep(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let Some(listening) = &mut self.listening else { return self.sweep_generations(timeout) };
        listening.poller.wait(timeout)?;
        let mut progress = Ok(false);
        while let Some(key) = self.listening.as_mut().and_then(|name| name.poller.next_key()) {
            let step =
                if key == LISTENER { self.admit() } else { self.read(key, Some(Duration::ZERO)) };
            progress = progress.and_then(|before| Ok(before | step?));
        }
        progress
    }

    fn sweep_generations(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let fds = self.sources.iter().filter_map(|(_, source)| source.fd());
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        poll(&mut fds, timeout)?;
        let mut progress = false;
        for index in 0..self.generations.len() {
            progress |= self.read(self.generations[index], Some(Duration::ZERO))?;
        }
        Ok(progress)
    }

    fn admit(&mut self) -> Result<bool> {
        let Some(listening) = &mut self.listening else { return Ok(false) };
        let accepted = listening.try_accept().unwrap_or_else(|error| {
            self.trouble = Some(error);
            None
        });
        let Some(socket) = accepted else { return Ok(false) };
        // The way back stays open: programs such as socat leave soon after it closes.
        let socket = Socket::new(socket, &self.options)?;
        let source = socket.clone().source(&self.options)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(BUSY_READ))
            .map_err(|errno| Error::os("set a timeout", errno))
            .and_then(|()| listening.poller.add(&socket, self.sources.vacant_key()))
            .map_err(Error::dropped_peer)?;
        let key = self.sources.insert(source);
        self.read(key, Some(Duration::ZERO)).map(|_| true)
    }

    fn requeue(&mut self, key: usize) {
        if self.sources[key].is_ready() {
            self.turns.push_back(key);
        } else if !self.turns.is_empty() {
            // Among busy senders it keeps its place. What fails here fails again in a sweep.
            let _ = self.read(key, Some(Duration::ZERO));
        }
    }

    fn read(&mut self, key: usize, timeout: Option<Duration>) -> Result<bool> {
        let source = &mut self.sources[key];
        let progress = !source.is_ready() && source.fill(timeout)?;
        if progress && source.is_ready() {
            self.turns.push_back(key);
        }
        Ok(progress)
    }

    fn remove(&mut self, key: usize) -> Box<dyn Source> {
        let source = self.sources.remove(key);
        self.generations.retain(|&other| other != key);
        if let (Some(listening), Some(fd)) = (&mut self.listening, source.fd()) {
            listening.poller.remove(fd);
            // Its descriptor is about to be free. A failure here only prolongs the pause.
            let _ = listening.resume(true);
        }
        source
    }

    /// Lets go of a source after its last message.
    fn retire(&mut self, key: usize, failure: Option<&Error>) {
        let mut source = self.remove(key);
        let is_refused = failure.is_some_and(|error| error.kind() == ErrorKind::TooLarge);
        if self.listening.is_none() && self.options.scheme == Scheme::Tcp && !is_refused {
            // Closing a connection's last half can linger, which a receive must not.
            self.spent = Some(source);
        } else {
            // Whatever this loses, `failure` tells of it.
            let _ = source.close();
        }
        self.has_lost_sender |= self.listening.is_some();
    }

    /// Whether no sender is left and none can come.
    fn has_ended(&self) -> bool {
        self.sources.is_empty() && self.listening.is_none()
    }

    /// Whether `NoSenders` is due, unless a new sender waits to be accepted.
    fn owes_no_senders(&self) -> bool {
        self.has_lost_sender && !self.sources.iter().any(|(_, source)| source.is_connected())
    }

    fn has_callers(&self) -> bool {
        self.listening.as_ref().is_some_and(|listening| listening.listener.has_callers())
    }

    fn newest(&self) -> Option<&dyn Source> {
        let key = self.generations.back().copied().or_else(|| self.sole())?;
        Some(&*self.sources[key])
    }
}

fn shorter(first: Option<Duration>, second: Option<Duration>) -> Option<Duration> {
    first.into_iter().chain(second).min()
}

impl Incoming for FanIn {
    fn next(&mut self, deadline: &mut Deadline) -> Result<Event> {
        let mut pieces = 0;
        loop {
            let Some(key) = self.next_turn(deadline)? else {
                self.has_lost_sender = false;
                return Ok(if self.has_ended() { Event::Ended } else { Event::NoSenders });
            };
            let event = self.sources[key].turn(&mut self.slots);
            if !matches!(event, Ok(Event::Closed | Event::Failed(_))) {
                self.requeue(key);
            }
            match event? {
                Event::Nothing if pieces > OVERTIME && deadline.passed() => {
                    return Err(Error::of(ErrorKind::TimedOut));
                }
                Event::Nothing => pieces += 1,
                // A deleted FIFO has no more to give. Its senders were reported when they left.
                Event::Closed if self.generations.contains(&key) => self.retire(key, None),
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
        self.sources.iter().filter(|(_, source)| source.is_connected()).count()
    }

    fn close(&mut self) -> Result<()> {
        let mut closed = Ok(());
        // These go first, so that there are descriptors for the senders that still wait.
        for mut source in self.sources.drain().chain(self.spent.take()) {
            closed = closed.and(source.close());
        }
        if let Some(Listening { mut listener, poller, .. }) = self.listening.take() {
            drop(poller);
            closed = closed.and(listener.close());
        }
        self.turns.clear();
        self.generations.clear();
        closed
    }

    fn put_back(&mut self) -> bool {
        self.sole().is_some_and(|key| self.sources[key].put_back())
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
        let is_paused = self.listening.as_ref().is_some_and(Listening::is_paused);
        if !self.turns.is_empty()
            || self.trouble.is_some()
            || (self.owes_no_senders() && !is_paused)
        {
            return None;
        }
        let wakeup = match &self.listening {
            Some(listening) => Wakeup::on([listening.poller.as_fd()]),
            None if self.sources.len() > 1 => {
                let fds = self.sources.iter().filter_map(|(_, source)| source.fd());
                // A wakeup holds two descriptors.
                Wakeup::on(fds).within((self.sources.len() > 2).then_some(Wakeup::RETRY))
            }
            None => self.newest()?.wakeup(),
        };
        Some(wakeup.within(self.longest_sleep()))
    }
}
