//! The receives of a channel's, a server's or a client's fan_in.

use std::ops::ControlFlow;

use super::records::Records;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{Header, MESSAGES};
use crate::message::Message;
use crate::transport::shm::fan_in::FanIn;
use crate::transport::{Event, Incoming};
use crate::wait::deadline::Deadline;

pub type ShmReceiver = FanIn<Records>;

impl ShmReceiver {
    /// The hot path: a short message from a sole busy sender, after a brief spin if `waits`.
    #[inline(always)]
    pub fn recv_short(&mut self, waits: bool) -> Option<Message> {
        let key = self.sole_sender()?;
        self.take_short(key, waits)
    }

    #[inline(always)]
    fn take_short(&mut self, key: usize, waits: bool) -> Option<Message> {
        let (free_slot, receiver) = (self.slots.free_slot()?, self.receivers.get_mut(key)?);
        let (wait_policy, limit) =
            (waits.then_some(&mut self.wait_policy), self.options.max_message);
        let copy = |header: Header, line: &_| free_slot.copy_line(header.tag(), line, header.len());
        self.board.counting(
            waits,
            #[inline(always)]
            || receiver.take_short(limit, wait_policy, copy),
        )
    }

    /// Takes the next record of an receiver if it is a small message.
    #[inline(always)]
    fn take_plain(&mut self, key: usize) -> Option<Message> {
        let message =
            self.receivers[key].plain(self.options.max_message)?.copy_out(&mut self.slots);
        self.last_len = 0;
        self.board.add(MESSAGES, 1);
        Some(message)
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
        // With `?copy` the program must not see bytes that the sender could still change.
        if !self.options.copy
            && let Some(plain) = self.receivers[key].plain(self.options.max_message)
        {
            self.last_len = 0;
            self.board.add(MESSAGES, 1);
            return Ok(ControlFlow::Break(plain.lend(read)));
        }
        Ok(ControlFlow::Continue((self.step(key)?, read)))
    }

    /// The next turn of any sender, with its key. A key is free again after a last turn.
    #[inline(always)]
    pub fn recv_keyed(&mut self, deadline: &mut Deadline) -> Result<(usize, Result<Event>)> {
        if let Some(key) = self.sole_sender() {
            let waits = !matches!(deadline, Deadline::Now);
            if let Some(message) = self.take_short(key, waits).or_else(|| self.take_plain(key)) {
                return Ok((key, Ok(Event::Message(message))));
            }
        }
        let Some(key) = self.ready(deadline)? else { return Err(Error::of(ErrorKind::Closed)) };
        let plain = self.take_plain(key);
        Ok((key, plain.map_or_else(|| self.step(key), |message| Ok(Event::Message(message)))))
    }
}

impl Incoming for ShmReceiver {
    #[inline]
    fn next(&mut self, deadline: &mut Deadline) -> Result<Event> {
        let Some(key) = self.ready(deadline)? else { return Ok(self.report_no_senders()) };
        match self.take_plain(key) {
            Some(message) => Ok(Event::Message(message)),
            None => self.step(key),
        }
    }

    fn senders(&self) -> usize {
        self.receivers.len()
    }

    fn may_fetch_unasked(&self) -> bool {
        true
    }

    fn close(&mut self) -> Result<()> {
        FanIn::close(self)
    }

    fn depart(&mut self) -> Result<()> {
        if self.receivers.iter().any(|(_, receiver)| receiver.holds_messages()) {
            let cause = "large messages from this end are still in use";
            return Err(Error::new(ErrorKind::InUse, cause).remedy("drop them first"));
        }
        self.receivers
            .iter_mut()
            .try_for_each(|(_, receiver)| receiver.link.control.announce_move(false))
    }

    fn arrive(&mut self) -> Result<()> {
        self.receivers
            .iter_mut()
            .try_for_each(|(key, receiver)| receiver.arrive(Some((&self.poller, key))))
    }
}
