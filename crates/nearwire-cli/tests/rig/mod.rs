//! A server that a test starts, in a directory of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_nearwire");
pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const BACKENDS: [&str; 2] = ["uring", "epoll"];

#[track_caller]
pub fn until<T>(what: &str, mut reached: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match reached() {
            Some(value) => return value,
            None => assert!(start.elapsed() < TIMEOUT, "waited in vain for {what}"),
        }
        std::thread::sleep(Duration::from_millis(3));
    }
}

pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// A program that `scripts/install` has built from Go.
pub fn go_program(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/go").join(name);
    path.canonicalize().unwrap_or_else(|_| panic!("{name} is missing; run scripts/install"))
}

pub struct Scratch(pub tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// A shell command line, in which `nearwire` is the one under test.
    pub fn command(&self, line: &str) -> Command {
        let own = Path::new(PROGRAM).parent().unwrap().display();
        let mut shell = Command::new("bash");
        shell.args(["-c", line]).current_dir(&self.0).stdin(Stdio::null());
        shell.env("PATH", format!("{own}:{}:/usr/sbin", std::env::var("PATH").unwrap()));
        shell.env("no_proxy", "*");
        shell
    }

    /// What a command line prints. It must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        let [printed, errors] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        assert!(output.status.success(), "{line}: {}\n{printed}{errors}", output.status);
        printed.into()
    }

    #[track_caller]
    pub fn refuses(&self, line: &str, code: i32, reason: &str) {
        let output = self.command(&format!("timeout 60 {line}")).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(code) && errors.contains(reason),
            "{line}: {output:?}"
        );
    }

    /// Makes `NAME.pem` and `NAME.key` for a host and for 127.0.0.1, signed by `ca.pem`.
    pub fn certify(&self, name: &str) {
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        self.run(&format!(
            "test -e ca.pem || {new} -subj /CN=tests -keyout ca.key -out ca.pem
            {new} -CA ca.pem -CAkey ca.key -subj /CN={name} -keyout {name}.key -out {name}.pem \
                -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{name},IP:127.0.0.1"
        ));
    }

    /// Starts a command line that ends in an `exec`, with its output in files.
    pub fn start(&self, line: &str) -> Running {
        Running::start(&mut self.command(line))
    }
}

/// It is killed when this is dropped.
pub struct Running {
    child: Child,
    output: tempfile::NamedTempFile,
    errors: tempfile::NamedTempFile,
}

impl Running {
    /// Starts a command with its output in files.
    pub fn start(command: &mut Command) -> Self {
        let [output, errors] = [0; 2].map(|_| tempfile::NamedTempFile::new().unwrap());
        command.stdout(output.reopen().unwrap()).stderr(errors.reopen().unwrap());
        Self { child: command.spawn().unwrap(), output, errors }
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.output).unwrap()).into()
    }

    pub fn errors(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.errors).unwrap()).into()
    }

    /// Waits for the `nth` line of standard error that has `before`, and gives the port after that.
    #[track_caller]
    pub fn port(&mut self, before: &str, nth: usize) -> u16 {
        until(before, || {
            let errors = self.errors();
            assert!(self.child.try_wait().unwrap().is_none(), "it has ended: {errors}");
            let rest = errors.split(before).nth(nth + 1)?;
            rest[..rest.find(|c: char| !c.is_ascii_digit())?].parse().ok()
        })
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn end(&mut self) -> ExitStatus {
        until("its end", || self.child.try_wait().unwrap())
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }

    /// The most memory that it has had, in MiB.
    pub fn peak_memory(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.split_whitespace().next().unwrap().parse::<usize>().unwrap() >> 10
    }

    /// Waits until no thread of it has run for 50 ms.
    #[track_caller]
    pub fn until_asleep(&self) {
        let ran = || {
            let tasks = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
            let read = |task: fs::DirEntry| fs::read_to_string(task.path().join("schedstat")).ok();
            tasks.filter_map(read).collect::<String>()
        };
        until("it to sleep", || {
            let before = ran();
            std::thread::sleep(Duration::from_millis(50));
            (ran() == before && !before.is_empty()).then_some(())
        });
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let errors = self.errors();
        if std::thread::panicking() {
            eprintln!("{errors}");
        } else {
            assert!(!errors.contains("panicked"), "{errors}");
        }
    }
}
