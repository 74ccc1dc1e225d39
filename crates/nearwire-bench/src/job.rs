//! One round of one subject: what to do, and what came of it.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};

/// The first argument of a worker process. The second is its job, for [`Job::parse`].
pub const WORKER: &str = "bench-worker";

/// How long past its own duration a round may take before it counts as hung.
const GRACE: Duration = Duration::from_secs(60);

/// A kind of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Experiment {
    /// Round trips: each message is answered before the next is sent.
    PingPong,
    /// One way, as fast as the receiver takes them.
    Stream,
}

impl Experiment {
    /// Every experiment, by name.
    pub const ALL: [(&str, Self); 2] = [("pingpong", Self::PingPong), ("stream", Self::Stream)];
}

/// One round of one subject.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// What is measured. For a [`Channel`](crate::Channel), an unnamed address.
    pub subject: String,
    /// The work.
    pub experiment: Experiment,
    /// The bytes in each message, at least 4.
    pub size: usize,
    /// The CPUs of the process that leads and of the one that follows.
    pub cpus: [usize; 2],
    /// How long to measure. Warming up adds a quarter; timing single round trips adds a half.
    pub duration: Duration,
}

/// What a round measured. A message is one round trip in [`Experiment::PingPong`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// Wall time for each message, with no clock read in between.
    pub mean_ns: f64,
    /// User and system time of both processes for each message.
    pub cpu_ns: f64,
    /// The median of single round trips. 0 for a stream.
    pub p50_ns: f64,
    /// Their 99th percentile.
    pub p99_ns: f64,
}

impl Job {
    /// Reads a worker's argument.
    pub fn parse(argument: &str) -> Result<Self> {
        serde_json::from_str(argument).context("the worker's job is not valid")
    }

    pub(crate) fn command(&self) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(WORKER).arg(serde_json::to_string(self)?);
        // Out of Ctrl-C's reach, a worker ends its short round and removes its queues.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped());
        Ok(command)
    }

    /// Runs the round in two new processes.
    pub fn run(&self) -> Result<Outcome> {
        let mut leader = self.command()?.stderr(Stdio::piped()).spawn()?;
        // The leader prints only when it is done, and its follower dies with it.
        let output = leader.stdout.as_ref().context("the worker has no output")?;
        let limit = Timespec::try_from(self.duration * 2 + GRACE)?;
        let mut fds = [PollFd::new(output, PollFlags::IN)];
        let hung = rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&limit)))? == 0;
        if hung {
            leader.kill()?;
        }
        let output = leader.wait_with_output()?;
        match String::from_utf8_lossy(&output.stderr).trim() {
            _ if hung => bail!("it did not finish within {} s", limit.tv_sec),
            _ if output.status.success() => Ok(serde_json::from_slice(&output.stdout)?),
            "" => bail!("its worker ended with {}", output.status),
            complaint => bail!("{complaint}"),
        }
    }
}
