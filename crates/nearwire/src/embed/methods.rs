//! The methods that the ends have only for bindings. They are hidden from the reference.

use std::time::Duration;

use crate::channel::sender::Sender;
use crate::error::{Error, Result};
use crate::message::Message;
use crate::service::client::{Call, Client};
use crate::topic::publisher::Publisher;
use crate::wait::absence::Absence;
use crate::wait::deadline::Deadline;
use crate::wait::descriptor::Alarm;
use crate::wait::wakeup::Wakeup;

/// The longest that an event loop waits before it tries again to start a call. A reply can make room
/// for a new call, but does not trigger the alarm.
const START_RETRY: Duration = Wakeup::RETRY.saturating_mul(4);

/// No `wakeup` says that the send is worth repeating at once, so the alarm goes off now.
fn set(alarm: &mut Alarm, wakeup: Option<Wakeup<'_>>) -> Result<()> {
    alarm.set(wakeup.unwrap_or(Wakeup::timed(Duration::ZERO)))
}

macro_rules! sending_end {
    ($end:ty) => {
        #[doc(hidden)]
        impl $end {
            pub fn flush_within(&mut self, timeout: Option<Duration>) -> Result<()> {
                self.0.flush(timeout.into())
            }

            /// Call this after a call found no room. `alarm` then turns readable when it is worth
            /// repeating.
            pub fn set_alarm(&mut self, alarm: &mut Alarm) -> Result<()> {
                self.0.call("send", 0, |transport| set(alarm, transport.arm()))
            }
        }
    };
}

sending_end!(Sender);
sending_end!(Publisher);

#[doc(hidden)]
impl Client {
    #[inline]
    pub fn call_within(&mut self, request: &[u8], timeout: Option<Duration>) -> Result<Message> {
        self.call_by("call", request, Deadline::from(timeout).started())
    }

    pub fn start_within(&mut self, request: &[u8], timeout: Option<Duration>) -> Result<Call> {
        self.start_by("start", request, &mut timeout.into())
    }

    pub fn wait_within(&mut self, call: Call, timeout: Option<Duration>) -> Result<Message> {
        self.wait_by("wait", call, timeout.into())
    }

    /// Undoes the last wait for a call, for a caller that was interrupted before it could use the
    /// answer. The next wait gives that answer again, unless it was only a timeout.
    pub fn put_back(&mut self, call: Call, answer: Result<Message>) {
        let has_timed_out = answer.as_ref().is_err_and(Error::is_wait);
        if self.0.is_owned() && !has_timed_out {
            self.0.inner.end.put_back(call.0, answer);
        }
    }

    /// Call this after a call could not start. `alarm` then turns readable when another attempt is
    /// worth making. It returns whether there is a server.
    ///
    /// `waited` is how long the caller has been without a server. Once that reaches the address's
    /// `connect_timeout`, this fails with `NotFound`.
    pub fn set_alarm(&mut self, alarm: &mut Alarm, waited: Duration) -> Result<bool> {
        let is_late = Absence::after(waited, &self.address().options).is_too_long();
        self.with("call", 0, |calls| {
            let has_server = match calls.transport.absence() {
                Some(error) if is_late => return Err(error),
                absence => absence.is_none(),
            };
            let wakeup = calls.transport.arm_send();
            set(alarm, wakeup.map(|wakeup| wakeup.within(Some(START_RETRY))))?;
            Ok(has_server)
        })
    }
}
