//! Lists the live `shm` names, by reading their files and regions. It writes nothing and connects
//! to nobody.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use nearwire_sys::fd;
use rustix::fs::{Mode, OFlags};

use super::names::directory;
use super::names::name::{Name, SERVICE, TOPIC, kind_of};
use super::names::statistics::Label;
use super::topic::members::{self, Role};
use crate::error::Result;
use crate::memory::backing::REGION_NAME;
use crate::memory::layout::{
    self, DROPS, Header, MESSAGES, PEERS, RECEIVER, RING, SENDER, kind, shape,
};

/// What the owner of a name is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A [`Receiver`](crate::Receiver) or a [`Listener`](crate::Listener).
    Channel,
    /// A [`Server`](crate::Server).
    Server,
    /// A [`Publisher`](crate::Publisher).
    Publisher,
    /// A [`Subscriber`](crate::Subscriber).
    Subscriber,
}

/// One owner of a name, or one participant of a topic. A count is `None` if the process that has
/// it is another user's, or in another container.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// What follows `shm://`.
    pub name: String,
    /// What it is.
    pub kind: Kind,
    /// Tells it from every other, and from an earlier owner of the name.
    pub id: u64,
    /// Its process.
    pub pid: Option<u32>,
    /// Its senders, clients, subscribers or publishers.
    pub peers: Option<u64>,
    /// The messages that it has received or published.
    pub messages: Option<u64>,
    /// The messages that wait for it. For a publisher, those of the subscriber furthest behind.
    pub backlog: Option<u64>,
    /// The messages that it has missed. For a publisher, those of its present subscribers.
    pub drops: Option<u64>,
}

/// Lists the live names on `shm://`, sorted. Looking disturbs nobody, and works on stopped
/// processes.
pub fn names() -> Result<Vec<Status>> {
    let root = Name::resolve("")?;
    let mut owners = Vec::new();
    for file in directory::list(&root.directory.path)? {
        let Some((stem, suffix)) = file.rsplit_once('.') else { continue };
        let (mut name, text) = (root.beside(stem.into()), stem.replace(',', "/"));
        if suffix == TOPIC {
            owners.extend(members::members(&name).unwrap_or_default().into_iter().map(
                |(member, role)| {
                    (
                        text.clone(),
                        if role == Role::Publisher { Kind::Publisher } else { Kind::Subscriber },
                        member,
                    )
                },
            ));
        } else if let Some(socket) = kind_of(suffix) {
            name.socket = socket;
            owners.push((text, if socket == SERVICE { Kind::Server } else { Kind::Channel }, name));
        }
    }
    let mut all = Vec::new();
    for (name, kind, owner) in owners {
        if let (Ok(Some(pid)), Some(id), true) = (owner.owner(), owner.key(), Name::is_valid(&name))
        {
            let pid = pid.map(|pid| pid.as_raw_pid().unsigned_abs());
            all.push(Status {
                name,
                kind,
                id,
                pid,
                peers: None,
                messages: None,
                backlog: None,
                drops: None,
            });
        }
    }
    all.sort_by(|a, b| (&a.name, a.kind, a.pid, a.id).cmp(&(&b.name, b.kind, b.pid, b.id)));
    // In a sticky directory a name can have several sockets. The owner's is the newest.
    all.dedup_by(|later, earlier| {
        let is_same = later.kind <= Kind::Server
            && earlier.kind <= Kind::Server
            && later.name == earlier.name;
        if is_same && later.id > earlier.id {
            std::mem::swap(later, earlier);
        }
        is_same
    });
    if !all.is_empty() {
        count(&mut all);
    }
    Ok(all)
}

fn count(all: &mut [Status]) {
    let mut sides: HashMap<(String, Kind), u64> = HashMap::new();
    all.iter()
        .for_each(|status| *sides.entry((status.name.clone(), status.kind)).or_default() += 1);
    let (sights, visible) = sights(&all.iter().map(|status| status.id).collect());
    for status in all {
        let side = |kind| Some(sides.get(&(status.name.clone(), kind)).copied().unwrap_or(0));
        let own = || sights.iter().filter(|sight| sight.label.owner == status.id);
        let fed = || sights.iter().filter(|sight| sight.label.publisher == status.id);
        let rings = || own().filter(|sight| sight.label.shape != shape::BOARD);
        let board = own().find(|sight| sight.label.shape == shape::BOARD);
        let seen = board.is_some() || status.pid.is_some_and(|pid| visible.contains(&pid));
        let known = |count| Some(count).filter(|_| seen);
        status.messages = known(sum(own().map(|sight| sight.messages)));
        (status.peers, status.backlog, status.drops) = if status.kind == Kind::Publisher {
            let backlog = fed().map(|sight| sight.backlog).max().unwrap_or(0);
            let drops = sum(fed().flat_map(|sight| [sight.drops, sight.overflow]));
            (side(Kind::Subscriber), known(backlog), known(drops))
        } else {
            let linked = (rings().count() as u64).max(board.map_or(0, |board| board.peers));
            let peers = match status.kind {
                Kind::Subscriber => side(Kind::Publisher),
                _ => known(linked - rings().filter(|sight| sight.closed).count() as u64),
            };
            let drops =
                sum(rings().map(|sight| sight.overflow).chain(board.map(|board| board.drops)));
            (peers, known(sum(own().map(|sight| sight.backlog))), known(drops))
        };
    }
}

