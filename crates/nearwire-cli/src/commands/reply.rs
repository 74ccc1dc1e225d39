//! `nearwire reply`.

use std::ffi::OsString;

use anyhow::Result;
use nearwire::embed::interruptible;
use nearwire::{ErrorKind, Server};

use crate::backoff::Backoff;
use crate::error::report;
use crate::input::Limit;
use crate::stop::{self, Stopped};
use crate::subprocess;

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
    stop::catch();
    let mut server = match stop::during(|| Server::open(&args.address)) {
        Err(error) if error.is::<Stopped>() => return Ok(()),
        server => server?,
    };
    let limit = Limit::of(server.address());
    let mut backoff = Backoff::default();
    let mut last_refusal = None;
    let while_idle = || {
        subprocess::reap_orphans();
        stop::is_requested()
    };
    while !stop::is_requested() {
        let request = match interruptible(while_idle, || server.recv()) {
            Ok(request) => request,
            Err(error) if error.kind() == ErrorKind::Exhausted => {
                backoff.pause_after(&error);
                continue;
            }
            Err(error) if error.kind() == ErrorKind::TimedOut && stop::is_requested() => break,
            // NATS may refuse a reply after it was sent, which concerns that one caller. A refusal
            // that comes twice in a row is that of the service itself.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                if last_refusal.replace(error.to_string()) == last_refusal {
                    return Err(error.into());
                }
                report(error);
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        last_refusal = None;
        backoff.reset();
        let answered = match args.command.split_first() {
            None => interruptible(stop::is_urgent, || request.reply(&request)),
            Some((program, arguments)) => {
                match subprocess::run(program, arguments, &request, limit) {
                    Ok(reply) => interruptible(stop::is_urgent, || request.reply(&reply)),
                    // Dropping the request would fail the call. If it is kept, a broker gives
                    // it to another worker.
                    Err(error) if error.is::<Stopped>() => {
                        std::mem::forget(request);
                        return Err(error);
                    }
                    Err(error) => {
                        let reason = format!("{program:?}: {error:#}");
                        report(reason.escape_debug());
                        interruptible(stop::is_urgent, || request.reject(&reason))
                    }
                }
            }
        };
        answered.unwrap_or_else(report);
    }
    Ok(interruptible(stop::is_urgent, || server.close())?)
}
