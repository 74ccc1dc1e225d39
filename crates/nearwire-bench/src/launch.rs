//! Runs one round in processes of its own, and leaves nothing of it behind.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process_group, set_child_subreaper, waitpgid,
};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::job::{Job, Outcome, WORKER};
use crate::litter;

/// After Ctrl-C a round gets this long to end by itself, which most do.
const GRACE: Duration = Duration::from_millis(500);
/// A worker's output is cut here.
const LONGEST_OUTPUT: u64 = 16 << 20;

/// The user has asked the run to stop.
pub struct Interrupted;

pub struct Launcher {
    interrupted: Arc<AtomicBool>,
}

impl Launcher {
    pub fn new() -> Result<Self> {
        let interrupted = Arc::default();
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        let nohup = ignored.is_some_and(|signals| signals & 1 << (SIGHUP - 1) != 0);
        for signal in [SIGINT, SIGTERM].into_iter().chain((!nohup).then_some(SIGHUP)) {
            signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
        }
        // A killed worker's own children then become this process's, which can wait for them.
        let _ = set_child_subreaper(Some(getpid()));
        Ok(Self { interrupted })
    }

    fn check(&self) -> Result<(), Interrupted> {
        if self.interrupted.load(Ordering::Relaxed) { Err(Interrupted) } else { Ok(()) }
    }

    /// Runs a job in `program`, or else in this one, behind the words of `wrapper`.
    pub fn run(
        &self,
        job: &Job,
        program: Option<&Path>,
        wrapper: &[&OsStr],
        limit: Duration,
    ) -> Result<Result<Outcome>, Interrupted> {
        self.check()?;
        let outcome = self.supervise(job, program, wrapper, limit);
        self.check().map(|()| outcome)
    }

    fn supervise(
        &self,
        job: &Job,
        program: Option<&Path>,
        wrapper: &[&OsStr],
        limit: Duration,
    ) -> Result<Outcome> {
        let scratch = tempfile::Builder::new()
            .prefix("nearwire-bench-")
            .tempdir()
            .context("cannot make a temporary directory")?;
        let (own, complaints) = (std::env::current_exe()?, scratch.path().join("stderr"));
        let mut words = wrapper.iter().copied().chain([program.unwrap_or(&own).as_os_str()]);
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).args([WORKER, &serde_json::to_string(job)?]);
        command
            .env("NEARWIRE_DIR", scratch.path())
            .env("TMPDIR", scratch.path())
            .env("RUST_BACKTRACE", "0");
        // Its own group is out of Ctrl-C's reach, and can be killed as one.
        command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(File::create(&complaints)?);
        let started = SystemTime::now();
        let mut leader =
            command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
        let (output, group) = (self.read(&mut leader, limit), Pid::from_child(&leader));
        // Until the leader is waited for, the group's id is nobody else's. At the end of its output
        // it has only its exit left, and that is waited for so that its status is its own.
        if matches!(output, Ok(Some(_))) {
            let ended =
                rustix::process::WaitIdOptions::EXITED | rustix::process::WaitIdOptions::NOWAIT;
            let _ = rustix::io::retry_on_intr(|| {
                rustix::process::waitid(rustix::process::WaitId::Pid(group), ended)
            });
        }
        let _ = kill_process_group(group, Signal::KILL);
        let status = leader.wait()?;
        let reaped =
            || rustix::io::retry_on_intr(|| waitpgid(group, WaitOptions::empty())).ok().flatten();
        let pids: Vec<_> = std::iter::from_fn(reaped).map(|(pid, _)| pid).chain([group]).collect();
        litter::remove(&pids, started);
        litter::remove_memory(scratch.path());
        let complaints = std::fs::read(complaints).unwrap_or_default();
        let complaints = String::from_utf8_lossy(&complaints[..complaints.len().min(2048)]);
        let complaints = complaints.split_whitespace().collect::<Vec<_>>().join(" ");
        match (output?, complaints.trim_start_matches("nearwire: ")) {
            (None, "") => bail!("it did not finish within {limit:?} (--timeout)"),
            (None, complaints) => {
                bail!("it did not finish within {limit:?} (--timeout): {complaints}")
            }
            (Some(output), _) if status.success() => {
                serde_json::from_slice(&output).context("its worker's output is not valid")
            }
            (_, "") => bail!("its worker ended with {status}"),
            (_, complaints) => bail!("{complaints}"),
        }
    }

    /// All that a worker prints, or `None` if it has to be stopped.
    fn read(&self, leader: &mut Child, limit: Duration) -> Result<Option<Vec<u8>>> {
        let mut pipe =
            leader.stdout.take().context("the worker has no output")?.take(LONGEST_OUTPUT);
        let (start, mut limit, mut output) = (Instant::now(), limit, Vec::new());
        loop {
            if self.check().is_err() {
                limit = limit.min(start.elapsed() + GRACE);
            }
            let left = limit.saturating_sub(start.elapsed());
            // A signal that comes just before the call does not end it.
            let timeout = Timespec::try_from(left.min(GRACE))?;
            if rustix::event::poll(
                &mut [PollFd::new(pipe.get_ref(), PollFlags::IN)],
                Some(&timeout),
            )
            .is_ok_and(|ready| ready > 0)
            {
                let mut buffer = [0; 1 << 16];
                match pipe.read(&mut buffer)? {
                    0 if pipe.limit() == 0 => bail!("its worker prints without end"),
                    0 => return Ok(Some(output)),
                    len => output.extend_from_slice(&buffer[..len]),
                }
            } else if left.is_zero() {
                return Ok(None);
            }
        }
    }
}
