//! The other side of a round: a new program, a forked child or a thread. It ends with a report.

use std::io::{PipeReader, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{self, Pid, Signal, WaitOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::Connection;
use crate::machine::cpus::pin;
use crate::results::job::Job;

/// Set in the environment of a program that follows, to its leader's process id.
const LEADER: &str = "NEARWIRE_BENCH_LEADER";

/// False in a program that was started again to follow, which runs its leader's code up to
/// [`Follower::command`].
pub fn is_leader() -> bool {
    std::env::var_os(LEADER).is_none()
}

pub enum Follower<T> {
    /// It writes its report to the pipe, as JSON.
    Process(Pid, PipeReader),
    Thread(JoinHandle<Result<T>>),
}

impl<T: Serialize + DeserializeOwned + Send + 'static> Follower<T> {
    /// Pins this side, and connects it to a child that runs `follow`. In that child it never returns.
    pub fn connect<C: Connection>(
        job: &Job,
        follow: impl FnOnce(C) -> Result<T>,
    ) -> Result<(C, Self)> {
        if C::needs_fork(job) {
            pin(job.cpus[0])?;
            return Self::connect_forked(job, follow);
        }
        let command = Self::command(job, || follow(C::open(job, false)?))?;
        let (connection, child) = C::lead(job, command)?;
        Ok((connection, Self::of(child)?))
    }

    /// Connects this side to a forked child that runs `follow`.
    pub fn connect_forked<C: Connection>(
        job: &Job,
        follow: impl FnOnce(C) -> Result<T>,
    ) -> Result<(C, Self)> {
        let [ours, theirs] = C::pair(job)?;
        let mut ours = Some(ours);
        let follower = Self::fork(job.cpus[1], || {
            // The child closes its copy of the leader's side.
            drop(ours.take());
            follow(theirs()?)
        })?;
        Ok((ours.context("the leader's side is missing")?()?, follower))
    }

    /// Pins this side, and gives the command that starts this program again as the follower. That
    /// program comes to this same call, runs `follow`, and exits.
    pub fn command(job: &Job, follow: impl FnOnce() -> Result<T>) -> Result<Command> {
        if let Ok(leader) = std::env::var(LEADER) {
            std::process::exit(serve(leader.parse()?, job.cpus[1], std::io::stdout(), follow));
        }
        pin(job.cpus[0])?;
        let mut command = job.command()?;
        command.env(LEADER, std::process::id().to_string());
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        Ok(command)
    }

    /// The follower that a [`command`](Self::command) has started.
    pub fn of(mut child: Child) -> Result<Self> {
        let output = child.stdout.take().context("the other side has no output")?;
        Ok(Self::Process(Pid::from_child(&child), OwnedFd::from(output).into()))
    }

    /// Runs `follow` in a forked child. This process drops what `follow` owns.
    pub fn fork(cpu: usize, follow: impl FnOnce() -> Result<T>) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let leader = std::process::id();
        let pid = nearwire_sys::child_closure::fork(|| serve(leader, cpu, writer, follow));
        Ok(Self::Process(pid.context("cannot fork")?, reader))
    }

    /// Runs `follow` in a thread. If it fails the process exits, as the leader might wait for ever.
    pub fn thread(cpu: usize, follow: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Self> {
        let exit = |error: &anyhow::Error| std::process::exit(complain(error));
        let run = move || pin(cpu).and_then(|()| follow()).inspect_err(exit);
        Ok(Self::Thread(std::thread::Builder::new().spawn(run)?))
    }

    /// The process, unless it is a thread.
    pub fn pid(&self) -> Option<Pid> {
        if let Self::Process(pid, _) = self { Some(*pid) } else { None }
    }

    /// Waits for its end, and gives what `follow` gave.
    pub fn report(self) -> Result<T> {
        match self {
            Self::Thread(thread) => {
                thread.join().map_err(|_| anyhow!("the other thread panicked"))?
            }
            Self::Process(pid, pipe) => {
                let report = std::io::read_to_string(pipe)?;
                let ended = process::waitpid(Some(pid), WaitOptions::empty())?;
                let code = ended.and_then(|(_, status)| status.exit_status());
                ensure!(code == Some(0), "the other side failed");
                Ok(serde_json::from_str(&report)?)
            }
        }
    }
}

/// Runs `follow` in a process that dies with its leader, and gives the exit status.
fn serve<T: Serialize>(
    leader: u32,
    cpu: usize,
    mut report: impl Write,
    follow: impl FnOnce() -> Result<T>,
) -> i32 {
    let living_leader = || process::getppid().filter(|pid| pid.as_raw_pid() as u32 == leader);
    let dies_with_parent = process::set_parent_process_death_signal(Some(Signal::KILL)).is_ok();
    // If the leader died before that call, no signal will come.
    if !dies_with_parent || living_leader().is_none() {
        return 1;
    }
    let served = pin(cpu).and_then(|()| follow()).and_then(|value| {
        report.write_all(&serde_json::to_vec(&value)?)?;
        Ok(report.flush()?)
    });
    let Err(error) = served else { return 0 };
    let status = complain(&error);
    // On a scheme that does not show a peer's end, the leader would wait until its time is up.
    let _ = living_leader().map(|leader| process::kill_process(leader, Signal::KILL));
    status
}

/// Prints an error, and gives the exit status for it.
fn complain(error: &anyhow::Error) -> i32 {
    let _ = writeln!(std::io::stderr(), "{error:#}");
    1
}
