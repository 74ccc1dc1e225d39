//! What a side uses while it is measured.

use std::array;
use std::time::Duration;

use itertools::{Itertools, chain};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::machine::proc;
use crate::results::job::Sample;

/// A meter makes this system call as it starts, only to show strace where the measurement begins.
pub const START_CALL: &str = "getpriority";
/// A meter makes this one as it stops. No subject makes either.
pub const STOP_CALL: &str = "uname";

/// In nanoseconds. `cpu` is exact, and the kernel splits it into `user` and `system` by sampling.
const TIMES: [&str; 3] = ["cpu", "user", "system"];
const EVENTS: [&str; 3] = ["switches", "minor_faults", "major_faults"];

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
    /// When the measurement began and ended, by [`now`].
    pub start: u64,
    pub end: u64,
    /// The [`TIMES`] and then the [`EVENTS`].
    counts: [u64; 6],
    /// Not every kernel shows these.
    migrations: Option<u64>,
}

impl Usage {
    pub fn elapsed(&self) -> f64 {
        (self.end - self.start) as f64
    }

    /// The share of one CPU that it took.
    pub fn cpu_share(&self) -> f64 {
        self.counts[0] as f64 / self.elapsed().max(1.0)
    }

    /// Adds another side's counts to this one's.
    pub fn plus(self, other: Self) -> Self {
        let counts = array::from_fn(|index| self.counts[index] + other.counts[index]);
        Self { counts, migrations: chain(self.migrations, other.migrations).sum1(), ..self }
    }

    /// The figures that every result has. `ns` is the time for one of `messages`.
    pub fn sample(ns: f64, messages: u64, [sender, receiver]: [Self; 2]) -> Sample {
        let both = sender.plus(receiver);
        let mut sample = Sample::new(ns, messages)
            .with("cpu_ns", both.counts[0] as f64 / messages as f64)
            .with("migrations", both.migrations.map(|count| count as f64));
        for (name, &count) in EVENTS.iter().zip(&both.counts[TIMES.len()..]) {
            sample = sample.with(name, count as f64);
        }
        for (side, usage) in [("sender", sender), ("receiver", receiver)] {
            for (name, ns) in TIMES.iter().zip(usage.counts) {
                sample = sample.with(&format!("{side}_{name}_total_ns"), ns as f64);
            }
        }
        sample
    }
}

/// A measurement that is under way.
pub struct Meter {
    whose: UsageWho,
    /// The totals when it started.
    before: Usage,
}

impl Meter {
    /// Counts all threads, and the children that are waited for meanwhile.
    pub fn process() -> Self {
        Self::start(UsageWho::RUSAGE_SELF)
    }

    pub fn thread() -> Self {
        Self::start(UsageWho::RUSAGE_THREAD)
    }

    /// Reading the migrations is slow, so both here and in `stop` it lies outside the other counts.
    fn start(whose: UsageWho) -> Self {
        let (migrations, counts) = (migrations(), counts(whose));
        let _ = rustix::process::getpriority_process(None);
        Self { whose, before: Usage { start: now(), end: 0, counts, migrations } }
    }

    pub fn stop(self) -> Usage {
        let (end, before) = (now(), self.before);
        rustix::system::uname();
        let after = counts(self.whose);
        let counts = array::from_fn(|index| after[index].saturating_sub(before.counts[index]));
        let migrations = migrations().zip(before.migrations).map(|(after, before)| after - before);
        Usage { end, counts, migrations, ..before }
    }
}

/// The totals so far, in the order of [`Usage::counts`].
fn counts(whose: UsageWho) -> [u64; 6] {
    let own = rusage(whose);
    let (children, clock) = match whose {
        UsageWho::RUSAGE_THREAD => ([0; 6], ClockId::ThreadCPUTime),
        _ => (rusage(UsageWho::RUSAGE_CHILDREN), ClockId::ProcessCPUTime),
    };
    let mut counts = array::from_fn(|index| own[index] + children[index]);
    // For this side's own CPU time, the clock is more exact.
    counts[0] = nanoseconds(clock) + children[0];
    counts
}

fn rusage(whose: UsageWho) -> [u64; 6] {
    let Ok(used) = getrusage(whose) else { return [0; 6] };
    let [user, system] = [used.user_time(), used.system_time()].map(|it| it.num_nanoseconds());
    let switches = used.voluntary_context_switches() + used.involuntary_context_switches();
    let events = [switches, used.minor_page_faults(), used.major_page_faults()];
    let [switches, minor, major] = events.map(|count| count as u64);
    [(user + system) as u64, user as u64, system as u64, switches, minor, major]
}

fn migrations() -> Option<u64> {
    proc::field("/proc/thread-self/sched", "se.nr_migrations")?.parse().ok()
}
