//! The machine under the benchmark.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::table;

/// What a run's figures depend on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    /// The processor and the kernel.
    pub summary: String,
    /// The CPUs of the two sides.
    pub cpus: [usize; 2],
    /// Settings and limits, each with its value.
    pub facts: Vec<(String, String)>,
    /// What adds noise, each with its cure.
    pub warnings: Vec<String>,
}

impl Machine {
    /// Reads the machine's settings. It changes none.
    pub fn examine(cpus: [usize; 2]) -> Self {
        let mut machine =
            Self::read(cpus, &|path| Some(std::fs::read_to_string(path).ok()?.trim().to_owned()));
        let allowed = allowed_cpus().map_or(0, |cpus| cpus.len());
        machine.facts.push(("CPUs allowed".into(), allowed.to_string()));
        machine
            .facts
            .extend(crate::doctor::limits().into_iter().map(|[name, value, _]| (name, value)));
        if cfg!(debug_assertions) {
            machine.warnings.push(
                "This is a debug build, so its figures are too slow. Build with --release.".into(),
            );
        }
        machine
    }

    fn read(cpus: [usize; 2], file: &dyn Fn(&str) -> Option<String>) -> Self {
        let of_cpu = |cpu: usize, name| file(&format!("/sys/devices/system/cpu/cpu{cpu}/{name}"));
        let on_off = |on: bool| String::from(if on { "on" } else { "off" });
        let governor = of_cpu(cpus[0], "cpufreq/scaling_governor");
        let no_turbo = file("/sys/devices/system/cpu/intel_pstate/no_turbo").map(|no| no == "0");
        let turbo =
            no_turbo.or(file("/sys/devices/system/cpu/cpufreq/boost").map(|boost| boost == "1"));
        let random = file("/proc/sys/kernel/randomize_va_space").map(|level| level != "0");
        let flags = file("/proc/cpuinfo").filter(|info| info.contains("\nflags"));
        let guest = file("/sys/hypervisor/type")
            .map(|_| true)
            .or(flags.map(|info| info.contains(" hypervisor")));
        let load =
            file("/proc/loadavg").and_then(|text| text.split(' ').next()?.parse::<f64>().ok());
        let group = file("/proc/self/cgroup")
            .and_then(|text| Some(text.split_once("0::")?.1.lines().next()?.to_owned()));
        let quota = group.and_then(|group| file(&format!("/sys/fs/cgroup{group}/cpu.max")));
        let cores = cpus.map(|cpu| of_cpu(cpu, "topology/thread_siblings_list"));
        let one_core = cores[0].is_some() && cores[0] == cores[1];

        let warnings = [
            (
                governor.as_ref().is_some_and(|name| name != "performance"),
                "The CPU's frequency follows its load. Run: sudo cpupower frequency-set -g performance",
            ),
            (
                turbo == Some(true),
                "Turbo is on, so the frequency follows the heat. In /sys/devices/system/cpu, write 0 to cpufreq/boost or 1 to intel_pstate/no_turbo.",
            ),
            (
                guest == Some(true),
                "This is a virtual machine, whose host may move or pause its CPUs. Trust the ratios, or use dedicated cores.",
            ),
            (
                load.is_some_and(|load| load > 1.0),
                "Other programs were running in the last minute. Stop them, or choose quiet CPUs with --cpus.",
            ),
            (
                quota.as_ref().is_some_and(|quota| !quota.starts_with("max")),
                "A cgroup's CPU quota can pause the subjects. Lift it, or use a cpuset in its place.",
            ),
            (
                cpus[0] == cpus[1],
                "Both sides are on one CPU, so every message costs a context switch. Allow two for the usual case.",
            ),
            (
                cpus[0] != cpus[1] && one_core,
                "The two CPUs are threads of one core. Choose others with --cpus.",
            ),
        ];
        let facts = [
            ("governor", governor),
            ("turbo", turbo.map(on_off)),
            ("address randomisation", random.map(on_off)),
            ("virtual machine", guest.map(|guest| if guest { "yes" } else { "no" }.into())),
            ("load", load.map(|load| load.to_string())),
            ("CPU quota", quota),
        ];
        Self {
            summary: describe(),
            cpus,
            facts: facts
                .map(|(name, value)| (name.into(), value.unwrap_or("unknown".into())))
                .into(),
            warnings: warnings
                .iter()
                .filter(|(applies, _)| *applies)
                .map(|&(_, text)| text.into())
                .collect(),
        }
    }

