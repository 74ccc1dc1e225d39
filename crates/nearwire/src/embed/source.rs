//! The ends that things come out of.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::private::Sealed;
use crate::waiting::Fetch;
use crate::{Listener, Message, Receiver, Request, Result, Sender, Server, Subscriber};

/// A [`Receiver`], a [`Subscriber`], a [`Server`] or a [`Listener`].
pub trait Source: Sealed {
    /// What it gives.
    type Item: Send;

    /// Receives or accepts. If nothing comes in time, also with no time at all, that is `TimedOut`.
    fn take(&mut self, timeout: Option<Duration>) -> Result<Self::Item>;

    /// Takes what shared memory already has, and makes no system call to find that there is
    /// nothing. It leaves errors, and all on other schemes, to [`take`](Self::take).
    fn take_ready(&mut self) -> Option<Self::Item>;

    /// Makes what the last take gave the outcome of the next one.
    fn put_back(&mut self, taken: Result<Self::Item>);

    /// As for [`Receiver::descriptor`].
    fn descriptor(&mut self) -> Result<BorrowedFd<'_>>;
}

macro_rules! source {
    ($end:ty, $item:ty, $take:ident, $name:literal) => {
        impl Source for $end {
            type Item = $item;

            #[inline(always)]
            fn take(&mut self, timeout: Option<Duration>) -> Result<$item> {
                self.$take($name, timeout.into())
            }

            #[inline(always)]
            fn take_ready(&mut self) -> Option<$item> {
                if !self.is_here() || !Fetch::glance(&mut self.watched.end) {
                    return None;
                }
                self.take(Some(Duration::ZERO)).map_err(|error| self.put_back(Err(error))).ok()
            }

            fn put_back(&mut self, taken: Result<$item>) {
                if !taken.as_ref().is_err_and(crate::Error::is_wait) {
                    self.watched.ahead = Some(Box::new(taken));
                }
            }

            fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
                <$end>::descriptor(self)
            }
        }
    };
}

source!(Receiver, Message, receive, "recv");
source!(Subscriber, Message, receive, "recv");
source!(Server, Request, receive, "recv");
source!(Listener, (Sender, Receiver), admit, "accept");
