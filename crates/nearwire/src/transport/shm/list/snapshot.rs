//! Finds other processes' regions through `/proc/PID/fd`, and reads their counts.

use std::collections::HashSet;
use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use nearwire_sys::fd;
use rustix::fs::{Mode, OFlags};

use crate::memory::backing::REGION_NAME;
use crate::memory::layout::{
    BACKLOG, DROPS, Header, MESSAGES, PEERS, RECEIVER, RING, SENDER, footprint, kind, region_kind,
};
use crate::transport::shm::names::statistics::Label;

/// What one region showed.
pub struct Snapshot {
    pub label: Label,
    pub peers: u64,
    pub messages: u64,
    pub drops: u64,
    pub backlog: u64,
    /// The messages that a subscriber is too late for, and has yet to count as missed.
    pub overwritten: u64,
    pub has_sender_closed: bool,
}

/// Every region that belongs to one of `owners`, and the processes whose descriptors are visible.
pub fn take_all(owners: &HashSet<u64>) -> (Vec<Snapshot>, HashSet<u32>) {
    let (mut snapshots, mut visible, mut inodes) = (Vec::new(), HashSet::new(), HashSet::new());
    for process in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = process.file_name().to_str().and_then(|pid| pid.parse().ok()) else {
            continue;
        };
        let Ok(fds) = std::fs::read_dir(process.path().join("fd")) else { continue };
        visible.insert(pid);
        for (file, found) in fds.flatten().filter_map(|fd| open_region(&fd.path())) {
            // Both ends of a ring have its file open.
            if inodes.insert((found.dev(), found.ino())) {
                snapshots.extend(take(&file, found.len(), owners));
            }
        }
    }
    (snapshots, visible)
}

/// Whether a link in `/proc` leads to a region's memfd, or to a file in `/dev/shm` with no name.
fn is_region(link: &Path) -> bool {
    let target = std::fs::read_link(link).unwrap_or_default();
    let target = target.as_os_str().as_bytes();
    let memfd = target.strip_prefix(b"/memfd:");
    memfd.is_some_and(|name| name.starts_with(REGION_NAME.as_bytes()))
        || target.starts_with(b"/dev/shm/#")
}

fn open_region(link: &Path) -> Option<(File, Metadata)> {
    if !is_region(link) {
        return None;
    }
    // The descriptor may be another file's by now, and opening a pipe or a device has effects. So
    // the file is pinned with `O_PATH`, which has none, and checked again before it is opened.
    let pinned = File::from(fd::open(link, OFlags::PATH, Mode::empty()).ok()?);
    let (link, found) = (nearwire_sys::file::path_of(&pinned), pinned.metadata().ok()?);
    if !is_region(&link) || !found.is_file() {
        return None;
    }
    Some((fd::open(link, OFlags::RDONLY, Mode::empty()).ok()?.into(), found))
}

fn take(file: &File, len: u64, owners: &HashSet<u64>) -> Option<Snapshot> {
    let mut head = [0; 1024];
    file.read_exact_at(&mut head, 0).ok()?;
    let word = |at: usize| u64::from_ne_bytes(head.as_chunks().0[at / 8]);
    let label = Label::read(word).filter(|label| owners.contains(&label.owner))?;
    if word(RECEIVER.closed) != 0 {
        return None;
    }
    let (written, taken) = (word(SENDER.position), word(RECEIVER.position));
    let (backlog, overwritten) = match label.kind {
        region_kind::BROADCAST => {
            let behind = written.saturating_sub(taken);
            (behind.min(label.depth), behind.saturating_sub(label.depth))
        }
        region_kind::COUNTERS => (word(BACKLOG), 0),
        _ => (count_queued(file, len.checked_sub(RING as u64)?, taken..written), 0),
    };
    let [peers, messages, drops] = [PEERS, MESSAGES, DROPS].map(word);
    let has_sender_closed = word(SENDER.closed) != 0;
    Some(Snapshot { label, peers, messages, drops, backlog, overwritten, has_sender_closed })
}

/// Counts the messages between two positions of a ring. It stops at one that was overwritten since.
fn count_queued(file: &File, capacity: u64, span: Range<u64>) -> u64 {
    let (mut position, mut count) = (span.start, 0);
    // A copy of the part of the ring that begins at the offset `start`.
    let (mut window, mut start) = (Vec::new(), 0);
    while position < span.end.min(span.start.saturating_add(capacity)) {
        let at = position % capacity;
        let left_in_lap = capacity - at;
        if !(start..start + window.len() as u64).contains(&at) {
            window.resize(left_in_lap.min(span.end - position).min(64 << 10) as usize, 0);
            start = at;
            if file.read_exact_at(&mut window, RING as u64 + at).is_err() {
                break;
            }
        }
        let Some(&word) = window[(at - start) as usize..].first_chunk() else { break };
        let header = Header(u64::from_ne_bytes(word));
        if !header.is_for(position) {
            break;
        }
        count += u64::from(matches!(header.kind() & !kind::FLAGS, kind::PLAIN | kind::POOLED));
        let is_skip = header.kind() == kind::SKIP;
        let size = if is_skip { left_in_lap } else { footprint(header.len()) as u64 };
        position = position.saturating_add(size);
    }
    count
}
