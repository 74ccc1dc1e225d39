//! Tells of `shm` topics as they appear, for a program that wants to join them at once.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::error::Result;
use crate::transport::shm::names::claim::owner_of;
use crate::transport::shm::names::directory;
use crate::transport::shm::names::group::Group;
use crate::transport::shm::names::name::{Name, TOPIC};
use crate::transport::shm::topic::members::{Role, members};
use crate::wait::poller::poll_one;

/// How often the directory is read where inotify cannot be had.
const POLL_EVERY: Duration = Duration::from_millis(5);
/// The longest wait for whoever made a topic's directory to take its place in it.
const MAKER_WAIT: Duration = Duration::from_secs(1);

/// Watches the directory of names.
#[derive(Debug)]
pub struct TopicWatch {
    directory: PathBuf,
    inotify: Option<OwnedFd>,
}

impl TopicWatch {
    /// Starts to watch.
    pub fn new() -> Result<Self> {
        let directory = Name::resolve("")?.directory.path;
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let watch = Self { directory, inotify };
        watch.arm();
        Ok(watch)
    }

    /// The names of the topics that exist now.
    pub fn topics(&self) -> Result<Vec<String>> {
        Ok(directory::list(&self.directory)?.iter().filter_map(|file| topic_of(file)).collect())
    }

    /// Waits until [`topics`](Self::topics) may have changed, and for `timeout` at most. It gives
    /// the topics that their last participant has left meanwhile.
    pub fn wait(&self, timeout: Duration) -> Result<Vec<String>> {
        let Some(inotify) = self.arm() else {
            std::thread::sleep(timeout.min(POLL_EVERY));
            return Ok(Vec::new());
        };
        poll_one(inotify, PollFlags::IN, Some(timeout))?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        let mut ended = Vec::new();
        while let Ok(event) = events.next() {
            if event.events().contains(ReadFlags::DELETE) {
                ended.extend(event.file_name().and_then(|file| topic_of(file.to_str().ok()?)));
            }
            if events.is_buffer_empty() {
                break;
            }
        }
        Ok(ended)
    }

    /// The processes of the publishers of a topic that has just appeared. One is `None` if it has
    /// died, or is in another container.
    pub fn first_publishers(topic: &str) -> Result<Vec<Option<u32>>> {
        let (group, start) = (Group::new(Name::resolve(topic)?, TOPIC), Instant::now());
        loop {
            let (mut publishers, mut has_live_member) = (Vec::new(), false);
            for (member, role) in members(&group)? {
                let owner = owner_of(&member).ok().flatten();
                has_live_member |= owner.is_some();
                if let Role::Publisher { .. } = role {
                    let pid = owner.and_then(|owner| owner.pid);
                    publishers.push(pid.map(|pid| pid.as_raw_pid().unsigned_abs()));
                }
            }
            if has_live_member || !group.directory.exists() || start.elapsed() > MAKER_WAIT {
                return Ok(publishers);
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// Sets the watch, which ends if the directory is removed and made again.
    fn arm(&self) -> Option<&OwnedFd> {
        let changes = WatchFlags::CREATE | WatchFlags::DELETE;
        self.inotify.as_ref().filter(|fd| inotify::add_watch(fd, &self.directory, changes).is_ok())
    }
}

fn topic_of(file: &str) -> Option<String> {
    let name = file.strip_suffix(TOPIC)?.strip_suffix('.')?.replace(',', "/");
    (!name.is_empty() && Name::is_valid(&name)).then_some(name)
}
