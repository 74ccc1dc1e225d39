//! Mechanisms that keep records apart: one message is one record, or with `?chunk`, several.

pub mod packets;
pub mod reader;
pub mod writer;

use std::io::IoSlice;
use std::os::fd::BorrowedFd;

use nearwire_sys::socket::Received;
use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::message::limit::Limit;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::room::Room;
use crate::transport::kernel::source::Source;

pub use self::packets::Packets;
pub use self::reader::Reader;
pub use self::writer::Writer;

/// What [`Medium::get`] gives, once, after it replaced a queue that was removed with its messages.
pub const QUEUE_REPLACED: Errno = Errno::STALE;

/// One end of a kernel object that carries records. `EAGAIN` means that a call would wait.
pub trait Medium: Send + Sync + 'static {
    /// The longest record.
    fn limit(&self) -> Limit;

    /// What to poll, if there is such a thing.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    fn put(
        &mut self,
        tag: u8,
        parts: &[IoSlice<'_>],
        fds: &[BorrowedFd<'_>],
        block: bool,
    ) -> Result<(), Errno>;

    /// Sends at least the first of `records`, and says how many.
    fn put_many(&mut self, records: &[&[u8]], block: bool) -> Result<usize, Errno> {
        self.put(0, &[IoSlice::new(records[0])], &[], block).map(|()| 1)
    }

    /// Takes a record, or `None` at the end of a connection. [`bytes`](Self::bytes) then has it,
    /// unless its length is over the limit.
    fn get(&mut self, block: bool) -> Result<Option<(u8, Received)>, Errno>;

    fn bytes(&self) -> &[u8];

    fn is_drained(&self) -> Result<bool>;

    /// The error for an `errno` that means something particular here.
    fn explain(&self, errno: Errno) -> Option<Error>;

    /// Lets the kernel take more than it did so far, if it can.
    fn widen(&self, _room: Room) {}

    /// Shows a failure without adding a message, and says whether it could.
    fn signal_abort(&self) -> bool {
        false
    }

    /// At the end of a connection: whether the sender [signalled](Self::signal_abort) a failure.
    fn sender_aborted(&self) -> bool {
        false
    }

    /// Leaves as a sender, and fails if a record is known to be lost.
    fn close_output(&mut self) -> Result<()>;

    /// Leaves as a receiver, and fails if that loses a record whose sender cannot learn of it.
    fn close_input(&mut self) -> Result<()>;

    /// Returns the last record to its queue, if that outlives this receiver and has room.
    fn put_back(&mut self, _tag: u8, _len: usize) -> bool {
        false
    }

    fn abort_flag(&self) -> Option<AbortFlag>;

    /// As for [`Source::successor`].
    fn successor(&mut self) -> Result<Option<Box<dyn Source>>> {
        Ok(None)
    }
}
