//! Publishes a channel's records, and wakes the receiver if it sleeps.

use nearwire_sys::clock::Tick;

use super::receiver_death::ReceiverWatch;
use crate::error::{Error, Result};
use crate::memory::layout::{RECEIVER, SENDER};
use crate::memory::region::Region;
use crate::transport::shm::connection::link::Link;
use crate::transport::shm::ring::buffer::Writer;
use crate::transport::shm::ring::room_wait::RingWriter;
use crate::transport::shm::ring::wake_flag::WakeFlag;

#[derive(Debug)]
pub struct RecordWriter {
    pub ring: Writer<Region>,
    wake_flag: WakeFlag<Region>,
    /// The position after the last message. Records about segments may follow it.
    pub last_message: u64,
    pub receiver: ReceiverWatch,
}

impl RecordWriter {
    pub fn new(link: Link) -> Self {
        Self {
            ring: Writer::new(link.region.clone()),
            wake_flag: link.wake_flag(SENDER, RECEIVER),
            last_message: 0,
            receiver: ReceiverWatch::new(link),
        }
    }

    /// Publishes a record that is a message. False if there is no room.
    #[inline(always)]
    pub fn push_message(&mut self, kind: u8, tag: u8, payload: &[u8]) -> bool {
        let Some(position) = self.ring.push(kind, tag, payload) else { return false };
        self.last_message = position;
        self.wake_receiver(position);
        true
    }

    /// Publishes a record about a segment, for which there must be room.
    pub fn push_segment(&mut self, kind: u8, segment: usize) {
        let position = self.ring.push(kind, 0, &(segment as u64).to_ne_bytes());
        self.wake_receiver(position.expect("there is room"));
    }

    #[inline(always)]
    fn wake_receiver(&mut self, position: u64) {
        if self.wake_flag.must_wake(position) && !self.receiver.link.control.wake() {
            // The receiver has hung up, and the next check will find out why.
            self.receiver.checked = Tick::STALE;
        }
    }

    /// Reads the receiver's position again.
    pub fn refresh(&mut self) -> Result<u64> {
        refresh(&mut self.ring).map_err(|error| self.receiver.fail(error))
    }

    /// Whether the receiver has reached `position`. It reads the shared word only if it must.
    pub fn has_taken(&mut self, position: u64) -> Result<bool> {
        Ok(self.ring.taken() >= position || self.refresh()? >= position)
    }

    /// Whether the last message was still in the ring at the last [`refresh`](Self::refresh).
    pub fn has_untaken(&self) -> bool {
        self.ring.taken() < self.last_message
    }

    pub fn fail_if_gone(&mut self) -> Result<()> {
        self.receiver.fail_if_gone(|| Ok(refresh(&mut self.ring)? < self.last_message))
    }
}

fn refresh(ring: &mut Writer<Region>) -> Result<u64> {
    ring.refresh().map_err(|_| Error::corrupt("position in the ring"))
}

impl RingWriter for RecordWriter {
    fn region(&self) -> &Region {
        &self.receiver.link.region
    }

    fn wake_flag(&mut self) -> &mut WakeFlag<Region> {
        &mut self.wake_flag
    }

    fn has_reached(&mut self, position: u64) -> bool {
        // An error is final, so the caller finds it with its next `fail_if_gone`.
        self.has_taken(position).unwrap_or(true)
    }
}
