//! How a sender or a publisher sends and leaves, on every transport.

use std::fmt;
use std::ops::DerefMut;
use std::os::fd::BorrowedFd;

use super::handle::Handle;
use crate::address::Address;
use crate::error::{ErrorKind, Result};
use crate::message::limit::Limit;
use crate::message::loan::Loan;
use crate::message::stamp::{self, LONGEST_JOINED, Stamp, Stamper};
use crate::transport::Outgoing;
use crate::wait::deadline::Deadline;

/// A transport's sending end. Dropping it closes cleanly, and during a panic aborts.
pub struct Sending<T: DerefMut<Target: Outgoing>> {
    pub handle: Handle<T>,
    /// The lower of `?max_message` and the transport's own limit.
    pub limit: Limit,
    /// A fast path takes only messages that are shorter than this. With a stamper it is 0.
    direct_below: usize,
    stamper: Option<Stamper>,
    /// Whether a call has failed because the other side went.
    pub has_reported_loss: bool,
}

impl<T: DerefMut<Target: Outgoing>> Sending<T> {
    pub fn new(transport: T, address: Address) -> Self {
        let allowed = Limit::of(&address.options);
        let limit = transport.limit().map_or(allowed, |own| own.and(allowed));
        let stamper = Stamper::new(&address, limit);
        Self {
            handle: Handle::new(transport, address),
            limit: stamper.as_ref().map_or(limit, Stamper::limit),
            direct_below: if stamper.is_some() { 0 } else { limit.bytes + 1 },
            stamper,
            has_reported_loss: false,
        }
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
        self.handle.is_owned() && len < self.direct_below
    }

    /// Runs the public call `name`, whose longest message has `len` bytes.
    #[inline]
    pub fn call<R>(
        &mut self,
        name: &'static str,
        len: usize,
        run: impl FnOnce(&mut T) -> Result<R>,
    ) -> Result<R> {
        self.call_with_stamper(name, len, |transport, _| run(transport))
    }

    #[inline]
    fn call_with_stamper<R>(
        &mut self,
        name: &'static str,
        len: usize,
        run: impl FnOnce(&mut T, Option<&Stamper>) -> Result<R>,
    ) -> Result<R> {
        let result = self.handle.call(name, |transport| {
            self.limit.check(len)?;
            run(transport, self.stamper.as_ref())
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
        self.call_with_stamper(name, message.len(), |transport, stamper| {
            match stamper.filter(|stamper| stamper.applies_to(message)) {
                None => transport.send(tag, message, fds, deadline),
                Some(stamper) if message.len() <= LONGEST_JOINED || !fds.is_empty() => {
                    stamper.send(message, |stamped| transport.send(tag, stamped, fds, deadline))
                }
                // In a loan, a long message is joined to its stamp with no further copy.
                Some(stamper) => {
                    let mut loan =
                        stamp::lend(Some(stamper), message.len(), |n| transport.loan(n))?;
                    loan.copy_from_slice(message);
                    loan.set_tag(tag);
                    stamper.send_loan(&mut loan, |loan| transport.send_loan(loan, deadline))
                }
            }
        })
    }

    /// Sends a message on, with what `past` says of it in its stamp. An end without a stamper
    /// leaves that out.
    pub fn forward(&mut self, tag: u8, message: &[u8], past: Stamp<'_>) -> Result<()> {
        self.call_with_stamper("send", message.len(), |transport, stamper| {
            let has_past = past != Stamp::default();
            let Some(stamper) = stamper.filter(|stamper| has_past || stamper.applies_to(message))
            else {
                return transport.send(tag, message, &[], Deadline::Never);
            };
            stamper.complete(past, message.len(), |stamp| {
                let mut loan = transport.loan(message.len() + stamp.len())?;
                loan[..message.len()].copy_from_slice(message);
                loan[message.len()..].copy_from_slice(stamp);
                loan.set_tag(tag);
                transport.send_loan(&mut loan, Deadline::Never)
            })
        })
    }

    /// Whether any of the messages gets a stamp, so that the transport cannot take them as they are.
    pub fn stamps_any<'a>(&self, mut messages: impl Iterator<Item = &'a [u8]>) -> bool {
        self.stamper.as_ref().is_some_and(|stamper| messages.any(|each| stamper.applies_to(each)))
    }

    pub fn loan(&mut self, len: usize) -> Result<Loan> {
        self.call_with_stamper("loan", len, |transport, stamper| {
            stamp::lend(stamper, len, |len| transport.loan(len))
        })
    }

    /// After a failure the loan is unchanged, and after a success it is empty.
    pub fn send_loan(&mut self, loan: &mut Loan, deadline: Deadline) -> Result<()> {
        self.call_with_stamper("send_loan", loan.len, |transport, stamper| {
            loan.check_unsent()?;
            match stamper.filter(|stamper| stamper.applies_to(loan)) {
                None => transport.send_loan(loan, deadline),
                Some(stamper) => {
                    stamper.send_loan(loan, |loan| transport.send_loan(loan, deadline))
                }
            }
        })?;
        loan.mark_sent();
        Ok(())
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
