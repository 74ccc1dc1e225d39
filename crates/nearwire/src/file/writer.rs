//! A sender to a queue file.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use nearwire_wire::queue::{self, HEAD, RECORD_HEADER, TAIL, WANTS_DATA, WANTS_ROOM, WRITER};

use super::store::{Store, damaged};
use crate::deadline::{Backoff, Deadline};
use crate::end::{Limit, Outgoing};
use crate::options::Options;
use crate::spin::Patience;
use crate::sys::lease::{self, Lease};
use crate::{Error, ErrorKind, Result};

/// Attempts to get the turn before asking whether its holder is alive.
const SPINS: u32 = 200;
/// How long even a `try_send` waits for another sender's turn, which is not a full queue.
const TURN_WAIT: Duration = Duration::from_millis(50);

pub struct Writer {
    store: Store,
    /// While the lease lasts, other senders leave a turn with this id alone.
    identity: (u64, Lease),
    /// The head when last seen. With `?sync`, it is on the disk.
    head: u64,
    /// The end of this sender's last record.
    sent: u64,
    patience: Patience,
}

fn identify(store: &Store) -> Result<(u64, Lease)> {
    loop {
        // Byte 0 is the receiver's.
        let id = crate::sys::random() % lease::BYTES + 1;
        if let Some(lease) = Lease::take(&store.file, id)? {
            return Ok((id, lease));
        }
        // Two ids all but never collide, so some other program has locked the whole file.
        if lease::is_held(&store.file, lease::BYTES + 1)? {
            return Err(Error::new(ErrorKind::InUse, "another program has locked the file"));
        }
    }
}

impl Writer {
    pub fn new(store: Store, options: &Options) -> Result<Self> {
        Ok(Self {
            identity: identify(&store)?,
            store,
            head: 0,
            sent: 0,
            patience: Patience::new(options.wait),
        })
    }

    /// Becomes the one sender that may write. A dead holder had published all or nothing, so its
    /// turn can simply be taken over.
    fn take_turn(&self, deadline: &mut Deadline) -> Result<()> {
        let (turn, mut backoff, mut expected) = (self.store.word(WRITER), Backoff::new(), 0);
        let mut least = Deadline::In(TURN_WAIT);
        for attempt in 1u32.. {
            let Err(holder) = turn.compare_exchange(expected, self.identity.0, Acquire, Relaxed)
            else {
                break;
            };
            expected = 0;
            if !attempt.is_multiple_of(SPINS) {
                std::hint::spin_loop();
            } else if holder > lease::BYTES
                || holder == 0
                || !lease::is_held(&self.store.file, holder)?
            {
                expected = holder;
            } else {
                let pause = backoff.next(deadline).or_else(|| backoff.next(&mut least));
                std::thread::sleep(pause.ok_or_else(|| deadline.no_room())?);
            }
        }
        Ok(())
    }

    /// Appends a record, or gives the head that it has to wait for.
    fn append(&mut self, tag: u8, payload: &[u8]) -> Result<Option<u64>> {
        let store = &self.store;
        let tail = store.position(TAIL)?;
        let end = tail + queue::footprint(payload.len());
        if end > self.head + store.capacity {
            let head = store.position(HEAD)?;
            if head > tail || tail - head > store.capacity {
                return Err(damaged(queue::Error::Header));
            }
            if end > head + store.capacity {
                return Ok(Some(end - store.capacity));
            }
            // An older head on the disk would point at what is about to be overwritten.
            store.sync_header()?;
            self.head = head;
        }
        store.write(tail + RECORD_HEADER as u64, payload);
        store.write(tail, &queue::record_header(tail, tag, payload));
        store
            .pieces(tail, RECORD_HEADER + payload.len())
            .into_iter()
            .try_for_each(|piece| store.sync(piece))?;
        store.advance(TAIL, end, WANTS_DATA);
        self.sent = end;
        Ok(None)
    }

    fn wait_for_head(&mut self, wanted: u64, deadline: &mut Deadline) -> Result<bool> {
        let reached = || Ok((self.store.position(HEAD)? >= wanted).then_some(()));
        Ok(self.store.wait(WANTS_ROOM, &mut self.patience, deadline, reached)?.is_some())
    }
}

impl Outgoing for Writer {
    fn limit(&self) -> Option<Limit> {
        let remedy = "split it, or start a new queue with a larger ?capacity";
        Some(Limit { bytes: queue::longest(self.store.capacity), remedy })
    }

    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        _: &[BorrowedFd<'_>],
        mut deadline: Deadline,
    ) -> Result<()> {
        loop {
            self.take_turn(&mut deadline)?;
            let appended = self.append(tag, payload);
            self.store.word(WRITER).store(0, Release);
            match appended? {
                None => return self.store.sync_header(),
                Some(head) if self.wait_for_head(head, &mut deadline)? => {}
                Some(_) => return Err(deadline.no_room()),
            }
        }
    }

    fn drain(&mut self, mut deadline: Deadline) -> Result<()> {
        if self.wait_for_head(self.sent, &mut deadline)? {
            Ok(())
        } else {
            Err(Error::of(ErrorKind::TimedOut))
        }
    }

    fn arrive(&mut self) -> Result<()> {
        identify(&self.store).map(|identity| self.identity = identity)
    }
}
