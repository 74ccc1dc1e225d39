//! How much CPU time the process's cgroups allow it.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The quota in CPUs: 0.5 if the process may run half of the time, and infinity without a limit.
/// It is read once.
pub fn cpus() -> f32 {
    // Unlike a `OnceLock`, an atomic cannot be left locked by a fork. 0 means not read yet.
    static BITS: AtomicU32 = AtomicU32::new(0);
    if BITS.load(Relaxed) == 0 {
        let memberships = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        BITS.store(lowest(&memberships, Path::new("/sys/fs/cgroup")).to_bits(), Relaxed);
    }
    f32::from_bits(BITS.load(Relaxed))
}

/// The lowest quota of the cgroups in `memberships` and their ancestors. A container may see its own
/// cgroup as `root` under a path that names the host's, so directories that are missing are skipped.
fn lowest(memberships: &str, root: &Path) -> f32 {
    let mut lowest = f32::INFINITY;
    for line in memberships.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        // Version 2 names no controllers, and has both numbers in one file.
        let (mount, files) = match controllers {
            "" => ("", &["cpu.max"][..]),
            _ if controllers.split(',').any(|controller| controller == "cpu") => {
                ("cpu", &["cpu.cfs_quota_us", "cpu.cfs_period_us"][..])
            }
            _ => continue,
        };
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        let quotas = groups.filter_map(|group| quota(&root.join(mount).join(group), files));
        lowest = quotas.fold(lowest, f32::min);
    }
    lowest
}

/// The first number in the files, divided by the second. No limit is written `max` or -1.
fn quota(group: &Path, files: &[&str]) -> Option<f32> {
    let read = |file: &&str| std::fs::read_to_string(group.join(file)).ok();
    let text = files.iter().map(read).collect::<Option<String>>()?;
    let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
    let (time, period) = (numbers.next()??, numbers.next()??);
    Some(time as f32 / period as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_quota_on_the_way_to_the_root_counts_in_either_version() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/cpu.max", "150000 100000\n"),
            ("pod/app/cpu.max", "max 100000\n"),
            ("pod/small/cpu.max", "25000 100000\n"),
            ("free/cpu.max", "max 100000\n"),
            ("cpu/cpu.cfs_quota_us", "50000\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
            ("cpu/job/cpu.cfs_quota_us", "-1\n"),
            ("cpu/job/cpu.cfs_period_us", "100000\n"),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        for (memberships, cpus) in [
            ("0::/pod/app\n", 1.5),
            ("0::/pod/small\n", 0.25),
            ("0::/free\n", f32::INFINITY),
            ("3:cpuset:/job\n0::/\n", f32::INFINITY),
            ("3:cpu,cpuacct:/job\n0::/\n", 0.5),
            ("3:cpu:/only/the/host/sees/this\n", 0.5),
            ("", f32::INFINITY),
        ] {
            assert_eq!(lowest(memberships, root.path()), cpus, "{memberships}");
        }
    }
}
