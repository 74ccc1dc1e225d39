//! Each side notes its CPU in the region. A side that finds its peer on the same CPU sleeps instead
//! of spinning, since spinning would only keep the peer from running.

use std::sync::atomic::Ordering::Relaxed;

use crate::memory::layout::{CPU_SHARED, RECEIVER, SENDER, Side};
use crate::memory::region::Region;

/// Notes the writer's CPU, and says whether the reader last ran there too.
#[inline]
pub fn writer_shares_cpu(region: &Region) -> bool {
    shares_cpu(region, SENDER, RECEIVER)
}

/// Notes the reader's CPU, and says whether the writer or another subscriber last ran there too.
#[inline]
pub fn reader_shares_cpu(region: &Region) -> bool {
    shares_cpu(region, RECEIVER, SENDER) || region.load(CPU_SHARED, Relaxed) != 0
}

#[inline(always)]
fn shares_cpu(region: &Region, own: Side, peer: Side) -> bool {
    let cpu = rustix::thread::sched_getcpu() as u64 + 1;
    region.update_hint(own.cpu, cpu);
    region.load(peer.cpu, Relaxed) == cpu
}
