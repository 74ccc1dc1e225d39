//! What a writer does after a message, unless its reader is busy: it wakes the reader, and tells it
//! where this side runs and when the next message is due.
//!
//! The first wake-ups are packets on the socket, which take the reader two more system calls to
//! remove. A writer that has to wake its reader often offers it an [`EdgeEvent`] instead, and uses
//! that once the reader has marked in the region that it watches it.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::clock::monotonic;
use nearwire_sys::edge_event::EdgeEvent;
use nearwire_sys::fd;

use super::link::Link;
use crate::memory::layout::{DUE, RECEIVER, SENDER, WATCHES_EVENT, packet};
use crate::memory::region::Region;
use crate::transport::shm::ring::cpu_hint::writer_shares_cpu;
use crate::transport::shm::ring::schedule::Schedule;
use crate::transport::shm::ring::wake_flag::WakeFlag;

/// The wake-up with this number offers the event. A connection that is brief, or always busy or
/// idle, never spends a descriptor on one.
const OFFER_AT: u32 = 16;

#[derive(Debug)]
pub struct Waker {
    pub flag: WakeFlag<Region>,
    event: Option<EdgeEvent>,
    /// How many wake-ups went over the socket.
    packets: u32,
    schedule: Schedule,
}

impl Waker {
    pub fn new(link: &Link) -> Self {
        let flag = link.wake_flag(SENDER, RECEIVER);
        Self { flag, event: None, packets: 0, schedule: Schedule::default() }
    }

    /// Whether the reader has often been idle when a message came, so that any delay before a message
    /// adds to its latency.
    pub fn is_often_awaited(&self) -> bool {
        self.packets >= OFFER_AT || self.schedule.is_trusted()
    }

    /// Call after publishing up to `position`. False if the reader turns out to have hung up.
    #[inline(always)]
    pub fn published(&mut self, link: &Link, position: u64) -> bool {
        self.flag.are_both_busy() || self.notify(link, position)
    }

    #[inline(never)]
    fn notify(&mut self, link: &Link, position: u64) -> bool {
        let must_wake = self.flag.is_wake_requested(position);
        // The hints come before the wake-up, which may hand this CPU to the reader at once.
        link.region.store(DUE, self.schedule.note(monotonic()).unwrap_or(0), Relaxed);
        if !must_wake {
            return true;
        }
        writer_shares_cpu(&link.region);
        let is_watched = link.region.load(WATCHES_EVENT, Relaxed) != 0;
        if is_watched && self.event.as_ref().is_some_and(EdgeEvent::wake) {
            return true;
        }
        self.packets = self.packets.saturating_add(1);
        (self.packets == OFFER_AT && self.offer_event(link)) || link.control.wake()
    }

    /// True if the offer was sent, which wakes the reader too. Without it the socket goes on serving.
    #[cold]
    pub fn offer_event(&mut self, link: &Link) -> bool {
        self.packets = OFFER_AT;
        let event = EdgeEvent::new().ok().filter(|event| !fd::is_scarce(event));
        let send = |event: &EdgeEvent| link.control.try_send(&[packet::EVENT], &[event.as_fd()]);
        self.event = event.filter(|event| send(event).is_ok());
        self.event.is_some()
    }
}
