//! Another program that a round runs, such as a server or a load generator.

use std::fs::File;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::machine::proc;
use crate::results::job::Sample;

/// How long a program may take to start.
const STARTUP: Duration = Duration::from_secs(60);

/// The command that runs a program on the `PATH`, or where Debian keeps servers.
pub fn program(name: &str) -> Result<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    let found = directories.map(|directory| directory.join(name)).find(|path| path.is_file());
    found.map(Command::new).with_context(|| format!("{name} is not installed"))
}

/// The reason to leave out whatever needs this program, if it is not installed.
pub fn missing(name: &str) -> Option<String> {
    program(name).err().map(|error| error.to_string())
}

/// Different ports on loopback that were free a moment ago.
pub fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let (mut ports, mut listeners) = ([0; N], Vec::new());
    for port in &mut ports {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        *port = listener.local_addr()?.port();
        listeners.push(listener);
    }
    Ok(ports)
}

/// Tries `condition` every 2 ms, and says whether it held within `limit`.
pub(crate) fn wait_until(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

/// A running program, which is killed when this is dropped.
pub struct Subprocess {
    child: Child,
    name: String,
    output: NamedTempFile,
}

impl Subprocess {
    /// Starts it on the CPUs that this thread may use.
    pub fn start(command: &mut Command) -> Result<Self> {
        let name = Path::new(command.get_program()).file_name().unwrap_or_default();
        let name = name.to_string_lossy().into_owned();
        let output = NamedTempFile::new()?;
        let file = || File::options().append(true).open(&output);
        let child = command.stdin(Stdio::null()).stdout(file()?).stderr(file()?).spawn();
        Ok(Self { child: child.with_context(|| format!("cannot start {name}"))?, name, output })
    }

    /// Starts a server, and waits until it listens on `port` of loopback.
    pub fn serve(command: &mut Command, port: u16) -> Result<Self> {
        let mut server = Self::start(command)?;
        server.wait_for("listen", || TcpStream::connect(("127.0.0.1", port)).is_ok())?;
        Ok(server)
    }

    /// Waits until it has done `what`, and fails if it ends first.
    fn wait_for(&mut self, what: &str, is_done: impl Fn() -> bool) -> Result<()> {
        let in_time = wait_until(STARTUP, || is_done() || self.has_ended());
        if let Some(status) = self.child.try_wait()?.filter(|_| !is_done()) {
            bail!("{} ended with {status}: {}", self.name, self.output());
        }
        ensure!(in_time, "{} did not {what}: {}", self.name, self.output());
        Ok(())
    }

    fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits until it has a handler for Ctrl-C, lets it run for `time`, and ends it with Ctrl-C.
    pub(crate) fn interrupt_after(&mut self, time: Duration) -> Result<()> {
        let pid = self.id();
        self.wait_for("start", || proc::has_signal(pid, "SigCgt", Signal::INT))?;
        std::thread::sleep(time);
        // A signal that comes just before the program goes to sleep does not wake it, so it is
        // repeated every second.
        while !self.has_ended() {
            kill_process(Pid::from_child(&self.child), Signal::INT)?;
            wait_until(Duration::from_secs(1), || self.has_ended());
        }
        Ok(())
    }

    /// Waits for its end, and gives what it printed.
    pub(crate) fn finish(mut self) -> Result<String> {
        self.child.wait()?;
        Ok(self.output())
    }

    /// Lets a shared server outlive this process, and gives the outcome of the job that started it.
    pub fn leave_running(self, port: u16) -> Sample {
        let pid = self.id();
        std::mem::forget(self);
        Sample::default().with("port", f64::from(port)).with("pid", f64::from(pid))
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Makes `count` connections to this server. The sample has the time and its CPU time for each.
    pub(crate) fn time_connections(
        &self,
        count: u64,
        connect: impl Fn(u64) -> Result<TcpStream>,
    ) -> Result<(Vec<TcpStream>, Sample)> {
        let (start, cpu_before) = (Instant::now(), proc::cpu_ns(self.id())?);
        let connections = (0..count).map(connect).collect::<Result<_>>()?;
        let sample = Sample::new(start.elapsed().as_nanos() as f64 / count as f64, count);
        let cpu_ns = proc::cpu_ns(self.id())? - cpu_before;
        Ok((connections, sample.with("cpu_ns", cpu_ns / count as f64)))
    }

    /// Its resident memory in bytes.
    pub(crate) fn resident(&self) -> Result<f64> {
        let bytes = proc::bytes(&format!("/proc/{}/status", self.id()), "VmRSS");
        bytes.with_context(|| format!("{} has ended: {}", self.name, self.output()))
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.output).unwrap_or_default()).into_owned()
    }
}

impl Drop for Subprocess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
