//! Runs the command of `nearwire work` for one job.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{Seek, Write};
use std::process::{Child, Command, ExitStatus};
use std::sync::Once;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};

use crate::error::report;
use crate::stop::{self, Stopped};

/// How long a command has between SIGTERM and SIGKILL when its time is up.
const GRACE: Duration = Duration::from_secs(5);
/// How often a wait looks for an urgent [stop]. A signal interrupts only one thread.
const CHECK_EVERY: Duration = Duration::from_millis(100);

const EXPLANATION: &str = "finishing the running jobs; a second Ctrl-C or SIGTERM kills them";
static HAS_EXPLAINED: Once = Once::new();

pub enum Outcome {
    Exited(ExitStatus),
    TimedOut,
}

/// An error is no fault of the job's: the command cannot be started, or an urgent [stop] killed it.
pub fn run(command: &[OsString], input: &[u8], timeout: Option<Duration>) -> Result<Outcome> {
    let (program, arguments) = command.split_first().context("no command was given")?;
    let mut command = Command::new(program);
    command.args(arguments).stdin(as_file(input).context("cannot pass a job on")?);
    let (mut child, _killer) = nearwire_sys::child::spawn_with_killer(&mut command)
        .with_context(|| format!("cannot start {program:?}"))?;
    let is_in_time = wait(&child, timeout);

    // The child is reaped only afterwards, so that its number still names its group.
    let group = Pid::from_child(&child);
    let _ = process::kill_process_group(group, Signal::KILL);
    let mut strays = Vec::new();
    while let Some(stray) = strays_of(group).find(|stray| !strays.contains(stray)) {
        let _ = process::kill_process_group(stray, Signal::KILL);
        strays.push(stray);
    }
    let status = child.wait();
    // Process 1 inherits what the command left behind.
    for group in [group].into_iter().chain(strays) {
        while let Ok(Some(_)) = process::waitpgid(group, WaitOptions::empty()) {}
    }
    Ok(if is_in_time? { Outcome::Exited(status?) } else { Outcome::TimedOut })
}

/// The other process groups in the session of `leader`, such as `timeout` and shells make. One can
/// come more than once.
fn strays_of(leader: Pid) -> impl Iterator<Item = Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    pids.filter_map(nearwire_sys::child::session_and_group)
        .filter_map(move |(session, group)| (session == leader && group != leader).then_some(group))
}

/// Unlike a pipe, a file needs nobody to feed it, and a command that outlives this process can never
/// take a part of a job for the whole.
fn as_file(bytes: &[u8]) -> std::io::Result<File> {
    let mut file = File::from(memfd_create("nearwire-job", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

/// Waits for a child to end, without reaping it. False if it ran out of time.
fn wait(child: &Child, timeout: Option<Duration>) -> Result<bool> {
    let pid = Pid::from_child(child);
    let pidfd = process::pidfd_open(pid, PidfdFlags::empty()).context("cannot wait for a job")?;
    let ends_within = |limit: Duration| -> Result<bool> {
        let start = Instant::now();
        while !stop::is_urgent() {
            if stop::is_requested() {
                HAS_EXPLAINED.call_once(|| report(EXPLANATION));
            }
            let left = limit.saturating_sub(start.elapsed());
            let slice = Timespec::try_from(left.min(CHECK_EVERY))?;
            if poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&slice)) == Ok(1) {
                return Ok(true);
            }
            if left.is_zero() {
                return Ok(false);
            }
        }
        Err(Stopped.into())
    };
    if ends_within(timeout.unwrap_or(Duration::MAX))? {
        return Ok(true);
    }
    for group in strays_of(pid).chain([pid]).collect::<HashSet<_>>() {
        let _ = process::kill_process_group(group, Signal::TERM);
    }
    ends_within(GRACE).map(|_| false)
}
