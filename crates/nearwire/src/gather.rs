//! A receiver of kernel objects: one, or all the connections to a name, served in turn.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use slab::Slab;

use crate::acceptor::Acceptor;
use crate::deadline::Deadline;
use crate::departures::Departures;
use crate::end::{Incoming, Rx, Source, Turn};
use crate::message::{Message, Slots};
use crate::options::Options;
use crate::sys::Tick;
use crate::sys::poller::Poller;
use crate::waiting::Nap;
use crate::wired::Socket;
use crate::{Error, ErrorKind, Result, Scheme, Wait};

/// The acceptor's key in the poller.
const ACCEPTOR: usize = usize::MAX;
/// A name's only sender is read directly while it is busy, which saves a system call. A read
/// blocks for this long, rounded up to a timer tick, before new senders get a look.
const BUSY_READ: Duration = Duration::from_millis(1);

/// Reads that a call may still make when its time is up, to finish a message that is already here.
const OVERTIME: usize = 1024;

pub struct Gather {
    sources: Slab<Box<dyn Source>>,
    /// The sources that are ready, in the order of their turns.
    turns: VecDeque<usize>,
    name: Option<(Acceptor, Poller)>,
    swept: Tick,
    /// Whether the last read brought something.
    busy: bool,
    departures: Departures,
    /// A source that has ended, and is closed with this end.
    spent: Option<Box<dyn Source>>,
    slots: Slots,
    options: Options,
}

impl Gather {
    pub fn one(source: Box<dyn Source>, options: &Options) -> Rx {
        let mut gather = Self::new(None, options);
        gather.sources.insert(source);
        gather
    }

    pub fn all(acceptor: Acceptor, options: &Options) -> Result<Rx> {
        let poller = Poller::new()?;
        poller.add(&acceptor, ACCEPTOR)?;
        Ok(Self::new(Some((acceptor, poller)), options))
    }

    fn new(name: Option<(Acceptor, Poller)>, options: &Options) -> Box<Self> {
        let (sources, turns, slots) = Default::default();
        let (swept, options) = (Tick::STALE, *options);
        Box::new(Self {
            sources,
            turns,
            name,
            swept,
            busy: false,
            departures: Departures::new(&options),
            spent: None,
            slots,
            options,
        })
    }

    fn next_turn(&mut self, deadline: &mut Deadline) -> Result<usize> {
        // Senders that always have more must not keep the others out.
        if self.name.is_some() && self.swept != Tick::now() {
            // What fails here fails again, and is reported, when nothing else is left to do.
            let _ = self.sweep(Some(Duration::ZERO));
        }
        let (mut expired, mut overtime) = (false, 0);
        loop {
            if let Some(key) = self.turns.pop_front() {
                return Ok(key);
            }
            if self.sources.is_empty() {
                self.check_closed()?;
            }
            if expired {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            let left = deadline.left();
            let spins = self.options.wait == Wait::Spin;
            let timeout = if spins { Some(Duration::ZERO) } else { crate::interrupt::cap(left) };
            let direct =
                self.name.is_none() || (self.busy && timeout.is_none() && self.sources.len() == 1);
            let read = match self.sources.iter().next() {
                Some((key, _)) if direct => self.read(key, timeout),
                _ => self.sweep(timeout),
            };
            self.busy =
                read.or_else(|error| if self.turns.is_empty() { Err(error) } else { Ok(true) })?;
            overtime += usize::from(left == Some(Duration::ZERO));
            expired = overtime > if self.busy { OVERTIME } else { 0 };
            if spins && !self.busy {
                std::thread::yield_now();
            }
        }
    }

    /// Reads from every source that has bytes, and admits new ones. True if anything came.
    fn sweep(&mut self, timeout: Option<Duration>) -> Result<bool> {
        self.name.iter_mut().try_for_each(|(_, poller)| poller.wait(timeout).map(drop))?;
        self.swept = Tick::now();
        let mut progress = Ok(false);
        while let Some(key) = self.name.as_mut().and_then(|(_, poller)| poller.next_key()) {
            let step =
                if key == ACCEPTOR { self.admit() } else { self.read(key, Some(Duration::ZERO)) };
            progress = progress.and_then(|before| Ok(before | step?));
        }
        progress
    }

    fn admit(&mut self) -> Result<bool> {
        let Some((acceptor, poller)) = &self.name else { return Ok(false) };
        let Some(socket) = acceptor.try_accept()? else { return Ok(false) };
        let watched = poller.add(&socket, self.sources.vacant_key()).and_then(|()| {
            set_socket_timeout(&socket, Timeout::Recv, Some(BUSY_READ))
                .map_err(|errno| Error::os("set a timeout", errno))
        });
        watched.map_err(Error::dropped_peer)?;
        // The way back stays open: programs such as socat leave soon after it closes.
        let key = self.sources.insert(Socket::new(socket, &self.options)?.source(&self.options)?);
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

    /// With no senders left: reports that, once for a name and from then on for any other end.
    fn check_closed(&mut self) -> Result<()> {
        let Some((acceptor, _)) = &self.name else {
            return Err(Error::new(ErrorKind::Closed, "the sender has gone"));
        };
        if self.departures.are_complete() && !acceptor.has_callers() {
            self.departures.reset();
            return Err(Error::all_closed("sender"));
        }
        Ok(())
    }
}

impl Incoming for Gather {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        let mut pieces = 0;
        loop {
            let key = self.next_turn(deadline)?;
            let turn = self.sources[key].turn(&mut self.slots);
            if !matches!(turn, Ok(Turn::Closed | Turn::Failed(_))) {
                self.requeue(key);
            }
            let failure = match turn? {
                Turn::Message(message) => return Ok(message),
                Turn::Nothing if pieces > OVERTIME && deadline.passed() => {
                    return Err(Error::of(ErrorKind::TimedOut));
                }
                Turn::Nothing => {
                    pieces += 1;
                    continue;
                }
                Turn::Closed => None,
                Turn::Failed(error) => Some(error),
            };
            let mut source = self.sources.remove(key);
            if let (Some((_, poller)), Some(fd)) = (&self.name, source.fd()) {
                poller.remove(fd);
            }
            match (&self.name, &failure) {
                // Closing a connection's last half can linger, which a receive must not.
                (None, None) if self.options.scheme == Scheme::Tcp => self.spent = Some(source),
                _ => source.close(),
            }
            self.departures.note(failure.is_none());
            failure.map_or(Ok(()), Err)?;
        }
    }

    fn senders(&self) -> usize {
        self.sources.iter().filter(|(_, source)| source.fd().is_some()).count()
    }

    fn arm(&mut self) -> Option<Nap<'_>> {
        match (&self.name, self.sources.iter().next()) {
            _ if !self.turns.is_empty() => None,
            (Some(_), None) if self.departures.are_complete() => None,
            (Some((_, poller)), _) => Some(Nap::on([poller.as_fd()])),
            (None, only) => only.map(|(_, source)| source.nap()),
        }
    }

    fn close(&mut self) -> Result<()> {
        let closed = self.name.iter().try_for_each(|(acceptor, _)| acceptor.close());
        self.sources.iter_mut().for_each(|(_, source)| source.close());
        self.spent.iter_mut().for_each(|source| source.close());
        closed
    }
}
