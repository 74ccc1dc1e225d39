//! What a receiver needs from each kernel object that it reads.

use std::os::fd::BorrowedFd;

use crate::error::Result;
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::transport::abort_flag::AbortFlag;
use crate::wait::wakeup::Wakeup;

/// One kernel object that messages are read from.
pub trait Source: Send + Sync {
    /// What to poll, if there is such a thing.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Whether a sender is known to be there.
    fn is_connected(&self) -> bool;

    /// What to sleep on after a read brought nothing.
    fn wakeup(&self) -> Wakeup<'_>;

    /// Reads once, waiting up to `timeout`, or less. True if anything came.
    fn fill(&mut self, timeout: Option<std::time::Duration>) -> Result<bool>;

    /// Whether [`turn`](Self::turn) has something to give. It is not filled meanwhile.
    fn is_ready(&self) -> bool;

    /// After `Closed` or `Failed` the source is done. A FIFO, which then waits for further senders,
    /// gives `NoSenders` in place of `Closed`. After an `Err` the source goes on.
    fn turn(&mut self, slots: &mut Slots) -> Result<Event>;

    /// As for [`Incoming::close`](crate::transport::Incoming::close).
    fn close(&mut self) -> Result<()>;

    /// As for [`Incoming::put_back`](crate::transport::Incoming::put_back).
    fn put_back(&mut self) -> bool {
        false
    }

    /// As for [`Outgoing::abort_flag`](crate::transport::Outgoing::abort_flag).
    fn abort_flag(&self) -> Option<AbortFlag> {
        None
    }

    /// If this source's file was deleted, gives a new source at its path. This one then goes on
    /// serving the senders that it has.
    fn successor(&mut self) -> Result<Option<Box<dyn Source>>> {
        Ok(None)
    }
}
