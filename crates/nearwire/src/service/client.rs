//! The calling side of request and reply.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::call_table::CallTable;
use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::end::handle::{Handle, waitable};
use crate::error::{ErrorKind, Result, unless_timed_out};
use crate::message::Message;
use crate::message::loan::Loan;
use crate::message::{parts, stamp};
use crate::transport::calls::Calling;
use crate::transport::open::{self, AnyClient};
use crate::wait::deadline::Deadline;
use crate::wait::watched::{Fetch, Watched};

/// A connection to a [`Server`](crate::Server): direct, through a broker, or through NATS.
///
/// When the server dies or closes, the calls in flight fail at once with
/// [`PeerLost`](ErrorKind::PeerLost) or [`Closed`](ErrorKind::Closed). Nothing is sent again, and
/// the next call connects again.
#[derive(Debug)]
pub struct Client(pub(crate) Handle<Watched<CallTable>>);

waitable!(Client, 0);

/// A call in flight, from [`Client::start`]. It means something only to that client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Call(#[doc(hidden)] pub u64);

impl Client {
    /// Connects to a name that a server owns, or will own within 5 seconds (`?connect_timeout`).
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Pattern::Service.parse(address.as_ref(), "open")?;
        let transport =
            open::client(&address).map_err(|error| error.at(&address.redacted, "open"))?;
        let calls = CallTable::new(transport, &address);
        Ok(Self(Handle::new(Watched::new(calls), address)))
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        &self.0.address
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
        self.loan_within(len, None)
    }

    /// Like [`loan`](Self::loan), with a timeout as for [`Sender::send_within`](crate::Sender::send_within).
    pub fn loan_within(&mut self, len: usize, timeout: Option<Duration>) -> Result<Loan> {
        self.with("loan", len, |calls| {
            let room = len + calls.stamper.as_ref().map_or(0, stamp::Stamper::overhead);
            let mut loan = calls
                .drive(|transport, answers| transport.loan(room, &mut timeout.into(), answers))?;
            loan.truncate(len);
            Ok(loan)
        })
    }

    /// Sends a request of several [parts](crate::parts), and waits for its reply.
    pub fn call_parts(&mut self, parts: &[impl AsRef<[u8]>]) -> Result<Message> {
        self.call_parts_within(parts, None)
    }

    /// Like [`call_parts`](Self::call_parts), with a timeout.
    pub fn call_parts_within(
        &mut self,
        parts: &[impl AsRef<[u8]>],
        timeout: Option<Duration>,
    ) -> Result<Message> {
        let mut deadline = Deadline::from(timeout).started();
        let mut loan = parts::copy_to_loan(parts, |len| self.loan_within(len, timeout))?;
        self.call_loan_within(&mut loan, deadline.left())
    }

    /// Sends a loan as a request, and waits for its reply.
    pub fn call_loan(&mut self, mut loan: Loan) -> Result<Message> {
        self.call_loan_within(&mut loan, None)
    }

    /// Like [`call_loan`](Self::call_loan), with a timeout. After a failure, [`Loan::is_sent`] says
    /// whether the server may still act on the request. If not, the loan can be sent again.
    pub fn call_loan_within(
        &mut self,
        loan: &mut Loan,
        timeout: Option<Duration>,
    ) -> Result<Message> {
        let deadline = Deadline::from(timeout).started();
        let call = self.start_loan_by(loan, deadline)?;
        // The caller never gets the `Call`, so nobody else could end it.
        self.wait_by("call_loan", call, deadline).inspect_err(|_| self.cancel(call))
    }

    /// Sends a request without waiting for its reply. It waits while the server has 512 of this
    /// client's calls to answer, or no room for the request.
    pub fn start(&mut self, request: &[u8]) -> Result<Call> {
        self.start_by("start", request, &mut Deadline::Never)
    }

    /// Like [`start`](Self::start), but fails with [`ErrorKind::Full`] in place of waiting.
    pub fn try_start(&mut self, request: &[u8]) -> Result<Call> {
        self.start_by("try_start", request, &mut Deadline::Now)
    }

    /// Like [`start`](Self::start), but fails with [`ErrorKind::TimedOut`] after `timeout`. The
    /// request has then not been sent.
    pub fn start_timeout(&mut self, request: &[u8], timeout: Duration) -> Result<Call> {
        self.start_by("start_timeout", request, &mut Deadline::In(timeout).started())
    }

    /// Like [`start`](Self::start), for a loan. One from before the client connected again is copied.
    pub fn start_loan(&mut self, mut loan: Loan) -> Result<Call> {
        self.start_loan_by(&mut loan, Deadline::Never)
    }

    /// Like [`start_loan`](Self::start_loan), with a timeout. After a failure the loan can be sent again.
    pub fn start_loan_within(
        &mut self,
        loan: &mut Loan,
        timeout: Option<Duration>,
    ) -> Result<Call> {
        self.start_loan_by(loan, timeout.into())
    }

    /// Waits for the reply to a call, which ends it.
    pub fn wait(&mut self, call: Call) -> Result<Message> {
        self.wait_by("wait", call, Deadline::Never)
    }

    /// Takes the reply to a call if it has come. Otherwise the call stays open.
    pub fn try_wait(&mut self, call: Call) -> Result<Option<Message>> {
        unless_timed_out(self.wait_by("try_wait", call, Deadline::Now))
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
        self.with(name, 0, |calls| calls.wait(call.0, &mut deadline))
    }

    /// Waits for any call to be answered or to fail, so that [`wait`](Self::wait) returns at once
    /// for it. `None` if no call is open.
    pub fn wait_any(&mut self) -> Result<Option<Call>> {
        self.wait_any_within(None)
    }

    /// Like [`wait_any`](Self::wait_any), but fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn wait_any_timeout(&mut self, timeout: Duration) -> Result<Option<Call>> {
        self.wait_any_within(Some(timeout))
    }

    #[doc(hidden)]
    pub fn wait_any_within(&mut self, timeout: Option<Duration>) -> Result<Option<Call>> {
        self.with("wait_any", 0, |calls| {
            if calls.is_empty() {
                Ok(None)
            } else {
                Ok(Some(Call(calls.fetch(&mut timeout.into())?)))
            }
        })
    }

    /// A call for which [`wait`](Self::wait) returns at once, if there is one.
    pub fn try_wait_any(&mut self) -> Result<Option<Call>> {
        unless_timed_out(self.0.take("try_wait_any", Deadline::Now).map(Call))
    }

    /// Ends a call and discards its reply. A request that still waits for a shared server or in a
    /// broker is dropped. Otherwise the server is not told.
    pub fn cancel(&mut self, call: Call) {
        // A wait set may have fetched this call as the next that is ready.
        self.0.inner.ahead = None;
        if self.0.is_owned() {
            self.0.inner.end.cancel(call.0);
        }
    }

    /// A descriptor for another event loop. It is readable until
    /// [`try_wait_any`](Self::try_wait_any) gives `None`, and again when that may have changed.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.0.descriptor()
    }

    /// Leaves, as dropping it does. The replies to calls that are still open are discarded.
    pub fn close(self) -> Result<()> {
        drop(self);
        Ok(())
    }

    /// Starts a call and waits for it. A call that fails is cancelled, as the caller has no `Call`.
    #[inline(always)]
    pub(crate) fn call_by(
        &mut self,
        name: &'static str,
        request: &[u8],
        mut deadline: Deadline,
    ) -> Result<Message> {
        let call = self.start_by(name, request, &mut deadline)?;
        self.0.inner.end.wait(call.0, &mut deadline).map_err(|mut error| {
            self.cancel(call);
            if error.kind() == ErrorKind::TimedOut {
                error = error.remedy("the server may still act on the request");
            }
            error.at(&self.0.address.redacted, name)
        })
    }

    #[inline(always)]
    pub(crate) fn start_by(
        &mut self,
        name: &'static str,
        request: &[u8],
        deadline: &mut Deadline,
    ) -> Result<Call> {
        let call = self.with(name, request.len(), |calls| {
            calls.start(|transport, stamper, call, answers| match (transport, stamper) {
                // This arm lets the `shm` send be inlined.
                (AnyClient::Shm(client), None) => client.send(call, request, deadline, answers),
                (client, Some(stamper)) if stamper.applies_to(request) => {
                    stamper.send(request, |stamped| client.send(call, stamped, deadline, answers))
                }
                (client, _) => client.send(call, request, deadline, answers),
            })
        });
        call.map(Call)
    }

    /// After a failure the loan is as it was.
    pub(crate) fn start_loan_by(
        &mut self,
        loan: &mut Loan,
        mut deadline: Deadline,
    ) -> Result<Call> {
        let call = self.with("start_loan", loan.len, |calls| {
            loan.check_unsent()?;
            calls.start(|transport, stamper, call, answers| {
                let mut send =
                    |loan: &mut _| transport.send_loan(call, loan, &mut deadline, answers);
                match stamper.filter(|stamper| stamper.applies_to(loan)) {
                    None => send(loan),
                    Some(stamper) => stamper.send_loan(loan, send),
                }
            })
        })?;
        loan.mark_sent();
        Ok(Call(call))
    }

    /// Runs the public call `name`, whose request has `len` bytes.
    #[inline(always)]
    pub(crate) fn with<T>(
        &mut self,
        name: &'static str,
        len: usize,
        run: impl FnOnce(&mut CallTable) -> Result<T>,
    ) -> Result<T> {
        self.0.call(name, |watched| {
            watched.end.limit.check(len)?;
            // A wait set may have fetched the number of a call that is ready, which `run` may end.
            // Forgetting the number loses nothing, since the answer itself stays in the table.
            watched.ahead = None;
            run(watched.disarm())
        })
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.0.give_up() {
            self.0.inner.end.transport.close();
        }
    }
}
