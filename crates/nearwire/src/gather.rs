//! The receiving end of byte streams: one, or all that connect to a name.

use std::collections::VecDeque;
use std::time::Duration;

use nearwire_wire::frame::{self, Decoder};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::Shutdown;
use slab::Slab;

use super::Acceptor;
use super::conduit::Conduit;
use crate::deadline::Deadline;
use crate::message::{Message, Slots};
use crate::options::Options;
use crate::sys::Tick;
use crate::sys::poller::{Poller, poll_one};
use crate::{Error, ErrorKind, Result, Wait};

/// The acceptor's key in the poller.
const ACCEPTOR: usize = usize::MAX;

#[derive(Debug)]
struct Source {
    conduit: Conduit,
    decoder: Decoder,
    /// Whether it is in `turns`. It is not read meanwhile, which bounds its buffer.
    queued: bool,
    /// What to report after its last whole frame.
    end: Option<Result<()>>,
}

#[derive(Debug)]
pub struct Reader {
    sources: Slab<Source>,
    /// The sources that have a frame or an end to give, in the order of their turns.
    turns: VecDeque<usize>,
    name: Option<(Acceptor, Poller)>,
    swept: Tick,
    /// Whether a sender has closed since `Closed` was last reported.
    owes_closed: bool,
    slots: Slots,
    options: Options,
}

impl Reader {
    pub fn new(conduit: Conduit, options: &Options) -> Self {
        let mut reader = Self::empty(None, options);
        reader.add(conduit);
        reader
    }

