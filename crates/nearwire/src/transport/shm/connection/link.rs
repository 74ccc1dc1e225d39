//! One direction of a connection, as either side sees it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use nearwire_sys::barrier;

use super::control::Control;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{CLOSED, RECEIVER, SENDER, Side};
use crate::memory::region::{Region, SharedMemory};
use crate::transport::shm::names::statistics::InspectableFile;
use crate::transport::shm::ring::buffer::Reader;
use crate::transport::shm::ring::wake_flag::WakeFlag;

/// A region and its socket.
#[derive(Debug)]
pub struct Link {
    pub region: Region,
    pub control: Control,
    /// On a two-way connection: the other direction, until it is taken to make an end of.
    pub reverse: Option<Box<Link>>,
    pub _file: Option<Arc<InspectableFile>>,
}

impl Link {
    pub fn new(region: Region, control: Control) -> Self {
        Self { region, control, reverse: None, _file: None }
    }

    /// This direction and the other. It fails on a one-way connection.
    pub fn split(mut self) -> Result<(Self, Self)> {
        let reverse = self.reverse.take().ok_or(Error::of(ErrorKind::Unsupported))?;
        Ok((self, *reverse))
    }

    pub fn wake_flag(&self, own: Side, peer: Side) -> WakeFlag<Region> {
        WakeFlag::new(self.region.clone(), own, peer, barrier::enrol())
    }

    /// Whether `side` has closed cleanly. Everything that it did before is then visible.
    pub fn has_closed(&self, side: Side) -> Result<bool> {
        match self.region.load(side.closed, Acquire) {
            0 => Ok(false),
            CLOSED => Ok(true),
            _ => Err(Error::corrupt("closed mark")),
        }
    }

    /// Leaves cleanly. A panic counts as a crash, so the peer then sees a hang-up with no mark.
    pub fn close(&self, own: Side) {
        if !std::thread::panicking() {
            self.region.store(own.closed, CLOSED, Release);
        }
        // Each side reads the other's mark next. If both close at once, at least one must see it,
        // or neither would report the messages that are left in the ring.
        Region::fence(SeqCst);
        self.control.hang_up();
    }

    /// On an incoming link: tells a two-way peer that nothing will be sent back.
    pub fn close_reverse(&mut self) {
        if let Some(outgoing) = self.reverse.take() {
            outgoing.close(SENDER);
        }
    }

    /// Leaves as a receiver, whose `ring` stands after the last record that it took. It fails if
    /// that loses messages of a sender that has closed, and so will never learn of it.
    pub fn close_receiving(&mut self, ring: &Reader<Region>) -> Result<()> {
        self.close(RECEIVER);
        self.close_reverse();
        let has_sender_closed = matches!(self.has_closed(SENDER), Ok(true));
        if has_sender_closed && ring.has_message() { Err(Error::untaken()) } else { Ok(()) }
    }
}
