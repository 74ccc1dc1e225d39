//! The other side of a round: a new program, a forked child or a thread. It ends with a report.
#![allow(unsafe_code)]

use std::io::{PipeReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{
    Pid, Signal, WaitOptions, getppid, kill_process, set_parent_process_death_signal, waitpid,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Port;
use crate::job::{Job, WORKER};
use crate::machine::pin;

/// Set in the environment of a program that follows, to its leader's id and a note.
const FOLLOWER: &str = "NEARWIRE_BENCH_FOLLOWER";

pub enum Partner<T> {
    Program(Child),
    Fork(Pid, PipeReader),
    Thread(JoinHandle<Result<T>>),
}

impl<T: Serialize + DeserializeOwned + Send + 'static> Partner<T> {
    /// Pins this side, and connects it to a child that runs `follow`. In that child it never returns.
    pub fn over<P: Port>(job: &Job, follow: impl FnOnce(P) -> Result<T>) -> Result<(P, Self)> {
        if P::needs_fork(job) {
            pin(job.cpus[0])?;
            return Self::fork_over(job, follow);
        }
        let command = Self::command(job, |_| follow(P::follow(job)?))?;
        let (port, child) = P::lead(job, command(""))?;
        Ok((port, Self::Program(child)))
    }

    /// Connects this side to a forked child that runs `follow`.
    pub fn fork_over<P: Port>(job: &Job, follow: impl FnOnce(P) -> Result<T>) -> Result<(P, Self)> {
        let [ours, theirs] = P::pair(job)?;
        let mut ours = Some(ours);
        let partner = Self::fork(job.cpus[1], || {
            drop(ours.take());
            follow(theirs()?)
        })?;
        Ok((ours.context("the parent has its half")?()?, partner))
    }

    /// Pins this side, and gives a way to make the command that starts this program again with a
    /// note. There, this call runs `follow` with that note, and never returns.
    pub fn command(
        job: &Job,
        follow: impl FnOnce(&str) -> Result<T>,
    ) -> Result<impl FnOnce(&str) -> Command> {
        if let Ok(note) = std::env::var(FOLLOWER) {
            let (leader, note) = note.split_once(' ').context("the leader's note has no id")?;
            std::process::exit(serve(leader.parse()?, job.cpus[1], std::io::stdout(), || {
                follow(note)
            }));
        }
        pin(job.cpus[0])?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args([WORKER, &serde_json::to_string(job)?])
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        Ok(move |note: &str| {
            command.env(FOLLOWER, format!("{} {note}", std::process::id()));
            command
        })
    }

    /// What `follow` owns is dropped in this process.
    pub fn fork(cpu: usize, follow: impl FnOnce() -> Result<T>) -> Result<Self> {
        let ((report, writer), leader) = (std::io::pipe()?, std::process::id());
        // The directory has a link for each thread, and two of its own.
        let links = rustix::fs::stat("/proc/self/task")?.st_nlink;
        anyhow::ensure!(links == 3, "a worker that has threads cannot fork");
        // SAFETY: this process has one thread, so the child may do anything.
        match unsafe { libc::fork() } {
            0 => {
                let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                    serve(leader, cpu, writer, follow)
                }));
                // SAFETY: the child leaves without running its parent's destructors.
                unsafe { libc::_exit(status.unwrap_or(1)) }
            }
            pid => Pid::from_raw(pid.max(0))
                .map(|pid| Self::Fork(pid, report))
                .ok_or_else(|| anyhow!("cannot fork: {}", std::io::Error::last_os_error())),
        }
    }

    pub fn thread(cpu: usize, follow: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Self> {
        // The other side might wait for ever for a thread that has failed.
        let run = move || {
            pin(cpu)
                .and_then(|()| follow())
                .inspect_err(|error| std::process::exit(complain(error)))
        };
        Ok(Self::Thread(std::thread::Builder::new().spawn(run)?))
    }

    /// The process, unless it is a thread.
    pub fn pid(&self) -> Option<Pid> {
        match self {
            Self::Program(child) => Some(Pid::from_child(child)),
            Self::Fork(pid, _) => Some(*pid),
            Self::Thread(_) => None,
        }
    }

    /// Waits for its end.
    pub fn report(self) -> Result<T> {
        let mut report = Vec::new();
        let succeeded = match self {
            Self::Thread(thread) => {
                return thread.join().map_err(|_| anyhow!("the other thread panicked"))?;
            }
            Self::Program(mut child) => {
                child
                    .stdout
                    .take()
                    .context("the other side has no output")?
                    .read_to_end(&mut report)?;
                child.wait()?.success()
            }
            Self::Fork(pid, mut pipe) => {
                pipe.read_to_end(&mut report)?;
                waitpid(Some(pid), WaitOptions::empty())?
                    .is_some_and(|(_, status)| status.exit_status() == Some(0))
            }
        };
        ensure!(succeeded, "the other side failed");
        Ok(serde_json::from_slice(&report)?)
    }
}

/// Follows in a process of its own, and gives the exit status.
fn serve<T: Serialize>(
    leader: u32,
    cpu: usize,
    mut report: impl Write,
    follow: impl FnOnce() -> Result<T>,
) -> i32 {
    let parent = || getppid().filter(|parent| parent.as_raw_pid().unsigned_abs() == leader);
    // A leader that has died already sends no signal.
    if set_parent_process_death_signal(Some(Signal::KILL)).is_err() || parent().is_none() {
        return 1;
    }
    let served = pin(cpu).and_then(|()| follow()).and_then(|value| {
        report.write_all(&serde_json::to_vec(&value)?)?;
        Ok(report.flush()?)
    });
    let Err(error) = served else { return 0 };
    complain(&error);
    // On a scheme that shows no close, the leader would wait until its time is up.
    let _ = parent().map(|leader| kill_process(leader, Signal::KILL));
    1
}

fn complain(error: &anyhow::Error) -> i32 {
    let _ = writeln!(std::io::stderr(), "{error:#}");
    1
}
