//! The wait for the next message to print, which `recv` and `sub` share.

use std::time::{Duration, Instant};

use anyhow::Result;
use nearwire::embed::{Source, interruptible};
use nearwire::{ErrorKind, Message};

use crate::output::Output;
use crate::shortage::Shortage;
use crate::stop;

pub enum Event {
    Message(Message),
    Error(nearwire::Error),
    /// There was a [stop], or the reader of the output has gone.
    Unwanted,
}

pub struct Intake {
    timeout: Duration,
    shortage: Shortage,
    /// When the shortage began, if no message has come since. That time counts towards `timeout`.
    short_since: Option<Instant>,
}

impl Intake {
    pub fn new(timeout: Option<Duration>) -> Self {
        let timeout = timeout.unwrap_or(Duration::MAX);
        Self { timeout, shortage: Shortage::default(), short_since: None }
    }

    /// Takes what has come. With `None`, the output has been flushed. Only the output makes it fail.
    #[inline]
    pub fn take(
        &mut self,
        end: &mut impl Source<Item = Message>,
        out: &mut Output,
    ) -> Result<Option<Event>> {
        // While the output waits for its reader, messages are still taken as they come. Otherwise
        // those of senders that ran one after the other would be served in turn, and mixed.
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
        Ok(Some(Event::Unwanted))
    }

    /// Waits, after [`take`](Self::take) has found nothing.
    pub fn wait(&mut self, end: &mut impl Source<Item = Message>, out: &Output) -> Event {
        let is_unwanted = || stop::is_requested() || !out.has_reader();
        match interruptible(is_unwanted, || end.take(Some(self.time_left()))) {
            Ok(message) => self.arrived(message),
            Err(error) if error.kind() == ErrorKind::TimedOut && is_unwanted() => Event::Unwanted,
            Err(error) => Event::Error(error),
        }
    }

    fn arrived(&mut self, message: Message) -> Event {
        self.short_since = None;
        self.shortage.ease();
        Event::Message(message)
    }

    /// Pauses after an `Exhausted` error, or fails with it once the time is up.
    pub fn endure(&mut self, error: nearwire::Error) -> Result<()> {
        self.short_since.get_or_insert_with(Instant::now);
        if self.time_left().is_zero() {
            return Err(error.into());
        }
        self.shortage.endure(&error);
        Ok(())
    }

    fn time_left(&self) -> Duration {
        let spent = self.short_since.map_or(Duration::ZERO, |since| since.elapsed());
        self.timeout.saturating_sub(spent)
    }
}
