//! `nearwire reply`.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nearwire::{ErrorKind, Server};

use crate::complain;
use crate::input::read_all;

/// How much of a failed command's standard error goes to the caller, from its end.
const COMPLAINT: usize = 2048;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("answer").required(true))]
pub struct Args {
    /// The name to serve, such as shm://resize, tcp://127.0.0.1:4223?queue=resize or nats://HOST:PORT/resize
    address: String,
    /// Answer each request with itself
    #[arg(long, group = "answer")]
    echo: bool,
    /// Run for each request, which is its input. Its output is the reply, and its failure an error
    #[arg(last = true, group = "answer")]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut server = Server::open(&args.address)?;
    let limit = server.address().message_limit();
    loop {
        let request = match server.recv() {
            // Clients that leave give descriptors back, and those that wait lose nothing.
            Err(error) if error.kind() == ErrorKind::Exhausted => {
                complain(error);
                std::thread::sleep(Duration::from_millis(100));
                continue;
            }
            request => request?,
        };
        let answered = match args.command.split_first() {
            None => request.reply(&request),
            Some((program, arguments)) => {
                match output(Command::new(program).args(arguments), &request, limit) {
                    Ok(reply) => request.reply(&reply),
                    Err(error) => {
                        let reason = format!("{program:?}: {error:#}");
                        complain(reason.escape_debug());
                        request.reject(&reason)
                    }
                }
            }
        };
        answered.unwrap_or_else(complain);
    }
}

/// Runs a command on `input`, and gives what it printed.
fn output(command: &mut Command, input: &[u8], limit: usize) -> Result<Vec<u8>> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().context("cannot start it")?;
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((mut stdin, stdout), stderr) = pipes.context("it has no pipes")?;
    let (reply, complaint) = std::thread::scope(|scope| {
        // A command need not read its input.
        scope.spawn(move || stdin.write_all(input));
        let complaint = scope.spawn(|| relay(stderr));
        let reply = read_all(stdout, limit).inspect_err(|_| drop(child.kill()));
        (reply, complaint.join().unwrap_or_default())
    });
    let status = child.wait()?;
    let reply = reply.context("cannot take its output")?;
    let complaint = String::from_utf8_lossy(&complaint);
    let colon = if complaint.trim().is_empty() { "" } else { ": " };
    ensure!(status.success(), "{status}{colon}{}", complaint.trim());
    Ok(reply)
}

/// Copies a command's standard error to this process's, and gives its end.
fn relay(mut from: impl Read) -> Vec<u8> {
    let (mut buffer, mut end) = ([0; 4096], Vec::new());
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let _ = io::stderr().write_all(&buffer[..len]);
        end.extend_from_slice(&buffer[..len]);
        end.drain(..end.len().saturating_sub(COMPLAINT));
    }
    end
}
