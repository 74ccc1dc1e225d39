//! Waits on all sources, and decides when a recording ends.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use anyhow::Result;
use nearwire::{ErrorKind, Subscriber, WaitSet, Waitable};

use super::disk::{Disk, Target};
use super::finder::{Finder, News};
use super::log::{Log, TopicId};
use super::selection::{DEPTH, Selection, Subjects};
use super::source::{Source, Taken};
use crate::recording::format::Losses;
use crate::stop;

const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// A busy source gives way to the others after this much.
const TURN: Amount = Amount { messages: 64, bytes: 1 << 20 };
/// The most that a subscriber keeps from one publisher.
const BACKLOG: Amount = Amount { messages: DEPTH, bytes: 1 << 30 };
/// The most that the end of a recording waits for, on a topic where publishers keep coming.
const MOST_BACKLOGS: usize = 1024;

#[derive(Clone, Copy, Default)]
struct Amount {
    messages: u64,
    bytes: u64,
}

pub struct Recorder {
    sources: Vec<Source>,
    finder: Option<Finder>,
    log: Log,
    count: u64,
}

impl Recorder {
    /// Joins the topics, and only then touches the file.
    pub fn open(selection: &Selection, target: Target, count: Option<u64>) -> Result<Self> {
        target.check()?;
        nearwire_net::raise_descriptor_limit();
        // These come first because they can take seconds, in which nothing is received.
        let mut subscribers = Vec::new();
        for (address, taken_by_others) in selection.subscriptions() {
            subscribers.push((stop::during(|| Subscriber::open(address))?, taken_by_others));
        }
        let (finder, mut names) = if selection.has_patterns() {
            Finder::start(selection).map(|(finder, names)| (Some(finder), names))?
        } else {
            (None, selection.names().map(String::from).collect())
        };
        names.sort();
        names.dedup();
        for address in names.iter().filter_map(|name| selection.address_of(name)) {
            subscribers.push((stop::during(|| Subscriber::open(address))?, Subjects::default()));
        }
        stop::check()?;

        let mut log = Log::new(Disk::start(target)?);
        let source = |(subscriber, taken)| Source::new(subscriber, taken, &mut log);
        let sources = subscribers.into_iter().map(source).collect();
        Ok(Self { sources, finder, log, count: count.unwrap_or(u64::MAX) })
    }

    /// Records until the count, the duration or a signal. The file is finished after an error too.
    pub fn run(mut self, duration: Option<Duration>) -> Result<Losses> {
        let recorded =
            self.receive(duration.unwrap_or(Duration::MAX)).and_then(|()| self.wind_up());
        // A publisher that waits for this subscriber should not wait for the disk as well.
        self.sources.clear();
        let finished = self.log.finish();
        if let (Err(error), Err(_)) = (&recorded, &finished) {
            self.log.progress.report(format_args!("{error:#}"));
        }
        finished.and(recorded).map(|()| self.log.losses)
    }

    fn has_enough(&self) -> bool {
        self.log.messages >= self.count
    }

    fn receive(&mut self, duration: Duration) -> Result<()> {
        let (mut set, start) = (WaitSet::new(), Instant::now());
        loop {
            let now = Instant::now();
            self.log.tick(now, start)?;
            let left = duration.saturating_sub(now - start);
            if left.is_zero() || self.has_enough() || stop::is_requested() {
                return Ok(());
            }
            let subscribers =
                self.sources.iter_mut().map(|it| &mut it.subscriber as &mut dyn Waitable);
            let wakeup = self.finder.as_mut().map(|it| &mut it.wakeup as &mut dyn Waitable);
            let mut all: Vec<_> = subscribers.chain(wakeup).collect();
            match set.wait_timeout(&mut all, left.min(LONGEST_WAIT)) {
                Ok(index) if index < self.sources.len() => _ = self.take_turn(index)?,
                Ok(_) => {
                    let news = self.finder.as_mut().map(Finder::news).unwrap_or_default();
                    news.into_iter().try_for_each(|news| self.handle(news))?;
                }
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// What it took from that source, or `None` if there is no more to take.
    fn take_turn(&mut self, index: usize) -> Result<Option<Amount>> {
        let mut taken = Amount::default();
        while taken.messages < TURN.messages && taken.bytes < TURN.bytes {
            if self.has_enough() {
                return Ok(None);
            }
            let Taken::Something(len) = self.sources[index].take(&mut self.log)? else {
                return Ok(None);
            };
            taken.messages += 1;
            taken.bytes += len as u64;
        }
        Ok(Some(taken))
    }

    fn shm_topic(&mut self, name: &str) -> TopicId {
        self.log.topic(&format!("shm://{name}"))
    }

    fn handle(&mut self, news: News) -> Result<()> {
        match news {
            News::Joined(subscriber) => self.sources.push(Source::late(*subscriber, &mut self.log)),
            News::Counted(name, census) => {
                let topic = self.shm_topic(&name);
                if let Some(source) = self.sources.iter_mut().find(|source| source.topic == topic) {
                    source.set_census(census);
                }
            }
            News::Missed(name) => {
                let topic = self.shm_topic(&name);
                self.log.missed_start(topic)?;
            }
            News::NotJoined(name, error) => {
                let topic = self.shm_topic(&name);
                self.log.progress.report(error);
                self.log.missed_start(topic)?;
            }
            News::Failed(error) => return Err(error),
        }
        Ok(())
    }

    /// Takes in what was published before the end, and is still on its way.
    fn wind_up(&mut self) -> Result<()> {
        if !self.has_enough() {
            self.sources
                .iter_mut()
                .try_for_each(|source| source.take_in_the_rest(&mut self.log))?;
        }
        self.drain(|_| true)?;
        // The last news can bring new sources, and counts that include messages which still wait.
        let mut counted = Vec::new();
        if let Some(finder) = self.finder.take() {
            for news in finder.last_news() {
                if let News::Counted(name, _) = &news {
                    counted.push(self.shm_topic(name));
                }
                self.handle(news)?;
            }
        }
        self.drain(|source| counted.contains(&source.topic))?;
        let settle = if self.has_enough() { Source::log_missed_start } else { Source::log_unheard };
        self.sources.iter_mut().try_for_each(|source| settle(source, &mut self.log))
    }

    /// Empties the chosen sources. A live publisher may keep one from ever being empty, so it then
    /// takes no more than can have been waiting: a backlog for each publisher, past or present.
    fn drain(&mut self, is_chosen: impl Fn(&Source) -> bool) -> Result<()> {
        let chosen = (0..self.sources.len()).filter(|&index| is_chosen(&self.sources[index]));
        let mut turns: VecDeque<_> = chosen.map(|index| (index, Amount::default())).collect();
        self.sources.iter_mut().for_each(|source| source.heard = Some(HashSet::new()));
        while let Some((index, mut all)) = turns.pop_front() {
            let Some(taken) = self.take_turn(index)? else { continue };
            all.messages += taken.messages;
            all.bytes += taken.bytes;
            let source = &self.sources[index];
            let live = source.subscriber.publishers();
            let heard = source.heard.as_ref().map_or(0, HashSet::len);
            let backlogs = (live + heard).min(MOST_BACKLOGS) as u64;
            if live == 0
                || (all.messages <= BACKLOG.messages * backlogs
                    && all.bytes <= BACKLOG.bytes * backlogs)
            {
                turns.push_back((index, all));
            }
        }
        Ok(())
    }
}
