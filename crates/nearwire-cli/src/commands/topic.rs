//! `nearwire sub` and `nearwire pub`.

use std::time::Duration;

use anyhow::Result;
use nearwire::{Address, ErrorKind, Publisher, Subscriber};
use nearwire_wire::units::parse_duration;

use crate::error::report;
use crate::format::{Formatter, Style};
use crate::input::{Input, Limit, Messages};
use crate::losses::Losses;
use crate::output::Output;
use crate::receive::{Event, Receiving};
use crate::stop;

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
    #[command(flatten)]
    style: Style,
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
    stop::catch();
    let mut subscriber = stop::during(|| Subscriber::open(&args.address))?;
    let (mut out, mut losses) = (Output::new(args.style.raw), Losses::default());
    let printed = print_all(args, &mut subscriber, &mut out, &mut losses);
    losses.report(&subscriber);
    drop(subscriber);
    printed.and(out.flush()).and(stop::check())
}

fn print_all(
    args: &Sub,
    subscriber: &mut Subscriber,
    out: &mut Output,
    losses: &mut Losses,
) -> Result<()> {
    let (mut receiving, mut printed) = (Receiving::new(args.timeout), 0);
    let mut formatter = Formatter::new(&args.style);
    while args.count != Some(printed) {
        let event = match receiving.take(subscriber, out)? {
            Some(event) => event,
            None => {
                losses.report(subscriber);
                receiving.wait(subscriber, out)
            }
        };
        match event {
            Event::Message(message) => {
                if message.missed() > 0 {
                    losses.report_if_due(subscriber);
                }
                out.print(formatter.format(&message))?;
                printed += 1;
            }
            Event::Error(error) => match error.kind() {
                // A gap is reported with the message that follows it, which has the count too.
                ErrorKind::Closed | ErrorKind::Lagged => {}
                ErrorKind::Exhausted => receiving.pause_after(error)?,
                // A topic outlives its publishers.
                ErrorKind::PeerLost
                | ErrorKind::Corrupt
                | ErrorKind::Incompatible
                | ErrorKind::TooLarge => report(error),
                _ => return Err(error.into()),
            },
            Event::Stop => break,
        }
    }
    Ok(())
}

pub fn publish(args: &Pub) -> Result<()> {
    stop::catch();
    let address = Address::parse(&args.address)?;
    let input = args.messages.prepare(Limit::of(&address))?;
    let mut publisher = stop::during(|| Publisher::open(&address))?;
    match deliver(&mut publisher, &input, args.wait_for) {
        Ok(()) => Ok(publisher.close()?),
        Err(error) => {
            nearwire::embed::interruptible(stop::is_requested, || publisher.abort());
            Err(error)
        }
    }
}

fn deliver(publisher: &mut Publisher, input: &Input<'_>, subscribers: usize) -> Result<()> {
    stop::during(|| publisher.wait_for_subscribers(subscribers))?;
    let limit = Limit::of(publisher.address());
    input.each(limit, |message| stop::during(|| publisher.send(message)))?;
    stop::during(|| publisher.flush())?;
    stop::check()
}
