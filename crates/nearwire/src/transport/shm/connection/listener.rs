//! The owner's side of a name: takes connections in and reads their offers.

use std::os::fd::{AsFd, BorrowedFd};

use nearwire_sys::fd;
use rustix::io::fcntl_dupfd_cloexec;

use super::control::Control;
use super::handshake::{Arrival, Offer};
use crate::address::options::Options;
use crate::error::{Doing, ErrorKind, Result};
use crate::memory::layout::SENDER;
use crate::transport::shm::names::name::Claim;
use crate::transport::shm::names::socket::NamedSocket;
use crate::transport::shm::names::statistics::Label;
use crate::transport::shm::ring::buffer::Reader;
use crate::wait::poller::Poller;

#[derive(Debug)]
pub struct Listener {
    /// Whether the name was put back since [`take_restored`](Self::take_restored).
    was_restored: bool,
    /// Connections whose offers have not been read yet.
    callers: Vec<Control>,
    /// Publishers that were knocked on and have not called yet, by key. An idle one calls only
    /// with its next message, and its death must be reported all the same.
    expected: Vec<(u64, Control)>,
    /// Readable when the listener or a caller needs attention.
    poller: Poller,
    /// How many descriptors it takes to admit one caller.
    needed_fds: usize,
    closing: bool,
    pub options: Options,
    pub socket: NamedSocket,
}

impl Listener {
    pub fn open(claim: Claim, two_way: bool, options: &Options) -> Result<Self> {
        let poller = Poller::new()?;
        let socket = NamedSocket::open(claim, &poller, 0)?;
        // A socket, a pidfd and a ring's file. Two ways add a socket and a file.
        let needed_fds = if two_way { 5 } else { 3 };
        Ok(Self {
            socket,
            callers: Vec::new(),
            expected: Vec::new(),
            poller,
            needed_fds,
            closing: false,
            options: *options,
            was_restored: false,
        })
    }

    pub fn has_callers(&self) -> bool {
        !self.callers.is_empty() || !self.expected.is_empty()
    }

    pub fn expect(&mut self, key: u64, publisher: Control) -> Result<()> {
        publisher.pidfd().map_or(Ok(()), |pidfd| self.poller.add(pidfd, 0))?;
        self.expected.push((key, publisher));
        Ok(())
    }

    pub fn keep_name(&mut self) -> Result<()> {
        self.was_restored |= self.socket.keep_name(&self.poller)?;
        Ok(())
    }

    pub fn take_restored(&mut self) -> bool {
        std::mem::take(&mut self.was_restored)
    }

    pub fn stop_expecting(&mut self, key: u64) -> Option<Control> {
        let index = self.expected.iter().position(|expected| expected.0 == key)?;
        let (_, publisher) = self.expected.swap_remove(index);
        publisher.pidfd().inspect(|pidfd| self.poller.remove(pidfd));
        Some(publisher)
    }

    /// Admits one peer, if any is ready. After `Exhausted` the peer is still waiting.
    pub fn admit(&mut self) -> Result<Option<Arrival>> {
        if !self.closing {
            self.keep_name()?;
        }
        let arrival = self.next_arrival()?;
        if let Some(label) =
            arrival.as_ref().and_then(|arrival| Label::on(&arrival.incoming.region))
        {
            self.stop_expecting(label.publisher);
        }
        Ok(arrival)
    }

    pub fn expected(&self) -> Vec<u64> {
        self.expected.iter().map(|&(key, _)| key).collect()
    }

    /// The keys of the expected publishers whose processes have ended.
    pub fn ended_expected(&self) -> Vec<u64> {
        let ended = self
            .expected
            .iter()
            .filter(|(_, publisher)| publisher.process_ended().unwrap_or(false));
        ended.map(|&(key, _)| key).collect()
    }

    fn next_arrival(&mut self) -> Result<Option<Arrival>> {
        let mut index = 0;
        while index < self.callers.len() || self.accept()? {
            let offer = self.interview(index);
            match &offer {
                Err(error) if error.kind() == ErrorKind::Exhausted => return offer.map(|_| None),
                Ok(None) if !self.callers[index].is_gone() => {
                    index += 1;
                    continue;
                }
                _ => {}
            }
            let control = self.callers.remove(index);
            control.unwatch(&self.poller);
            // One that went without an offer had sent nothing, and is not worth reporting.
            if let Some(offer) = offer.inspect_err(|_| control.hang_up())? {
                return Ok(Some(offer.accept(control)));
            }
        }
        Ok(None)
    }

    fn interview(&mut self, index: usize) -> Result<Option<Offer>> {
        let control = &mut self.callers[index];
        control.find_process(Some((&self.poller, 0)))?;
        if self.closing {
            control.stop_hearing();
        }
        // Asked first, so that an offer made just before the end is not missed.
        let ended = control.process_ended()?;
        let offer = Offer::read(control, &self.options)?;
        if ended && offer.is_none() {
            control.give_up();
        }
        Ok(offer)
    }

    fn accept(&mut self) -> Result<bool> {
        if !self.socket.has_callers()? {
            return Ok(false);
        }
        // A caller that cannot be seen through stays in the kernel's queue. That also leaves one
        // descriptor free, which senders already here need for each new segment.
        let spare = (0..self.needed_fds).map(|_| fcntl_dupfd_cloexec(&self.poller, fd::LOWEST));
        drop(spare.collect::<Result<Vec<_>, _>>().doing("admit another peer")?);
        let Some(socket) = self.socket.accept()? else { return Ok(false) };
        let control = Control::new(socket);
        control.watch(&self.poller, 0)?;
        self.callers.push(control);
        Ok(true)
    }

    /// Tells the peers that were never admitted that the owner closed, and did not die. It fails if
    /// one of them had sent messages and closed.
    pub fn close(&mut self) -> Result<()> {
        let mut closed = Ok(());
        self.closing = true;
        self.socket.shut_down();
        loop {
            match self.admit() {
                Ok(Some(arrival)) => {
                    let unread = Reader::new(arrival.incoming.region.clone());
                    closed = closed.and(arrival.incoming.close_receiving(&unread));
                    arrival.outgoing.inspect(|link| link.close(SENDER));
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Incompatible) => {}
                Ok(None) => break,
                // A peer that cannot be looked at may have sent anything.
                Err(error) => {
                    closed = closed
                        .and(Err(error.remedy("a peer that was waiting may have lost messages")));
                    break;
                }
            }
        }
        self.callers.iter().for_each(Control::hang_up);
        closed
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
