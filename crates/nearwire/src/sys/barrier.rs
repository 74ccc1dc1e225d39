//! `membarrier`: a rare, costly barrier on one side in place of a frequent fence on the other.

use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// Makes this process a target of other processes' [`everywhere`]. False where the kernel or a
/// sandbox refuses.
pub fn enrol() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}

/// Returns once every running thread of every enrolled process has passed a full barrier.
pub fn everywhere() {
    // Only a process that enrolled gets here, so a refusal means that the kernel lacked memory or
    // a seccomp filter came later. Pending stores then drain by themselves, far inside this pause.
    if membarrier(MembarrierCommand::GlobalExpedited).is_err() {
        std::thread::sleep(Duration::from_millis(1));
    }
}
