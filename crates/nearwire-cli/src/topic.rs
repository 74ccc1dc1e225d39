//! `nearwire sub` and `nearwire pub`.

use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nearwire::{Address, ErrorKind, Publisher, Subscriber};
use nearwire_wire::units::{format_count, parse_duration};

use crate::input::Messages;
use crate::{OUTPUT, complain};

/// A subscriber that keeps missing messages says so this often.
const REPORT_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Sub {
    /// The topic, such as shm://news, or 'shm://news?overflow=block' to miss nothing
    address: String,
    /// End after N messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Fail when no message comes for this long, such as 5s or 250ms
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
    /// Print no newline after each message
    #[arg(long)]
    raw: bool,
}

#[derive(clap::Args)]
pub struct Pub {
    /// The topic, such as shm://news
    address: String,
    #[command(flatten)]
    messages: Messages,
    /// First wait until there are N subscribers
    #[arg(long, value_name = "N", default_value_t = 0)]
    wait_for: usize,
}

pub fn subscribe(args: &Sub) -> Result<()> {
    let mut subscriber = Subscriber::open(&args.address)?;
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let (mut received, mut losses) = (0, Losses::default());
    while args.count != Some(received) {
        let message = match subscriber.try_recv().transpose() {
            Some(message) => message,
            None => {
                out.flush().context(OUTPUT)?;
                losses.report(&subscriber);
                subscriber.recv_timeout(args.timeout.unwrap_or(Duration::MAX))
            }
        };
        match message {
            Ok(message) => {
                if message.missed() > 0
                    && losses.last.is_none_or(|last| last.elapsed() > REPORT_EVERY)
                {
                    losses.report(&subscriber);
                }
                let end: &[u8] = if args.raw { b"" } else { b"\n" };
                out.write_all(&message).and_then(|()| out.write_all(end)).context(OUTPUT)?;
                received += 1;
            }
            Err(error) => {
                out.flush().context(OUTPUT)?;
                match error.kind() {
                    ErrorKind::Closed => {}
                    // A topic outlives its publishers.
                    ErrorKind::PeerLost
                    | ErrorKind::Corrupt
                    | ErrorKind::Incompatible
                    | ErrorKind::TooLarge => complain(error),
                    _ => return Err(error.into()),
                }
            }
        }
    }
    losses.report(&subscriber);
    out.flush().context(OUTPUT)
}

#[derive(Default)]
struct Losses {
    reported: u64,
    last: Option<Instant>,
}

impl Losses {
    fn report(&mut self, subscriber: &Subscriber) {
        let missed =
            subscriber.missed() - std::mem::replace(&mut self.reported, subscriber.missed());
        if missed > 0 {
            let first = self.last.replace(Instant::now()).is_none();
            let remedy =
                if first { "\n  raise ?depth, or miss none with ?overflow=block" } else { "" };
            let noun = if missed == 1 { "message" } else { "messages" };
            complain(format_args!(
                "{}: missed {} {noun}{remedy}",
                subscriber.address().redacted(),
                format_count(missed)
            ));
        }
    }
}

pub fn publish(args: &Pub) -> Result<()> {
    let address = Address::parse(&args.address)?;
    let input = args.messages.prepare(&address)?;
    let mut publisher = Publisher::open(&address)?;
    publisher.wait_for_subscribers(args.wait_for)?;
    input.each(|message| Ok(publisher.send(message)?))?;
    Ok(publisher.flush()?)
}
