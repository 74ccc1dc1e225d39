//! Real processes and temporary names for tests.
#![allow(unsafe_code)]

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nearwire::{Address, Capabilities, ErrorKind, Receiver, Scheme, Subscriber};
use rustix::process::{Pid, Signal};
use rustix::thread::{Gid, Uid, set_thread_gid, set_thread_groups, set_thread_uid};

/// How long a test waits for something that must happen. Only a failing test waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const WAITS: [&str; 3] = ["wait=auto", "wait=spin", "wait=sleep"];

/// Code that runs in a process of its own.
pub struct Program(u32);

/// Declares a program, at the top of a test. Starting it runs the same test again in a new process,
/// which knows the program by its line, runs `main` and exits.
#[track_caller]
pub fn program(main: impl FnOnce(&str)) -> Program {
    let line = std::panic::Location::caller().line();
    if std::env::var("TEST_PROGRAM") == Ok(line.to_string()) {
        main(&std::env::var("TEST_PROGRAM_ARGUMENT").unwrap());
        std::process::exit(0);
    }
    Program(line)
}

/// Runs `test` in a process of its own, for what is counted or limited by the process.
#[track_caller]
pub fn in_own_process(test: impl FnOnce()) {
    program(|_| test()).start("").succeeds();
}

impl Program {
    /// The command that runs the program under `wrapper`, such as `strace` and its arguments.
    pub fn wrapped(&self, wrapper: &[&str], argument: &str) -> Command {
        let mut words = wrapper.iter().map(Into::into).chain([std::env::current_exe().unwrap()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args([
            "--exact",
            "--nocapture",
            std::thread::current().name().unwrap(),
        ]);
        command.env("TEST_PROGRAM", self.0.to_string()).env("TEST_PROGRAM_ARGUMENT", argument);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command
    }

    pub fn command(&self, argument: &str) -> Command {
        self.wrapped(&[], argument)
    }

    pub fn start(&self, argument: &str) -> Process {
        Process::start(&mut self.command(argument))
    }
}

/// A running program. Dropping it kills it.
pub struct Process {
    child: Child,
    lines: mpsc::Receiver<String>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self::new(command.spawn().unwrap())
    }

    pub fn new(mut child: Child) -> Self {
        let (tx, lines) = mpsc::channel();
        let output = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                line.split_once("said: ").map(|(_, said)| tx.send(said.into()));
            }
        });
        Self { child, lines }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// The next thing that the process passed to [`say`].
    #[track_caller]
    pub fn hear(&self) -> String {
        self.lines.recv_timeout(TIMEOUT).expect("the process says something")
    }

    /// Waits for the process to end, and gives all that it said that has not been heard yet.
    pub fn hear_rest(&mut self) -> Vec<String> {
        drop(self.child.stdin.take());
        self.lines.iter().collect()
    }

    /// Lets the process past one [`wait_to_proceed`].
    pub fn proceed(&mut self) {
        writeln!(self.child.stdin.as_ref().unwrap()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(self.pid(), signal).unwrap();
    }

    /// Kills the process, which must not have failed by itself.
    #[track_caller]
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        let status = self.wait();
        assert!(
            matches!(std::os::unix::process::ExitStatusExt::signal(&status), Some(9)),
            "{status}"
        );
    }

    #[track_caller]
    pub fn succeeds(&mut self) {
        let status = self.wait();
        assert!(status.success(), "{status}");
    }

    #[track_caller]
    fn wait(&mut self) -> ExitStatus {
        until(|| self.child.try_wait().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn say(text: impl std::fmt::Display) {
    // One write with no lock, which also works in a forked child.
    rustix::io::write(std::io::stdout(), format!("said: {text}\n").as_bytes()).unwrap();
}

/// Waits for [`Process::proceed`], or until the test is over.
pub fn wait_to_proceed() {
    rustix::io::retry_on_intr(|| rustix::io::read(std::io::stdin(), &mut [0])).unwrap();
}

/// Polls for a state that no event announces.
#[track_caller]
pub fn until<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < TIMEOUT, "it never happened");
        std::thread::sleep(Duration::from_micros(500));
    }
}

/// Runs `child` in a forked process, and gives its id.
pub fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: only a `Program` forks. Its one other thread is the harness's, which holds no lock.
    match unsafe { libc::fork() } {
        0 => {
            let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_ok();
            // SAFETY: the child leaves without running its parent's exit handlers.
            unsafe { libc::_exit(i32::from(!passed)) }
        }
        // The closure's captures belong to the child, and are dropped here as any copy would be.
        pid => Pid::from_raw(pid).unwrap(),
    }
}

#[track_caller]
pub fn join(child: Pid) {
    let wait = || rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty());
    assert_eq!(rustix::io::retry_on_intr(wait).unwrap().unwrap().1.exit_status(), Some(0));
}

/// An address that no other test uses. Dropping it removes what a killed owner left.
pub struct Name(String);

impl Name {
    pub fn new(scheme: &str) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let (pid, count) = (std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let unique = format!("nearwire-test-{pid}-{count}");
        Self(match scheme {
            "shm" => format!("shm://{unique}"),
            "mq" => format!("mq:///{unique}"),
            "sysv" => format!("sysv://{}", pid << 10 | count as u32 & 0x3ff),
            // A loopback address for each process, and a port below those that the kernel gives out.
            "tcp" | "udp" => {
                let [_, a, b, c] = pid.to_be_bytes();
                format!("{scheme}://127.{}.{b}.{c}:{}", a + 100, 20_000 + count)
            }
            _ => format!("{scheme}://{}", std::env::temp_dir().join(unique).display()),
        })
    }