    pub fn with_acceptor(acceptor: Acceptor, options: &Options) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(&acceptor, ACCEPTOR)?;
        Ok(Self::empty(Some((acceptor, poller)), options))
    }

    fn empty(name: Option<(Acceptor, Poller)>, options: &Options) -> Self {
        let (sources, turns, slots) = Default::default();
        Self {
            sources,
            turns,
            name,
            swept: Tick::STALE,
            owes_closed: false,
            slots,
            options: *options,
        }
    }

    fn add(&mut self, conduit: Conduit) -> usize {
        let decoder = Decoder::new(self.options.max_message);
        self.sources.insert(Source { conduit, decoder, queued: false, end: None })
    }

    pub fn senders(&self) -> usize {
        self.sources.len()
    }

    #[inline(never)]
    pub fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        self.take(deadline, Slots::copy)
    }

    pub fn recv_with<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.take(&mut Deadline::Never, |_, _, bytes| Ok(read(bytes)))
    }

    pub fn depart(&self) -> Result<()> {
        if self.name.is_some() { Err(crate::token::named()) } else { Ok(()) }
    }

    pub fn close(&mut self) {
        self.name.iter().for_each(|(acceptor, _)| acceptor.close());
        self.sources.iter().for_each(|(_, source)| source.conduit.shut(Shutdown::Read));
    }

    /// Gives the next frame to `take`. If that fails, the frame stays.
    fn take<T>(
        &mut self,
        deadline: &mut Deadline,
        take: impl FnOnce(&mut Slots, u8, &[u8]) -> Result<T>,
    ) -> Result<T> {
        loop {
            let key = self.next_turn(deadline)?;
            let source = &mut self.sources[key];
            let end = match source.decoder.peek() {
                Ok(Some((tag, bytes))) => {
                    let taken = take(&mut self.slots, tag, bytes)?;
                    let _ = source.decoder.next_frame();
                    self.turns.pop_front();
                    source.queued = false;
                    self.queue(key);
                    return Ok(taken);
                }
                Ok(None) => source.end.take().unwrap_or(Ok(())),
                Err(error) => Err(self.refusal(error)),
            };
            self.turns.pop_front();
            let source = self.sources.remove(key);
            self.name.iter().for_each(|(_, poller)| poller.remove(&source.conduit));
            source.conduit.shut(Shutdown::Read);
            end?;
            self.owes_closed = true;
        }
    }

    fn queue(&mut self, key: usize) {
        let source = &mut self.sources[key];
        if source.end.is_some() || source.decoder.peek() != Ok(None) {
            source.queued = true;
            self.turns.push_back(key);
        }
    }

    fn next_turn(&mut self, deadline: &mut Deadline) -> Result<usize> {
        // Senders with many frames buffered must not keep the others out.
        if self.name.is_some() && !self.turns.is_empty() && self.swept != Tick::now() {
            // What fails here fails again, and is reported, when nothing else is left to do.
            let _ = self.sweep(Some(Duration::ZERO));
        }
        let mut expired = false;
        loop {
            if let Some(&key) = self.turns.front() {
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
            let timeout = if spins { Some(Duration::ZERO) } else { left };
            let progress = match &self.name {
                Some(_) => self
                    .sweep(timeout)
                    .or_else(|error| if self.turns.is_empty() { Err(error) } else { Ok(true) })?,
                None => self.read_sole(timeout)?,
            };
            // Bytes that are already here are read even when the time is up. That is at most one
            // frame, after which there is a turn.
            expired = left == Some(Duration::ZERO) && !progress;
            if spins && !progress {
                std::thread::yield_now();
            }
        }
    }

    fn read_sole(&mut self, timeout: Option<Duration>) -> Result<bool> {
        if timeout.is_some_and(|timeout| !timeout.is_zero()) {
            poll_one(&self.sources[0].conduit, PollFlags::IN, timeout)?;
        }
        self.read(0, timeout.is_none())
    }

    /// Reads from every source that has bytes, and admits new ones. True if anything came.
    fn sweep(&mut self, timeout: Option<Duration>) -> Result<bool> {
        self.name.iter_mut().try_for_each(|(_, poller)| poller.wait(timeout))?;
        self.swept = Tick::now();
        let mut progress = Ok(false);
        while let Some(key) = self.name.as_mut().and_then(|(_, poller)| poller.next_key()) {
            let step = if key == ACCEPTOR { self.admit() } else { self.read(key, false) };
            progress = progress.and_then(|before| Ok(before | step?));
        }
        progress
    }

    fn admit(&mut self) -> Result<bool> {
        let Some((acceptor, poller)) = &self.name else { return Ok(false) };
        let Some(socket) = acceptor.try_accept()? else { return Ok(false) };
        poller.add(&socket, self.sources.vacant_key()).map_err(Error::dropped_peer)?;
        // The way back stays open: programs such as socat leave soon after it closes.
        let key = self.add(Conduit::socket(socket).1);
        self.read(key, false).map(|_| true)
    }

    fn read(&mut self, key: usize, block: bool) -> Result<bool> {
        let source = &mut self.sources[key];
        if source.queued {
            return Ok(false);
        }
        let space = source.decoder.space().map_err(|_| Error::of(ErrorKind::Exhausted))?;
        match source.conduit.read(space, block) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Ok(0) | Err(Errno::CONNRESET) if source.decoder.buffered() == 0 => {
                source.end = Some(Ok(()))
            }
            Ok(0) | Err(Errno::CONNRESET) => {
                let error =
                    Error::new(ErrorKind::PeerLost, "the sender went in the middle of a message");
                source.end = Some(Err(error));
            }
            Ok(count) => source.decoder.filled(count),
            Err(errno) => source.end = Some(Err(Error::os("read", errno))),
        }
        self.queue(key);
        Ok(true)
    }

    fn refusal(&self, error: frame::Error) -> Error {
        match error {
            frame::Error::TooLarge { announced } => Error::too_large(announced, self.options.max_message)
                .remedy("its connection was dropped; raise ?max_message here, or check that the sender writes frames"),
            frame::Error::OutOfMemory => Error::of(ErrorKind::Exhausted),
        }
    }

    /// With no senders left: reports that, once for a name and from then on for any other end.
    fn check_closed(&mut self) -> Result<()> {
        if self.name.is_none() {
            return Err(Error::new(ErrorKind::Closed, "the sender has gone"));
        }
        if self.owes_closed
            && !self.name.as_ref().is_some_and(|(acceptor, _)| acceptor.has_callers())
        {
            self.owes_closed = false;
            return Err(Error::all_closed());
        }
        Ok(())
    }
}
