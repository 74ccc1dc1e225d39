//! A process that only computes, in the place of whatever else a busy machine does.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::follower::Follower;
use super::subprocess::wait_until;
use crate::machine::cpus;

/// Starts one that may run on any of `cpus`, and waits until it runs. The kernel kills it when this
/// process ends, however that happens. This process must have only one thread.
pub fn start(cpus: &[usize]) -> Result<()> {
    let running = nearwire_sys::child_closure::shared_counter()?;
    Follower::<()>::fork(cpus[0], || {
        cpus::confine(cpus)?;
        running.store(1, Ordering::Relaxed);
        // A spin hint would invite a virtual machine's host to take the CPU away.
        loop {
            std::hint::black_box(());
        }
    })?;
    let has_started = wait_until(Duration::from_secs(30), || running.load(Ordering::Relaxed) == 1);
    ensure!(has_started, "a busy loop did not start");
    Ok(())
}
