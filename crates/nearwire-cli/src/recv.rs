//! `nearwire recv`.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nearwire::{ErrorKind, Receiver, Scheme};
use nearwire_wire::units::parse_duration;

use crate::OUTPUT;

#[derive(clap::Args)]
pub struct Args {
    /// Where to receive, such as shm://demo or unix:///tmp/demo.sock
    address: String,
    /// End after N messages, and not before
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Fail when no message comes for this long, such as 5s or 250ms
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
    /// Print no newline after each message
    #[arg(long)]
    raw: bool,
    /// Keep waiting for new senders after one closes or dies
    #[arg(long)]
    follow: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let mut rx = Receiver::open(&args.address)?;
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let can = rx.address().scheme().capabilities();
    let (mut received, mut failures) = (0, 0);
    while args.count != Some(received) {
        let message = match rx.try_recv().transpose() {
            Some(message) => message,
            None => {
                out.flush().context(OUTPUT)?;
                rx.recv_timeout(args.timeout.unwrap_or(Duration::MAX))
            }
        };
        let error = match message {
            Ok(message) => {
                let end: &[u8] = if args.raw { b"" } else { b"\n" };
                let written = out.write_all(&message).and_then(|()| out.write_all(end));
                if let Err(error) =
                    written.and_then(|()| if can.persistent { out.flush() } else { Ok(()) })
                {
                    // A file keeps a message that is never dropped for the next receiver.
                    std::mem::forget(message);
                    return Err(error).context(OUTPUT);
                }
                received += 1;
                continue;
            }
            Err(error) => error,
        };
        out.flush().context(OUTPUT)?;
        match error.kind() {
            ErrorKind::Closed if !can.tells_close => return Err(error.into()),
            ErrorKind::Closed if args.follow || args.count.is_some() => {}
            ErrorKind::Closed => break,
            // One sender's trouble is no reason to drop what the others sent. A file's would
            // only come again.
            ErrorKind::PeerLost
            | ErrorKind::Corrupt
            | ErrorKind::Incompatible
            | ErrorKind::TooLarge
                if (args.follow || rx.senders() > 0) && rx.address().scheme() != Scheme::File =>
            {
                crate::complain(error);
                failures += 1;
            }
            _ => return Err(error.into()),
        }
    }
    out.flush().context(OUTPUT)?;
    if failures > 0 {
        bail!("{}: not every sender's messages arrived", rx.address());
    }
    Ok(())
}
