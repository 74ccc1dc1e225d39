//! One thread's room for small snapshots, which share a huge page.
//!
//! `sendfile` pays for each page that it lends, so this saves about a tenth of a response's cost.
//! Sockets may hold lent bytes for any time. So no byte is written twice, and a full page is
//! replaced by a new one.

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use super::helpers::Job;
use super::snapshot::Snapshot;
use crate::quota::Quota;

const SIZE: usize = 2 << 20;
/// A snapshot starts at a multiple of this, so that it touches as few small pages as it can.
const ALIGNMENT: u64 = 4096;

/// A snapshot, and some of its bytes.
pub type Placed = (Arc<Snapshot>, Range<u64>);

#[derive(Default)]
pub enum Arena {
    #[default]
    Empty,
    /// A helper is making a page, since the kernel may have to move memory for that.
    Awaited(Job<Option<Snapshot>>),
    /// With the part that is free.
    Open(Placed),
    /// The system has refused a page.
    Unavailable,
}

impl Arena {
    /// Stores `parts` as one. After `None` it may have room at a later call.
    pub fn place(
        &mut self,
        parts: [&[u8]; 2],
        memory: &Arc<Quota>,
        descriptors: &Arc<Quota>,
    ) -> Option<Placed> {
        let len = parts.iter().map(|part| part.len() as u64).sum();
        if let Self::Awaited(job) = self {
            let page = job.take()?;
            *self = page.map_or(Self::Unavailable, |it| Self::Open((Arc::new(it), 0..SIZE as u64)));
        }
        match self {
            Self::Open((page, free)) if free.end - free.start >= len => {
                let range = free.start..free.start + len;
                free.start = range.end.next_multiple_of(ALIGNMENT);
                let written = rustix::io::pwrite(&page.fd, &parts.concat(), range.start);
                (written == Ok(len as usize)).then(|| (Arc::clone(page), range))
            }
            // Half of the memory is left to the files themselves.
            Self::Open(_) | Self::Empty if memory.used() + SIZE <= memory.limit() / 2 => {
                let shares = [memory.take(SIZE)?, descriptors.take(1)?];
                let zeroes = std::iter::repeat_with(|| Ok(vec![0; SIZE / 32])).take(32);
                let make = move || Snapshot::new(SIZE, zeroes, shares).ok();
                *self = Self::Awaited(Job::start(Some(Waker::noop().clone()), make));
                None
            }
            _ => None,
        }
    }
}
