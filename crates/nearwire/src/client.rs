//! The calling side of request and reply.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::deadline::Deadline;
use crate::end::Limit;
use crate::error::unless_timed_out;
use crate::shm::service::Caller;
use crate::sys::fork::Origin;
use crate::waiting::{Fetch, Nap, Watched, waitable};
use crate::{Address, Error, ErrorKind, Loan, Message, Result, remote};

/// A connection to a [`Server`](crate::Server): direct, through a broker, or through NATS.
///
/// When the server dies or closes, the calls in flight fail at once with
/// [`PeerLost`](ErrorKind::PeerLost) or [`Closed`](ErrorKind::Closed). Nothing is sent again, and
/// the next call connects again.
pub struct Client {
    pub(crate) watched: Watched<Flavour>,
    origin: Origin,
    address: Address,
}

/// A call in flight, from [`Client::start`]. It means something only to that client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Call(pub(crate) u64);

// Boxing the large variant would put a load on the path that is worth its size.
#[allow(clippy::large_enum_variant)]
pub(crate) enum Flavour {
    Shm(Caller),
    Remote(remote::Caller),
}

/// Does the same with either flavour.
macro_rules! either {
    ($flavour:expr, $caller:ident => $work:expr) => {
        match $flavour {
            Flavour::Shm($caller) => $work,
            Flavour::Remote($caller) => $work,
        }
    };
}

impl Flavour {
    /// Why the last call could not start, if that was for lack of a server.
    pub fn absence(&self) -> Option<Error> {
        match self {
            Self::Shm(caller) => caller.lacks_server().then(|| caller.not_found()),
            Self::Remote(caller) => caller.line.absence(),
        }
    }

    /// What to sleep on after a call could not start.
    pub fn arm_start(&mut self) -> Option<Nap<'_>> {
        if let Self::Shm(caller) = self { caller.arm_start() } else { Some(Nap::timed(Nap::RETRY)) }
    }

    #[cfg(feature = "tokio")]
    pub fn may_start(&self) -> bool {
        matches!(self, Self::Shm(caller) if caller.may_start())
    }
}

impl Fetch for Flavour {
    type Item = Call;

    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Call> {
        either!(self, caller => caller.wait_any(deadline)).map(Call)
    }

    fn arm(&mut self) -> Option<Nap<'_>> {
        match self {
            Self::Shm(caller) => caller.inbox.arm(),
            Self::Remote(caller) => caller.line.arm(),
        }
    }

    fn glance(&mut self) -> bool {
        match self {
            Self::Shm(caller) => caller.has_answers() || caller.inbox.glance(),
            Self::Remote(caller) => caller.has_answers(),
        }
    }

    fn crowding(&self) -> Option<bool> {
        if let Self::Shm(caller) = self { Some(caller.inbox.is_crowded()) } else { None }
    }
}

waitable!(Client, origin);

impl Client {
    /// Connects to a name that a server owns, or will own within 5 seconds (`?connect_timeout`).
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Address::service(address.as_ref())?;
        let caller = match address.is_remote() {
            true => remote::call(&address).map(Flavour::Remote),
            false => Caller::open(&address).map(Flavour::Shm),
        };
        let caller = caller.map_err(|error| error.at(&address.text, "open"))?;
        Ok(Self { watched: Watched::new(caller), origin: Origin::here(), address })
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Sends a request, and waits for its reply.
    pub fn call(&mut self, request: &[u8]) -> Result<Message> {
        self.call_by("call", request, Deadline::Never)
    }

    /// Like [`call`](Self::call), but fails with [`ErrorKind::TimedOut`] after `timeout`. The server
    /// may still act on the request, and its late reply is discarded.
    pub fn call_timeout(&mut self, request: &[u8], timeout: Duration) -> Result<Message> {
        self.call_by("call_timeout", request, Deadline::In(timeout).started())
    }

    /// Lends `len` bytes to be filled and passed to [`call_loan`](Self::call_loan) or
    /// [`start_loan`](Self::start_loan). Without a server, it waits for one as a call does.
    pub fn loan(&mut self, len: usize) -> Result<Loan> {
        self.loan_by(len, Deadline::Never)
    }

    /// Sends a loan as a request, and waits for its reply.
    pub fn call_loan(&mut self, loan: Loan) -> Result<Message> {
        let call = self.start_loan(loan)?;
        self.wait(call).inspect_err(|_| self.cancel(call))
    }

    /// Sends a request without waiting for its reply. It waits while the server has 512 of this
    /// client's calls to answer, or no room for the request.
    pub fn start(&mut self, request: &[u8]) -> Result<Call> {
        self.start_by("start", request, &mut Deadline::Never)
    }

    /// Like [`start`](Self::start), for a loan. One from before the client connected again is copied.
    pub fn start_loan(&mut self, mut loan: Loan) -> Result<Call> {
        self.start_loan_by(&mut loan, Deadline::Never)
    }

