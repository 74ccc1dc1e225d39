//! `membarrier`: a rare, costly barrier on one side in place of a frequent fence on the other.

use rustix::thread::{MembarrierCommand, membarrier};

/// Makes this process a target of other processes' [`everywhere`]. False where the kernel or a
/// sandbox refuses.
pub fn enrol() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}

/// Makes every running thread of every enrolled process pass a full barrier. Callers do not rely
/// on this barrier alone, so a refusal needs no report.
pub fn everywhere() {
    let _ = membarrier(MembarrierCommand::GlobalExpedited);
}
