//! The ends that things come out of.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::private::Sealed;
use crate::channel::connection::Listener;
use crate::channel::receiver::Receiver;
use crate::channel::sender::Sender;
use crate::error::Result;
use crate::message::Message;
use crate::service::request::Request;
use crate::service::server::Server;
use crate::topic::subscriber::Subscriber;
use crate::wait::watched::Pollable;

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
    ($end:ty, $item:ty, $handle:tt, $take:expr, $name:literal) => {
        impl Source for $end {
            type Item = $item;

            #[inline(always)]
            fn take(&mut self, timeout: Option<Duration>) -> Result<$item> {
                $take(self, $name, timeout.into())
            }

            #[inline(always)]
            fn take_ready(&mut self) -> Option<$item> {
                if !self.$handle.owner.is_here() || !self.$handle.inner.end.may_be_ready() {
                    return None;
                }
                self.take(Some(Duration::ZERO)).map_err(|error| self.put_back(Err(error))).ok()
            }

            fn put_back(&mut self, taken: Result<$item>) {
                if !taken.as_ref().is_err_and(crate::Error::is_wait) {
                    self.$handle.inner.ahead = Some(Box::new(taken));
                }
            }

            fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
                <$end>::descriptor(self)
            }
        }
    };
}

source!(Receiver, Message, handle, Receiver::receive, "recv");
source!(Subscriber, Message, 0, Subscriber::receive, "recv");
source!(Server, Request, 0, |end: &mut Server, name, by| end.0.take(name, by), "recv");
source!(
    Listener,
    (Sender, Receiver),
    0,
    |end: &mut Listener, name, by| end.0.take(name, by),
    "accept"
);
