//! The calls that the ends which receive or accept share.

use std::time::Duration;

use crate::channel::connection::Listener;
use crate::channel::receiver::Receiver;
use crate::channel::sender::Sender;
use crate::error::{Error, Result};
use crate::message::Message;
use crate::service::request::Request;
use crate::service::server::Server;
use crate::topic::subscriber::Subscriber;
use crate::wait::watched::Pollable;

/// A [`Receiver`], a [`Subscriber`], a [`Server`] or a [`Listener`].
pub trait Source: Send + 'static {
    /// A message, a request, or the two ends of a connection.
    type Item: Send;

    /// Receives or accepts. If nothing comes in time it fails with `TimedOut`, even if the timeout
    /// is zero.
    fn take(&mut self, timeout: Option<Duration>) -> Result<Self::Item>;

    /// Takes an item that is already in shared memory. It makes no system call to find that there
    /// is none, so a binding can try it before it releases an interpreter's lock. Errors, and every
    /// item on other schemes, are left for the next [`take`](Self::take).
    fn take_ready(&mut self) -> Option<Self::Item>;

    /// Undoes the last take, for a caller that was interrupted before it could use the result. The
    /// next take gives that result again, unless it was only a timeout. If the take failed and kept
    /// its item, as for a buffer that is too short, the next take gives that item.
    fn put_back(&mut self, taken: Result<Self::Item>);
}

/// `$handle` is the field of `$end` that holds its handle, and `$name` is what errors call a take.
macro_rules! source {
    ($end:ty, $item:ty, $handle:tt, $name:literal) => {
        impl Source for $end {
            type Item = $item;

            #[inline(always)]
            fn take(&mut self, timeout: Option<Duration>) -> Result<$item> {
                self.receive($name, timeout.into())
            }

            #[inline(always)]
            fn take_ready(&mut self) -> Option<$item> {
                if !self.$handle.is_owned() || !self.$handle.inner.end.may_be_ready() {
                    return None;
                }
                match self.take(Some(Duration::ZERO)) {
                    Ok(item) => Some(item),
                    Err(error) => {
                        self.put_back(Err(error));
                        None
                    }
                }
            }

            fn put_back(&mut self, taken: Result<$item>) {
                let has_kept_item = self.$handle.inner.ahead.is_some();
                if !has_kept_item && !taken.as_ref().is_err_and(Error::is_wait) {
                    self.$handle.inner.put_back(taken);
                }
            }
        }
    };
}

source!(Receiver, Message, handle, "recv");
source!(Subscriber, Message, 0, "recv");
source!(Server, Request, 0, "recv");
source!(Listener, (Sender, Receiver), 0, "accept");
