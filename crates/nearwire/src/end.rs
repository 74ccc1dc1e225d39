//! What the handles need from a scheme. `shm` has the same calls, but is dispatched statically.

use std::os::fd::BorrowedFd;

use nearwire_wire::units::format_count;

use crate::cut_flag::CutFlag;
use crate::deadline::Deadline;
use crate::message::Slots;
use crate::options::Options;
use crate::waiting::Nap;
use crate::{Error, ErrorKind, Message, Result};

pub type Tx = Box<dyn Outgoing>;
pub type Rx = Box<dyn Incoming>;
pub type Batch<'a, 'b> = &'a mut dyn Iterator<Item = &'b [u8]>;

/// The longest message, and how to raise that.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub bytes: usize,
    pub remedy: &'static str,
}

impl Limit {
    pub fn of(options: &Options) -> Self {
        Self { bytes: options.max_message, remedy: "split it, or raise ?max_message" }
    }

    /// The error for a message that a receiver passed over.
    pub fn skipped(options: &Options, len: usize) -> Error {
        let remedy = "it was skipped; raise ?max_message here, or give the sender the same limit";
        Self { bytes: options.max_message, remedy }.error(len as u64)
    }

    /// The lower of the two.
    pub fn and(self, other: Self) -> Self {
        if other.bytes < self.bytes { other } else { self }
    }

    #[cold]
    pub fn error(self, len: u64) -> Error {
        let (len, limit) = (format_count(len), format_count(self.bytes as u64));
        let cause = format!("a {len}-byte message is over the limit of {limit} bytes");
        Error::new(ErrorKind::TooLarge, cause).remedy(self.remedy)
    }
}

/// What a sender that leaves needs more room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    /// The rest of a message. Some room is still kept back.
    ForTail,
    /// The sign of an abort.
    ForSign,
}

/// What a receiver gets after the last message of a sender that aborted.
pub fn aborted() -> Error {
    Error::new(ErrorKind::PeerLost, "a sender failed before it had finished")
        .remedy("look at that sender's own error, and restart it to go on")
}

pub trait Outgoing: Send + Sync {
    /// The mechanism's own limit, if it has one.
    fn limit(&self) -> Option<Limit>;

    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        fds: &[BorrowedFd<'_>],
        deadline: Deadline,
    ) -> Result<()>;

    /// Fails if `payload` cannot be sent for a reason other than its length.
    fn vet(&self, _payload: &[u8]) -> Result<()> {
        Ok(())
    }

    fn send_batch(&mut self, batch: Batch<'_, '_>) -> Result<()> {
        send_each(self, batch)
    }

    /// Finishes a message that a timeout cut short.
    fn flush(&mut self, _deadline: &mut Deadline) -> Result<()> {
        Ok(())
    }

    fn drain(&mut self, deadline: Deadline) -> Result<()>;

    /// What turns writable when there may be room, if there is such a thing.
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Leaves cleanly, and fails if a message that counted as sent is known not to arrive. Only the
    /// process that owns the end calls this or [`abort`](Self::abort); a mere drop tells nobody.
    fn close(&mut self) -> Result<()> {
        Ok(())
    }

    /// Leaves so that the receiver gets all that was sent and then `PeerLost`, where that can show.
    fn abort(&mut self) {}

    /// Gives up the room in reserve, before a last message that says that the sender failed.
    fn use_reserve(&self) {}

    /// Where an aborted stream of bytes is noted, on a scheme that shows no close.
    fn cut_flag(&self) -> Option<CutFlag> {
        None
    }

    /// Carries on in the process that opened this end's token.
    fn arrive(&mut self) -> Result<()> {
        Ok(())
    }
}

pub fn send_each(end: &mut (impl Outgoing + ?Sized), mut batch: Batch<'_, '_>) -> Result<()> {
    (&mut batch).try_for_each(|payload| end.send(0, payload, &[], Deadline::Never))
}

pub trait Incoming: Send + Sync {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<Message>;

    fn senders(&self) -> usize;

    /// What to sleep on after a receive found nothing. `None` if another is worth trying at once.
    fn arm(&mut self) -> Option<Nap<'_>> {
        Some(Nap::timed(Nap::RETRY))
    }

    /// Leaves cleanly, and fails if that loses a message whose sender cannot learn of it.
    fn close(&mut self) -> Result<()>;

    /// Before a close, returns the message that was received last to its queue. True if it could.
    fn put_back(&mut self) -> bool {
        false
    }

    /// As for [`Outgoing::cut_flag`].
    fn cut_flag(&self) -> Option<CutFlag> {
        None
    }

    /// The descriptor that an unnamed end needs on the other side of a fork.
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Prepares an unnamed end to become a token.
    fn depart(&mut self) -> Result<()> {
        Ok(())
    }

    fn arrive(&mut self) -> Result<()> {
        Ok(())
    }
}

/// What one turn of a sender brought.
pub enum Turn {
    Message(Message),
    Nothing,
    /// The sender closed cleanly, and all its messages were taken.
    Closed,
    /// The sender died or broke the protocol.
    Failed(Error),
}

/// One kernel object that messages are read from.
pub trait Source: Send + Sync {
    /// What to poll, if there is such a thing.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Whether a sender is known to be there.
    fn is_connected(&self) -> bool;

    /// What to sleep on after a read brought nothing.
    fn nap(&self) -> Nap<'_>;

    /// Reads once, waiting up to `timeout`, or less. True if anything came.
    fn fill(&mut self, timeout: Option<std::time::Duration>) -> Result<bool>;

    /// Whether [`turn`](Self::turn) has something to give. It is not filled meanwhile.
    fn is_ready(&self) -> bool;

    /// After an `Err` the source goes on.
    fn turn(&mut self, slots: &mut Slots) -> Result<Turn>;

    /// As for [`Incoming::close`].
    fn close(&mut self) -> Result<()>;

    /// As for [`Incoming::put_back`].
    fn put_back(&mut self) -> bool {
        false
    }

    /// As for [`Outgoing::cut_flag`].
    fn cut_flag(&self) -> Option<CutFlag> {
        None
    }

    /// If this source's file was deleted, gives a new source at its path. This one then goes on
    /// serving the senders that it has.
    fn successor(&mut self) -> Result<Option<Box<dyn Source>>> {
        Ok(None)
    }
}

/// The way back to a peer that only sends.
pub struct Nowhere;

impl Outgoing for Nowhere {
    fn limit(&self) -> Option<Limit> {
        None
    }

    fn send(&mut self, _: u8, _: &[u8], _: &[BorrowedFd<'_>], _: Deadline) -> Result<()> {
        Err(Error::new(ErrorKind::Closed, "the peer opened this name only to send"))
    }

    fn drain(&mut self, _: Deadline) -> Result<()> {
        Ok(())
    }
}
