//! Receiving the next message to print, which `recv` and `sub` share.

use std::time::{Duration, Instant};

use anyhow::Result;
use nearwire::embed::{Source, interruptible};
use nearwire::{ErrorKind, Message};

use crate::backoff::Backoff;
use crate::output::Output;
use crate::stop;

pub enum Event {
    Message(Message),
    Error(nearwire::Error),
    /// There was a [stop], or the reader of the output has gone.
    Stop,
}

pub struct Receiving {
    timeout: Duration,
    backoff: Backoff,
    /// When the first `Exhausted` error since the last message came. `timeout` counts from then.
    exhausted_since: Option<Instant>,
}

impl Receiving {
    pub fn new(timeout: Option<Duration>) -> Self {
        let timeout = timeout.unwrap_or(Duration::MAX);
        Self { timeout, backoff: Backoff::default(), exhausted_since: None }
    }

    /// Takes a message if one is ready. `None` means that there is none, and that the output has
    /// been flushed. An `Err` is always a failure of the output.
    #[inline]
    pub fn take(
        &mut self,
        end: &mut impl Source<Item = Message>,
        out: &mut Output,
    ) -> Result<Option<Event>> {
        // Keep taking messages while the output waits for its reader. If they queued up instead,
        // the receiver would take them from its senders in turn, and so mix the messages of senders
        // that ran one after the other.
        while !stop::is_requested() {
            let error = match end.take(Some(Duration::ZERO)) {
                Ok(message) => return Ok(Some(self.arrived(message))),
                Err(error) => error,
            };
            let has_more = out.advance()?;
            if error.kind() != ErrorKind::TimedOut {
                return Ok(Some(Event::Error(error)));
            }
            if !has_more {
                return Ok(None);
            }
        }
        Ok(Some(Event::Stop))
    }

    /// Waits, after [`take`](Self::take) has found nothing.
    pub fn wait(&mut self, end: &mut impl Source<Item = Message>, out: &Output) -> Event {
        let should_stop = || stop::is_requested() || !out.has_reader();
        match interruptible(should_stop, || end.take(Some(self.time_left()))) {
            Ok(message) => self.arrived(message),
            Err(error) if error.kind() == ErrorKind::TimedOut && should_stop() => Event::Stop,
            Err(error) => Event::Error(error),
        }
    }

    fn arrived(&mut self, message: Message) -> Event {
        self.exhausted_since = None;
        self.backoff.reset();
        Event::Message(message)
    }

    /// Pauses after an `Exhausted` error, or fails with it once the time is up.
    pub fn pause_after(&mut self, error: nearwire::Error) -> Result<()> {
        self.exhausted_since.get_or_insert_with(Instant::now);
        if self.time_left().is_zero() {
            return Err(error.into());
        }
        self.backoff.pause_after(&error);
        Ok(())
    }

    fn time_left(&self) -> Duration {
        let spent = self.exhausted_since.map_or(Duration::ZERO, |since| since.elapsed());
        self.timeout.saturating_sub(spent)
    }
}
