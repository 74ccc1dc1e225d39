//! The `nearwire` command.

// Imports point one way: this file, then `commands`, then the files that those share.
mod backoff;
mod bridge;
mod commands;
mod error;
mod failed_jobs;
mod format;
mod input;
mod job;
mod losses;
mod output;
mod player;
mod progress;
mod receive;
mod recorder;
mod recording;
mod stop;
mod subprocess;
mod topic_name;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use nearwire::ErrorKind;
use nearwire_bench::{Job, WORKER};

use crate::commands::{
    bench, broker, call, ls, record, recv, replay, reply, send, serve, topic, work,
};
use crate::error::{Failed, Usage, report};

/// Moves messages between Linux processes.
#[derive(Parser)]
#[command(name = "nearwire", version, after_help = EXAMPLE)]
enum Cli {
    /// Own an address and print the messages sent to it, one a line
    Recv(recv::Args),
    /// Send messages to an address, and wait until they are taken
    Send(send::Args),
    /// Join a topic and print what is published, one message a line
    Sub(topic::Sub),
    /// Publish messages to a topic
    Pub(topic::Pub),
    /// Answer the calls to an address, or work for a broker's queue
    Reply(reply::Args),
    /// Call a server and print its reply
    Call(call::Args),
    /// Run a command for each job of a file:// queue, and try those again that fail
    Work(work::Args),
    /// Forward messages from one address to another, on any two schemes
    Bridge(commands::bridge::Args),
    /// Save what is published on topics in an MCAP file
    Record(record::Args),
    /// Publish the messages of an MCAP file, at their recorded pace
    Replay(replay::Args),
    /// Show the live shm:// names and their traffic, or what a file:// queue holds
    Ls(ls::Args),
    /// Spread requests over workers, and serve NATS clients
    Broker(broker::Args),
    /// Serve a directory over HTTP or HTTPS
    Serve(serve::Args),
    /// Measure which mechanism is best on this machine
    Bench(Box<bench::Args>),
    /// Show which schemes work here, and the kernel limits that bind them
    Doctor,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    #[command(name = WORKER, hide = true)]
    Worker { job: String },
}

const EXAMPLE: &str = "\
Example, in two terminals and in either order:
  nearwire recv shm://demo
  nearwire send shm://demo hello";

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()) else { return ExitCode::SUCCESS };
    // Whoever read the output has seen enough, as in `nearwire sub … | head -1`.
    let is_quiet = output::is_reader_gone(&error);
    if !is_quiet && !error.is::<stop::Stopped>() {
        report(format_args!("{error:#}"));
    }
    if stop::is_requested() && !error.is::<Failed>() {
        stop::exit_by_signal();
    }
    match error.downcast_ref().map(nearwire::Error::kind) {
        _ if is_quiet => ExitCode::SUCCESS,
        Some(ErrorKind::InvalidAddress) => ExitCode::from(2),
        _ if error.is::<Usage>() => ExitCode::from(2),
        _ => ExitCode::FAILURE,
    }
}

fn run(cli: Cli) -> Result<()> {
    match cli {
        Cli::Recv(args) => recv::run(&args),
        Cli::Send(args) => send::run(&args),
        Cli::Sub(args) => topic::subscribe(&args),
        Cli::Pub(args) => topic::publish(&args),
        Cli::Reply(args) => reply::run(&args),
        Cli::Call(args) => call::run(&args),
        Cli::Work(args) => work::run(&args),
        Cli::Bridge(args) => commands::bridge::run(&args),
        Cli::Record(args) => record::run(&args),
        Cli::Replay(args) => replay::run(&args),
        Cli::Ls(args) => ls::run(&args),
        Cli::Broker(args) => broker::run(args),
        Cli::Serve(args) => serve::run(args),
        Cli::Bench(args) => bench::run(*args),
        Cli::Doctor => Ok(io::stdout().write_all(nearwire_bench::doctor::report().as_bytes())?),
        Cli::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "nearwire", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Cli::Worker { job } => nearwire_bench::work(&Job::parse(&job)?),
    }
}
