//! The side that a bridge sends to. It connects again after a loss, and counts what that may have cost.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nearwire::embed::forwarding::{Destination, TopicId, locate_publisher};
use nearwire::embed::{cause, interruptible, is_wait, try_open};
use nearwire::{Address, Error, ErrorKind, Message, Publisher, Scheme, Sender};
use nearwire_wire::units::counted;

use super::loops::Topic;
use super::side::{RETRY_PAUSE, Side, is_absence, open_patiently};
use crate::backoff::Backoff;
use crate::error::report;
use crate::stop;

/// How often to ask, without waiting, whether the other side has all that was sent.
pub const CHECK_EVERY: Duration = Duration::from_millis(250);
/// A NATS server only confirms when the publisher pauses. So after this long, the bridge waits for it.
const LONGEST_UNCONFIRMED: Duration = Duration::from_secs(5);
/// How long a bridge that was asked to stop goes on with the messages that it already has.
const GRACE: Duration = Duration::from_secs(2);

/// Whether a stop was asked for, and the time to finish is over.
pub fn is_time_up() -> bool {
    static NOTICED: OnceLock<Instant> = OnceLock::new();
    stop::is_requested()
        && (NOTICED.get_or_init(Instant::now).elapsed() > GRACE || stop::is_urgent())
}

#[expect(clippy::large_enum_variant, reason = "a bridge has one")]
enum End {
    Channel(Sender),
    Topic(Publisher),
}

/// What came of an attempt to send.
pub enum Attempt {
    Sent,
    /// This message cannot go there, though others can.
    Refused(Error),
    /// The other side is away. That was reported, and it is time to try again.
    Again,
}

pub struct Downstream {
    /// The address as the user gave it.
    given: Address,
    destination: Destination,
    is_topic: bool,
    /// `None` from a channel's close or loss until its next message.
    end: Option<End>,
    /// Where its topic is. A channel is nowhere.
    pub topic: Topic,
    /// How many messages were sent that the other side may not have yet, and when the first was.
    unconfirmed: Option<(u64, Instant)>,
    /// Whether the bridge keeps those, so that a loss costs nothing.
    keeps_unconfirmed: bool,
    checked: Instant,
    /// Keeps a side that stays away from filling the log.
    backoff: Backoff,
    pub has_lost: bool,
}

impl Downstream {
    pub fn new(side: &Side, keeps_unconfirmed: bool) -> Result<Self> {
        Ok(Self {
            given: side.address.clone(),
            destination: Destination::new(side.address.clone())?,
            is_topic: side.is_topic,
            end: None,
            topic: Topic::default(),
            unconfirmed: None,
            keeps_unconfirmed,
            checked: Instant::now(),
            backoff: Backoff::default(),
            has_lost: false,
        })
    }

    fn scheme(&self) -> Scheme {
        self.given.scheme()
    }

    /// Waits until the end is open.
    pub fn connect(&mut self) -> Result<()> {
        // A bridge that is stopping waits for nobody, but still sends to a receiver that is there.
        if stop::is_requested() {
            self.reach_receiver();
        }
        if self.end.is_some() {
            return Ok(());
        }
        let address = self.destination.address();
        self.end = Some(if self.is_topic {
            let publisher = open_patiently(&self.given, || Publisher::open(address))?;
            self.topic = Topic::at(&locate_publisher(&publisher)?);
            End::Topic(publisher)
        } else {
            End::Channel(open_patiently(&self.given, || Sender::open(address))?)
        });
        Ok(())
    }

    /// On a topic of this machine, waits until somebody would get a message.
    pub fn wait_for_subscriber(&mut self) -> Result<()> {
        match (self.scheme(), &mut self.end) {
            (Scheme::Shm, Some(End::Topic(topic))) => {
                stop::during(|| topic.wait_for_subscribers(1))
            }
            _ => Ok(()),
        }
    }

    pub fn send(&mut self, message: &Message, route: &[TopicId]) -> Result<Attempt> {
        self.connect()?;
        let sent = interruptible(is_time_up, || match &mut self.end {
            Some(End::Channel(tx)) => self.destination.send(tx, message, route),
            Some(End::Topic(tx)) => self.destination.publish(tx, message, route),
            None => unreachable!("it has just connected"),
        });
        match sent {
            Ok(()) => {
                self.unconfirmed.get_or_insert_with(|| (0, Instant::now())).0 += 1;
                Ok(Attempt::Sent)
            }
            Err(error) => match error.kind() {
                ErrorKind::TooLarge | ErrorKind::InvalidData | ErrorKind::Unsupported => {
                    Ok(Attempt::Refused(error))
                }
                _ => self.recover(error).map(|()| Attempt::Again),
            },
        }
    }

    pub fn has_unconfirmed(&self) -> bool {
        self.unconfirmed.is_some()
    }

