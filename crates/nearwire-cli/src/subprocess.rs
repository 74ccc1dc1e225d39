//! Runs the command of `nearwire reply` for one request.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::error::report;
use crate::input::{CHUNK, Limit};
use crate::stop::{self, Stopped};

/// How much of a failed command's standard error goes to the caller, from its end.
const STDERR_TAIL: usize = 2048;

/// Runs a command on `input`, and gives what it printed. Only an urgent [stop] cuts it short.
pub fn run(program: &OsStr, arguments: &[OsString], input: &[u8], limit: Limit) -> Result<Vec<u8>> {
    let child = start(program, arguments).context("cannot start it")?;
    let mut job = Job { child, reply: Vec::new(), stderr_tail: Vec::new(), has_explained: false };
    let ended = job.exchange(input, limit).and_then(|()| job.wait());
    if ended.is_err() {
        job.kill();
    }
    reap_orphans();
    let status = ended?;
    let stderr_tail = String::from_utf8_lossy(&job.stderr_tail);
    let colon = if stderr_tail.trim().is_empty() { "" } else { ": " };
    ensure!(status.success(), "{status}{colon}{}", stderr_tail.trim());
    Ok(job.reply)
}

/// Process 1 inherits every process whose parent ends, and each stays a zombie until it is waited
/// for. Called while a job runs, this could take that job's status.
pub fn reap_orphans() {
    while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
}

/// The command is kept from Ctrl-C, so that it can finish its request.
fn start(program: &OsStr, arguments: &[OsString]) -> io::Result<Child> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    nearwire_sys::child::spawn_in_session(&mut command)
}

struct Job {
    child: Child,
    reply: Vec<u8>,
    /// The end of its standard error.
    stderr_tail: Vec<u8>,
    has_explained: bool,
}

impl Job {
    /// Writes the input and reads both outputs, until all three pipes have closed.
    fn exchange(&mut self, mut input: &[u8], limit: Limit) -> Result<()> {
        let mut stdin = self.child.stdin.take();
        let (mut stdout, mut stderr) = (self.child.stdout.take(), self.child.stderr.take());
        if let Some(stdin) = &stdin {
            rustix::io::ioctl_fionbio(stdin, true)?;
        }
        let mut chunk = vec![0; CHUNK];
        while stdin.is_some() || stdout.is_some() || stderr.is_some() {
            self.check_stop()?;
            let [has_room, has_output, has_errors] = ready([
                stdin.as_ref().map(|pipe| PollFd::new(pipe, PollFlags::OUT)),
                stdout.as_ref().map(|pipe| PollFd::new(pipe, PollFlags::IN)),
                stderr.as_ref().map(|pipe| PollFd::new(pipe, PollFlags::IN)),
            ])?;
            if has_room {
                input = write(&mut stdin, input);
            }
            if has_output {
                let more = read(&mut stdout, &mut chunk)?;
                limit.append(&mut self.reply, more).context("cannot take its output")?;
            }
            if has_errors {
                self.relay(read(&mut stderr, &mut chunk)?);
            }
        }
        Ok(())
    }

    /// Copies a part of its standard error to this process's.
    fn relay(&mut self, part: &[u8]) {
        let _ = io::stderr().write_all(part);
        self.stderr_tail.extend_from_slice(part);
        self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(STDERR_TAIL));
    }

    fn wait(&mut self) -> Result<ExitStatus> {
        loop {
            // `Child::wait` would go on waiting after a signal.
            match process::waitpid(Some(Pid::from_child(&self.child)), WaitOptions::empty()) {
                Ok(Some((_, status))) => return Ok(ExitStatus::from_raw(status.as_raw())),
                Ok(None) | Err(Errno::INTR) => self.check_stop()?,
                Err(errno) => return Err(errno).context("cannot wait for it"),
            }
        }
    }

    /// Fails if a second signal has asked for the command to be killed.
    fn check_stop(&mut self) -> Result<()> {
        if stop::is_by_keyboard() && !std::mem::replace(&mut self.has_explained, true) {
            report("finishing the job in hand; press Ctrl-C again to kill it");
        }
        if stop::is_urgent() { Err(Stopped.into()) } else { Ok(()) }
    }

    /// Kills it, with the processes that it has started.
    fn kill(&mut self) {
        let _ = process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}

/// Waits for one of the pipes that are open, or for a signal, and says which are ready.
fn ready(pipes: [Option<PollFd<'_>>; 3]) -> Result<[bool; 3]> {
    let mut open: Vec<_> = pipes.iter().flatten().cloned().collect();
    match poll(&mut open, None) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(errno) => return Err(errno).context("cannot wait for it"),
    }
    let mut events = open.iter().map(|pipe| !pipe.revents().is_empty());
    Ok(pipes.map(|pipe| pipe.is_some() && events.next() == Some(true)))
}

/// Gives what is left of `input`, and closes the pipe when that is nothing.
fn write<'a>(pipe: &mut Option<impl AsFd>, input: &'a [u8]) -> &'a [u8] {
    let rest = match pipe.as_ref().map(|pipe| rustix::io::write(pipe, input)) {
        Some(Ok(len)) => &input[len..],
        Some(Err(Errno::AGAIN | Errno::INTR)) => input,
        // A command need not read its input.
        Some(Err(_)) | None => &[],
    };
    pipe.take_if(|_| rest.is_empty());
    rest
}

/// Reads from a pipe that is ready, and closes it at its end.
fn read<'a>(pipe: &mut Option<impl Read>, chunk: &'a mut [u8]) -> Result<&'a [u8]> {
    let len = pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(chunk));
    let len = len.context("cannot read its output")?;
    pipe.take_if(|_| len == 0);
    Ok(&chunk[..len])
}
