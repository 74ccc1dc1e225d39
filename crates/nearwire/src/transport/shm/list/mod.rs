//! Lists the live `shm` names. It writes nothing and connects to nobody.
//!
//! The owners are found from the names' files, and their counts from a `snapshot` of each region.

mod snapshot;
pub mod watch;

use std::collections::HashMap;

use self::snapshot::Snapshot;
use super::names::claim::owner_of;
use super::names::directory;
use super::names::group::Group;
use super::names::name::{Name, SERVERS, SERVICE, TOPIC, kind_of};
use super::topic::members::{self, Role};
use crate::error::Result;
use crate::memory::layout::region_kind;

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
    /// `None` for a server with `?shared`.
    pub backlog: Option<u64>,
    /// The messages that it has missed. For a publisher, those of its present subscribers.
    pub drops: Option<u64>,
}

/// Lists the live names on `shm://`, sorted. Looking disturbs nobody, and works on stopped
/// processes.
pub fn names() -> Result<Vec<Status>> {
    let root = Name::resolve("")?;
    let (mut all, mut shared) = (Vec::new(), Vec::new());
    for file in directory::list(&root.directory.path)? {
        let Some((stem, suffix)) = file.rsplit_once('.') else { continue };
        let (name, text) = (root.beside(stem.into()), stem.replace(',', "/"));
        if !Name::is_valid(&text) {
            continue;
        }
        if suffix == TOPIC {
            for (member, role) in members::members(&Group::new(name, TOPIC)).unwrap_or_default() {
                let kind = match role {
                    Role::Publisher { .. } => Kind::Publisher,
                    Role::Subscriber(_) => Kind::Subscriber,
                };
                all.extend(live_status(&text, kind, &member));
            }
        } else if suffix == SERVERS {
            let servers = Group::new(Name { socket: SERVICE, ..name }, SERVERS).members();
            let status = |server| live_status(&text, Kind::Server, &server);
            shared.extend(servers.unwrap_or_default().into_iter().filter_map(status));
        } else if let Some(socket) = kind_of(suffix) {
            let kind = if socket == SERVICE { Kind::Server } else { Kind::Channel };
            all.extend(live_status(&text, kind, &Name { socket, ..name }));
        }
    }
    sort(&mut all);
    // In a sticky directory a name can have several sockets. The owner's is the newest.
    all.dedup_by(|later, earlier| {
        let owns_name = |status: &Status| matches!(status.kind, Kind::Channel | Kind::Server);
        let is_same = owns_name(later) && owns_name(earlier) && later.name == earlier.name;
        if is_same && later.id > earlier.id {
            std::mem::swap(later, earlier);
        }
        is_same
    });
    let first_shared = all.len();
    all.append(&mut shared);
    if !all.is_empty() {
        fill_in_counts(&mut all);
    }
    // A request belongs to no shared server until that takes it.
    all[first_shared..].iter_mut().for_each(|server| server.backlog = None);
    sort(&mut all);
    Ok(all)
}

fn sort(all: &mut [Status]) {
    all.sort_by(|a, b| (&a.name, a.kind, a.pid, a.id).cmp(&(&b.name, b.kind, b.pid, b.id)));
}

/// The status of the owner of `files` without its counts, if that owner lives.
fn live_status(name: &str, kind: Kind, files: &Name) -> Option<Status> {
    let pid = owner_of(files).ok()??.pid.map(|pid| pid.as_raw_pid().unsigned_abs());
    let (name, id) = (name.into(), files.key()?);
    Some(Status { name, kind, id, pid, peers: None, messages: None, backlog: None, drops: None })
}

fn fill_in_counts(all: &mut [Status]) {
    let mut participants: HashMap<(String, Kind), u64> = HashMap::new();
    for status in &*all {
        *participants.entry((status.name.clone(), status.kind)).or_default() += 1;
    }
    let (snapshots, visible) = snapshot::take_all(&all.iter().map(|status| status.id).collect());
    for status in all {
        let in_topic = |kind| Some(*participants.get(&(status.name.clone(), kind)).unwrap_or(&0));
        let own = || snapshots.iter().filter(|region| region.label.owner == status.id);
        let is_counters = |region: &&Snapshot| region.label.kind == region_kind::COUNTERS;
        let counters = own().find(is_counters);
        let is_visible = counters.is_some() || status.pid.is_some_and(|pid| visible.contains(&pid));
        let known = |count| is_visible.then_some(count);
        status.messages = known(sum(own().map(|region| region.messages)));
        if status.kind == Kind::Publisher {
            let rings = || snapshots.iter().filter(|ring| ring.label.publisher == status.id);
            status.peers = in_topic(Kind::Subscriber);
            status.backlog = known(rings().map(|ring| ring.backlog).max().unwrap_or(0));
            status.drops = known(sum(rings().flat_map(|ring| [ring.drops, ring.overwritten])));
            continue;
        }
        let rings = || own().filter(|region| !is_counters(region));
        // The counters miss peers that are not admitted yet, and the rings miss those whose file
        // neither end has kept open.
        let connected = (rings().count() as u64).max(counters.map_or(0, |counters| counters.peers));
        status.peers = match status.kind {
            Kind::Subscriber => in_topic(Kind::Publisher),
            _ => known(connected - rings().filter(|ring| ring.has_sender_closed).count() as u64),
        };
        status.backlog = known(sum(own().map(|region| region.backlog)));
        let counted_drops = counters.map(|counters| counters.drops);
        status.drops = known(sum(rings().map(|ring| ring.overwritten).chain(counted_drops)));
    }
}

fn sum(counts: impl Iterator<Item = u64>) -> u64 {
    counts.fold(0, u64::saturating_add)
}
