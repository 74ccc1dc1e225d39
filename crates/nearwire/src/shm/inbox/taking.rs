//! The receives of a channel's, a server's or a client's inbox.

use super::Inbox;
use crate::deadline::Deadline;
use crate::end::Turn;
use crate::message::Message;
use crate::shm::layout::{Header, MESSAGES};
use crate::{Error, ErrorKind, Result};

impl Inbox {
    /// The hot path: a short message from a sole busy sender, after a brief spin if `waits`.
    #[inline(always)]
    pub fn recv_short(&mut self, waits: bool) -> Option<Message> {
        let key = self.sole_sender()?;
        self.take_short(key, waits)
    }

    #[inline(always)]
    fn take_short(&mut self, key: usize, waits: bool) -> Option<Message> {
        let (vacancy, inlet) = (self.slots.vacancy()?, self.inlets.get_mut(key)?);
        let (patience, limit) = (waits.then_some(&mut self.patience), self.options.max_message);
        let copy = |header: Header, line: &_| vacancy.copy_line(header.tag(), line, header.len());
        self.board.counting(
            waits,
            #[inline(always)]
            || inlet.take_short(limit, patience, copy),
        )
    }

    /// Takes the next record of an inlet if it is a small message.
    #[inline(always)]
    fn take_plain(&mut self, key: usize) -> Option<Message> {
        let message = self.inlets[key].plain(self.options.max_message)?.copy_out(&mut self.slots);
        self.last_len = 0;
        self.board.add(MESSAGES, 1);
        Some(message)
    }

    #[inline]
    pub fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        loop {
            let key = self.ready(deadline)?;
            if let Some(message) = self.take_plain(key) {
                return Ok(message);
            }
            if let Some(message) = self.turn(key)? {
                return Ok(message);
            }
        }
    }

    #[inline]
    pub fn recv_with<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        if self.options.copy {
            return self.recv(&mut Deadline::Never).map(|message| read(&message));
        }
        if let Some(message) = self.recv_short(true) {
            return Ok(read(&message));
        }
        loop {
            let key = self.ready(&mut Deadline::Never)?;
            if let Some(plain) = self.inlets[key].plain(self.options.max_message) {
                self.last_len = 0;
                self.board.add(MESSAGES, 1);
                return Ok(plain.lend(read));
            }
            if let Some(message) = self.turn(key)? {
                return Ok(read(&message));
            }
        }
    }

    /// The next turn of any sender, with its key. A key is free again after a last turn.
    #[inline(always)]
    pub fn recv_keyed(&mut self, deadline: &mut Deadline) -> Result<(usize, Result<Turn>)> {
        if let Some(key) = self.sole_sender() {
            let waits = !matches!(deadline, Deadline::Now);
            if let Some(message) = self.take_short(key, waits).or_else(|| self.take_plain(key)) {
                return Ok((key, Ok(Turn::Message(message))));
            }
        }
        let key = self.ready(deadline)?;
        let plain = self.take_plain(key);
        Ok((key, plain.map_or_else(|| self.step(key), |message| Ok(Turn::Message(message)))))
    }

    /// Prepares this end to go on in another process.
    pub fn depart(&mut self) -> Result<()> {
        if self.inlets.iter().any(|(_, inlet)| inlet.holds_messages()) {
            let cause = "large messages from this end are still in use";
            return Err(Error::new(ErrorKind::InUse, cause).remedy("drop them first"));
        }
        self.inlets.iter_mut().try_for_each(|(_, inlet)| inlet.link.control.announce_move(false))
    }

    pub fn arrive(&mut self) -> Result<()> {
        self.inlets.iter_mut().try_for_each(|(key, inlet)| inlet.arrive(Some((&self.poller, key))))
    }
}