    /// What follows the scheme.
    pub fn place(&self) -> &str {
        self.0.split_once("://").unwrap().1
    }

    pub fn shm() -> Self {
        Self::new("shm")
    }

    pub fn with(&self, options: &str) -> String {
        format!("{}?{options}", self.0)
    }
}

impl std::ops::Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for Name {
    fn as_ref(&self) -> &str {
        self
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        let key = self.place().parse();
        let place = std::ffi::CString::new(self.place()).unwrap();
        match self.0.split_once("://").unwrap().0 {
            "shm" => drop((Receiver::open(&self.0), Subscriber::open(&self.0))),
            "tcp" | "udp" => {}
            // SAFETY: the name ends in NUL.
            "mq" => _ = unsafe { libc::mq_unlink(place.as_ptr()) },
            "sysv" => {
                // SAFETY: these calls take no memory.
                unsafe {
                    libc::msgctl(
                        libc::msgget(key.unwrap(), 0),
                        libc::IPC_RMID,
                        std::ptr::null_mut(),
                    )
                };
            }
            _ => drop(std::fs::remove_file(self.place())),
        }
    }
}

/// Receives, and fails if it took the timeout to end the wait, which shows a missed wake-up.
#[track_caller]
fn promptly(rx: &mut Receiver) -> nearwire::Result<nearwire::Message> {
    let (start, received) = (Instant::now(), rx.recv_timeout(TIMEOUT));
    assert!(start.elapsed() < TIMEOUT, "{rx:?} hung, and then gave {received:?}");
    received
}

#[track_caller]
pub fn next(rx: &mut Receiver) -> Vec<u8> {
    promptly(rx).unwrap().to_vec()
}

#[track_caller]
pub fn failure(rx: &mut Receiver) -> ErrorKind {
    kind(promptly(rx))
}

#[track_caller]
pub fn kind<T: std::fmt::Debug>(result: nearwire::Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

/// Bytes that differ with `seed` and along their length.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

/// The number at the start of a message.
pub fn number(message: &[u8]) -> u64 {
    u64::from_le_bytes(*message.first_chunk().unwrap())
}

/// A message of `len` bytes that starts with its number, and is that number's low byte after it.
pub fn numbered(number: u64, len: usize) -> Vec<u8> {
    let mut message = vec![number as u8; len];
    message[..8].copy_from_slice(&number.to_le_bytes());
    message
}

/// The bytes of shared memory that this process has mapped.
pub fn mapped() -> usize {
    shared_mappings().iter().map(ExactSizeIterator::len).sum()
}

pub fn open_fds() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The address ranges of this process's shared mappings.
pub fn shared_mappings() -> Vec<std::ops::Range<usize>> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let range = |line: &str| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-').filter(|_| &rest[3..4] == "s")?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    maps.lines().filter_map(range).collect()
}

/// A wrapper under which one system call always fails, as on an old kernel or in a sandbox.
pub fn refusing(call: &str, errno: &str) -> Vec<&'static str> {
    let (trace, inject) = (format!("--trace={call}"), format!("--inject={call}:error={errno}"));
    vec!["strace", "-f", "--seccomp-bpf", "-o", "/dev/null", trace.leak(), inject.leak()]
}

/// The names of the schemes that can do something.
pub fn schemes(can: impl Fn(Capabilities) -> bool) -> Vec<&'static str> {
    let all = Scheme::ALL.iter().map(|scheme| scheme.capabilities());
    all.filter(|&scheme| can(scheme)).map(|scheme| scheme.name).collect()
}

pub fn can(address: impl AsRef<str>) -> Capabilities {
    Address::parse(address.as_ref()).unwrap().scheme().capabilities()
}

/// Checks that every sender has left: as `Closed` where that shows, and otherwise as silence.
#[track_caller]
pub fn assert_ended(rx: &mut Receiver) {
    if can(rx.address()).tells_close {
        assert_eq!(failure(rx), ErrorKind::Closed, "{rx:?}");
    } else {
        assert!(rx.try_recv().unwrap().is_none(), "{rx:?}");
    }
}

/// Whether this process can become other users. Without that a test says so, and fails in CI.
pub fn can_act_as_others() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    assert!(is_root || std::env::var_os("CI").is_none(), "this test needs root");
    if !is_root {
        // Not `eprintln`, which the harness would hide for a test that passes.
        let note = format!("not run, since it needs root: {:?}\n", std::thread::current().name());
        std::io::stderr().write_all(note.as_bytes()).unwrap();
    }
    is_root
}

/// Gives this thread alone the ids `USER GROUP [SUPPLEMENTARY]`. libc's `setuid` would also signal
/// the main thread, and an `exit` could then unmap the signal stack while that handler runs.
pub fn become_user(ids: &str) {
    let ids: Vec<u32> = ids.split(' ').map(|id| id.parse().unwrap()).collect();
    let groups: Vec<_> = ids[1..].iter().copied().map(Gid::from_raw).collect();
    set_thread_groups(&groups[1..]).unwrap();
    set_thread_gid(groups[0]).unwrap();
    set_thread_uid(Uid::from_raw(ids[0])).unwrap();
}