fn sum(counts: impl Iterator<Item = u64>) -> u64 {
    counts.fold(0, u64::saturating_add)
}

/// What one region showed.
struct Sight {
    label: Label,
    peers: u64,
    messages: u64,
    drops: u64,
    backlog: u64,
    /// The messages that were overwritten, and that the reader has yet to count as missed.
    overflow: u64,
    closed: bool,
}

/// Every region that belongs to one of `owners`, and the processes whose descriptors are visible.
fn sights(owners: &HashSet<u64>) -> (Vec<Sight>, HashSet<u32>) {
    let (mut sights, mut visible, mut inodes) = (Vec::new(), HashSet::new(), HashSet::new());
    for process in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = process.file_name().to_str().and_then(|pid| pid.parse().ok()) else {
            continue;
        };
        let Ok(fds) = std::fs::read_dir(process.path().join("fd")) else { continue };
        visible.insert(pid);
        let files = fds.flatten().filter_map(|fd| open_region(&fd.path()));
        let fresh = files.filter(|(_, found)| inodes.insert((found.dev(), found.ino())));
        sights.extend(fresh.filter_map(|(file, found)| look(&file, found.len(), owners)));
    }
    (sights, visible)
}

fn open_region(path: &Path) -> Option<(File, std::fs::Metadata)> {
    let is_region = |path: &Path| {
        let target = std::fs::read_link(path).unwrap_or_default();
        let target = target.as_os_str().as_bytes();
        let memfd = target
            .strip_prefix(b"/memfd:")
            .is_some_and(|name| name.starts_with(REGION_NAME.as_bytes()));
        memfd || target.starts_with(b"/dev/shm/#")
    };
    // The number may be another file's by now, and opening a pipe or a device has effects.
    let handle = is_region(path)
        .then(|| fd::open(path, OFlags::PATH, Mode::empty()).map(File::from))?
        .ok()?;
    let (path, found) = (nearwire_sys::file::path_of(&handle), handle.metadata().ok()?);
    (is_region(&path) && found.is_file()).then(|| {
        fd::open(path, OFlags::RDONLY, Mode::empty()).ok().map(|file| (file.into(), found))
    })?
}

fn look(file: &File, len: u64, owners: &HashSet<u64>) -> Option<Sight> {
    let mut head = [0; 1024];
    file.read_exact_at(&mut head, 0).ok()?;
    let word = |at: usize| u64::from_ne_bytes(head.as_chunks().0[at / 8]);
    let label = Label::read(word).filter(|label| owners.contains(&label.owner))?;
    if word(RECEIVER.closed) != 0 {
        return None;
    }
    let (written, taken) = (word(SENDER.position), word(RECEIVER.position));
    let (backlog, overflow) = match label.shape {
        shape::WHEEL => {
            let behind = written.saturating_sub(taken);
            (behind.min(label.depth), behind.saturating_sub(label.depth))
        }
        shape::BOARD => (word(layout::BACKLOG), 0),
        _ => (queued(file, len.checked_sub(RING as u64)?, taken..written), 0),
    };
    let [peers, messages, drops] = [PEERS, MESSAGES, DROPS].map(word);
    Some(Sight {
        label,
        peers,
        messages,
        drops,
        backlog,
        overflow,
        closed: word(SENDER.closed) != 0,
    })
}

/// Counts the messages between two positions of a ring. It stops at one that is taken meanwhile.
fn queued(file: &File, capacity: u64, span: std::ops::Range<u64>) -> u64 {
    let (mut position, mut count) = (span.start, 0);
    let (mut window, mut start) = (Vec::new(), 0);
    while position < span.end.min(span.start.saturating_add(capacity)) {
        let at = position % capacity;
        if !(start..start + window.len() as u64).contains(&at) {
            window.resize((capacity - at).min(span.end - position).min(64 << 10) as usize, 0);
            start = at;
            if file.read_exact_at(&mut window, RING as u64 + at).is_err() {
                break;
            }
        }
        let header = window[(at - start) as usize..]
            .first_chunk()
            .map(|&word| Header(u64::from_ne_bytes(word)));
        let Some(header) = header.filter(|header| header.is_for(position)) else { break };
        count += u64::from(matches!(header.kind() & !kind::WITH_FDS, kind::PLAIN | kind::POOLED));
        let size = if header.kind() == kind::SKIP {
            capacity - at
        } else {
            layout::footprint(header.len()) as u64
        };
        position = position.saturating_add(size);
    }
    count
}
