//! One subscriber, whose messages and losses go into the log.

use std::collections::HashSet;

use anyhow::Result;
use nearwire::embed::{interruptible, take_in_the_rest};
use nearwire::{ErrorKind, Message, Subscriber};

use super::late::{Census, Late};
use super::log::{Log, TopicId};
use super::selection::Subjects;
use crate::backoff::Backoff;
use crate::stop;
use crate::topic_name::Parts;

pub enum Taken {
    /// A message with this many bytes, or an error that has been dealt with.
    Something(usize),
    Nothing,
}

pub struct Source {
    pub subscriber: Subscriber,
    pub topic: TopicId,
    /// On NATS, the topic of the latest message. Its subject starts at `subject_at`.
    subject_topic: String,
    subject_at: usize,
    /// The subjects that another source records.
    taken_by_others: Subjects,
    /// How much of the subscriber's `missed` is in the log.
    logged_missed: u64,
    /// While it is set, the id of each message's sender is added.
    pub heard: Option<HashSet<u64>>,
    late: Option<Late>,
    backoff: Backoff,
}

impl Source {
    pub fn new(subscriber: Subscriber, taken_by_others: Subjects, log: &mut Log) -> Self {
        let parts = Parts::of(subscriber.address().as_ref());
        let start = parts.public_start();
        Self {
            topic: log.topic(&parts.topic()),
            subject_at: start.len(),
            subject_topic: start,
            subscriber,
            taken_by_others,
            logged_missed: 0,
            heard: None,
            late: None,
            backoff: Backoff::default(),
        }
    }

    /// For a topic that has appeared during the recording, all of whose messages belong in it.
    pub fn late(subscriber: Subscriber, log: &mut Log) -> Self {
        Self { late: Some(Late::default()), ..Self::new(subscriber, Subjects::default(), log) }
    }

    pub fn set_census(&mut self, census: Census) {
        self.late.get_or_insert_default().census = Some(census);
    }

    /// At the end of a recording: gets what is still on its way.
    pub fn take_in_the_rest(&mut self, log: &mut Log) -> Result<()> {
        let outcome = interruptible(stop::is_urgent, || take_in_the_rest(&mut self.subscriber));
        outcome.or_else(|error| log.peer_lost(self.topic, error))
    }

    /// It does not wait.
    pub fn take(&mut self, log: &mut Log) -> Result<Taken> {
        match self.subscriber.try_recv() {
            Ok(Some(message)) => self.log(&message, log).map(|()| Taken::Something(message.len())),
            Ok(None) => self.log_gap(self.topic, log).map(|_| Taken::Nothing),
            Err(error) => self.log_error(error, log).map(|()| Taken::Something(0)),
        }
    }

    /// Logs what was lost from publishers that sent nothing after the topic was joined.
    pub fn log_unheard(&mut self, log: &mut Log) -> Result<()> {
        for sent in self.late.iter_mut().flat_map(Late::take_unheard) {
            match sent {
                Some(missed) => log.gap(self.topic, missed)?,
                None => log.missed_start(self.topic)?,
            }
        }
        Ok(())
    }

    /// Like [`log_unheard`](Self::log_unheard), for a source that was not emptied. A publisher may
    /// then be unheard only because its message still waits.
    pub fn log_missed_start(&mut self, log: &mut Log) -> Result<()> {
        let Some(late) = &mut self.late else { return Ok(()) };
        match self.subscriber.try_recv() {
            Ok(Some(message)) => log.gap(self.topic, late.missed_before(&message)),
            Ok(None) => self.log_unheard(log),
            Err(error) if error.kind() == ErrorKind::Closed => self.log_unheard(log),
            Err(_) => Ok(()),
        }
    }

    fn log(&mut self, message: &Message, log: &mut Log) -> Result<()> {
        let mut topic = self.topic;
        if let Some(heard) = &mut self.heard {
            heard.extend(message.sender().map(|sender| sender.id()));
        }
        if let Some(subject) = message.subject() {
            topic = log.topic(self.topic_of(subject));
        }
        if let Some(late) = &mut self.late {
            log.gap(topic, late.missed_before(message))?;
        }
        if message.missed() > 0 {
            self.log_gap(topic, log)?;
        }
        if message.subject().is_some_and(|subject| self.taken_by_others.cover(subject)) {
            return Ok(());
        }
        log.message(topic, message)
    }

    /// The address that has this subject and no other.
    fn topic_of(&mut self, subject: &str) -> &str {
        self.subject_topic.truncate(self.subject_at);
        for character in subject.chars() {
            match character {
                '%' => self.subject_topic += "%25",
                '?' => self.subject_topic += "%3F",
                '@' => self.subject_topic += "%40",
                _ => self.subject_topic.push(character),
            }
        }
        &self.subject_topic
    }

    /// Logs what the subscriber has missed since the last call, and says whether it has.
    fn log_gap(&mut self, topic: TopicId, log: &mut Log) -> Result<bool> {
        let total = self.subscriber.missed();
        let missed = total.saturating_sub(std::mem::replace(&mut self.logged_missed, total));
        log.gap(topic, missed).map(|()| missed > 0)
    }

    fn log_error(&mut self, error: nearwire::Error, log: &mut Log) -> Result<()> {
        let has_gap = self.log_gap(self.topic, log)?;
        match error.kind() {
            ErrorKind::Lagged => {}
            ErrorKind::Closed => self.log_unheard(log)?,
            ErrorKind::PeerLost => log.peer_lost(self.topic, error)?,
            ErrorKind::Exhausted => self.backoff.pause_after(&error),
            // The subscriber has skipped a message, which it may or may not have counted.
            ErrorKind::Corrupt | ErrorKind::Incompatible | ErrorKind::TooLarge => {
                log.progress.report(error);
                log.gap(self.topic, (!has_gap).into())?;
            }
            _ => return Err(error.into()),
        }
        Ok(())
    }
}
