//! The receiving end of a channel, which also serves servers and clients.

use std::ops::{ControlFlow, Range};

use super::progress::{self, Prefix, Source};
use super::record_reader::RecordReader;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::WANTS_PROGRESS;
use crate::memory::region::SharedMemory;
use crate::message::Message;
use crate::transport::shm::fan_in::FanIn;
use crate::transport::shm::fan_in::ring_receiver::RingReceiver;
use crate::transport::shm::ring::cpu_hint::reader_shares_cpu;
use crate::transport::{Event, Incoming};
use crate::wait::deadline::Deadline;

pub type ShmReceiver = FanIn<RecordReader>;

impl ShmReceiver {
    /// The second hot path, after [`recv_short`](Self::recv_short): a sole sender's longer message.
    #[inline(always)]
    pub fn recv_plain(&mut self) -> Option<Message> {
        let key = self.sole_sender()?;
        self.take_plain(key)
    }

    /// Copies the next record of a ring out, if it is a small message. It is quicker than a `step`.
    #[inline(always)]
    fn take_plain(&mut self, key: usize) -> Option<Message> {
        let message = self.rings[key].take_plain(&self.options, &mut self.slots)?;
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
        receiver.numbering.count();
        let position = record.take();
        receiver.wake_sender(position);
        self.count_message(0);
        Ok(ControlFlow::Break(value))
    }

    /// After a large message from a sole sender: spins for its next event, and meanwhile copies to
    /// `buffer` what the sender has written of it. It also gives how many bytes of `buffer` are then
    /// those of the event's message. `None` if a plain receive has to wait for it.
    #[inline]
    pub fn next_into(
        &mut self,
        buffer: &mut [u8],
        deadline: &mut Deadline,
    ) -> Option<(Result<Event>, usize)> {
        if self.last_len < progress::SHORTEST {
            return None;
        }
        let key = self.sole_sender()?;
        let receiver = &mut self.rings[key];
        receiver.link.region.update_hint(WANTS_PROGRESS, 1);
        let mut prefix = Prefix::default();
        let mut poll = |receiver: &mut RingReceiver<RecordReader>| {
            let copy = |source: Source, range: Range<usize>| {
                let offset = source.offset.saturating_add(range.start);
                let to = buffer.get_mut(range);
                to.is_some_and(|to| receiver.pool.copy_unleased_to(source.segment, offset, to))
            };
            (receiver.is_ready() || prefix.extend(&receiver.link.region.view(), copy)).then_some(())
        };
        // Each piece starts a new spin, so that a message of any size can be followed to its end.
        while !receiver.is_ready() {
            let shares_cpu = |receiver: &RingReceiver<_>| reader_shares_cpu(&receiver.link.region);
            self.wait_policy.spin(receiver, self.last_len, deadline, shares_cpu, &mut poll)?;
            if !receiver.is_ready() && deadline.passed() {
                return None;
            }
        }
        let copied = receiver.next_source().map_or(0, |source| prefix.len_of(source));
        Some((self.step(key), copied))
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
        rings.try_for_each(|(_, receiver)| receiver.link.control.announce_move(false, 0))
    }

    fn arrive(&mut self) -> Result<()> {
        let mut rings = self.rings.iter_mut();
        rings.try_for_each(|(key, receiver)| receiver.arrive(Some((&self.poller, key))))
    }
}
