//! The sending end of a channel, on any scheme.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::cut_flag::CutFlag;
use crate::deadline::Deadline;
use crate::end::{Limit, Nowhere, Tx};
use crate::schemes::mechanism;
use crate::sys::fork::Origin;
use crate::sys::private::Pass;
use crate::sys::socket::MOST_FDS;
use crate::token::{Tenure, Token};
use crate::waiting::Nap;
use crate::{Address, Error, ErrorKind, Loan, Result, shm};

/// The sending end of a channel. What it sent still arrives after it has gone.
///
/// Dropping it is a [`close`](Self::close) that cannot report an error, and during a panic an
/// [`abort`](Self::abort).
pub struct Sender {
    flavour: Flavour,
    tenure: Tenure,
    limit: Limit,
    address: Address,
    /// Whether a call has said that the receiver went, which a close then does not say again.
    knows_of_loss: bool,
}

// Boxing the large variant would put a load on the path that is worth its size.
#[allow(clippy::large_enum_variant)]
pub(crate) enum Flavour {
    Shm(shm::Outlet),
    Other(Tx),
}

impl From<shm::Outlet> for Flavour {
    fn from(outlet: shm::Outlet) -> Self {
        Self::Shm(outlet)
    }
}

impl From<Option<shm::Outlet>> for Flavour {
    fn from(outlet: Option<shm::Outlet>) -> Self {
        outlet.map_or_else(|| Self::Other(Box::new(Nowhere)), Self::Shm)
    }
}

impl From<Tx> for Flavour {
    fn from(writer: Tx) -> Self {
        Self::Other(writer)
    }
}

