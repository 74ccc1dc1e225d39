//! A client's calls, by number.

use std::time::Duration;

use super::Alarm;
use super::private::Sealed;
use crate::error::Result;
use crate::message::Message;
use crate::message::loan::Loan;
use crate::service::client::{Call, Client};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;

/// A [`Client`]. With no time to wait, a call that cannot start is `Full`. A loan that fails to go
/// is as it was.
pub trait Calls: Sealed {
    /// As for [`Client::call`].
    fn call_within(&mut self, request: &[u8], timeout: Option<Duration>) -> Result<Message>;

    /// As for [`Client::call_loan`]. The outer error is that of a request that did not go.
    fn call_loan_within(
        &mut self,
        loan: &mut Loan,
        timeout: Option<Duration>,
    ) -> Result<Result<Message>>;

    /// As for [`Client::loan`].
    fn loan_within(&mut self, len: usize, timeout: Option<Duration>) -> Result<Loan>;

    /// As for [`Client::start`].
    fn start_within(&mut self, request: &[u8], timeout: Option<Duration>) -> Result<u64>;

    /// As for [`Client::start_loan`].
    fn start_loan_within(&mut self, loan: &mut Loan, timeout: Option<Duration>) -> Result<u64>;

    /// As for [`Client::wait_timeout`].
    fn wait_within(&mut self, call: u64, timeout: Option<Duration>) -> Result<Message>;

    /// Opens a call again, with what the last wait for it gave.
    fn put_back(&mut self, call: u64, answer: Result<Message>);

    /// As for [`Client::wait_any`].
    fn wait_any_within(&mut self, timeout: Option<Duration>) -> Result<Option<u64>>;

    /// As for [`Client::try_wait_any`].
    fn answered(&mut self) -> Result<Option<u64>>;

    /// As for [`Client::cancel`].
    fn give_up(&mut self, call: u64);

    /// Sets `alarm` after a call could not start, and says whether there is a server. If there has
    /// been none for `connect_timeout`, by the caller's count in `waited`, that is `NotFound`.
    fn set_alarm(&mut self, alarm: &mut Alarm, waited: Duration) -> Result<bool>;
}

impl Calls for Client {
    #[inline]
    fn call_within(&mut self, request: &[u8], timeout: Option<Duration>) -> Result<Message> {
        self.call_by("call", request, Deadline::from(timeout).started())
    }

    fn call_loan_within(
        &mut self,
        loan: &mut Loan,
        timeout: Option<Duration>,
    ) -> Result<Result<Message>> {
        let deadline = Deadline::from(timeout).started();
        let call = self.start_loan_by(loan, deadline)?;
        Ok(self.wait_by("call_loan", call, deadline).inspect_err(|_| self.cancel(call)))
    }

    fn loan_within(&mut self, len: usize, timeout: Option<Duration>) -> Result<Loan> {
        self.loan_by(len, timeout.into())
    }

    fn start_within(&mut self, request: &[u8], timeout: Option<Duration>) -> Result<u64> {
        self.start_by("start", request, &mut timeout.into()).map(|call| call.0)
    }

    fn start_loan_within(&mut self, loan: &mut Loan, timeout: Option<Duration>) -> Result<u64> {
        self.start_loan_by(loan, timeout.into()).map(|call| call.0)
    }

    fn wait_within(&mut self, call: u64, timeout: Option<Duration>) -> Result<Message> {
        self.wait_by("wait", Call(call), timeout.into())
    }

    fn put_back(&mut self, call: u64, answer: Result<Message>) {
        if self.0.owner.is_here() && !answer.as_ref().is_err_and(crate::error::Error::is_wait) {
            self.0.inner.end.put_back(call, answer);
        }
    }

    fn wait_any_within(&mut self, timeout: Option<Duration>) -> Result<Option<u64>> {
        Ok(self.wait_any_by(timeout.into())?.map(|call| call.0))
    }

    fn answered(&mut self) -> Result<Option<u64>> {
        Ok(self.try_wait_any()?.map(|call| call.0))
    }

    fn give_up(&mut self, call: u64) {
        self.cancel(Call(call));
    }

    fn set_alarm(&mut self, alarm: &mut Alarm, waited: Duration) -> Result<bool> {
        let is_late = waited >= self.address().options.connect_timeout;
        self.with("call", 0, |calls| match calls.transport.absence() {
            Some(absence) if is_late => Err(absence),
            // An answer, which may let the call start, is not among the things that the wakeup shows.
            absence => alarm
                .set(
                    calls.transport.arm_send().map(|wakeup| wakeup.within(Some(4 * Wakeup::RETRY))),
                )
                .map(|()| absence.is_none()),
        })
    }
}
