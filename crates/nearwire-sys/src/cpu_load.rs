//! Whether other threads keep this thread's CPU busy.
//!
//! A thread that wakes from a sleep usually gets its CPU at once, even from a busy loop, so it
//! cannot tell from its own delays. The CPU's idle time in `/proc/stat` shows it.

use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};

use crate::clock::{monotonic, thread_cpu_time};
use crate::fd;

/// The least time between two samples, in nanoseconds. `/proc/stat` counts in hundredths of a second.
const INTERVAL: u64 = 200_000_000;
/// A sample is slow on a large machine. The next waits at least this many times as long as it took.
const COST_FACTOR: u64 = 2000;
/// More than the longest line about a CPU.
const LINE: usize = 256;

#[derive(Clone, Copy, Debug)]
struct Sample {
    cpu: usize,
    /// The monotonic clock, the thread's CPU time, and the time for which no thread wanted `cpu`.
    at: u64,
    own: u64,
    unused: u64,
}

/// Samples the load now and then. It allocates nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuLoad {
    last: Option<Sample>,
    next_sample: u64,
    is_busy: bool,
}

impl CpuLoad {
    /// Whether others used over half of the CPU between the last two samples. False if the system
    /// does not say. `now` is the monotonic clock.
    pub fn is_busy(&mut self, now: u64) -> bool {
        if now >= self.next_sample {
            self.sample(now);
            self.next_sample = now + INTERVAL.max((monotonic() - now) * COST_FACTOR);
        }
        self.is_busy
    }

    fn sample(&mut self, at: u64) {
        let (cpu, own) = (rustix::thread::sched_getcpu(), thread_cpu_time());
        // The thread may have moved, so the CPU of the last sample is looked up as well.
        let [unused, unused_there] = unused_times([cpu, self.last.map_or(cpu, |last| last.cpu)]);
        self.is_busy = self.last.zip(unused_there).is_some_and(|(last, unused)| {
            let available = unused.saturating_sub(last.unused) + own.saturating_sub(last.own);
            available < (at - last.at) / 2
        });
        self.last = unused.map(|unused| Sample { cpu, at, own, unused });
    }
}

/// For each of the CPUs, the nanoseconds for which no thread has wanted it since the boot.
fn unused_times(cpus: [usize; 2]) -> [Option<u64>; 2] {
    let mut times = [None; 2];
    let Ok(file) = fd::open("/proc/stat", OFlags::RDONLY, Mode::empty()) else { return times };
    let tick = 1_000_000_000 / rustix::param::clock_ticks_per_second();
    for_cpu_lines(&file, |line| {
        let Some((cpu, ticks)) = parse(line) else { return };
        for (time, _) in times.iter_mut().zip(cpus).filter(|&(_, wanted)| wanted == cpu) {
            *time = Some(ticks.saturating_mul(tick));
        }
    });
    times
}

/// Calls `visit` for each of the lines at the file's start that begin with `cpu`.
fn for_cpu_lines(file: &OwnedFd, mut visit: impl FnMut(&[u8])) {
    let (mut buffer, mut kept) = ([0; 8 * LINE], 0);
    while let Ok(read @ 1..) = rustix::io::read(file, &mut buffer[kept..]) {
        let end = kept + read;
        kept = 0;
        for line in buffer[..end].split_inclusive(|&byte| byte == b'\n') {
            match line {
                [b'c', b'p', b'u', .., b'\n'] => visit(line),
                [.., b'\n'] => return,
                unfinished => kept = unfinished.len(),
            }
        }
        buffer.copy_within(end - kept..end, 0);
    }
}

/// A CPU's number and its unused ticks, from `cpuN user nice system idle iowait irq softirq steal`.
/// Some sandboxes show only zeroes, which say nothing.
fn parse(line: &[u8]) -> Option<(usize, u64)> {
    let mut words = std::str::from_utf8(line).ok()?.split_ascii_whitespace();
    let cpu = words.next()?.strip_prefix("cpu")?.parse().ok()?;
    let mut after = |skipped| words.nth(skipped)?.parse::<u64>().ok();
    let (idle, iowait, steal) = (after(3)?, after(0)?, after(2)?);
    (idle > 0).then(|| (cpu, idle.saturating_add(iowait).saturating_add(steal)))
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    #[test]
    fn every_cpu_of_a_large_machine_is_found() {
        let mut file = tempfile::tempfile().unwrap();
        writeln!(file, "cpu  1 2 3 4 5 6 7 8 0 0").unwrap();
        for cpu in 0..500 {
            writeln!(file, "cpu{cpu} 9 9 9 {} 20 9 9 300 0 0", cpu + 1).unwrap();
        }
        writeln!(file, "cpu500 0 0 0 0 0 0 0 0 0 0\nintr {}", "1 ".repeat(5000)).unwrap();
        file.rewind().unwrap();
        let mut found = Vec::new();
        for_cpu_lines(&file.into(), |line| found.extend(parse(line)));
        assert_eq!(found, (0..500).map(|cpu| (cpu, cpu as u64 + 321)).collect::<Vec<_>>());
    }

    #[test]
    fn a_busy_loop_on_the_same_cpu_is_noticed() {
        let mut here = rustix::thread::CpuSet::new();
        here.set(rustix::thread::sched_getcpu());
        rustix::thread::sched_setaffinity(None, &here).unwrap();
        std::thread::scope(|scope| {
            let watcher = scope.spawn(|| {
                let mut load = CpuLoad::default();
                assert!(!load.is_busy(monotonic()), "one sample says nothing");
                (0..300).any(|_| {
                    std::thread::sleep(std::time::Duration::from_millis(100));
                    load.is_busy(monotonic())
                })
            });
            while !watcher.is_finished() {}
            assert!(watcher.join().unwrap());
        });
    }
}
