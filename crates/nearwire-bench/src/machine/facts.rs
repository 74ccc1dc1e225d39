//! What a run records about the machine, and its warnings of what adds noise.

use serde::{Deserialize, Serialize};

use super::{cpus, limits, proc};
use crate::table;

const GOVERNOR: &str =
    "The CPU's frequency follows its load. Run: sudo cpupower frequency-set -g performance";
const TURBO: &str = "Turbo is on, so the frequency follows the heat. In /sys/devices/system/cpu, write 0 to cpufreq/boost or 1 to intel_pstate/no_turbo.";
const VIRTUAL: &str = "This is a virtual machine, whose host may move or pause its CPUs. Trust the ratios, or use dedicated cores.";
const LOAD: &str =
    "Other programs were running in the last minute. Stop them, or choose quiet CPUs with --cpus.";
const QUOTA: &str =
    "A cgroup's CPU quota can pause the subjects. Lift it, or use a cpuset in its place.";
const ONE_CPU: &str = "Both sides are on one CPU, so every message costs a context switch. Allow two for the usual case.";
const ONE_CORE: &str = "The two CPUs are threads of one core. Choose others with --cpus.";
const DEBUG: &str = "This is a debug build, so its figures are too slow. Build with --release.";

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
    pub(crate) fn examine(cpus: [usize; 2]) -> Self {
        let mut machine = Self::read(cpus, &|path| proc::read(path));
        machine.record("CPUs allowed", cpus::allowed().ok().map(|allowed| allowed.len()));
        machine.facts.extend(limits::list().into_iter().map(|[name, value, _]| (name, value)));
        machine.warn_if(cfg!(debug_assertions), DEBUG);
        machine
    }

    /// `file` gives the text at a path, so that a test can stand in for the kernel.
    fn read(cpus: [usize; 2], file: &dyn Fn(&str) -> Option<String>) -> Self {
        let mut machine = Self { summary: summary(), cpus, ..Self::default() };
        let cpu_file = |name: &str| file(&format!("/sys/devices/system/cpu/{name}"));
        let on_off = |on| if on { "on" } else { "off" };

        let governor = cpu_file(&format!("cpu{}/cpufreq/scaling_governor", cpus[0]));
        machine.warn_if(governor.as_ref().is_some_and(|name| name != "performance"), GOVERNOR);
        machine.record("governor", governor);

        let intel_turbo = cpu_file("intel_pstate/no_turbo").map(|text| text == "0");
        let turbo = intel_turbo.or(cpu_file("cpufreq/boost").map(|text| text == "1"));
        machine.warn_if(turbo == Some(true), TURBO);
        machine.record("turbo", turbo.map(on_off));

        let level = file("/proc/sys/kernel/randomize_va_space");
        machine.record("address randomisation", level.map(|level| on_off(level != "0")));

        let cpu_flags = file("/proc/cpuinfo").filter(|info| info.contains("\nflags"));
        let has_flag = cpu_flags.map(|flags| flags.contains(" hypervisor"));
        let is_virtual = file("/sys/hypervisor/type").map(|_| true).or(has_flag);
        machine.warn_if(is_virtual == Some(true), VIRTUAL);
        machine.record("virtual machine", is_virtual.map(|is| if is { "yes" } else { "no" }));

        let load = file("/proc/loadavg").and_then(|text| text.split(' ').next()?.parse().ok());
        machine.warn_if(load > Some(1.0f64), LOAD);
        machine.record("load", load);

        let cgroups = file("/proc/self/cgroup").unwrap_or_default();
        let cgroup = cgroups.lines().find_map(|line| line.strip_prefix("0::"));
        let quota = cgroup.and_then(|cgroup| file(&format!("/sys/fs/cgroup{cgroup}/cpu.max")));
        machine.warn_if(quota.as_ref().is_some_and(|quota| !quota.starts_with("max")), QUOTA);
        machine.record("CPU quota", quota);

        let cores = cpus.map(|cpu| file(&cpus::siblings_file(cpu)));
        machine.warn_if(cpus[0] == cpus[1], ONE_CPU);
        machine.warn_if(cpus[0] != cpus[1] && cores[0].is_some() && cores[0] == cores[1], ONE_CORE);
        machine
    }

    fn record(&mut self, name: &str, value: Option<impl ToString>) {
        self.facts.push((name.into(), value.map_or("unknown".into(), |value| value.to_string())));
    }

    fn warn_if(&mut self, applies: bool, warning: &str) {
        self.warnings.extend(applies.then(|| warning.into()));
    }

    /// Records the range of the rounds' [`cpus::round_trip`]s, without the outer 5% at each end.
    pub(crate) fn record_round_trips(&mut self, mut times: Vec<f64>) {
        times.sort_by(f64::total_cmp);
        let outliers = times.len() / 20;
        let Some(&near) = times.get(outliers) else { return };
        let far = times[times.len() - 1 - outliers];
        let range = format!("{} to {}", table::time(near), table::time(far));
        let warning = format!(
            "The round trip between the two CPUs moved from {range} during the run. Times move with it, and paired ratios far less. Pin the virtual CPUs on the host, or add --rounds."
        );
        self.warn_if(far > 2.0 * near, &warning);
        self.facts.insert(0, ("core-to-core round trip".into(), range));
    }
}

/// The processor and the kernel, in one line.
pub fn summary() -> String {
    let system = rustix::system::uname();
    let architecture = system.machine().to_string_lossy().into_owned();
    let model = proc::field("/proc/cpuinfo", "model name").unwrap_or(architecture);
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
