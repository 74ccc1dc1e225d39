//! The async ends that messages go into.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_sink::Sink;

use super::closer::Leaving;
use super::{Publisher, Sender, opening};
use crate::error::{Error, ErrorKind, Result};
use crate::message::loan::Loan;
use crate::wait::deadline::Deadline;

impl Sender {
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        attempt: impl FnOnce(&mut crate::Sender) -> Result<T>,
    ) -> Poll<Result<T>> {
        self.sleeper.poll(cx, &mut *self.end, attempt, |tx, sleep| sleep(tx.0.handle.inner.arm()))
    }

    /// Finishes a message that a byte stream or `?chunk` has taken only in part.
    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        // No yield unless it has to wait, or a message that is sent could seem cancelled.
        match self.end.0.flush(Deadline::Now) {
            Err(error) if error.is_wait() => self.poll(cx, |tx| tx.0.flush(Deadline::Now)),
            flushed => Poll::Ready(flushed),
        }
    }

    /// Like [`crate::Sender::drain`].
    pub async fn drain(&mut self) -> Result<()> {
        self.settle().await?;
        poll_fn(|cx| self.poll(cx, |tx| tx.drain_timeout(Duration::ZERO))).await
    }
}

impl Publisher {
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        attempt: impl FnOnce(&mut crate::Publisher) -> Result<T>,
    ) -> Poll<Result<T>> {
        self.sleeper.poll(cx, &mut *self.end, attempt, |publisher, sleep| {
            sleep(publisher.0.handle.inner.arm())
        })
    }

    fn poll_rest(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Like [`crate::Publisher::flush`].
    pub async fn confirm(&mut self) -> Result<()> {
        self.settle().await?;
        poll_fn(|cx| self.poll(cx, |end| end.0.flush(Deadline::Now))).await
    }

    /// Like [`crate::Publisher::wait_for_subscribers`].
    pub async fn wait_for_subscribers(&mut self, count: usize) -> Result<()> {
        poll_fn(|cx| self.poll(cx, |end| end.wait_for_subscribers_timeout(count, Duration::ZERO)))
            .await
    }
}

macro_rules! sends {
    ($end:ident) => {
        impl $end {
            #[doc = concat!("Like [`crate::", stringify!($end), "::open`].")]
            pub async fn open(address: impl AsRef<str>) -> Result<Self> {
                Self::new(opening(address, crate::$end::open).await?)
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::send`].")]
            pub async fn send(&mut self, message: &[u8]) -> Result<()> {
                self.send_tagged(0, message).await
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::send_tagged`].")]
            pub async fn send_tagged(&mut self, tag: u8, message: &[u8]) -> Result<()> {
                self.submit(|end| end.submit("send", tag, message, Deadline::Now)).await
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::loan`].")]
            pub fn loan(&mut self, len: usize) -> Result<Loan> {
                self.end.loan(len)
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::send_loan`].")]
            pub async fn send_loan(&mut self, mut loan: Loan) -> Result<()> {
                self.submit(|end| end.0.send_loan(&mut loan, Deadline::Now)).await
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::close`].")]
            pub async fn close(self) -> Result<()> {
                self.end.leave(Leaving::Close).await
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::abort`].")]
            pub async fn abort(self) {
                let _ = self.end.leave(Leaving::Abort).await;
            }

            async fn submit(
                &mut self,
                mut attempt: impl FnMut(&mut crate::$end) -> Result<()>,
            ) -> Result<()> {
                self.settle().await?;
                poll_fn(|cx| self.poll(cx, &mut attempt)).await?;
                self.settle().await
            }

            async fn settle(&mut self) -> Result<()> {
                poll_fn(|cx| self.poll_settle(cx)).await
            }

            /// Sends all that was taken.
            fn poll_settle(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
                if let Some(unsent) = self.end.unsent.take() {
                    let sent = self.poll(cx, |end| end.try_send(&unsent));
                    self.end.unsent = sent.is_pending().then_some(unsent);
                    ready!(sent)?;
                }
                self.poll_rest(cx)
            }
        }

        /// The `Sink`'s close only flushes. Peers see the end after `close` or a drop.
        impl<Bytes: AsRef<[u8]>> Sink<Bytes> for $end {
            type Error = Error;

            fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
                let budget = ready!(::tokio::task::coop::poll_proceed(cx));
                self.get_mut()
                    .poll_settle(cx)
                    .map(|settled| settled.inspect(|()| budget.made_progress()))
            }

            fn start_send(self: Pin<&mut Self>, message: Bytes) -> Result<()> {
                let this = self.get_mut();
                if this.end.unsent.is_some() {
                    return Err(Error::of(ErrorKind::Full));
                }
                match this.end.try_send(message.as_ref()) {
                    Err(error) if error.is_wait() => {
                        this.end.unsent = Some(message.as_ref().to_vec())
                    }
                    sent => sent?,
                }
                Ok(())
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
                self.get_mut().poll_settle(cx)
            }

            fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
                self.get_mut().poll_settle(cx)
            }
        }
    };
}

sends!(Sender);
sends!(Publisher);
