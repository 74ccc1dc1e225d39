//! Chooses the CPUs of the two sides, and measures how far apart they are.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::proc;

/// The CPUs that this thread may use.
pub fn allowed() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect())
}

/// The file that lists the CPUs which share a core with `cpu`.
pub(crate) fn siblings_file(cpu: usize) -> String {
    format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
}

/// Two allowed CPUs, on different cores if possible. If only one is allowed, it is given twice.
pub fn choose_two() -> Result<[usize; 2]> {
    let cpus = allowed()?;
    let first = *cpus.first().context("no CPU is allowed")?;
    let core = |cpu| proc::read(siblings_file(cpu));
    let second = cpus.iter().find(|&&cpu| core(cpu) != core(first)).or(cpus.get(1));
    Ok([first, *second.unwrap_or(&first)])
}

/// Keeps this thread on one CPU.
pub fn pin(cpu: usize) -> Result<()> {
    confine(&[cpu])
}

/// Keeps this thread on these CPUs, among which the kernel may move it.
pub fn confine(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu}");
        set.set(cpu);
    }
    let failure = || format!("cannot move to CPU {}", cpus.iter().join(" or "));
    sched_setaffinity(None, &set).with_context(failure)
}

/// The nanoseconds that a cache line takes from one CPU to the other and back. It is `None` on one
/// CPU, or if they are too busy to tell within 20 ms.
pub(crate) fn round_trip(cpus: [usize; 2]) -> Option<f64> {
    const TRIPS: u32 = 500;
    if cpus[0] == cpus[1] {
        return None;
    }
    let (turn, start) = (&AtomicU32::new(0), Instant::now());
    // The two sides take turns to add 1. They warm up for `TRIPS` trips, and time as many more.
    let take_turns = move |side: u32| {
        pin(cpus[side as usize]).ok()?;
        let mut warm = start;
        for trip in 0..2 * TRIPS {
            let mut spins = 0u32;
            while turn.load(Ordering::Acquire) != 2 * trip + side {
                spins = spins.wrapping_add(1);
                if spins.is_multiple_of(1 << 14) && start.elapsed() > Duration::from_millis(20) {
                    return None;
                }
            }
            turn.store(2 * trip + side + 1, Ordering::Release);
            if trip == TRIPS - 1 {
                warm = Instant::now();
            }
        }
        Some(warm.elapsed().as_nanos() as f64 / f64::from(TRIPS))
    };
    std::thread::scope(|scope| {
        let spawn =
            |side| std::thread::Builder::new().spawn_scoped(scope, move || take_turns(side));
        let [first, _second] = [0, 1].map(spawn);
        first.ok()?.join().ok()?
    })
}
