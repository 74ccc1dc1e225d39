//! Mechanisms that keep records apart: one message is one record, or with `?chunk`, several.

mod packets;
mod reader;
mod writer;

use std::io::IoSlice;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;

pub use self::packets::Packets;
pub use self::reader::Reader;
pub use self::writer::Writer;

use crate::end::Limit;
use crate::sys::socket::Received;
use crate::{Error, Result};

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

    /// Leaves cleanly, as a sender or as a receiver.
    fn close(&mut self, _sends: bool) {}
}