    /// Learns, if it is time to, whether the other side has all that was sent. On a channel it is
    /// also time after a pause, in which the receiver may have gone.
    pub fn check(&mut self, has_paused: bool) -> Result<()> {
        let is_due = self.has_unconfirmed() && self.checked.elapsed() >= CHECK_EVERY;
        if is_due || (has_paused && !self.is_topic) {
            self.checked = Instant::now();
            let is_old = |(_, since): (u64, Instant)| since.elapsed() > LONGEST_UNCONFIRMED;
            let waits = self.is_topic && self.unconfirmed.is_some_and(is_old);
            let has_all = self.confirm_within(if waits { None } else { Some(Duration::ZERO) })?;
            if has_all
                && matches!(&self.end, Some(End::Channel(tx)) if self.destination.has_hung_up(tx))
            {
                self.close()?;
            }
        }
        Ok(())
    }

    /// Waits until the other side has all that was sent. False if it was lost first.
    pub fn confirm(&mut self) -> Result<bool> {
        if self.has_unconfirmed() { self.confirm_within(None) } else { Ok(true) }
    }

    fn confirm_within(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let is_queue = self.scheme().capabilities().persistent;
        let confirmed = interruptible(is_time_up, || match &mut self.end {
            // A queue keeps its messages for a receiver that may come much later.
            Some(End::Channel(tx)) if is_queue => tx.flush_within(timeout),
            Some(End::Channel(tx)) => tx.drain_timeout(timeout.unwrap_or(Duration::MAX)),
            Some(End::Topic(tx)) => tx.flush_within(timeout),
            None => Ok(()),
        });
        match confirmed {
            Ok(()) => {
                self.unconfirmed = None;
                self.backoff.reset();
                Ok(true)
            }
            Err(error) if is_wait(&error) && timeout.is_some() => Ok(false),
            Err(error) => self.recover(error).map(|()| false),
        }
    }

    /// Gets ready for another attempt after `error`, unless that would fail too.
    fn recover(&mut self, error: Error) -> Result<()> {
        let name = self.given.redacted();
        if is_wait(&error) {
            let cause = "the other side did not take all in time";
            return if self.keeps_unconfirmed {
                stop::check()
            } else {
                Err(anyhow!("{name}: {cause}"))
            };
        }
        if !is_absence(&error) && error.kind() != ErrorKind::Io {
            return Err(error.into());
        }
        self.backoff.pause_after(&format_args!("{name}: {}; trying again", cause(&error)));
        if error.kind() == ErrorKind::Exhausted {
            return Ok(());
        }
        // What the other machine had acknowledged may still have waited for its receiver.
        if self.scheme() == Scheme::Tcp {
            report(format_args!("{name}: what its receiver had not taken may be lost"));
            self.has_lost = true;
        }
        self.report_unconfirmed();
        // A publisher finds a server by itself, and its numbers tell subscribers what they missed.
        if !self.is_topic {
            self.abort_end();
        }
        stop::check()?;
        std::thread::sleep(RETRY_PAUSE);
        Ok(())
    }

    fn report_unconfirmed(&mut self) {
        if let Some((count, _)) = self.unconfirmed.take().filter(|_| !self.keeps_unconfirmed) {
            let (address, count) = (self.given.redacted(), counted(count, "message"));
            report(format_args!("{address}: up to {count} may have been lost"));
            self.has_lost = true;
        }
    }

    fn abort_end(&mut self) {
        interruptible(is_time_up, || match self.end.take() {
            Some(End::Channel(tx)) => tx.abort(),
            Some(End::Topic(tx)) => tx.abort(),
            None => {}
        });
    }

    /// Tells a channel's receiver that its senders have closed. A topic outlives its publishers.
    pub fn pass_on_close(&mut self) -> Result<()> {
        if self.is_topic || !self.scheme().capabilities().tells_close {
            return Ok(());
        }
        self.reach_receiver();
        self.close()
    }

    /// Tells the other side that a sender has failed.
    pub fn pass_on_failure(&mut self) -> Result<()> {
        self.reach_receiver();
        self.confirm()?;
        self.abort_end();
        if self.is_topic { self.connect() } else { Ok(()) }
    }

    /// Connects to a channel, if its receiver is there now.
    fn reach_receiver(&mut self) {
        if self.end.is_none() && !self.is_topic {
            let opened =
                try_open(self.destination.address().as_ref(), Duration::ZERO, Sender::open);
            self.end = opened.ok().flatten().map(End::Channel);
        }
    }

    /// Waits until the other side has all, and closes cleanly.
    pub fn close(&mut self) -> Result<()> {
        self.confirm()?;
        let closed = interruptible(is_time_up, || match self.end.take() {
            Some(End::Channel(tx)) => tx.close(),
            Some(End::Topic(tx)) => tx.close(),
            None => Ok(()),
        });
        closed.or_else(|error| self.recover(error))
    }

    /// Leaves as a sender that failed, and reports what may not have arrived.
    pub fn abort(&mut self) {
        // After a stop, what is left of its grace limits the wait.
        let timeout = if stop::is_requested() { None } else { Some(GRACE) };
        if self.has_unconfirmed() {
            let _ = self.confirm_within(timeout);
        }
        self.report_unconfirmed();
        self.abort_end();
    }
}
