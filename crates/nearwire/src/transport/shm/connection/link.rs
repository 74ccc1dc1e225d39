//! One direction of a connection, as either side sees it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use nearwire_sys::barrier;

use super::control::Control;
use crate::error::{Error, Result};
use crate::memory::layout::{CLOSED, CROWDED, RECEIVER, SENDER, Side};
use crate::memory::region::{Access, Region, Shared};
use crate::transport::shm::names::statistics::Exhibit;
use crate::transport::shm::ring::buffer::Reader;
use crate::transport::shm::ring::wake_flag::WakeFlag;

/// A region and its socket, before they become an [`RingSender`](super::RingSender) or an receiver.
#[derive(Debug)]
pub struct Link {
    pub region: Region,
    pub control: Control,
    pub _exhibit: Option<Exhibit>,
}

impl Link {
    pub fn new(region: Region, control: Control) -> Self {
        Self { region, control, _exhibit: None }
    }

    pub fn wake_flag(&self, own: Side, peer: Side) -> WakeFlag<Region> {
        WakeFlag::new(self.region.clone(), own, peer, barrier::enrol())
    }

    /// Whether `side` has closed cleanly. Everything that it did before is then visible.
    pub fn has_closed(&self, side: Side) -> Result<bool> {
        match self.region.view().load(side.closed, Acquire) {
            0 => Ok(false),
            CLOSED => Ok(true),
            _ => Err(Error::corrupt("closed mark")),
        }
    }

    /// Leaves as a receiver, whose `ring` stands after the last record that it took. It fails if that
    /// loses messages of a sender that has closed, and so will never learn of it.
    pub fn close_receiving(&self, ring: &Reader<Region>) -> Result<()> {
        self.close(RECEIVER);
        let has_sender_closed = matches!(self.has_closed(SENDER), Ok(true));
        if has_sender_closed && ring.has_message() { Err(Error::untaken()) } else { Ok(()) }
    }

    /// Leaves cleanly. A panic is a crash, so the peer is told that this side was lost.
    pub fn close(&self, own: Side) {
        if !std::thread::panicking() {
            self.region.view().store(own.closed, CLOSED, Release);
        }
        // Two sides that close at once each look at the other's mark next, and one must see it.
        Region::fence();
        self.control.hang_up();
    }
}

/// Tells the peer which CPU this side runs on, and says whether the peer last ran there too, or
/// knows of another reader that did.
#[inline]
pub fn share_cpu(region: &Region, own: Side, peer: Side) -> bool {
    let cpu = rustix::thread::sched_getcpu() as u64 + 1;
    // The peer reads this line for every message, so it is written only on a change.
    if region.view().load(own.cpu, Relaxed) != cpu {
        region.view().store(own.cpu, cpu, Relaxed);
    }
    region.view().load(peer.cpu, Relaxed) == cpu
        || (own.cpu == RECEIVER.cpu && region.view().load(CROWDED, Relaxed) != 0)
}
