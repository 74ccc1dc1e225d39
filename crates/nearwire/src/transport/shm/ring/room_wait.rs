//! A writer's wait for its reader to reach a position: spin, raise the wake-up flag, check once
//! more, and sleep. The sleep is left to the caller, because a sender sleeps on one socket and a
//! publisher on many.

use std::time::Duration;

use super::cpu_hint::writer_shares_cpu;
use super::wake_flag::{Recheck, WakeFlag};
use crate::address::options::Wait;
use crate::memory::region::Region;
use crate::wait::deadline::Deadline;
use crate::wait::spin::WaitPolicy;

/// The writing end of a ring, as a wait for room sees it.
pub trait RingWriter {
    fn region(&self) -> &Region;

    fn wake_flag(&mut self) -> &mut WakeFlag<Region>;

    /// Whether the wait is over: the reader has reached `position`, or will never do so.
    fn has_reached(&mut self, position: u64) -> bool;
}

/// The reader's position once a quarter of a full queue is free. A writer first waits a moment for
/// this, so that a slow reader does not have to wake it for every message.
pub fn batch_position(written: u64, capacity: usize) -> u64 {
    written.saturating_sub((capacity - capacity / 4) as u64)
}

#[derive(Debug)]
pub struct RoomWait {
    policy: WaitPolicy,
    recheck: Recheck,
}

impl RoomWait {
    pub fn new(wait: Wait) -> Self {
        Self { policy: WaitPolicy::new(wait), recheck: Recheck::default() }
    }

    /// False with `?wait=spin`.
    pub fn sleeps(&self) -> bool {
        self.policy.sleeps()
    }

    /// Spins until the reader reaches `position`. False if it is time to sleep instead. `last_len`
    /// is the length of the last message, which the reader may need a while to copy.
    pub fn spin<W: RingWriter>(
        &mut self,
        writer: &mut W,
        position: u64,
        last_len: usize,
        deadline: &mut Deadline,
    ) -> bool {
        let shares_cpu = |writer: &W| writer_shares_cpu(writer.region());
        let poll = |writer: &mut W| writer.has_reached(position).then_some(());
        self.policy.spin_for_room(writer, last_len, deadline, shares_cpu, poll).is_some()
    }

    /// Asks the reader for a wake-up at `position`. True if the caller should now sleep, for no
    /// longer than [`cap`](Self::cap) allows. Either way it must lower the flag before it writes.
    pub fn request_wake(&mut self, writer: &mut impl RingWriter, position: u64) -> bool {
        let fence = writer.wake_flag().raise(position);
        self.recheck.note(fence);
        !fence.then::<Region, _>(|| writer.has_reached(position))
    }

    /// Shortens the timeout of a sleep, if a [`Recheck`] is due before it.
    pub fn cap(&mut self, timeout: Option<Duration>) -> Option<Duration> {
        self.recheck.cap(timeout)
    }
}
