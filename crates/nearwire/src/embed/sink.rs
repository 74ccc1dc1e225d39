//! The ends that messages go into.

use std::time::Duration;

use super::Alarm;
use super::private::Sealed;
use crate::channel::sender::Sender;
use crate::error::Result;
use crate::message::loan::Loan;
use crate::topic::publisher::Publisher;

/// A [`Sender`] or a [`Publisher`]. With no time to wait, a lack of room is `Full`.
pub trait Sink: Sealed {
    /// Sends a message.
    fn put(&mut self, tag: u8, message: &[u8], timeout: Option<Duration>) -> Result<()>;

    /// Sends a loan. After a failure it is as it was, and otherwise it is only to be dropped.
    fn put_loan(&mut self, loan: &mut Loan, timeout: Option<Duration>) -> Result<()>;

    /// As for [`Sender::flush`] and [`Publisher::flush`].
    fn flush_within(&mut self, timeout: Option<Duration>) -> Result<()>;

    /// Sets `alarm` after any call that would have had to wait.
    fn set_alarm(&mut self, alarm: &mut Alarm) -> Result<()>;
}

macro_rules! sends {
    () => {
        #[inline(always)]
        fn put(&mut self, tag: u8, message: &[u8], timeout: Option<Duration>) -> Result<()> {
            self.submit("send", tag, message, timeout.into())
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
    sends!();
}

impl Sink for Publisher {
    sends!();
}