impl Sender {
    /// Opens a name that a [`Receiver`](crate::Receiver) owns, or will own within 5 seconds
    /// (`?connect_timeout`).
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Address::named(address.as_ref(), "open")?;
        let flavour = match mechanism(address.scheme()) {
            None => shm::open_sender(&address).map(Flavour::from),
            Some(mechanism) => mechanism.open_sender(&address).map(Flavour::from),
        };
        Ok(Self::new(flavour.map_err(|error| error.at(&address.text, "open"))?, &address))
    }

    pub(crate) fn new(flavour: impl Into<Flavour>, address: &Address) -> Self {
        let (flavour, limit) = (flavour.into(), Limit::of(&address.options));
        let limit = match &flavour {
            Flavour::Shm(_) => limit,
            Flavour::Other(writer) => writer.limit().map_or(limit, |own| own.and(limit)),
        };
        let tenure = Tenure::Of(Origin::here());
        Self { flavour, tenure, limit, address: address.clone(), knows_of_loss: false }
    }

    /// The longest message that this end can send, in bytes.
    pub fn max_message(&self) -> usize {
        self.limit.bytes
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        &self.address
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
        let refusal = if !fds.is_empty() && !self.address.scheme().capabilities().descriptors {
            Error::new(ErrorKind::Unsupported, "this scheme cannot pass descriptors")
                .remedy("use shm, unix, seqpacket or dgram")
        } else if fds.len() > MOST_FDS {
            let cause = format!("{} descriptors are over the limit of {MOST_FDS}", fds.len());
            Error::new(ErrorKind::TooLarge, cause).remedy("spread them over several messages")
        } else {
            return self.send_slowly("send_with_fds", 0, message, fds, Deadline::Never);
        };
        Err(refusal.at(&self.address.text, "send_with_fds"))
    }

    /// Queues several messages with as few system calls as the scheme allows, and waits while the
    /// channel is full. If one is too large, none is sent. After other errors, some may have been.
    pub fn send_batch(&mut self, messages: &[impl AsRef<[u8]>]) -> Result<()> {
        let mut messages = messages.iter().map(AsRef::as_ref);
        let longest = messages.clone().map(<[u8]>::len).max().unwrap_or(0);
        self.call("send_batch", longest, |flavour| match flavour {
            Flavour::Shm(outlet) => {
                messages.try_for_each(|message| outlet.send(0, message, &[], Deadline::Never))
            }
            Flavour::Other(writer) => {
                messages.clone().try_for_each(|message| writer.vet(message))?;
                writer.send_batch(&mut messages)
            }
        })
    }

    /// Lends `len` bytes to be filled and passed to [`send_loan`](Self::send_loan). It never waits.
    pub fn loan(&mut self, len: usize) -> Result<Loan> {
        self.call("loan", len, |flavour| match flavour {
            Flavour::Shm(outlet) => outlet.loan(len),
            Flavour::Other(_) => Loan::private(len),
        })
    }

    /// Queues a loan, and waits while the channel is full. Another sender's loan is copied.
    pub fn send_loan(&mut self, mut loan: Loan) -> Result<()> {
        self.submit_loan(&mut loan, Deadline::Never)
    }

    /// After a failure the loan is as it was.
    pub(crate) fn submit_loan(&mut self, loan: &mut Loan, deadline: Deadline) -> Result<()> {
        self.call("send_loan", loan.len, |flavour| match flavour {
            Flavour::Shm(outlet) => outlet.send_loan(loan, deadline),
            Flavour::Other(writer) => writer.send(loan.tag, loan, &[], deadline),
        })
    }

    /// On a byte stream or with `?chunk`, finishes the message that a `try_` or timed send queued only in part.
    /// The next send would do so too. On other schemes there is never anything to do.
    pub fn flush(&mut self) -> Result<()> {
        self.flush_by(Deadline::Never)
    }

    pub(crate) fn flush_by(&mut self, mut deadline: Deadline) -> Result<()> {
        self.call("flush", 0, |flavour| match flavour {
            Flavour::Other(writer) => writer.flush(&mut deadline),
            _ => Ok(()),
        })
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn arm(&mut self) -> Option<Nap<'_>> {
        self.flavour.arm()
    }

    /// Waits until the receiver has taken every message. It fails if the receiver goes first.
    pub fn drain(&mut self) -> Result<()> {
        self.call("drain", 0, |flavour| flavour.drain(Deadline::Never))
    }

    /// Like [`drain`](Self::drain), but fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn drain_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.call("drain_timeout", 0, |flavour| flavour.drain(Deadline::In(timeout)))
    }

    /// Leaves cleanly. It does not wait for the receiver to take the messages, as
    /// [`drain`](Self::drain) does, but fails if one is known to be lost and no earlier call said so.
    pub fn close(mut self) -> Result<()> {
        self.close_in_place()
    }

    /// Leaves as a sender that failed. The receiver gets all that was sent, and then
    /// [`PeerLost`](ErrorKind::PeerLost). On a scheme that shows no close, that needs `?chunk`.
    pub fn abort(mut self) {
        self.abort_in_place();
    }

    /// No call may follow, and a later close or abort does nothing.
    pub(crate) fn close_in_place(&mut self) -> Result<()> {
        let closed = match (self.tenure.end(), &mut self.flavour) {
            (false, _) => Ok(()),
            (true, Flavour::Shm(outlet)) => outlet.close(),
            (true, Flavour::Other(writer)) => {
                writer.close().or_else(|error| if self.knows_of_loss { Ok(()) } else { Err(error) })
            }
        };
        closed.map_err(|error| error.at(&self.address.text, "close"))
    }

    /// As for [`close_in_place`](Self::close_in_place).
    pub(crate) fn abort_in_place(&mut self) {
        match (self.tenure.end(), &mut self.flavour) {
            (false, _) => {}
            (true, Flavour::Shm(outlet)) => outlet.hang_up(),
            (true, Flavour::Other(writer)) => writer.abort(),
        }
    }

    /// Whether a close would have to wait for room. It leaves any error for the close to report.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_tail(&mut self) -> bool {
        let (true, Flavour::Other(writer)) = (self.tenure.is_here(), &mut self.flavour) else {
            return false;
        };
        writer.flush(&mut Deadline::Now).is_err_and(|error| error.is_wait())
    }

    pub(crate) fn use_reserve(&self) {
        if let (true, Flavour::Other(writer)) = (self.tenure.is_here(), &self.flavour) {
            writer.use_reserve();
        }
    }

    pub(crate) fn cut_flag(&self) -> Option<CutFlag> {
        match &self.flavour {
            Flavour::Shm(_) => None,
            Flavour::Other(writer) => writer.cut_flag(),
        }
    }

    /// Turns this end into a token that can cross a `fork`. It must have no loans.
    pub fn into_token(mut self) -> Result<Token<Self>> {
        let ticket = self.call("into_token", 0, |flavour| {
            let ticket = crate::token::ticket()?;
            match flavour {
                Flavour::Shm(outlet) => outlet.depart().map(|()| ticket),
                _ => Ok(ticket),
            }
        })?;
        self.tenure = Tenure::Travelling;
        let pass = match &self.flavour {
            Flavour::Shm(_) => None,
            Flavour::Other(writer) => writer.fd().and_then(Pass::new),
        };
        Ok(Token { pass, end: self, ticket })
    }

    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        call: &'static str,
        tag: u8,
        message: &[u8],
        deadline: Deadline,
    ) -> Result<()> {
        if let Flavour::Shm(outlet) = &mut self.flavour
            && self.tenure.is_here()
            && message.len() <= self.limit.bytes
            && outlet.push_at_once(tag, message)
        {
            if outlet.is_checked() {
                return Ok(());
            }
            return outlet.confirm().map_err(|error| error.at(&self.address.text, call));
        }
        self.send_slowly(call, tag, message, &[], deadline)
    }

    #[inline(never)]
    fn send_slowly(
        &mut self,
        call: &'static str,
        tag: u8,
        message: &[u8],
        fds: &[BorrowedFd<'_>],
        deadline: Deadline,
    ) -> Result<()> {
        self.call(call, message.len(), |flavour| flavour.send(tag, message, fds, deadline))
    }

    /// Runs a call about `len` bytes after the checks that every scheme shares.
    #[inline]
    pub(crate) fn call<T>(
        &mut self,
        call: &'static str,
        len: usize,
        run: impl FnOnce(&mut Flavour) -> Result<T>,
    ) -> Result<T> {
        let limit = self.limit;
        let result = self.tenure.check().and_then(|()| match len <= limit.bytes {
            true => run(&mut self.flavour),
            false => Err(limit.error(len as u64)),
        });
        result.map_err(|error| {
            self.knows_of_loss |= matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerLost);
            error.at(&self.address.text, call)
        })
    }
}

