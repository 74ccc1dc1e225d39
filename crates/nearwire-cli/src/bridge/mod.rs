//! Forwarding messages from one address to another.
//!
//! ```text
//! upstream ── loops: has it been there? ──▶ downstream
//!     └────── jobs, from a file queue ────────┘
//! ```

mod downstream;
mod jobs;
mod loops;
mod side;
mod upstream;

use anyhow::{Result, anyhow};
use nearwire::embed::{cause, interruptible};
use nearwire::{Error, ErrorKind, Message, Scheme};

use self::downstream::{Attempt, CHECK_EVERY, Downstream, is_time_up};
use self::jobs::Jobs;
use self::loops::Router;
pub use self::side::Side;
use self::upstream::Upstream;
use crate::backoff::Backoff;
use crate::error::{Failed, report};
use crate::stop;

/// Runs until a stop, or until as many senders have gone as `?senders` asks for.
pub fn run(from: Side, mut to: Side) -> Result<()> {
    let _sign = loops::refuse_circle(&from, &to)?;
    let is_queue = from.address.scheme() == Scheme::File;
    if is_queue && to.is_topic && !to.address.chooses_overflow() {
        // Jobs are released faster than a subscriber may take them.
        to.address = to.address.with("overflow", "block")?;
    }
    let mut downstream = Downstream::new(&to, is_queue)?;
    let mut upstream = match Upstream::open(&from) {
        Err(error) if error.is::<stop::Stopped>() => return Ok(()),
        opened => opened?,
    };
    let mut bridge = Bridge {
        router: Router::new(upstream.location()?, from.is_topic || to.is_topic),
        jobs: Jobs::new(&to.address),
        backoff: Backoff::default(),
        has_lost: false,
        is_emptied: false,
        from: &from,
    };
    let forwarded = bridge.forward_all(&mut upstream, &mut downstream);
    let Bridge { jobs, has_lost, is_emptied, .. } = bridge;
    drop(jobs);

    let has_senders = upstream.has_senders();
    let closed = upstream.close(is_emptied);
    // The other side must not take a part for the whole.
    let is_whole = forwarded.is_ok() && closed.is_ok() && !has_senders;
    let finished = if is_whole { downstream.close() } else { Ok(()) };
    downstream.abort();

    let has_missed = closed.map_err(|error| Failed(error.into()))?;
    match forwarded.and(finished) {
        Err(error) if error.is::<stop::Stopped>() => {}
        Err(error) if stop::is_requested() => return Err(Failed(error).into()),
        ended => ended?,
    }
    if has_lost || has_missed || downstream.has_lost {
        let from = from.address.redacted();
        return Err(Failed(anyhow!("{from}: not every message was forwarded")).into());
    }
    Ok(())
}

struct Bridge<'a> {
    from: &'a Side,
    router: Router,
    jobs: Jobs,
    backoff: Backoff,
    has_lost: bool,
    /// Whether all was taken that came before the stop.
    is_emptied: bool,
}

impl Bridge<'_> {
    fn forward_all(&mut self, from: &mut Upstream, to: &mut Downstream) -> Result<()> {
        // What waits in a queue can stay there. Anything else is forwarded before a stop.
        let is_queue = self.from.address.scheme().capabilities().persistent;
        to.connect()?;
        let mut is_stopping = false;
        while !(is_time_up() || (is_queue && stop::is_requested())) {
            if !is_stopping && stop::is_requested() {
                is_stopping = true;
                if let Err(error) = interruptible(is_time_up, || from.take_in_the_rest()) {
                    self.has_lost = true;
                    report(error);
                }
            }
            let mut received = from.take();
            let has_paused = is_timeout(&received);
            if has_paused {
                self.jobs.deliver(to)?;
                if is_stopping {
                    self.is_emptied = true;
                    break;
                }
                received = from.wait(to.has_unconfirmed().then_some(CHECK_EVERY));
            }
            let checked = to.check(has_paused);
            match received {
                Ok(job) if job.awaits_ack() => self.jobs.push(job, to)?,
                Ok(message) => self.forward(&message, to)?,
                Err(error) if error.kind() == ErrorKind::Closed && self.expects_senders() => break,
                Err(error) => self.handle(error, to)?,
            }
            checked?;
        }
        Ok(())
    }

    fn expects_senders(&self) -> bool {
        self.from.address.expected_senders().is_some()
    }

    fn forward(&mut self, message: &Message, to: &mut Downstream) -> Result<()> {
        let Some(route) = self.router.route(message, &to.topic) else { return Ok(()) };
        loop {
            match to.send(message, route) {
                Ok(Attempt::Sent) => return Ok(()),
                Ok(Attempt::Again) => {}
                Ok(Attempt::Refused(error)) => {
                    self.has_lost = true;
                    report(format_args!("a message was not forwarded: {error}"));
                    return Ok(());
                }
                Err(error) => {
                    self.has_lost = true;
                    return Err(error);
                }
            }
        }
    }

    /// Deals with an error of a receive, or fails with it if no message can follow.
    fn handle(&mut self, error: Error, to: &mut Downstream) -> Result<()> {
        let scheme = self.from.address.scheme();
        match error.kind() {
            // A gap is reported with the message that follows it.
            ErrorKind::TimedOut | ErrorKind::Lagged => {}
            ErrorKind::Closed if self.from.is_topic => {}
            ErrorKind::Closed if scheme.capabilities().tells_close => to.pass_on_close()?,
            ErrorKind::PeerLost => {
                report(format_args!("{}: {}", self.from.address.redacted(), cause(&error)));
                // It was one of those whose work the exit status stands for.
                self.has_lost |= self.expects_senders();
                if self.router.passes_failure() {
                    to.pass_on_failure()?;
                }
            }
            ErrorKind::Exhausted | ErrorKind::InUse => self.backoff.pause_after(&error),
            // Such a job stays at the front of its queue.
            ErrorKind::TooLarge if scheme == Scheme::File => return Err(error.into()),
            ErrorKind::Corrupt | ErrorKind::Incompatible | ErrorKind::TooLarge => {
                self.has_lost = true;
                report(error);
            }
            _ => return Err(error.into()),
        }
        Ok(())
    }
}

fn is_timeout(received: &nearwire::Result<Message>) -> bool {
    received.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut)
}
