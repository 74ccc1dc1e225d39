//! What a side uses while it is measured.
#![allow(unsafe_code)]

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::job::Sample;

/// Nanoseconds on a clock that all processes share.
#[inline]
pub fn now() -> u64 {
    nanoseconds(ClockId::Monotonic)
}

#[inline]
fn nanoseconds(clock: ClockId) -> u64 {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_nanos() as u64
}

/// What one side, or several together, used.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// When the measurement began and ended.
    pub span: [u64; 2],
    /// In the order of [`NAMES`]. Not every kernel shows migrations.
    counts: [Option<u64>; 7],
}

/// `cpu` is exact. The kernel splits it into `user` and `system` by sampling.
const NAMES: [&str; 7] =
    ["cpu", "user", "system", "switches", "migrations", "minor_faults", "major_faults"];

impl Usage {
    pub fn elapsed(&self) -> f64 {
        (self.span[1] - self.span[0]) as f64
    }

    /// No use at all, at the same time.
    pub fn nothing(self) -> Self {
        Self { counts: [Some(0); 7], ..self }
    }

    pub fn and(self, other: Self) -> Self {
        let span = [self.span[0].min(other.span[0]), self.span[1].max(other.span[1])];
        Self {
            span,
            counts: std::array::from_fn(|index| Some(self.counts[index]? + other.counts[index]?)),
        }
    }

    /// The figures that every result has. `ns` is the time for one of `messages`.
    pub fn sample(ns: f64, messages: u64, [sender, receiver]: [Self; 2]) -> Sample {
        let mut sample = Sample::default().with("ns", ns).with("messages", messages as f64);
        let both = sender.and(receiver).counts.map(|count| count.map(|count| count as f64));
        sample.figures.extend(both[0].map(|cpu| ("cpu_ns".into(), cpu / messages as f64)));
        sample.figures.extend(
            NAMES.iter().zip(both).skip(3).filter_map(|(&name, count)| Some((name.into(), count?))),
        );
        for (side, usage) in [("sender", sender), ("receiver", receiver)] {
            let times = NAMES.iter().zip(usage.counts).take(3);
            sample
                .figures
                .extend(times.filter_map(|(name, ns)| {
                    Some((format!("{side}_{name}_total_ns"), ns? as f64))
                }));
        }
        sample
    }
}

/// A measurement that is under way.
pub struct Meter {
    whole_process: bool,
    start: u64,
    counts: [Option<u64>; 7],
}

impl Meter {
    /// Counts all threads, and the children that are waited for meanwhile.
    pub fn process() -> Self {
        Self::start(true)
    }

    pub fn thread() -> Self {
        Self::start(false)
    }

    fn start(whole_process: bool) -> Self {
        let counts = counts(whole_process, migrations());
        // This call and the one in `stop` show a tracer where the measurement lies. In a PID
        // namespace both can return 0, which rustix's forms of them do not allow for.
        // SAFETY: it takes and returns plain numbers.
        unsafe { libc::getpgid(0) };
        Self { whole_process, start: now(), counts }
    }

    pub fn stop(self) -> Usage {
        let span = [self.start, now()];
        // SAFETY: it takes and returns plain numbers.
        unsafe { libc::getsid(0) };
        let mut after = counts(self.whole_process, None);
        after[4] = migrations();
        Usage {
            span,
            counts: std::array::from_fn(|index| {
                Some(after[index]?.saturating_sub(self.counts[index]?))
            }),
        }
    }
}

fn counts(whole_process: bool, migrations: Option<u64>) -> [Option<u64>; 7] {
    let (own, children) = match whole_process {
        true => (rusage(libc::RUSAGE_SELF), rusage(libc::RUSAGE_CHILDREN)),
        false => (rusage(libc::RUSAGE_THREAD), [0; 5]),
    };
    let cpu =
        nanoseconds(if whole_process { ClockId::ProcessCPUTime } else { ClockId::ThreadCPUTime });
    let [user, system, switches, minor, major] =
        std::array::from_fn(|index| Some(own[index] + children[index]));
    [Some(cpu + children[0] + children[1]), user, system, switches, migrations, minor, major]
}

fn rusage(who: libc::c_int) -> [u64; 5] {
    // SAFETY: zeroes are a valid `rusage`, which is all that the call writes.
    let used = unsafe {
        let mut used: libc::rusage = std::mem::zeroed();
        libc::getrusage(who, &raw mut used);
        used
    };
    let ns = |time: libc::timeval| time.tv_sec as u64 * 1_000_000_000 + time.tv_usec as u64 * 1000;
    [
        ns(used.ru_utime),
        ns(used.ru_stime),
        (used.ru_nvcsw + used.ru_nivcsw) as u64,
        used.ru_minflt as u64,
        used.ru_majflt as u64,
    ]
}

fn migrations() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/thread-self/sched").ok()?;
    text.lines().find(|line| line.starts_with("se.nr_migrations"))?.rsplit(' ').next()?.parse().ok()
}
