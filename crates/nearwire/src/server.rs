//! The serving side of request and reply.

use std::fmt;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::deadline::Deadline;
use crate::error::unless_timed_out;
use crate::shm::service::{self, Answer, Desk};
use crate::sys::fork::Origin;
use crate::waiting::{Fetch, Nap, Watched, waitable};
use crate::{Address, Loan, Message, Result, remote};

/// The owner of a name that [`Client`](crate::Client)s call. They are served in turn.
///
/// With the address of a broker or of NATS it is one worker among any number, and connects again
/// by itself.
///
/// No client can hold a server up or make its calls fail: clients come, go, stop and die unnoticed.
///
/// ```
/// # let name = format!("shm://doc-server-{}", std::process::id());
/// let mut server = nearwire::Server::open(&name)?;
/// let serving = std::thread::spawn(move || {
///     let request = server.recv()?;
///     request.reply(&request.to_ascii_uppercase())
/// });
/// assert_eq!(&*nearwire::Client::open(&name)?.call(b"ping")?, b"PING");
/// serving.join().unwrap()?;
/// # Ok::<(), nearwire::Error>(())
/// ```
pub struct Server {
    pub(crate) watched: Watched<Flavour>,
    origin: Origin,
    address: Address,
    is_closed: bool,
}

// Boxing the large variant would put a load on the path that is worth its size.
#[allow(clippy::large_enum_variant)]
pub(crate) enum Flavour {
    Shm(Desk),
    Remote(Box<dyn remote::Requests>),
}

enum Slip {
    Shm(service::Slip),
    Remote(Box<remote::Slip>),
}

impl Fetch for Flavour {
    type Item = Request;

    #[inline(always)]
    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Request> {
        match self {
            Self::Shm(desk) => desk
                .recv(deadline)
                .map(|(message, slip)| Request { message, slip: Slip::Shm(slip) }),
            Self::Remote(requests) => requests
                .recv(deadline)
                .map(|(message, slip)| Request { message, slip: Slip::Remote(slip.into()) }),
        }
    }

    fn arm(&mut self) -> Option<Nap<'_>> {
        match self {
            Self::Shm(desk) => desk.inbox.arm(),
            Self::Remote(requests) => requests.arm(),
        }
    }

    fn glance(&mut self) -> bool {
        if let Self::Shm(desk) = self { desk.inbox.glance() } else { false }
    }

    fn crowding(&self) -> Option<bool> {
        if let Self::Shm(desk) = self { Some(desk.inbox.is_crowded()) } else { None }
    }
}

waitable!(Server, origin);

impl Server {
    /// Becomes the owner of a name.
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Address::service(address.as_ref())?;
        let desk = match address.is_remote() {
            true => remote::serve(&address).map(Flavour::Remote),
            false => Desk::open(&address).map(Flavour::Shm),
        };
        let desk = desk.map_err(|error| error.at(&address.text, "open"))?;
        Ok(Self { watched: Watched::new(desk), origin: Origin::here(), address, is_closed: false })
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// How many clients were connected during the last call. Through a broker or NATS it is 0.
    pub fn clients(&self) -> usize {
        if let Flavour::Shm(desk) = &self.watched.end { desk.inbox.senders() } else { 0 }
    }

    /// Waits for the next request.
    pub fn recv(&mut self) -> Result<Request> {
        self.receive("recv", Deadline::Never)
    }

    /// Takes the next request if there is one.
    pub fn try_recv(&mut self) -> Result<Option<Request>> {
        unless_timed_out(self.receive("try_recv", Deadline::Now))
    }

    /// Waits for the next request, or fails with [`TimedOut`](crate::ErrorKind::TimedOut) after
    /// `timeout`.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Request> {
        self.receive("recv_timeout", Deadline::In(timeout))
    }

    /// A descriptor for another event loop. It is readable until [`try_recv`](Self::try_recv) gives
    /// `None`, and again when that may have changed.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let descriptor = self.origin.check().and_then(|()| self.watched.descriptor());
        descriptor.map_err(|error| error.at(&self.address.text, "descriptor"))
    }

    /// Leaves, as dropping it does. It fails if a broker or NATS did not take an answer.
    pub fn close(mut self) -> Result<()> {
        self.leave().map_err(|error| error.at(&self.address.text, "close"))
    }

    fn leave(&mut self) -> Result<()> {
        if !self.origin.is_here() || std::mem::replace(&mut self.is_closed, true) {
            return Ok(());
        }
        let ahead = self.watched.ahead.take();
        match &mut self.watched.end {
            Flavour::Shm(desk) => {
                drop(ahead);
                desk.close();
                Ok(())
            }
            Flavour::Remote(requests) => requests.close(),
        }
    }

    pub(crate) fn receive(
        &mut self,
        call: &'static str,
        mut deadline: Deadline,
    ) -> Result<Request> {
        let request = self.origin.check().and_then(|()| self.watched.take(&mut deadline));
        request.map_err(|error| error.at(&self.address.text, call))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.leave();
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.address).finish()
    }
}

/// A call that waits for its answer. It derefs to its bytes.
///
/// It may outlive its server, move to another thread, and be answered in any order, once. Dropped
/// instead, it fails the call with [`Unanswered`](crate::ErrorKind::Unanswered). Answering waits
/// only for a socket to a broker or to NATS, and an answer to a client that has gone is discarded without an error.
pub struct Request {
    message: Message,
    slip: Slip,
}

impl Request {
    /// Answers the call. If this fails, the call fails too, with the same cause.
    pub fn reply(&self, reply: &[u8]) -> Result<()> {
        match &self.slip {
            Slip::Shm(slip) => slip.answer(Answer::Reply(reply)),
            Slip::Remote(slip) => slip.answer(Ok(reply)),
        }
    }

    /// Fails the call with [`Rejected`](crate::ErrorKind::Rejected) and the first 4 KiB of `reason`.
    pub fn reject(&self, reason: &str) -> Result<()> {
        match &self.slip {
            Slip::Shm(slip) => slip.answer(Answer::Error(reason)),
            Slip::Remote(slip) => slip.answer(Err(reason)),
        }
    }

    pub(crate) fn is_remote(&self) -> bool {
        matches!(self.slip, Slip::Remote(_))
    }

    /// Fails the call as dropping the request would, unless it has been answered.
    pub fn dismiss(&self) {
        match &self.slip {
            Slip::Shm(slip) => slip.dismiss(),
            Slip::Remote(slip) => slip.dismiss(),
        }
    }

    /// Lends `len` bytes to be filled and passed to [`reply_loan`](Self::reply_loan).
    pub fn loan(&self, len: usize) -> Result<Loan> {
        match &self.slip {
            Slip::Shm(slip) => slip.loan(len),
            Slip::Remote(slip) => slip.loan(len),
        }
    }

    /// Answers the call with a loan. One that was not made for this client is copied.
    pub fn reply_loan(&self, loan: Loan) -> Result<()> {
        match &self.slip {
            Slip::Shm(slip) => slip.answer(Answer::Loan(loan)),
            Slip::Remote(slip) => slip.answer(Ok(&loan)),
        }
    }
}

impl Deref for Request {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.message
    }
}

impl AsRef<[u8]> for Request {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.message).finish()
    }
}
