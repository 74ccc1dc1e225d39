//! The receiver of a queue file.

use std::sync::Arc;

use nearwire_wire::queue::{self, RECORD_HEADER, TAIL, WANTS_DATA};

use super::receipt::Ledger;
use super::store::{Store, damaged};
use crate::deadline::{Deadline, retry};
use crate::end::{Incoming, Limit};
use crate::message::Slots;
use crate::options::Options;
use crate::spin::Patience;
use crate::sys::lease::{HANDOVER, Lease};
use crate::{Error, ErrorKind, Message, Result};

pub struct Reader {
    ledger: Arc<Ledger>,
    /// The position of the next record.
    next: u64,
    /// The tail when last seen.
    tail: u64,
    limit: Limit,
    slots: Slots,
    patience: Patience,
}

impl Reader {
    pub fn new(store: Store, options: &Options) -> Result<Self> {
        let remedy = "it stays in the queue; raise ?max_message here";
        let (limit, patience) =
            (Limit { bytes: options.max_message, remedy }, Patience::new(options.wait));
        let mut reader = Self {
            ledger: Ledger::new(store),
            next: 0,
            tail: 0,
            limit,
            slots: Slots::default(),
            patience,
        };
        reader.arrive().map(|()| reader)
    }

    fn read(&mut self, position: u64) -> Result<Message> {
        let store = &self.ledger.store;
        let broken = || damaged(queue::Error::Record(store.pieces(position, 0)[0].0 as u64));
        let mut header = [0; RECORD_HEADER];
        store.read(position, &mut header);
        let (tag, len) = queue::record_claims(header);
        let end = position + queue::footprint(len);
        if end > self.tail || end - position > store.capacity {
            return Err(broken());
        }
        if len > self.limit.bytes {
            return Err(self.limit.error(len as u64));
        }
        // The copy is what gets checked, so nothing can change after the check.
        let mut message = self
            .slots
            .write(tag, len, |bytes| store.read(position + RECORD_HEADER as u64, bytes))?;
        if queue::record_header(position, tag, &message) != header {
            return Err(broken());
        }
        message.set_receipt(self.ledger.issue(position, end));
        self.next = self.next.max(end);
        Ok(message)
    }
}

impl Incoming for Reader {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        let (ledger, next, tail) = (&self.ledger, self.next, &mut self.tail);
        let position = ledger.store.wait(WANTS_DATA, &mut self.patience, deadline, || {
            if next >= *tail {
                *tail = ledger.store.position(TAIL)?;
            }
            if next > *tail {
                return Err(damaged(queue::Error::Header));
            }
            Ok(ledger.abandoned().or((next < *tail).then_some(next)))
        });
        self.read(position?.ok_or(Error::of(ErrorKind::TimedOut))?)
    }

    fn senders(&self) -> usize {
        0
    }

    fn close(&mut self) -> Result<()> {
        self.ledger.book().lease = None;
        Ok(())
    }

    fn depart(&mut self) -> Result<()> {
        if !self.ledger.book().is_settled() {
            return Err(Error::new(ErrorKind::InUse, "messages from this end are still in use")
                .remedy("drop them first"));
        }
        self.close()
    }

    fn arrive(&mut self) -> Result<()> {
        let store = &self.ledger.store;
        let lease = retry(&mut Deadline::In(HANDOVER), || Lease::take(&store.file, 0))?;
        let lease =
            lease.ok_or_else(|| Error::new(ErrorKind::InUse, "the queue has a live receiver"))?;
        (self.next, self.tail) = store.span()?;
        let mut book = self.ledger.book();
        (book.lease, book.end) = (Some(lease), self.next);
        Ok(())
    }
}
