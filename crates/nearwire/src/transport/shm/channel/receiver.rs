//! The receiving end of a channel, which also serves servers and clients.

use std::ops::ControlFlow;

use super::record_reader::RecordReader;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::transport::shm::fan_in::FanIn;
use crate::transport::{Event, Incoming};
use crate::wait::deadline::Deadline;

pub type ShmReceiver = FanIn<RecordReader>;

impl ShmReceiver {
    /// Copies the next record of a ring out, if it is a small message. It is quicker than a `step`.
    #[inline(always)]
    fn take_plain(&mut self, key: usize) -> Option<Message> {
        let receiver = &mut self.rings[key];
        let record = receiver.ring.peek_plain(self.options.max_message)?;
        let message = self.slots.copy_small(record.header().tag(), record.payload());
        let position = record.take();
        receiver.wake_sender(position);
        self.count_message(0);
        Some(message)
    }

    #[inline(always)]
    fn take_event(&mut self, key: usize) -> Result<Event> {
        match self.take_plain(key) {
            Some(message) => Ok(Event::Message(message)),
            None => self.step(key),
        }
    }

    /// Waits for a message in the ring and lends its bytes to `read`. Any other event is given as
    /// it is, with `read` unused.
    #[inline]
    pub fn lend_next<T, Read: FnOnce(&[u8]) -> T>(
        &mut self,
        read: Read,
    ) -> Result<ControlFlow<T, (Event, Read)>> {
        if let Some(message) = self.recv_short(true) {
            return Ok(ControlFlow::Break(read(&message)));
        }
        let Some(key) = self.ready(&mut Deadline::Never)? else {
            return Ok(ControlFlow::Continue((self.report_no_senders(), read)));
        };
        let receiver = &mut self.rings[key];
        // With `?copy` the program must not see bytes that the sender could still change.
        let record = receiver.ring.peek_plain(self.options.max_message);
        let Some(record) = record.filter(|_| !self.options.copy) else {
            return Ok(ControlFlow::Continue((self.step(key)?, read)));
        };
        let value = read(record.payload());
        let position = record.take();
        receiver.wake_sender(position);
        self.count_message(0);
        Ok(ControlFlow::Break(value))
    }

    /// The next event of any sender, with its key. After `Closed` or `Failed` the key is free
    /// again.
    #[inline(always)]
    pub fn recv_keyed(&mut self, deadline: &mut Deadline) -> Result<(usize, Result<Event>)> {
        if let Some(key) = self.sole_sender() {
            let waits = !matches!(deadline, Deadline::Now);
            if let Some(message) = self.take_short(key, waits).or_else(|| self.take_plain(key)) {
                return Ok((key, Ok(Event::Message(message))));
            }
        }
        let Some(key) = self.ready(deadline)? else { return Err(Error::of(ErrorKind::Closed)) };
        Ok((key, self.take_event(key)))
    }
}

impl Incoming for ShmReceiver {
    #[inline]
    fn next(&mut self, deadline: &mut Deadline) -> Result<Event> {
        let Some(key) = self.ready(deadline)? else { return Ok(self.report_no_senders()) };
        self.take_event(key)
    }

    fn senders(&self) -> usize {
        self.rings.len()
    }

    fn may_fetch_unasked(&self) -> bool {
        true
    }

    fn close(&mut self) -> Result<()> {
        FanIn::close(self)
    }

    fn depart(&mut self) -> Result<()> {
        if self.rings.iter().any(|(_, receiver)| receiver.pool.holds_messages()) {
            let cause = "large messages from this end are still in use";
            return Err(Error::new(ErrorKind::InUse, cause).remedy("drop them first"));
        }
        let mut rings = self.rings.iter_mut();
        rings.try_for_each(|(_, receiver)| receiver.link.control.announce_move(false))
    }

    fn arrive(&mut self) -> Result<()> {
        let mut rings = self.rings.iter_mut();
        rings.try_for_each(|(key, receiver)| receiver.arrive(Some((&self.poller, key))))
    }
}
