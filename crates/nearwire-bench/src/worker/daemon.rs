//! Another program that a round runs, such as a server.

use std::ffi::OsStr;
use std::fs::File;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nearwire_proactor::{Backend, Options, Proactor};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};

use crate::machine::pin;

const STARTUP: Duration = Duration::from_secs(60);

/// Looks on the `PATH`, and where Debian keeps servers.
pub fn installed(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    directories.map(|directory| directory.join(name)).find(|program| program.is_file())
}

pub fn program(name: &str) -> Result<Command> {
    Ok(Command::new(installed(name).with_context(|| format!("{name} is not installed"))?))
}

/// The reason to leave out a subject that needs io_uring, if there is one.
pub fn lacks_io_uring() -> Option<&'static str> {
    Proactor::with(&Options::default().backend(Backend::Uring))
        .err()
        .map(|_| "io_uring cannot be used here")
}

/// Ports on loopback that were free a moment ago.
pub fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let (mut ports, mut held) = ([0; N], Vec::new());
    for port in &mut ports {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        *port = listener.local_addr()?.port();
        held.push(listener);
    }
    Ok(ports)
}

/// The nanoseconds that a process's threads have run for.
pub fn cpu_ns(process: u32) -> Result<f64> {
    let ran = |task: std::fs::DirEntry| {
        let text = std::fs::read_to_string(task.path().join("schedstat")).ok()?;
        text.split(' ').next()?.parse::<f64>().ok()
    };
    let tasks = std::fs::read_dir(format!("/proc/{process}/task"))?;
    let total = tasks.flatten().filter_map(ran).reduce(|sum, more| sum + more);
    total.context("this kernel has no /proc/PID/schedstat")
}

/// Raises the limit on descriptors, for this process and those that it starts, and gives it.
pub fn descriptors() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    // Some programs size their tables by it.
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(1 << 20);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
    getrlimit(Resource::Nofile).current.unwrap_or(wanted)
}

/// It is killed when this is dropped.
pub struct Daemon {
    child: Child,
    name: String,
    output: tempfile::NamedTempFile,
}

impl Daemon {
    /// Starts it on `cpu`, which this thread stays on too; or with none, where this thread may run.
    pub fn start(mut command: Command, cpu: Option<usize>) -> Result<Self> {
        cpu.map(pin).transpose()?;
        let name =
            std::path::Path::new(command.get_program()).file_name().map(OsStr::to_string_lossy);
        let (name, output) =
            (name.unwrap_or_default().into_owned(), tempfile::NamedTempFile::new()?);
        let file = || File::options().append(true).open(&output);
        let child = command.stdin(Stdio::null()).stdout(file()?).stderr(file()?).spawn();
        Ok(Self { child: child.with_context(|| format!("cannot start {name}"))?, name, output })
    }

    /// Waits for something that it is to bring about.
    pub fn until(&mut self, what: &str, reached: impl Fn(&Self) -> bool) -> Result<()> {
        let start = Instant::now();
        while !reached(self) {
            if let Some(status) = self.child.try_wait()? {
                bail!("{} ended with {status}: {}", self.name, self.output());
            }
            ensure!(start.elapsed() < STARTUP, "{} did not {what}: {}", self.name, self.output());
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    pub fn until_listening(&mut self, port: u16) -> Result<()> {
        self.until("listen", |_| TcpStream::connect(("127.0.0.1", port)).is_ok())
    }

    /// Lets it run for `time` from when it handles Ctrl-C, and then ends it with that.
    pub fn interrupt_after(&mut self, time: Duration) -> Result<()> {
        let handles = |daemon: &Self| {
            let caught =
                daemon.status("SigCgt:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
            caught.is_some_and(|signals| signals & 1 << (Signal::INT.as_raw() - 1) != 0)
        };
        self.until("start", handles)?;
        std::thread::sleep(time);
        // One that comes just before the program goes to sleep does not wake it.
        for count in 0u64.. {
            if self.child.try_wait()?.is_some() {
                break;
            }
            if count.is_multiple_of(1000) {
                kill_process(Pid::from_child(&self.child), Signal::INT)?;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Waits for its end, and gives what it printed.
    pub fn finish(mut self) -> Result<String> {
        self.child.wait()?;
        Ok(self.output())
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// In bytes.
    pub fn resident(&self) -> Result<f64> {
        let kib =
            self.status("VmRSS:").and_then(|text| text.split(' ').next()?.parse::<f64>().ok());
        Ok(kib.with_context(|| format!("{} has ended: {}", self.name, self.output()))? * 1024.0)
    }

    fn status(&self, field: &str) -> Option<String> {
        let text = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).ok()?;
        text.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().into()))
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.output).unwrap_or_default()).into_owned()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
