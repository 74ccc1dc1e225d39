//! The `nearwire` command, as a user runs it.

mod bench;
mod channels;
mod endings;
mod patterns;
mod record;
mod replay;
mod reports;
#[allow(dead_code)]
#[path = "../rig/mod.rs"]
mod rig;
mod work;

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Output, Stdio};

use rig::{PROGRAM, TIMEOUT, until};
use tempfile::TempDir;

const DEMO: &str = "shm://demo?connect_timeout=60s";

/// A directory of names that no other test sees.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn command(&self, program: &str) -> Command {
        let (mut command, path) = (Command::new(program), self.0.path());
        command
            .env("NEARWIRE_DIR", path)
            .env("TMPDIR", path)
            .env("NEARWIRE_PEERS", "")
            .current_dir(path);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn start(&self, args: &[impl AsRef<OsStr>]) -> Child {
        self.command(PROGRAM).args(args).spawn().unwrap()
    }

    fn run(&self, args: &[impl AsRef<OsStr>], input: &[u8]) -> Output {
        let mut child = self.start(args);
        let _ = child.stdin.take().unwrap().write_all(input);
        child.wait_with_output().unwrap()
    }
}

/// A command that runs until it is killed.
struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
fn printed(output: Output) -> Vec<u8> {
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    output.stdout
}

#[track_caller]
fn assert_fails(output: &Output, code: i32, reason: &str) {
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains(reason), "{output:?}");
}

fn read_line(child: &mut Child) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    line
}
