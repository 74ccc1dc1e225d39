//! The ends that messages go into.

use std::time::Duration;

use super::Alarm;
use super::private::Sealed;
use crate::{Loan, Publisher, Result, Sender};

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
            self.submit_loan(loan, timeout.into())
        }

        fn flush_within(&mut self, timeout: Option<Duration>) -> Result<()> {
            self.flush_by(timeout.into())
        }
    };
}

impl Sink for Sender {
    sends!();

    fn set_alarm(&mut self, alarm: &mut Alarm) -> Result<()> {
        self.call("send", 0, |flavour| alarm.set(flavour.arm()))
    }
}

impl Sink for Publisher {
    sends!();

    fn set_alarm(&mut self, alarm: &mut Alarm) -> Result<()> {
        self.arm(|nap| alarm.set(nap))
    }
}
