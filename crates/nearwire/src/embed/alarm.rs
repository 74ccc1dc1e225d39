//! Lets an event loop wait for room to send.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::error::Result;
use crate::wait::descriptor;
use crate::wait::wakeup::Wakeup;

/// A descriptor that turns readable when a send that found no room is worth repeating.
pub struct Alarm(descriptor::Alarm);

impl Alarm {
    /// Makes an alarm that is not set. It uses two descriptors.
    pub fn new() -> Result<Self> {
        descriptor::Alarm::new().map(Self)
    }

    /// `None` says that the send is worth repeating at once, so the alarm goes off now.
    pub(super) fn set(&mut self, wakeup: Option<Wakeup<'_>>) -> Result<()> {
        self.0.set(wakeup.unwrap_or(Wakeup::timed(Duration::ZERO)))
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl fmt::Debug for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Alarm").field(&self.as_fd()).finish()
    }
}
