//! The side that a bridge receives from.

use std::time::Duration;

use anyhow::Result;
use nearwire::embed::forwarding::{Location, locate_subscriber};
use nearwire::embed::{Source, interruptible, take_in_the_rest};
use nearwire::{Message, Receiver, Subscriber};

use super::side::{Side, open_patiently};
use crate::error::report;
use crate::losses::Losses;
use crate::stop;

#[expect(clippy::large_enum_variant, reason = "a bridge has one")]
pub enum Upstream {
    Channel(Receiver),
    Topic(Subscriber, Losses),
}

impl Upstream {
    pub fn open(Side { address, is_topic }: &Side) -> Result<Self> {
        Ok(if *is_topic {
            Self::Topic(open_patiently(address, || Subscriber::open(address))?, Losses::default())
        } else {
            Self::Channel(stop::during(|| Receiver::open(address))?)
        })
    }

    /// Where its topic is. A channel is nowhere.
    pub fn location(&self) -> Result<Location> {
        match self {
            Self::Channel(_) => Ok(Location::default()),
            Self::Topic(subscriber, _) => Ok(locate_subscriber(subscriber)?),
        }
    }

    /// Takes a message that is already there, or fails with `TimedOut`.
    pub fn take(&mut self) -> nearwire::Result<Message> {
        self.receive(Some(Duration::ZERO))
    }

    /// Waits for a message. A stop counts as a timeout.
    pub fn wait(&mut self, timeout: Option<Duration>) -> nearwire::Result<Message> {
        if let Self::Topic(subscriber, losses) = self {
            losses.report_if_due(subscriber);
        }
        let timeout = timeout.or(self.next_report());
        interruptible(stop::is_requested, || self.receive(timeout))
    }

    /// When to wake to report a gap that came soon after another.
    fn next_report(&self) -> Option<Duration> {
        let Self::Topic(subscriber, losses) = self else { return None };
        losses.is_behind(subscriber).then_some(Losses::REPORT_EVERY)
    }

    fn receive(&mut self, timeout: Option<Duration>) -> nearwire::Result<Message> {
        match self {
            Self::Channel(receiver) => receiver.take(timeout),
            Self::Topic(subscriber, losses) => subscriber.take(timeout).inspect(|message| {
                if message.missed() > 0 {
                    losses.report_if_due(subscriber);
                }
            }),
        }
    }

    /// Whether a sender is known to be still at work.
    pub fn has_senders(&self) -> bool {
        match self {
            Self::Channel(receiver) => receiver.senders() > 0,
            Self::Topic(subscriber, _) => subscriber.publishers() > 0,
        }
    }

    /// Before the last messages are taken: gets those that are still on their way.
    pub fn take_in_the_rest(&mut self) -> nearwire::Result<()> {
        let Self::Topic(subscriber, _) = self else { return Ok(()) };
        take_in_the_rest(subscriber)
    }

    /// True if it has missed messages, which it has reported. An error says that the close loses some.
    /// `is_emptied` says that all was taken which came before the stop.
    pub fn close(self, is_emptied: bool) -> nearwire::Result<bool> {
        match self {
            Self::Channel(receiver) => receiver.close().map(|()| false),
            Self::Topic(mut subscriber, mut losses) => {
                // A gap or a publisher's end can stand before the next message.
                let is_left = |_| matches!(subscriber.try_recv(), Ok(Some(_)));
                let has_left_some = !is_emptied && (0..3).any(is_left);
                if has_left_some {
                    let topic = subscriber.address().redacted();
                    report(format_args!("{topic}: messages were still waiting, and are lost"));
                }
                losses.report(&subscriber);
                Ok(has_left_some || subscriber.missed() > 0)
            }
        }
    }
}
