//! The async ends that messages go into.

use std::future::poll_fn;
use std::os::fd::BorrowedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_sink::Sink;

use super::closer::Leaving;
use super::ends::{Publisher, Sender};
use super::runtime::open;
use crate::error::{Error, ErrorKind, Result};
use crate::message::loan::Loan;
use crate::message::parts::copy_to_loan;
use crate::wait::deadline::Deadline;

impl Sender {
    /// Like [`crate::Sender::send_with_fds`].
    pub async fn send_with_fds(&mut self, message: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.submit(|tx| tx.send_with_fds_within(0, message, fds, Some(Duration::ZERO))).await
    }

    /// Finishes a message that a byte stream or `?chunk` has taken only in part.
    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        // `poll` may yield to other tasks without trying. A send that is complete could then be
        // cancelled, and its caller would take the message for unsent. So try first.
        match self.end.0.flush(Deadline::Now) {
            Err(error) if error.is_wait() => self.poll(cx, |tx| tx.0.flush(Deadline::Now)),
            flushed => Poll::Ready(flushed),
        }
    }

    /// Like [`crate::Sender::drain`].
    pub async fn drain(&mut self) -> Result<()> {
        self.finish_sending().await?;
        poll_fn(|cx| self.poll(cx, |tx| tx.drain_timeout(Duration::ZERO))).await
    }
}

impl Publisher {
    /// A publisher takes each message whole.
    fn poll_rest(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Like [`crate::Publisher::flush`].
    pub async fn confirm(&mut self) -> Result<()> {
        self.finish_sending().await?;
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
                Self::new(open(address, crate::$end::open).await?)
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::send`].")]
            pub async fn send(&mut self, message: &[u8]) -> Result<()> {
                self.send_tagged(0, message).await
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::send_tagged`].")]
            pub async fn send_tagged(&mut self, tag: u8, message: &[u8]) -> Result<()> {
                self.submit(|end| end.submit("send", tag, message, Deadline::Now)).await
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::send_batch`], but they go one by one.")]
            pub async fn send_batch(&mut self, messages: &[impl AsRef<[u8]>]) -> Result<()> {
                self.end.0.check_batch(messages)?;
                for message in messages.iter().map(AsRef::as_ref) {
                    self.submit(|end| end.submit("send_batch", 0, message, Deadline::Now)).await?;
                }
                Ok(())
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::loan`].")]
            pub fn loan(&mut self, len: usize) -> Result<Loan> {
                self.end.loan(len)
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::send_loan`].")]
            pub async fn send_loan(&mut self, mut loan: Loan) -> Result<()> {
                self.submit(|end| end.send_loan_within(&mut loan, Some(Duration::ZERO))).await
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::send_parts`].")]
            pub async fn send_parts(&mut self, parts: &[impl AsRef<[u8]>]) -> Result<()> {
                let loan = copy_to_loan(parts, |len| self.loan(len))?;
                self.send_loan(loan).await
            }

            #[doc = concat!("Like [`crate::", stringify!($end), "::abort`].")]
            pub async fn abort(self) {
                let _ = self.end.leave(Leaving::Abort).await;
            }

            fn poll<T>(
                &mut self,
                cx: &mut Context<'_>,
                attempt: impl FnOnce(&mut crate::$end) -> Result<T>,
            ) -> Poll<Result<T>> {
                self.sleeper.poll(cx, &mut *self.end, attempt, |end| end.0.handle.inner.arm())
            }

            /// Sends one message whole, after all that was taken before it.
            async fn submit(
                &mut self,
                mut attempt: impl FnMut(&mut crate::$end) -> Result<()>,
            ) -> Result<()> {
                self.finish_sending().await?;
                poll_fn(|cx| self.poll(cx, &mut attempt)).await?;
                self.finish_sending().await
            }

            async fn finish_sending(&mut self) -> Result<()> {
                poll_fn(|cx| self.poll_finish_sending(cx)).await
            }

            /// Sends what the `Sink` has taken, and the rest of a message that went only in part.
            fn poll_finish_sending(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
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
                ready!(self.get_mut().poll_finish_sending(cx))?;
                budget.made_progress();
                Poll::Ready(Ok(()))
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
                self.get_mut().poll_finish_sending(cx)
            }

            fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
                self.get_mut().poll_finish_sending(cx)
            }
        }
    };
}

sends!(Sender);
sends!(Publisher);
