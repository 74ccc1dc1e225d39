//! The sending end of a channel, on any scheme.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nearwire_sys::private::Pass;
use nearwire_sys::socket::MOST_FDS;

use super::token::{self, Token};
use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::end::sending::Sending;
use crate::error::{Error, ErrorKind, Result};
use crate::message::loan::Loan;
use crate::transport::open::{self, AnySender};
use crate::wait::deadline::Deadline;

/// The sending end of a channel. What it sent still arrives after it has gone.
///
/// Dropping it is a [`close`](Self::close) that cannot report an error, and during a panic an
/// [`abort`](Self::abort).
#[derive(Debug)]
pub struct Sender(pub(crate) Sending<AnySender>);

impl Sender {
    /// Opens a name that a [`Receiver`](crate::Receiver) owns, or will own within 5 seconds
    /// (`?connect_timeout`).
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Pattern::Channel.parse(address.as_ref(), "open")?;
        let transport =
            open::sender(&address).map_err(|error| error.at(&address.redacted, "open"))?;
        Ok(Self(Sending::new(transport, address)))
    }

    /// The longest message that this end can send, in bytes.
    pub fn max_message(&self) -> usize {
        self.0.limit.bytes
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        self.0.address()
    }

    /// Queues a message, and waits while the channel is full.
    #[inline(always)]
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.send_tagged(0, message)
    }

    /// Like [`send`](Self::send), with a tag for [`Message::tag`](crate::Message::tag).
    #[inline(always)]
    pub fn send_tagged(&mut self, tag: u8, message: &[u8]) -> Result<()> {
        self.submit("send", tag, message, Deadline::Never)
    }

    /// Queues a message if there is room, and otherwise fails with [`ErrorKind::Full`].
    #[inline]
    pub fn try_send(&mut self, message: &[u8]) -> Result<()> {
        self.submit("try_send", 0, message, Deadline::Now)
    }

    /// Like [`try_send`](Self::try_send), with a tag.
    #[inline]
    pub fn try_send_tagged(&mut self, tag: u8, message: &[u8]) -> Result<()> {
        self.submit("try_send", tag, message, Deadline::Now)
    }

    /// Queues a message, or fails with [`ErrorKind::TimedOut`] if no room comes in time.
    #[inline]
    pub fn send_timeout(&mut self, message: &[u8], timeout: Duration) -> Result<()> {
        self.submit("send_timeout", 0, message, Deadline::In(timeout))
    }

    /// Like [`send`](Self::send), with copies of up to 253 descriptors for
    /// [`Message::take_fds`](crate::Message::take_fds).
    pub fn send_with_fds(&mut self, message: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.submit_with_fds(0, message, fds, Deadline::Never)
    }

    pub(crate) fn submit_with_fds(
        &mut self,
        tag: u8,
        message: &[u8],
        fds: &[BorrowedFd<'_>],
        deadline: Deadline,
    ) -> Result<()> {
        let refusal = if !fds.is_empty() && !self.address().scheme().capabilities().descriptors {
            Error::new(ErrorKind::Unsupported, "this scheme cannot pass descriptors")
                .remedy("use shm, unix, seqpacket or dgram")
        } else if fds.len() > MOST_FDS {
            let cause = format!("{} descriptors are over the limit of {MOST_FDS}", fds.len());
            Error::new(ErrorKind::TooLarge, cause).remedy("spread them over several messages")
        } else {
            return self.0.send("send_with_fds", tag, message, fds, deadline);
        };
        Err(refusal.at(&self.address().redacted, "send_with_fds"))
    }

    /// Queues several messages with as few system calls as the scheme allows, and waits while the
    /// channel is full. If one is too large, none is sent. After other errors, some may have been.
    pub fn send_batch(&mut self, messages: &[impl AsRef<[u8]>]) -> Result<()> {
        self.0.send_batch(messages)
    }

    /// Lends `len` bytes to be filled and passed to [`send_loan`](Self::send_loan). It never waits.
    pub fn loan(&mut self, len: usize) -> Result<Loan> {
        self.0.loan(len)
    }

    /// Queues a loan, and waits while the channel is full. Another sender's loan is copied.
    pub fn send_loan(&mut self, mut loan: Loan) -> Result<()> {
        self.0.send_loan(&mut loan, Deadline::Never)
    }

    /// On a byte stream or with `?chunk`, finishes the message that a `try_` or timed send queued
    /// only in part. The next send would do so too. On other schemes there is never anything to do.
    pub fn flush(&mut self) -> Result<()> {
        self.0.flush(Deadline::Never)
    }

    /// Like [`flush`](Self::flush), but fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn flush_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.0.flush(Deadline::In(timeout))
    }

    /// Waits until the receiver has taken every message. It fails if the receiver goes first.
    pub fn drain(&mut self) -> Result<()> {
        self.0.call("drain", 0, |transport| transport.drain(Deadline::Never))
    }

    /// Like [`drain`](Self::drain), but fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn drain_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.0.call("drain_timeout", 0, |transport| transport.drain(Deadline::In(timeout)))
    }

    /// Leaves cleanly. It does not wait for the receiver to take the messages, as
    /// [`drain`](Self::drain) does, but fails if one is known to be lost and no earlier call said so.
    pub fn close(mut self) -> Result<()> {
        self.close_in_place()
    }

    /// Leaves as a sender that failed. The receiver gets all that was sent, and then
    /// [`PeerLost`](ErrorKind::PeerLost). On a scheme that shows no close, that needs `?chunk`.
    pub fn abort(mut self) {
        self.0.abort();
    }

    /// No call may follow, and a later close or abort does nothing.
    pub(crate) fn close_in_place(&mut self) -> Result<()> {
        let closed = self.0.close();
        // A channel has one receiver. If an earlier call said that it has gone, the program already
        // knows that the messages that it had not taken are lost.
        if self.0.has_reported_loss { Ok(()) } else { closed }
    }

    /// Whether a close would have to wait for room. It leaves any error for the close to report.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_tail(&mut self) -> bool {
        let Some(transport) = self.0.owned_transport() else { return false };
        transport.flush(&mut Deadline::Now).is_err_and(|error| error.is_wait())
    }

    /// Turns this end into a token that can cross a `fork`. It must have no loans.
    pub fn into_token(mut self) -> Result<Token<Self>> {
        let claim = token::depart(&mut self.0.handle, |transport| transport.depart())?;
        let pass = self.0.transport().fd().and_then(Pass::new);
        Ok(Token { pass, end: self, claim })
    }

    /// Every plain send. A short message on `shm` goes into the ring right here.
    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        call: &'static str,
        tag: u8,
        message: &[u8],
        deadline: Deadline,
    ) -> Result<()> {
        if self.0.is_direct(message.len())
            && let AnySender::Shm(ring) = &mut self.0.handle.inner
            && ring.push_at_once(tag, message)
        {
            // Once in a timer tick, the kernel is asked whether the receiver is still there.
            if ring.is_checked() {
                return Ok(());
            }
            return ring.confirm().map_err(|error| error.at(&self.address().redacted, call));
        }
        self.0.send(call, tag, message, &[], deadline)
    }
}

impl Token<Sender> {
    /// Makes the end this process's own. Only one process can.
    pub fn open(self) -> Result<Sender> {
        let Self { pass, end: mut sender, claim } = self;
        drop(pass);
        token::arrive(&mut sender.0.handle, &claim, |transport| transport.arrive())?;
        Ok(sender)
    }
}
