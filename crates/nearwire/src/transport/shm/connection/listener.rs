//! The owner's side of a name: accepts connections and reads their hellos.

use std::os::fd::{AsFd, BorrowedFd};

use nearwire_sys::fd;
use rustix::io::fcntl_dupfd_cloexec;
use rustix::net::Shutdown;

use super::control::Control;
use super::handshake::receive_hello;
use super::link::Link;
use crate::address::options::Options;
use crate::error::{Doing, ErrorKind, Result};
use crate::transport::shm::names::claim::Claim;
use crate::transport::shm::names::socket::NamedSocket;
use crate::transport::shm::ring::buffer::Reader;
use crate::wait::poller::Poller;

#[derive(Debug)]
pub struct Listener {
    /// Connections that were accepted, and whose hellos have not been read yet.
    pending: Vec<Control>,
    /// Readable when the socket or a pending connection needs attention. Its keys are not used.
    poller: Poller,
    /// Whether the owner can send to its peers.
    is_two_way: bool,
    is_closing: bool,
    /// Whether the name was put back since the owner last cleared this.
    pub was_restored: bool,
    pub options: Options,
    pub socket: NamedSocket,
}

impl Listener {
    pub fn open(claim: Claim, is_two_way: bool, options: &Options) -> Result<Self> {
        let poller = Poller::new()?;
        Ok(Self {
            socket: NamedSocket::open(claim, &poller)?,
            pending: Vec::new(),
            poller,
            is_two_way,
            is_closing: false,
            was_restored: false,
            options: *options,
        })
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Puts the name back if something has removed it.
    pub fn keep_name(&mut self) -> Result<()> {
        self.was_restored |= self.socket.keep_name(&self.poller)?;
        Ok(())
    }

    /// The incoming link of one new peer, if any is ready. After `Exhausted` the peer still waits.
    pub fn admit(&mut self) -> Result<Option<Link>> {
        if !self.is_closing {
            self.keep_name()?;
        }
        let mut index = 0;
        while index < self.pending.len() || self.accept()? {
            let hello = match self.read_hello(index) {
                Err(error) if error.kind() == ErrorKind::Exhausted => return Err(error),
                Ok(None) if !self.pending[index].is_gone => {
                    index += 1;
                    continue;
                }
                hello => hello,
            };
            let control = self.pending.remove(index);
            control.unwatch(&self.poller);
            // A peer that went without a hello had sent no message, and is not worth reporting.
            let Some(mut link) = hello.inspect_err(|_| control.hang_up())? else { continue };
            if !self.is_two_way {
                link.close_reverse();
            }
            return Ok(Some(link));
        }
        Ok(None)
    }

    fn read_hello(&mut self, index: usize) -> Result<Option<Link>> {
        let control = &mut self.pending[index];
        control.watch_process(Some((&self.poller, 0)))?;
        if self.is_closing {
            // A hello that is not here yet then fails at its sender, who will not count as
            // connected.
            control.shut_down(Shutdown::Read);
        }
        // The process is checked first, so that a hello sent just before its end is not missed.
        let has_ended = control.peer.has_ended()?;
        let hello = receive_hello(control, &self.options)?;
        if has_ended && hello.is_none() {
            control.is_gone = true;
        }
        Ok(hello)
    }

    /// Adds a connection to the pending ones. False if none is queued.
    fn accept(&mut self) -> Result<bool> {
        if !self.socket.has_queued()? {
            return Ok(false);
        }
        // Admitting takes a socket, a pidfd and a ring's file, and two ways add a socket and a
        // file. Without that many free descriptors the peer stays in the kernel's queue. That also
        // leaves one free, which the senders that are here already need for each new segment.
        let needed = if self.is_two_way { 5 } else { 3 };
        let spare = (0..needed).map(|_| fcntl_dupfd_cloexec(&self.poller, fd::LOWEST));
        drop(spare.collect::<Result<Vec<_>, _>>().doing("admit another peer")?);
        let Some(socket) = self.socket.accept()? else { return Ok(false) };
        let control = Control::new(socket);
        control.watch(&self.poller, 0)?;
        self.pending.push(control);
        Ok(true)
    }

    /// Tells the peers that were never admitted that the owner closed, and did not die. It fails if
    /// one of them had sent messages and closed.
    pub fn close(&mut self) -> Result<()> {
        let mut closed = Ok(());
        self.is_closing = true;
        self.socket.shut_down();
        loop {
            match self.admit() {
                Ok(Some(mut link)) => {
                    let unread = Reader::new(link.region.clone());
                    closed = closed.and(link.close_receiving(&unread));
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Incompatible) => {}
                Ok(None) => break,
                Err(error) => {
                    let error = error.remedy("a peer that was waiting may have lost messages");
                    closed = closed.and(Err(error));
                    break;
                }
            }
        }
        self.pending.iter().for_each(Control::hang_up);
        closed
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
