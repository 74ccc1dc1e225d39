//! The calls that a sender and a publisher share.

use std::time::Duration;

use super::alarm::Alarm;
use super::sealed::Sealed;
use crate::channel::sender::Sender;
use crate::error::Result;
use crate::message::loan::Loan;
use crate::topic::publisher::Publisher;
use crate::wait::deadline::Deadline;

/// A [`Sender`] or a [`Publisher`]. If there is no room in time, a call fails with `TimedOut`, or
/// with `Full` if its timeout is zero.
pub trait Sink: Sealed {
    /// Sends a message.
    fn put(&mut self, tag: u8, message: &[u8], timeout: Option<Duration>) -> Result<()>;

    /// Sends messages in order. If one is too large or malformed, none is sent.
    ///
    /// With a timeout they go one by one, and `sent` says exactly how many went. Without one they go
    /// with as few system calls as the scheme allows. After a failure `sent` is then 0, although
    /// some may have gone.
    fn put_batch(
        &mut self,
        messages: &[&[u8]],
        timeout: Option<Duration>,
        sent: &mut usize,
    ) -> Result<()>;

    /// Sends a loan. After a failure the loan is unchanged, and can be sent again. After a success
    /// its memory may have gone to the receiver, so it must only be dropped.
    fn put_loan(&mut self, loan: &mut Loan, timeout: Option<Duration>) -> Result<()>;

    /// [`Sender::flush`] or [`Publisher::flush`], with a timeout.
    fn flush_within(&mut self, timeout: Option<Duration>) -> Result<()>;

    /// Call this after a call found no room. `alarm` then turns readable when it is worth repeating.
    fn set_alarm(&mut self, alarm: &mut Alarm) -> Result<()>;
}

macro_rules! sink_methods {
    () => {
        #[inline(always)]
        fn put(&mut self, tag: u8, message: &[u8], timeout: Option<Duration>) -> Result<()> {
            self.submit("send", tag, message, timeout.into())
        }

        fn put_batch(
            &mut self,
            messages: &[&[u8]],
            timeout: Option<Duration>,
            sent: &mut usize,
        ) -> Result<()> {
            *sent = 0;
            if timeout.is_none() {
                self.send_batch(messages)?;
                *sent = messages.len();
                return Ok(());
            }
            self.0.check_batch(messages)?;
            let deadline = Deadline::from(timeout).started();
            for message in messages {
                self.submit("send_batch", 0, message, deadline)?;
                *sent += 1;
            }
            Ok(())
        }

        fn put_loan(&mut self, loan: &mut Loan, timeout: Option<Duration>) -> Result<()> {
            self.0.send_loan(loan, timeout.into())
        }

        fn flush_within(&mut self, timeout: Option<Duration>) -> Result<()> {
            self.0.flush(timeout.into())
        }

        fn set_alarm(&mut self, alarm: &mut Alarm) -> Result<()> {
            self.0.call("send", 0, |transport| alarm.set(transport.arm()))
        }
    };
}

impl Sink for Sender {
    sink_methods!();
}

impl Sink for Publisher {
    sink_methods!();
}
