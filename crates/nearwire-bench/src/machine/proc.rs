//! Reads what the kernel shows in `/proc` and `/sys`.

use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;
use rustix::process::Signal;

/// A file's text, without the white space around it.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().into())
}

/// The value of `name` in a file of `name: value` lines.
pub fn field(path: &str, name: &str) -> Option<String> {
    let text = read(path)?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().into())
}

/// A [`field`] that holds an amount of memory, in bytes.
pub fn bytes(path: &str, name: &str) -> Option<f64> {
    let kib: f64 = field(path, name)?.strip_suffix(" kB")?.parse().ok()?;
    Some(kib * 1024.0)
}

/// Whether one of a process's sets of signals, such as `SigIgn` for the ignored ones, has `signal`.
pub fn has_signal(pid: impl Display, set: &str, signal: Signal) -> bool {
    let digits = field(&format!("/proc/{pid}/status"), set).unwrap_or_default();
    u64::from_str_radix(&digits, 16).is_ok_and(|mask| mask & 1 << (signal.as_raw() - 1) != 0)
}

/// The nanoseconds that a process's threads have run for.
pub fn cpu_ns(pid: u32) -> Result<f64> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let statistics = threads.filter_map(|thread| read(thread.path().join("schedstat")));
    let times = statistics.filter_map(|text| text.split(' ').next()?.parse::<f64>().ok());
    times.sum1().context("this kernel has no /proc/PID/schedstat")
}
