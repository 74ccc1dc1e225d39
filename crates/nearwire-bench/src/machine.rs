//! The machine under the benchmark.

use std::time::Duration;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

/// Two of the CPUs that this process may use, on different cores if it can. With one, that twice.
pub fn two_cpus() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let first = *cpus.first().context("no CPU is allowed")?;
    let core = |cpu| {
        std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
            .ok()
    };
    let second = cpus.iter().find(|&&cpu| core(cpu) != core(first)).or(cpus.get(1));
    Ok([first, *second.unwrap_or(&first)])
}

pub(crate) fn pin(cpu: usize) -> Result<()> {
    anyhow::ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu}");
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).with_context(|| format!("cannot move to CPU {cpu}"))
}

/// The user and system time of this process so far, in all its threads.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// The processor and the kernel, in one line.
pub fn describe() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let system = rustix::system::uname();
    let architecture = system.machine().to_string_lossy();
    let model = model.map_or(&*architecture, |(_, model)| model.trim());
    format!("{model}, Linux {}", system.release().to_string_lossy())
}
