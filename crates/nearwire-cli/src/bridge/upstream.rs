//! The side that a bridge receives from.

use std::time::Duration;

use anyhow::Result;
use nearwire::embed::forwarding::{Location, locate_subscriber};
use nearwire::embed::{Source, interruptible};
use nearwire::{Message, Receiver, Subscriber};

use super::side::{Side, open_patiently};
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

    /// True if it has missed messages, which it has reported. An error says that the close loses some.
    pub fn close(self) -> nearwire::Result<bool> {
        match self {
            Self::Channel(receiver) => receiver.close().map(|()| false),
            Self::Topic(subscriber, mut losses) => {
                losses.report(&subscriber);
                Ok(subscriber.missed() > 0)
            }
        }
    }
}
