//! `nearwire call`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nearwire::{Address, Client};
use nearwire_wire::units::parse_duration;

use crate::error::OUTPUT;
use crate::format::{Formatter, Style};
use crate::input::{Limit, read_all};
use crate::stop;

#[derive(clap::Args)]
pub struct Args {
    /// The server, such as shm://resize, tcp://127.0.0.1:4223?queue=resize or nats://HOST:PORT/resize
    address: String,
    /// The request. With none, it is all of standard input, and the reply is printed as it is
    #[arg(allow_negative_numbers = true)]
    message: Option<OsString>,
    /// Fail when finding the server and its reply take longer than this, such as 5s or 250ms
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
    /// Print the reply as it is, without making it end in a newline
    #[arg(long)]
    raw: bool,
}

pub fn run(args: &Args) -> Result<()> {
    stop::exit_on_signal();
    let mut address = Address::parse(&args.address)?;
    let request = match &args.message {
        Some(message) => message.as_bytes().to_vec(),
        None => read_all(io::stdin(), Limit::of(&address)).context("cannot send standard input")?,
    };
    let start = Instant::now();
    if let Some(timeout) = args.timeout {
        address = address.connect_timeout(timeout)?;
    }
    let mut client = Client::open(address)?;
    let reply = match args.timeout {
        Some(timeout) => client.call_timeout(&request, timeout.saturating_sub(start.elapsed())),
        None => client.call(&request),
    }?;
    let mut formatter = Formatter::new(&Style::default());
    let reply = formatter.format(&reply);
    let raw = args.raw || args.message.is_none() || reply.ends_with(b"\n");
    let end = if raw { "" } else { "\n" };
    let mut out = io::stdout().lock();
    out.write_all(reply)
        .and_then(|()| out.write_all(end.as_bytes()))
        .and_then(|()| out.flush())
        .context(OUTPUT)
}
