//! The async ends that things come out of.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_core::Stream;

use super::ends::{Async, Listener, Receiver, Sender, Server, Subscriber};
use super::runtime::open;
use super::sleeper::Sleeper;
use crate::error::{ErrorKind, Result};
use crate::message::Message;
use crate::service::request::Request;
use crate::wait::set::WaitSource;

macro_rules! receives {
    ($end:ident, $item:ty) => {
        impl $end {
            #[doc = concat!("Like [`crate::", stringify!($end), "::open`].")]
            pub async fn open(address: impl AsRef<str>) -> Result<Self> {
                Self::new(open(address, crate::$end::open).await?)
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::recv`].")]
            pub async fn recv(&mut self) -> Result<$item> {
                poll_fn(|cx| self.sleeper.poll_take(cx, &mut *self.end, crate::$end::try_recv))
                    .await
            }
        }

        /// It ends where `recv` gives `Closed`, and yields every other error.
        impl Stream for $end {
            type Item = Result<$item>;

            fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
                let this = self.get_mut();
                this.sleeper.poll_take(cx, &mut *this.end, crate::$end::try_recv).map(unless_closed)
            }
        }
    };
}

receives!(Receiver, Message);
receives!(Subscriber, Message);
receives!(Server, Request);

fn unless_closed<T>(taken: Result<T>) -> Option<Result<T>> {
    Some(taken).filter(|taken| !matches!(taken, Err(error) if error.kind() == ErrorKind::Closed))
}

impl Listener {
    /// Like [`crate::Listener::accept`].
    pub async fn accept(&mut self) -> Result<(Sender, Receiver)> {
        poll_fn(|cx| self.poll_accept(cx)).await
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Sender, Receiver)>> {
        self.sleeper.poll_take(cx, &mut *self.end, |listener| {
            if !listener.is_ready(true) {
                return Ok(None);
            }
            // These come before the accept, so that a lack of descriptors leaves the connection waiting.
            let sending = Sleeper::new()?;
            let receiving = Sleeper::new()?;
            let accepted = listener.try_accept()?;
            Ok(accepted.map(|(tx, rx)| (Async::with(sending, tx), Async::with(receiving, rx))))
        })
    }
}

impl Stream for Listener {
    type Item = Result<(Sender, Receiver)>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().poll_accept(cx).map(unless_closed)
    }
}
