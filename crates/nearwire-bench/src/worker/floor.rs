//! The floor: a spinning ring in shared memory or a mapped file, with no checks and no care for a dead peer.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{Child, Command};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::Result;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Port, Shared};
use crate::Job;
use crate::subject::FLOORS;

/// One direction: the reader's count, and after 4 KiB, slots that each start with their number.
struct Lane {
    base: *mut u8,
    stride: usize,
    slots: u64,
    count: u64,
    /// The writer's last sight of the reader's count.
    taken: u64,
}

impl Lane {
    /// The reader's count.
    fn published(&self) -> &AtomicU64 {
        // SAFETY: the lane starts on a page, and is never unmapped.
        unsafe { AtomicU64::from_ptr(self.base.cast()) }
    }

    /// Moves on to the next slot, and gives its number and its payload.
    #[inline(always)]
    fn advance(&mut self) -> (&'static AtomicU64, *mut u8) {
        let slot =
            self.base.wrapping_add(4096 + (self.count & (self.slots - 1)) as usize * self.stride);
        self.count += 1;
        // SAFETY: the slot is aligned and inside the lane, which is never unmapped.
        (unsafe { AtomicU64::from_ptr(slot.cast()) }, slot.wrapping_add(8))
    }
}

pub struct Ring {
    outgoing: Lane,
    incoming: Lane,
    _file: File,
}

impl Ring {
    fn map(job: &Job, file: File, [outgoing, incoming]: [usize; 2]) -> Result<Self> {
        let stride = (job.size + 8).next_multiple_of(64);
        // With one message in flight, more slots than it needs would only cost it the cache.
        let least = if job.experiment == "pingpong" { 1 } else { 4 };
        let slots = ((1 << 20) / stride).max(least).next_power_of_two();
        let lane_len = 4096 + slots * stride;
        file.set_len(2 * lane_len as u64)?;
        let memory = Shared::new(Some(&file), 2 * lane_len)?;
        let lane = |index: usize| {
            let base = memory.at(index * lane_len);
            Lane { base, stride, slots: slots as u64, count: 0, taken: 0 }
        };
        Ok(Self { outgoing: lane(outgoing), incoming: lane(incoming), _file: file })
    }
}

impl Port for Ring {
    fn lead(job: &Job, mut follower: Command) -> Result<(Self, Child)> {
        let file = match job.subject == FLOORS[0] {
            true => File::from(memfd_create("bare", MemfdFlags::CLOEXEC)?),
            false => tempfile::tempfile()?,
        };
        follower.env("BARE_RING", format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()));
        Ok((Self::map(job, file, [0, 1])?, follower.spawn()?))
    }

    fn follow(job: &Job) -> Result<Self> {
        Self::map(
            job,
            File::options().read(true).write(true).open(std::env::var("BARE_RING")?)?,
            [1, 0],
        )
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        let lane = &mut self.outgoing;
        assert!(message.len() + 8 <= lane.stride);
        while lane.count - lane.taken >= lane.slots {
            lane.taken = lane.published().load(Acquire);
            std::hint::spin_loop();
        }
        let ((number, payload), count) = (lane.advance(), lane.count);
        // SAFETY: the reader has left this slot, and the message fits it.
        unsafe { payload.copy_from_nonoverlapping(message.as_ptr(), message.len()) };
        number.store(count, Release);
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        let lane = &mut self.incoming;
        assert!(into.len() + 8 <= lane.stride);
        let ((number, payload), count) = (lane.advance(), lane.count);
        while number.load(Acquire) != count {
            std::hint::spin_loop();
        }
        // SAFETY: the writer has left this slot, and `into` is no longer than it.
        unsafe { payload.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        if count & (lane.slots.div_ceil(4) - 1) == 0 {
            lane.published().store(count, Release);
        }
        Ok(())
    }
}