    /// Sums up the [`distance`]s that were taken before the rounds.
    pub(crate) fn note_distances(&mut self, mut all: Vec<f64>) {
        all.sort_by(f64::total_cmp);
        let Some(&near) = all.get(all.len() / 20) else { return };
        let far = all[all.len() - 1 - all.len() / 20];
        let range = format!("{} to {}", table::time(near), table::time(far));
        if far > 2.0 * near {
            self.warnings.push(format!(
                "The round trip between the two CPUs moved from {range} during the run. Times move with it, and paired ratios far less. Pin the virtual CPUs on the host, or add --rounds."
            ));
        }
        self.facts.insert(0, ("core-to-core round trip".into(), range));
    }
}

/// The time for a cache line to go from one CPU to the other and back. `None` on one CPU, or if
/// they are too busy to tell.
pub(crate) fn distance(cpus: [usize; 2]) -> Option<f64> {
    const TRIPS: u32 = 500;
    if cpus[0] == cpus[1] {
        return None;
    }
    let (ball, start) = (AtomicU32::new(0), Instant::now());
    let play = |side: u32| {
        pin(cpus[side as usize]).ok()?;
        let mut timed = start;
        for trip in 0..2 * TRIPS {
            let mut spins = 0u32;
            while ball.load(Ordering::Acquire) != 2 * trip + side {
                spins = spins.wrapping_add(1);
                if spins.is_multiple_of(1 << 14) && start.elapsed() > Duration::from_millis(20) {
                    return None;
                }
            }
            ball.store(2 * trip + side + 1, Ordering::Release);
            if trip == TRIPS - 1 {
                timed = Instant::now();
            }
        }
        Some(timed.elapsed().as_nanos() as f64 / f64::from(TRIPS))
    };
    std::thread::scope(|scope| {
        let [first, _] =
            [0, 1].map(|side| std::thread::Builder::new().spawn_scoped(scope, move || play(side)));
        first.ok()?.join().ok()?
    })
}

pub(crate) fn allowed_cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect())
}

/// Checks that this process may use `cpus`.
pub(crate) fn allow(cpus: [usize; 2]) -> Result<[usize; 2]> {
    let allowed = allowed_cpus()?;
    match cpus.iter().find(|cpu| !allowed.contains(cpu)) {
        Some(cpu) => bail!("CPU {cpu} is not among those that this process may use: {allowed:?}"),
        None => Ok(cpus),
    }
}

/// Two of the CPUs that this process may use, on different cores if it can. With one, that twice.
pub fn two_cpus() -> Result<[usize; 2]> {
    let cpus = allowed_cpus()?;
    let first = *cpus.first().context("no CPU is allowed")?;
    let core = |cpu| {
        std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
            .ok()
    };
    let second = cpus.iter().find(|&&cpu| core(cpu) != core(first)).or(cpus.get(1));
    Ok([first, *second.unwrap_or(&first)])
}

/// Keeps this thread on one CPU.
pub fn pin(cpu: usize) -> Result<()> {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn warnings(files: &[(&str, &str)]) -> Vec<String> {
        let file = |path: &str| {
            files.iter().find(|(end, _)| path.ends_with(end)).map(|&(_, text)| text.into())
        };
        Machine::read([0, 1], &file).warnings
    }

    #[test]
    fn each_source_of_noise_is_named_with_its_cure() {
        let quiet = [
            ("governor", "performance"),
            ("no_turbo", "1"),
            ("loadavg", "0.10 9 9"),
            ("self/cgroup", "0::/a"),
            ("a/cpu.max", "max 100000"),
        ];
        assert_eq!(warnings(&quiet), [""; 0]);
        for (noisy, cure) in [
            (("governor", "powersave"), "cpupower"),
            (("no_turbo", "0"), "no_turbo"),
            (("cpuinfo", "processor\nflags: fpu hypervisor"), "dedicated cores"),
            (("loadavg", "3.50 0 0"), "Stop them"),
            (("a/cpu.max", "50000 100000"), "cpuset"),
            (("thread_siblings_list", "0-1"), "--cpus"),
        ] {
            let found = warnings(&[&[noisy][..], &quiet].concat());
            assert!(found.len() == 1 && found[0].contains(cure), "{found:?}");
        }
    }
}
