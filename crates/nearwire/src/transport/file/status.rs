//! Counts what a queue holds. It only reads the file, so it takes nothing and disturbs nobody.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nearwire_sys::fd;
use nearwire_wire::queue::{self, HEAD, Header, PREAMBLE, RING, TAIL};
use rustix::fs::{Mode, OFlags};

use super::locate;
use super::store::unusable;
use crate::address::Address;
use crate::address::scheme::Scheme;
use crate::error::{Doing, Error, ErrorKind, Result};

/// The most bytes of the ring that are read at once.
const WINDOW: u64 = 64 << 10;

/// What a `file://` queue holds. While its ends are at work, that may have changed during the count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueStatus {
    /// The jobs that are not done, also those that a receiver is working on.
    pub messages: u64,
    /// The bytes of their payloads.
    pub bytes: u64,
    /// The bytes that senders can use now. A job takes its length and 9 more, rounded up to 8.
    pub room: u64,
    /// The bytes of the whole ring.
    pub capacity: u64,
    /// Whether the count stopped at a record whose length is damaged. A receiver gets past that.
    pub is_damaged: bool,
}

/// Looks at the queue that an address names. It fails with `NotFound` if there is none.
pub fn queue_status(address: &Address) -> Result<QueueStatus> {
    let count = || match address.scheme() {
        Scheme::File => Queue::open(address)?.count(),
        _ => Err(Error::new(ErrorKind::Unsupported, "only a file:// queue can be looked into")),
    };
    count().map_err(|error| error.at(&address.redacted, "ls"))
}

struct Queue {
    file: File,
    capacity: u64,
}

impl Queue {
    fn open(address: &Address) -> Result<Self> {
        // Opening a FIFO would otherwise wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK;
        let file = match fd::open(locate::path(address)?, flags, Mode::empty()) {
            Err(rustix::io::Errno::NOENT) => {
                return Err(Error::new(ErrorKind::NotFound, "there is no such queue"));
            }
            opened => File::from(opened.doing("open the queue")?),
        };
        let found = file.metadata().doing("examine the queue")?;
        if !found.is_file() {
            return Err(unusable(queue::Error::Foreign));
        }
        let mut start = [0; PREAMBLE];
        let len = file.read_at(&mut start, 0).doing("read the queue")?;
        let capacity = queue::preamble(&start[..len], found.len()).map_err(unusable)?.capacity;
        Ok(Self { file, capacity })
    }

    fn position(&self, at: usize) -> Result<u64> {
        let read = || {
            let mut word = [0; 8];
            self.file.read_exact_at(&mut word, at as u64).doing("read the queue")?;
            queue::decode_position(word).map_err(|_| unusable(queue::Error::Header))
        };
        // A read can overlap an end's store and see half of it.
        read().or_else(|_| read()).or_else(|_| read())
    }

    fn count(&self) -> Result<QueueStatus> {
        // The tail comes first, so that the two are never more than the capacity apart.
        let (tail, mut head) = (self.position(TAIL)?, self.position(HEAD)?);
        if tail.saturating_sub(head) > self.capacity {
            return Err(unusable(queue::Error::Header));
        }
        let (mut status, mut position, mut window) = (QueueStatus::default(), head, Vec::new());
        while position < tail && !status.is_damaged {
            let (start, offset) = (position, position % self.capacity);
            window.resize(WINDOW.min(tail - start).min(self.capacity - offset) as usize, 0);
            self.file.read_exact_at(&mut window, RING as u64 + offset).doing("read the queue")?;
            head = self.position(HEAD)?;
            if head > start {
                // Every job that was counted is done, and senders may have written over the window.
                (status, position) = (QueueStatus::default(), head);
                continue;
            }
            while let Some(&word) = window.as_chunks().0.get((position - start) as usize / 8) {
                let header = Header::from_bytes(word);
                // A gap that was made since the tail was read can reach past it.
                if let Some(end) = header.gap_end(position) {
                    position = end;
                } else if header.footprint() <= tail - position {
                    status.messages += 1;
                    status.bytes += u64::from(header.len);
                    position += header.footprint();
                } else {
                    status.is_damaged = true;
                    break;
                }
            }
        }
        let room = self.capacity - tail.saturating_sub(head);
        Ok(QueueStatus { room, capacity: self.capacity, ..status })
    }
}
