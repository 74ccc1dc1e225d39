//! Joins the `shm` topics that fit a pattern, as they appear.
//!
//! Joining a topic takes a timer tick or more. So each is joined on a thread of its own, where it
//! holds up neither the receiving thread nor the topics that appear with it.

use std::collections::HashSet;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{Builder, Scope};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nearwire::embed::TopicWatch;
use nearwire::{Kind, Status, Subscriber};
use nearwire_wire::units::format_count;

use super::late::{Census, Pid};
use super::selection::Selection;

/// The most `shm` topics in one recording.
const MOST_TOPICS: usize = 1024;
/// The most news that waits to be taken. Then the finder waits.
const MOST_NEWS: usize = 4 * MOST_TOPICS;
const END_CHECK: Duration = Duration::from_millis(50);
const SECOND_LOOK: Duration = Duration::from_millis(100);

/// Each `String` is an `shm` name.
pub enum News {
    Joined(Box<Subscriber>),
    /// It follows that topic's `Joined`.
    Counted(String, Census),
    /// All of a topic's participants left before it was joined.
    Missed(String),
    NotJoined(String, nearwire::Error),
    Failed(anyhow::Error),
}

pub struct Finder {
    /// It is readable when there is news.
    pub wakeup: PipeReader,
    news: Receiver<News>,
    is_ending: Arc<AtomicBool>,
}

impl Finder {
    /// Also gives the names of the wanted topics that exist now, which the caller joins.
    pub fn start(selection: &Selection) -> Result<(Self, Vec<String>)> {
        let watch = TopicWatch::new()?;
        let mut at_start: HashSet<_> = selection.names().map(String::from).collect();
        let existing = watch.topics()?.into_iter();
        at_start.extend(existing.filter(|name| selection.address_of(name).is_some()));
        check_count(at_start.len())?;

        let (wakeup, waker) = std::io::pipe()?;
        let (sender, news) = mpsc::sync_channel(MOST_NEWS);
        let finder = Self { wakeup, news, is_ending: Arc::default() };
        let names = at_start.iter().cloned().collect();
        let search = Search {
            selection: selection.clone(),
            at_start,
            news: sender,
            waker,
            is_ending: finder.is_ending.clone(),
            listing: Mutex::default(),
        };
        let run = move || {
            std::thread::scope(|scope| {
                if let Err(error) = search.run(&watch, scope) {
                    search.tell(News::Failed(error));
                }
            });
        };
        nearwire_sys::signals::blocked(|| Builder::new().spawn(run))?;
        Ok((finder, names))
    }

    /// Call it when `wakeup` is readable.
    pub fn news(&mut self) -> Vec<News> {
        let _ = self.wakeup.read(&mut [0; MOST_NEWS]);
        self.news.try_iter().take(MOST_NEWS).collect()
    }

    /// Ends the search, and waits for the news of the topics that have appeared until now.
    pub fn last_news(&self) -> impl Iterator<Item = News> {
        self.is_ending.store(true, Relaxed);
        self.news.iter()
    }
}

struct Search {
    selection: Selection,
    at_start: HashSet<String>,
    news: SyncSender<News>,
    waker: PipeWriter,
    is_ending: Arc<AtomicBool>,
    /// The latest list of all participants, and when it was begun. It is slow to make, so the
    /// topics that appear together share one.
    listing: Mutex<Option<(Instant, Vec<Status>)>>,
}

impl Search {
    fn run<'a>(&'a self, watch: &TopicWatch, scope: &'a Scope<'a, '_>) -> Result<()> {
        let mut seen = HashSet::new();
        loop {
            let is_last = self.is_ending.load(Relaxed);
            let ended = watch.wait(if is_last { Duration::ZERO } else { END_CHECK })?;
            let ended = ended.into_iter().map(|name| (name, true));
            // One that has ended is joined too, so that its next publisher is not missed as well.
            for (name, has_ended) in ended.chain(watch.topics()?.into_iter().map(|it| (it, false)))
            {
                let is_new = !self.at_start.contains(&name) && (has_ended || !seen.contains(&name));
                let Some(address) = is_new.then(|| self.selection.address_of(&name)).flatten()
                else {
                    continue;
                };
                if has_ended {
                    self.tell(News::Missed(name.clone()));
                }
                if seen.insert(name.clone()) {
                    check_count(self.at_start.len() + seen.len())?;
                    Builder::new().spawn_scoped(scope, move || {
                        if let Err(error) = self.join(&name, &address, has_ended) {
                            self.tell(News::NotJoined(name, error));
                        }
                    })?;
                }
            }
            if is_last {
                return Ok(());
            }
        }
    }

    fn join(&self, name: &str, address: &str, has_ended: bool) -> nearwire::Result<()> {
        let before = if has_ended { Vec::new() } else { TopicWatch::first_publishers(name)? };
        self.tell(News::Joined(Subscriber::open(address)?.into()));
        let mut after = self.publishers_now(name);
        // A publisher that is just leaving shows a count of 0, so that needs a second look.
        if after.iter().any(|&(_, sent)| sent == Some(0)) {
            std::thread::sleep(SECOND_LOOK);
            let again = self.publishers_now(name);
            for (pid, sent) in after.iter_mut().filter(|(_, sent)| *sent == Some(0)) {
                *sent = again.iter().find(|(other, _)| other == pid).and_then(|&(_, sent)| sent);
            }
        }
        self.tell(News::Counted(name.into(), Census { before, after }));
        Ok(())
    }

    /// With the messages that each has sent.
    fn publishers_now(&self, name: &str) -> Vec<(Pid, Option<u64>)> {
        let asked = Instant::now();
        let mut listing = self.listing.lock().unwrap_or_else(PoisonError::into_inner);
        listing.take_if(|(begun, _)| *begun < asked);
        // Without a list, the publishers that were seen before count as gone.
        let list = || (Instant::now(), nearwire::names().unwrap_or_default());
        let (_, all) = listing.get_or_insert_with(list);
        let publishers = all.iter().filter(|it| it.name == name && it.kind == Kind::Publisher);
        publishers.map(|publisher| (publisher.pid, publisher.messages)).collect()
    }

    fn tell(&self, news: News) {
        if self.news.send(news).is_ok() {
            let _ = (&self.waker).write(&[0]);
        }
    }
}

fn check_count(topics: usize) -> Result<()> {
    ensure!(
        topics <= MOST_TOPICS,
        "a recording is limited to {} shm:// topics\n  use a narrower pattern",
        format_count(MOST_TOPICS as u64)
    );
    Ok(())
}