    /// Waits for the reply to a call, which ends it.
    pub fn wait(&mut self, call: Call) -> Result<Message> {
        self.wait_by("wait", call, Deadline::Never)
    }

    /// Like [`wait`](Self::wait), but fails with [`ErrorKind::TimedOut`] after `timeout`. The call
    /// then stays open.
    pub fn wait_timeout(&mut self, call: Call, timeout: Duration) -> Result<Message> {
        self.wait_by("wait_timeout", call, Deadline::In(timeout))
    }

    pub(crate) fn wait_by(
        &mut self,
        name: &'static str,
        call: Call,
        mut deadline: Deadline,
    ) -> Result<Message> {
        self.with(name, 0, |end| either!(end, caller => caller.wait(call.0, &mut deadline)))
    }

    /// Waits for any call to be answered or to fail, so that [`wait`](Self::wait) returns at once
    /// for it. `None` if no call is open.
    pub fn wait_any(&mut self) -> Result<Option<Call>> {
        self.wait_any_by(Deadline::Never)
    }

    pub(crate) fn wait_any_by(&mut self, mut deadline: Deadline) -> Result<Option<Call>> {
        self.with("wait_any", 0, |end| {
            either!(&*end, caller => caller.has_calls())
                .then(|| end.fetch(&mut deadline))
                .transpose()
        })
    }

    /// A call for which [`wait`](Self::wait) returns at once, if there is one.
    pub fn try_wait_any(&mut self) -> Result<Option<Call>> {
        let call = self.origin.check().and_then(|()| self.watched.take(&mut Deadline::Now));
        unless_timed_out(call).map_err(|error| error.at(&self.address.text, "try_wait_any"))
    }

    /// Ends a call and discards its reply. The server is not told.
    pub fn cancel(&mut self, call: Call) {
        self.watched.ahead = None;
        if self.origin.is_here() {
            either!(&mut self.watched.end, caller => caller.cancel(call.0));
        }
    }

    /// A descriptor for another event loop. It is readable until
    /// [`try_wait_any`](Self::try_wait_any) gives `None`, and again when that may have changed.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let descriptor = self.origin.check().and_then(|()| self.watched.descriptor());
        descriptor.map_err(|error| error.at(&self.address.text, "descriptor"))
    }

    #[inline(always)]
    pub(crate) fn call_by(
        &mut self,
        name: &'static str,
        request: &[u8],
        mut deadline: Deadline,
    ) -> Result<Message> {
        let Call(call) = self.start_by(name, request, &mut deadline)?;
        either!(&mut self.watched.end, caller => caller.wait(call, &mut deadline)).map_err(
            |error| {
                self.cancel(Call(call));
                match error.kind() {
                    ErrorKind::TimedOut => error.remedy("the server may still act on the request"),
                    _ => error,
                }
                .at(&self.address.text, name)
            },
        )
    }

    #[inline(always)]
    pub(crate) fn start_by(
        &mut self,
        name: &'static str,
        request: &[u8],
        deadline: &mut Deadline,
    ) -> Result<Call> {
        let call = self.with(name, request.len(), |end| match end {
            Flavour::Shm(caller) => {
                caller.start(deadline, |outlet, deadline| match outlet.push_at_once(0, request) {
                    true => Ok(()),
                    false => outlet.send(0, request, &[], deadline),
                })
            }
            Flavour::Remote(caller) => caller.start(request, deadline),
        });
        call.map(Call)
    }

    pub(crate) fn loan_by(&mut self, len: usize, mut deadline: Deadline) -> Result<Loan> {
        self.with("loan", len, |end| match end {
            Flavour::Shm(caller) => caller.outlet(&mut deadline)?.loan(len),
            Flavour::Remote(_) => Loan::private(len),
        })
    }

    /// After a failure the loan is as it was.
    pub(crate) fn start_loan_by(
        &mut self,
        loan: &mut Loan,
        mut deadline: Deadline,
    ) -> Result<Call> {
        let call = self.with("start_loan", loan.len, |end| match end {
            Flavour::Shm(caller) => {
                caller.start(&mut deadline, |outlet, deadline| outlet.send_loan(loan, deadline))
            }
            Flavour::Remote(caller) => caller.start(loan, &mut deadline),
        });
        call.map(Call)
    }

    /// Runs a call about `len` bytes after the checks that all share.
    #[inline(always)]
    pub(crate) fn with<T>(
        &mut self,
        name: &'static str,
        len: usize,
        run: impl FnOnce(&mut Flavour) -> Result<T>,
    ) -> Result<T> {
        let options = &self.address.options;
        let result = self.origin.check().and_then(|()| {
            if len > options.max_message {
                return Err(Limit::of(options).error(len as u64));
            }
            // It only names a call, which stays in the caller.
            self.watched.ahead = None;
            run(self.watched.stir())
        });
        result.map_err(|error| error.at(&self.address.text, name))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if let (true, Flavour::Shm(caller)) = (self.origin.is_here(), &mut self.watched.end) {
            caller.close();
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.address).finish()
    }
}
