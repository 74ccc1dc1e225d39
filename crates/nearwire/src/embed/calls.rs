//! A client's methods, with each call known by a plain number that another language can hold.

use std::time::Duration;

use super::alarm::Alarm;
use super::sealed::Sealed;
use crate::error::{Error, Result};
use crate::message::Message;
use crate::message::loan::Loan;
use crate::service::client::{Call, Client};
use crate::wait::absence::Absence;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;

/// The longest that an event loop waits before it tries again to start a call. A reply can make room
/// for a new call, but does not trigger the alarm.
const START_RETRY: Duration = Wakeup::RETRY.saturating_mul(4);

/// A [`Client`]. With a timeout of zero, a call that cannot start fails with `Full`. A loan that
/// could not be sent is unchanged, and can be sent again.
pub trait Calls: Sealed {
    /// [`Client::call`], with a timeout.
    fn call_within(&mut self, request: &[u8], timeout: Option<Duration>) -> Result<Message>;

    /// [`Client::call_loan`], with a timeout. The outer error says that the request was not sent, so
    /// the caller still has the loan. The inner result is the answer.
    fn call_loan_within(
        &mut self,
        loan: &mut Loan,
        timeout: Option<Duration>,
    ) -> Result<Result<Message>>;

    /// [`Client::loan`], with a timeout.
    fn loan_within(&mut self, len: usize, timeout: Option<Duration>) -> Result<Loan>;

    /// [`Client::start`], with a timeout.
    fn start_within(&mut self, request: &[u8], timeout: Option<Duration>) -> Result<u64>;

    /// [`Client::start_loan`], with a timeout.
    fn start_loan_within(&mut self, loan: &mut Loan, timeout: Option<Duration>) -> Result<u64>;

    /// [`Client::wait`], with a timeout.
    fn wait_within(&mut self, call: u64, timeout: Option<Duration>) -> Result<Message>;

    /// Undoes the last wait for a call, for a caller that was interrupted before it could use the
    /// answer. The next wait gives that answer again, unless it was only a timeout.
    fn put_back(&mut self, call: u64, answer: Result<Message>);

    /// [`Client::wait_any`], with a timeout.
    fn wait_any_within(&mut self, timeout: Option<Duration>) -> Result<Option<u64>>;

    /// [`Client::try_wait_any`], which gives a call that has been answered.
    fn answered(&mut self) -> Result<Option<u64>>;

    /// [`Client::cancel`], which ends a call and discards its reply.
    fn give_up(&mut self, call: u64);

    /// Call this after a call could not start. `alarm` then turns readable when another attempt is
    /// worth making. It returns whether there is a server.
    ///
    /// `waited` is how long the caller has been without a server. Once that reaches the address's
    /// `connect_timeout`, this fails with `NotFound`.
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
        let answer = self.wait_by("call_loan", call, deadline);
        if answer.is_err() {
            // The caller never learns the call's number, so nobody else could end it.
            self.cancel(call);
        }
        Ok(answer)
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
        let has_timed_out = answer.as_ref().is_err_and(Error::is_wait);
        if self.0.owner.is_here() && !has_timed_out {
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
        let is_late = Absence::after(waited, &self.address().options).is_too_long();
        self.with("call", 0, |calls| {
            let has_server = match calls.transport.absence() {
                Some(error) if is_late => return Err(error),
                absence => absence.is_none(),
            };
            let wakeup = calls.transport.arm_send();
            alarm.set(wakeup.map(|wakeup| wakeup.within(Some(START_RETRY))))?;
            Ok(has_server)
        })
    }
}