impl Flavour {
    /// What to sleep on after a call found no room. `None` if another is worth trying at once.
    pub fn arm(&mut self) -> Option<Nap<'_>> {
        match self {
            Self::Shm(outlet) => outlet.arm(),
            Self::Other(writer) => Some(Nap::for_room(writer.fd())),
        }
    }

    #[inline]
    fn send(
        &mut self,
        tag: u8,
        message: &[u8],
        fds: &[BorrowedFd<'_>],
        deadline: Deadline,
    ) -> Result<()> {
        match self {
            Self::Shm(outlet) => outlet.send(tag, message, fds, deadline),
            Self::Other(writer) => writer.send(tag, message, fds, deadline),
        }
    }

    fn drain(&mut self, deadline: Deadline) -> Result<()> {
        match self {
            Self::Shm(outlet) => outlet.drain(deadline),
            Self::Other(writer) => writer.drain(deadline),
        }
    }
}

impl Token<Sender> {
    /// Makes the end this process's own. Only one process can.
    pub fn open(self) -> Result<Sender> {
        let Self { pass, end: mut sender, ticket } = self;
        drop(pass);
        sender.tenure = Tenure::redeem(&ticket).map_err(|e| e.at(&sender.address.text, "open"))?;
        sender.call("open", 0, |flavour| match flavour {
            Flavour::Shm(outlet) => outlet.arrive(),
            Flavour::Other(writer) => writer.arrive(),
        })?;
        Ok(sender)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort_in_place();
        } else {
            let _ = self.close_in_place();
        }
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sender").field(&self.address).finish()
    }
}
