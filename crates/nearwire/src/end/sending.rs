//! How a sender or a publisher sends and leaves, on every transport.

use std::fmt;
use std::ops::DerefMut;
use std::os::fd::BorrowedFd;

use super::handle::Handle;
use crate::address::Address;
use crate::error::{ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::Outgoing;
use crate::wait::deadline::Deadline;

/// A transport's sending end. Dropping it closes cleanly, and during a panic aborts.
pub struct Sending<T: DerefMut<Target: Outgoing>> {
    pub handle: Handle<T>,
    /// The lower of `?max_message` and the transport's own limit.
    pub limit: Limit,
    /// Whether a call has failed because the other side went.
    pub has_reported_loss: bool,
}

impl<T: DerefMut<Target: Outgoing>> Sending<T> {
    pub fn new(transport: T, address: Address) -> Self {
        let allowed = Limit::of(&address.options);
        let limit = transport.limit().map_or(allowed, |own| own.and(allowed));
        Self { handle: Handle::new(transport, address), limit, has_reported_loss: false }
    }

    #[inline(always)]
    pub fn transport(&self) -> &T {
        &self.handle.inner
    }

    /// The transport, unless the end is closed or belongs to another process.
    #[inline(always)]
    pub fn owned_transport(&mut self) -> Option<&mut T> {
        self.handle.is_owned().then_some(&mut self.handle.inner)
    }

    /// Whether a fast path may give `len` bytes straight to the transport.
    #[inline(always)]
    pub fn is_direct(&self, len: usize) -> bool {
        self.handle.is_owned() && len <= self.limit.bytes
    }

    /// Runs the public call `name`, whose longest message has `len` bytes.
    #[inline]
    pub fn call<R>(
        &mut self,
        name: &'static str,
        len: usize,
        run: impl FnOnce(&mut T) -> Result<R>,
    ) -> Result<R> {
        let result = self.handle.call(name, |transport| {
            self.limit.check(len)?;
            run(transport)
        });
        if let Err(error) = &result {
            self.has_reported_loss |=
                matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerLost);
        }
        result
    }

    #[inline(never)]
    pub fn send(
        &mut self,
        name: &'static str,
        tag: u8,
        message: &[u8],
        fds: &[BorrowedFd<'_>],
        deadline: Deadline,
    ) -> Result<()> {
        self.call(name, message.len(), |transport| transport.send(tag, message, fds, deadline))
    }

    /// Fails if one of the messages is too long, or holds what the framing forbids.
    pub fn check_batch(&mut self, messages: &[impl AsRef<[u8]>]) -> Result<()> {
        let mut messages = messages.iter().map(AsRef::as_ref);
        let longest = messages.clone().map(<[u8]>::len).max().unwrap_or(0);
        self.call("send_batch", longest, |transport| {
            messages.try_for_each(|message| transport.validate(message))
        })
    }

    pub fn flush(&mut self, mut deadline: Deadline) -> Result<()> {
        self.call("flush", 0, |transport| transport.flush(&mut deadline))
    }

    /// No call may follow, and a later close or abort does nothing.
    pub fn close(&mut self) -> Result<()> {
        self.handle.close(|transport| transport.close())
    }

    /// No call may follow, and a later close or abort does nothing.
    pub fn abort(&mut self) {
        if self.handle.give_up() {
            self.handle.inner.abort();
        }
    }
}

impl<T: DerefMut<Target: Outgoing>> Drop for Sending<T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort();
        } else {
            let _ = self.close();
        }
    }
}

impl<T: DerefMut<Target: Outgoing>> fmt::Debug for Sending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}
