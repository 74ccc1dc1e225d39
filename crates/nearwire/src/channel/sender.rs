//! The sending end of a channel, on any scheme.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nearwire_sys::close_on_fork::Pass;
use nearwire_sys::socket::MOST_FDS;

use super::token::{self, Token};
use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::end::methods::sending_methods;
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

sending_methods!(Sender);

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

    /// Like [`send`](Self::send), with copies of up to 253 descriptors for
    /// [`Message::take_fds`](crate::Message::take_fds).
    pub fn send_with_fds(&mut self, message: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.send_with_fds_within(0, message, fds, None)
    }

    /// Like [`send_within`](Self::send_within), with descriptors.
    pub fn send_with_fds_within(
        &mut self,
        tag: u8,
        message: &[u8],
        fds: &[BorrowedFd<'_>],
        timeout: Option<Duration>,
    ) -> Result<()> {
        let refusal = if !fds.is_empty() && !self.address().scheme().capabilities().descriptors {
            Error::new(ErrorKind::Unsupported, "this scheme cannot pass descriptors")
                .remedy("use shm, unix, seqpacket or dgram")
        } else if fds.len() > MOST_FDS {
            let cause = format!("{} descriptors are over the limit of {MOST_FDS}", fds.len());
            Error::new(ErrorKind::TooLarge, cause).remedy("spread them over several messages")
        } else {
            return self.0.send("send_with_fds", tag, message, fds, timeout.into());
        };
        Err(refusal.at(&self.address().redacted, "send_with_fds"))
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
