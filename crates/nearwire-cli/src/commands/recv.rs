//! `nearwire recv`.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use nearwire::{Error, ErrorKind, Message, Receiver, Scheme};
use nearwire_wire::units::parse_duration;
use rustix::io::Errno;

use crate::error::report;
use crate::format::{Formatter, Style};
use crate::output::{Output, is_reader_gone};
use crate::receive::{Event, Receiving};
use crate::stop;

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
    #[command(flatten)]
    style: Style,
    /// Keep waiting for new senders after one closes or dies
    #[arg(long)]
    follow: bool,
}

pub fn run(args: &Args) -> Result<()> {
    stop::catch();
    let rx = stop::during(|| Receiver::open(&args.address))?;
    let (address, scheme) = (rx.address().redacted(), rx.address().scheme());
    let mut out = Output::new(args.style.raw);
    let receiving = Receiving::new(args.timeout);
    let mut session = Session { args, rx, receiving, printed: 0, has_lost: false };
    let printed = session.print_all(&mut out);
    // Close before flushing. That can take long, and no sender may be accepted meanwhile.
    let closed = session.rx.close().map_err(anyhow::Error::from);
    let will_succeed = printed.is_ok() && closed.is_ok() && !stop::is_requested();
    let flushed = if will_succeed { out.finish() } else { out.flush() };

    let printed = match printed.and(flushed) {
        Err(error) if is_reader_gone(&error) && scheme == Scheme::File => Ok(()),
        Err(error) if is_reader_gone(&error) => {
            Err(anyhow!("{address}: the reader of standard output went before it had read all"))
        }
        printed => printed,
    };
    if let (Err(first), Err(_)) = (&printed, &closed) {
        report(format_args!("{first:#}"));
    }
    closed.and(printed)?;
    ensure!(!session.has_lost, "{address}: not every message arrived");
    stop::check()
}

struct Session<'a> {
    args: &'a Args,
    rx: Receiver,
    receiving: Receiving,
    printed: u64,
    has_lost: bool,
}

impl Session<'_> {
    fn print_all(&mut self, out: &mut Output) -> Result<()> {
        let is_queue = self.rx.address().scheme().capabilities().persistent;
        if !out.has_reader() {
            return Ok(());
        }
        let mut formatter = Formatter::new(&self.args.style);
        while self.args.count != Some(self.printed) {
            let taken = self.receiving.take(&mut self.rx, out)?;
            match taken.unwrap_or_else(|| self.receiving.wait(&mut self.rx, out)) {
                Event::Message(job) if is_queue => {
                    let is_last = self.args.count == Some(self.printed + 1);
                    print_job(&job, formatter.format(&job), out, is_last)?
                }
                Event::Message(message) => out.print_paced(formatter.format(&message))?,
                Event::Error(error) if error.kind() == ErrorKind::Closed => {
                    if self.continues_after_close(error)? {
                        continue;
                    }
                    break;
                }
                Event::Error(error) => {
                    self.recover(error)?;
                    continue;
                }
                Event::Stop => break,
            }
            self.printed += 1;
        }
        Ok(())
    }

    /// Whether to wait for new senders, after all have closed.
    fn continues_after_close(&self, closed: Error) -> Result<bool> {
        let address = self.rx.address();
        if !address.scheme().capabilities().tells_close {
            return Err(closed.into());
        }
        match self.args.count {
            _ if self.args.follow => Ok(true),
            Some(count) if address.expected_senders().is_some() => Err(anyhow!(
                "{}: its senders have gone after {} of {count} messages",
                address.redacted(),
                self.printed
            )),
            count => Ok(count.is_some()),
        }
    }

    /// Reports an error and goes on if more messages can come, or else fails with it. One sender's
    /// failure is no reason to drop the messages of the others.
    fn recover(&mut self, error: Error) -> Result<()> {
        let address = self.rx.address();
        let expects_more =
            self.args.follow || self.rx.senders() > 0 || address.expected_senders().is_some();
        let goes_on = match error.kind() {
            // The records after a damaged one still come.
            ErrorKind::Corrupt if address.scheme() == Scheme::File => true,
            _ if address.scheme() == Scheme::File => false,
            ErrorKind::Exhausted => {
                // Senders that are connected give descriptors back when they leave.
                let lacks_descriptors = error.raw_os_error() == Some(Errno::MFILE.raw_os_error());
                if self.args.follow || (lacks_descriptors && self.rx.senders() > 0) {
                    return self.receiving.pause_after(error);
                }
                false
            }
            ErrorKind::PeerLost
            | ErrorKind::Corrupt
            | ErrorKind::Incompatible
            | ErrorKind::TooLarge => expects_more,
            _ => false,
        };
        if !goes_on {
            return Err(error.into());
        }
        report(error);
        self.has_lost = true;
        Ok(())
    }
}

/// Prints a job, and acknowledges it once the reader has read it, so that the queue keeps every job
/// that was not read. The last one counts as read after a time in the pipe, because its reader may
/// be waiting for this process to end.
fn print_job(job: &Message, text: &[u8], out: &mut Output, is_last: bool) -> Result<()> {
    let printed = if is_last {
        out.print(text).and_then(|()| out.finish())
    } else {
        out.print_and_wait(text)
    };
    match printed {
        Ok(()) => Ok(job.ack()?),
        Err(error) => {
            job.nack()?;
            Err(error)
        }
    }
}
