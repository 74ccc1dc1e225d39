//! Runs one round in processes of its own, and leaves nothing of it behind.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use tempfile::TempDir;

use super::cleanup;
use crate::machine::proc;
use crate::results::job::{Job, Outcome, WORKER};

/// How often a wait looks for Ctrl-C. Most rounds end by themselves sooner than this.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A worker that prints this many bytes has failed.
const LONGEST_OUTPUT: u64 = 16 << 20;
/// How many bytes of a worker's standard error are reported.
const LONGEST_ERROR: usize = 2048;

/// What a worker printed, and how it exited.
type Ending = (Vec<u8>, ExitStatus);

/// The user has asked the run to stop.
pub struct Interrupted;

/// Catches the signals that stop a run, and waits for workers until one comes.
pub struct Launcher {
    interrupted: Arc<AtomicBool>,
}

impl Launcher {
    pub fn new() -> Result<Self> {
        let interrupted = Arc::default();
        let under_nohup = proc::has_signal("self", "SigIgn", Signal::HUP);
        let hangup = (!under_nohup).then_some(Signal::HUP);
        for signal in [Signal::INT, Signal::TERM].into_iter().chain(hangup) {
            signal_hook::flag::register(signal.as_raw(), Arc::clone(&interrupted))?;
        }
        // The children of a worker that has ended become this process's, so it can wait for them.
        let _ = process::set_child_subreaper(Some(process::getpid()));
        Ok(Self { interrupted })
    }

    /// Callers check after each round, whose outcome means nothing if it was cut short.
    pub fn check(&self) -> Result<(), Interrupted> {
        if self.interrupted.load(Ordering::Relaxed) { Err(Interrupted) } else { Ok(()) }
    }

    /// Waits for a worker's outcome, for `limit` at most. Its children live until it is dropped.
    pub fn wait(&self, worker: &mut Worker, limit: Duration) -> Result<Outcome> {
        let (start, ending) = (Instant::now(), worker.watch()?);
        let ended = loop {
            let left = limit.saturating_sub(start.elapsed());
            let ended = ending.recv_timeout(left.min(CHECK_INTERVAL)).ok();
            if ended.is_some() || left.is_zero() || self.check().is_err() {
                break ended.transpose()?;
            }
        };
        match (ended, worker.errors().trim_start_matches("nearwire: ")) {
            (Some((output, status)), _) if status.success() => {
                serde_json::from_slice(&output).context("its worker's output is not valid")
            }
            (Some((_, status)), "") => bail!("its worker ended with {status}"),
            (Some(_), errors) => bail!("{errors}"),
            (None, "") => bail!("it did not finish within {limit:?} (--timeout)"),
            (None, errors) => bail!("it did not finish within {limit:?} (--timeout): {errors}"),
        }
    }
}

/// A worker in a process group and a temporary directory of its own. Dropping it kills the whole
/// group, and removes its files, queues and shared memory.
pub struct Worker {
    /// It is reaped only on drop, so that until then no other group can get its id.
    leader: Child,
    directory: TempDir,
    started: SystemTime,
}

impl Worker {
    /// Starts a job in `program`, or else in this one. `wrapper` is a command to run it under.
    pub fn start(job: &Job, program: Option<&Path>, wrapper: &[&OsStr]) -> Result<Self> {
        let directory = TempDir::with_prefix("nearwire-bench-");
        let directory = directory.context("cannot make a temporary directory")?;
        let own_program = std::env::current_exe()?;
        let words = [wrapper, &[program.unwrap_or(&own_program).as_os_str()]].concat();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).args([WORKER, &serde_json::to_string(job)?]);
        command.env("NEARWIRE_DIR", directory.path()).env("TMPDIR", directory.path());
        command.env("RUST_BACKTRACE", "0").stdin(Stdio::null()).stdout(Stdio::piped());
        command.stderr(File::create(directory.path().join("stderr"))?);
        // Ctrl-C does not reach a group of its own, and one call can kill it.
        command.process_group(0);
        let started = SystemTime::now();
        let leader = command.spawn().with_context(|| format!("cannot start {:?}", words[0]))?;
        Ok(Self { leader, directory, started })
    }

    /// Starts a thread that sends the leader's output and status, once it has exited.
    fn watch(&mut self) -> Result<mpsc::Receiver<Result<Ending>>> {
        let pipe = self.leader.stdout.take().context("the worker has no output")?;
        let pid = Pid::from_child(&self.leader);
        let wait = move || {
            let mut output = Vec::new();
            let len = pipe.take(LONGEST_OUTPUT).read_to_end(&mut output)?;
            ensure!((len as u64) < LONGEST_OUTPUT, "its worker prints without end");
            Ok((output, wait_without_reaping(pid)?))
        };
        let (tx, rx) = mpsc::channel();
        std::thread::Builder::new().spawn(move || tx.send(wait()))?;
        Ok(rx)
    }

    /// The start of what the group has written to standard error, on one line.
    fn errors(&self) -> String {
        let mut bytes = std::fs::read(self.directory.path().join("stderr")).unwrap_or_default();
        bytes.truncate(LONGEST_ERROR);
        String::from_utf8_lossy(&bytes).split_whitespace().join(" ")
    }
}

fn wait_without_reaping(pid: Pid) -> io::Result<ExitStatus> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let status = retry_on_intr(|| process::waitid(WaitId::Pid(pid), options))?;
    let code = status.and_then(|status| status.exit_status()).unwrap_or(0);
    let signal = status.and_then(|status| status.terminating_signal()).unwrap_or(0);
    Ok(ExitStatus::from_raw(code << 8 | signal))
}

impl Drop for Worker {
    fn drop(&mut self) {
        let group = Pid::from_child(&self.leader);
        let _ = process::kill_process_group(group, Signal::KILL);
        let reap = || retry_on_intr(|| process::waitpgid(group, WaitOptions::empty())).ok()?;
        // All must be dead before any queue is removed, or one could make a queue afterwards.
        for (pid, _) in std::iter::from_fn(reap).collect_vec() {
            cleanup::remove_queues(pid.as_raw_pid().unsigned_abs(), self.started);
        }
        cleanup::remove_memory(self.directory.path());
    }
}
