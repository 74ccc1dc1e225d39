//! Counts and times system calls under strace, in a pass whose own times are thrown away.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::launcher::{Launcher, Worker};
use crate::results::job::Outcome;
use crate::results::run::Series;
use crate::worker::meter::{START_CALL, STOP_CALL};

/// strace makes each call many times slower, so fixed counts of messages are cut to this.
const MOST_MESSAGES: u64 = 5000;

/// For each system call, its count and its nanoseconds for one message.
type Calls = BTreeMap<String, [f64; 2]>;

pub fn check_strace() -> Result<()> {
    let traced = Command::new("strace").args(["-o", "/dev/null", "true"]).output();
    let traced = traced.context("--syscalls needs strace, which cannot be started; install it")?;
    let errors = String::from_utf8_lossy(&traced.stderr);
    ensure!(traced.status.success(), "--syscalls needs strace, which fails: {}", errors.trim());
    Ok(())
}

/// Takes one more round of a subject under strace, for which it allows ten times `timeout`.
pub fn count(series: &Series, launcher: &Launcher, timeout: Duration) -> Result<Option<Calls>> {
    let mut job = series.job.clone();
    job.numbers.entry("count".into()).and_modify(|count| *count = MOST_MESSAGES.min(*count));
    let log = tempfile::NamedTempFile::new()?;
    let words = "strace -f -qq -T -e raw=all -e signal=none -o".split(' ').map(OsStr::new);
    let strace: Vec<_> = words.chain([log.path().as_os_str()]).collect();
    let mut worker = Worker::start(&job, series.subject.program.as_deref(), &strace)?;
    let figures = match launcher.wait(&mut worker, timeout.saturating_mul(10))? {
        Outcome::Done(sample) => sample.figures,
        Outcome::Skipped(why) => bail!(why),
    };
    let messages = figures.get("messages").context("it did not count its messages")?;
    Ok(tally(BufReader::new(&log).lines().map_while(Result::ok), *messages))
}

/// Adds up the calls of each thread that has a meter, from that meter's start to its stop, and the
/// calls of all other threads while any meter runs. `None` if no meter ran, as in `http`.
fn tally(lines: impl Iterator<Item = String>, messages: f64) -> Option<Calls> {
    let (mut calls, mut measuring, mut done) = (Calls::new(), HashSet::new(), HashSet::new());
    for line in lines {
        let Some((thread, name, seconds)) = parse(&line) else { continue };
        if name == START_CALL {
            done.remove(&thread);
            measuring.insert(thread);
        } else if name == STOP_CALL {
            measuring.remove(&thread);
            done.insert(thread);
        } else if !measuring.is_empty() && !done.contains(&thread) {
            let [count, ns] = calls.entry(name.into()).or_default();
            *count += 1.0 / messages;
            *ns += seconds * 1e9 / messages;
        }
    }
    (!done.is_empty()).then_some(calls)
}

/// The thread, name and duration of a call that has returned.
fn parse(line: &str) -> Option<(u32, &str, f64)> {
    let (thread, call) = line.split_once(' ')?;
    let name = call.trim_start().trim_start_matches("<... ").split(['(', ' ']).next()?;
    let (_, seconds) = call.strip_suffix('>')?.rsplit_once('<')?;
    Some((thread.parse().ok()?, name, seconds.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_calls_between_the_marks_count_and_a_split_one_counts_once() {
        let log = "7 read(0x3) = 1 <0.500000>
7     getpriority(0, 0) = 0x7 <0.000001>
7     futex(0x1, 0 <unfinished ...>
8     write(0x4) = -1 EAGAIN (Resource temporarily unavailable) <0.000002>
7     <... futex resumed>) = 0 <0.000010>
7     futex(0x1, 0x1) = 0 <0.000030>
7     uname(0x2) = 0x7 <0.000001>
7     read(0x3) = 1 <0.500000>";
        let calls = tally(log.lines().map(String::from), 2.0).unwrap();
        let rounded: Vec<_> =
            calls.iter().map(|(name, [count, ns])| (name.as_str(), *count, ns.round())).collect();
        assert_eq!(rounded, [("futex", 1.0, 20_000.0), ("write", 0.5, 1000.0)]);
        assert_eq!(tally(log.lines().take(1).map(String::from), 2.0), None);
    }
}
