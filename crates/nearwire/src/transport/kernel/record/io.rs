//! What a sender and a reader of records need from a socket or a queue.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;

use nearwire_sys::socket::Received;
use rustix::io::Errno;

use crate::error::Result;
use crate::message::limit::Limit;
use crate::message::peer::Source;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::socket::io::Socket;

/// What [`RecordIo::receive`] gives, once, after it replaced a queue that was removed with its
/// messages.
pub const QUEUE_REPLACED: Errno = Errno::STALE;

/// A record to send. Its bytes are those of all `parts`.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub tag: u8,
    pub parts: &'a [IoSlice<'a>],
    pub fds: &'a [BorrowedFd<'a>],
}

/// One end of a kernel object that carries records. A call that would have to wait gives `EAGAIN`,
/// and one on a queue that was removed gives `EIDRM`.
pub trait RecordIo: Send + Sync + Sized + 'static {
    /// The longest record.
    fn limit(&self) -> Limit;

    /// What to poll, if the object has a descriptor.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// The object, if it is a socket. Only a socket takes a batch, has a reserve or shows an abort.
    fn socket(&self) -> Option<&Socket> {
        None
    }

    /// Whoever may write to the object now, unless it is a connection.
    fn writers(&self) -> Source;

    fn send(&mut self, record: Record<'_>, block: bool) -> Result<(), Errno>;

    /// Takes a record and gives its tag, or `None` at the end of a connection.
    fn receive(&mut self, block: bool) -> Result<Option<(u8, Received)>, Errno>;

    /// The buffer that starts with the last record, unless that was over the limit.
    fn buffer(&self) -> &[u8];

    /// Whether the receiver has taken every record. It fails if the receiver went before that.
    fn is_drained(&self) -> Result<bool>;

    /// Leaves as a sender, and fails if a record is known to be lost.
    fn close_output(&mut self) -> Result<()>;

    /// Leaves as a receiver, and fails if that loses a record whose sender cannot learn of it.
    fn close_input(&mut self) -> Result<()>;

    /// Returns the last record to its queue, if that outlives this receiver and has room.
    fn put_back(&mut self, _tag: u8, _len: usize) -> bool {
        false
    }

    fn abort_flag(&self) -> Option<AbortFlag>;

    /// If the object's file was deleted, gives a new object at its path.
    fn restore_name(&mut self) -> Result<Option<Self>> {
        Ok(None)
    }
}
