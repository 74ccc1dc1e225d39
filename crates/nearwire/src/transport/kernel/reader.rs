//! What a receiver needs from each kernel object that it reads.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::error::Result;
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::transport::abort_flag::AbortFlag;

/// Reads messages from one kernel object: a connection, a pipe, a datagram socket or a queue.
pub trait Reader: Send + Sync {
    /// What to poll, if the object has a descriptor.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Whether a sender is known to be there.
    fn is_connected(&self) -> bool;

    /// How long a wait on [`fd`](Self::fd) may last, if something can happen that raises no event.
    fn longest_sleep(&self) -> Option<Duration> {
        None
    }

    /// Reads once from the kernel, and says whether anything came. It may return before `timeout`.
    fn fill(&mut self, timeout: Option<Duration>) -> Result<bool>;

    /// Whether [`next_event`](Self::next_event) has one. While it does, `fill` is not called.
    fn is_ready(&self) -> bool;

    /// Takes the next event out of what was read. After `Closed` or `Failed` the reader is done,
    /// and after an `Err` it goes on. A FIFO's reader gives `NoSenders` in place of `Closed`, since
    /// it then waits for further senders.
    fn next_event(&mut self, slots: &mut Slots) -> Result<Event>;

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

    /// If this reader's file was deleted, creates it again and gives a reader of the new file. This
    /// one goes on serving the senders that have the old file open.
    fn restore_name(&mut self) -> Result<Option<Box<dyn Reader>>> {
        Ok(None)
    }
}
