//! The public methods that several ends have in common. A macro's user imports the types that it names.

/// The methods of a sender and a publisher. `$end` wraps a [`Sending`](super::sending::Sending), and
/// has a method `submit` with its fast path.
macro_rules! sending_methods {
    ($end:ty) => {
        impl $end {
            /// The address that this end was opened with.
            pub fn address(&self) -> &Address {
                &self.0.handle.address
            }

            /// Queues a message, and waits while there is no room for it.
            #[inline(always)]
            pub fn send(&mut self, message: &[u8]) -> Result<()> {
                self.send_tagged(0, message)
            }

            /// Like [`send`](Self::send), with a tag for [`Message::tag`](crate::Message::tag).
            #[inline(always)]
            pub fn send_tagged(&mut self, tag: u8, message: &[u8]) -> Result<()> {
                self.submit("send", tag, message, Deadline::Never)
            }

            /// Queues a message if there is room, and otherwise fails with [`Full`](crate::ErrorKind::Full).
            #[inline]
            pub fn try_send(&mut self, message: &[u8]) -> Result<()> {
                self.try_send_tagged(0, message)
            }

            /// Like [`try_send`](Self::try_send), with a tag.
            #[inline]
            pub fn try_send_tagged(&mut self, tag: u8, message: &[u8]) -> Result<()> {
                self.submit("try_send", tag, message, Deadline::Now)
            }

            /// Queues a message, or fails with [`TimedOut`](crate::ErrorKind::TimedOut) if no room
            /// comes in time.
            #[inline]
            pub fn send_timeout(&mut self, message: &[u8], timeout: Duration) -> Result<()> {
                self.submit("send_timeout", 0, message, Deadline::In(timeout))
            }

            /// Queues a message with a tag. As in every call whose name ends in `_within`, a timeout
            /// of `None` waits without a limit, zero fails with [`Full`](crate::ErrorKind::Full) in
            /// place of waiting, and any other ends in [`TimedOut`](crate::ErrorKind::TimedOut).
            #[inline(always)]
            pub fn send_within(
                &mut self,
                tag: u8,
                message: &[u8],
                timeout: Option<Duration>,
            ) -> Result<()> {
                self.submit("send", tag, message, timeout.into())
            }

            /// Queues several messages with as few system calls as the scheme allows, and waits for
            /// room. If one is too large, none is sent. After other errors, some may have been.
            pub fn send_batch(&mut self, messages: &[impl AsRef<[u8]>]) -> Result<()> {
                self.send_batch_within(messages, &mut 0, None)
            }

            /// Queues the messages from index `sent` on, and counts them in `sent`. So start with 0,
            /// and after a timeout call it again with the same arguments.
            ///
            /// With a timeout or a stamp they go one by one, which keeps `sent` exact. Otherwise this is
            /// [`send_batch`](Self::send_batch), and a failure leaves `sent` as it was.
            pub fn send_batch_within(
                &mut self,
                messages: &[impl AsRef<[u8]>],
                sent: &mut usize,
                timeout: Option<Duration>,
            ) -> Result<()> {
                // Checking again at every attempt would make a long batch take quadratic time.
                if *sent == 0 || timeout.is_none() {
                    self.0.check_batch(messages)?;
                }
                let mut unsent = messages.iter().skip(*sent).map(AsRef::as_ref);
                if timeout.is_none() && !self.0.stamps_any(unsent.clone()) {
                    self.0.call("send_batch", 0, |transport| transport.send_batch(&mut unsent))?;
                    *sent = messages.len();
                    return Ok(());
                }
                let deadline = Deadline::from(timeout).started();
                for message in unsent {
                    self.submit("send_batch", 0, message, deadline)?;
                    *sent += 1;
                }
                Ok(())
            }

            /// Lends `len` bytes to be filled and passed to [`send_loan`](Self::send_loan). It never waits.
            pub fn loan(&mut self, len: usize) -> Result<Loan> {
                self.0.loan(len)
            }

            /// Queues one message of several [parts](crate::parts), and waits while there is no room
            /// for it. On `shm` each byte is copied once, straight into shared memory.
            pub fn send_parts(&mut self, parts: &[impl AsRef<[u8]>]) -> Result<()> {
                self.send_parts_within(0, parts, None)
            }

            /// Like [`send_parts`](Self::send_parts), with a tag and a timeout.
            pub fn send_parts_within(
                &mut self,
                tag: u8,
                parts: &[impl AsRef<[u8]>],
                timeout: Option<Duration>,
            ) -> Result<()> {
                let mut loan = $crate::message::parts::copy_to_loan(parts, |len| self.loan(len))?;
                loan.set_tag(tag);
                self.send_loan_within(&mut loan, timeout)
            }

            /// Queues a loan, and waits while there is no room for it. Another end's loan is copied.
            pub fn send_loan(&mut self, mut loan: Loan) -> Result<()> {
                self.send_loan_within(&mut loan, None)
            }

            /// Like [`send_loan`](Self::send_loan), with a timeout. After a failure the loan is
            /// unchanged, and can be sent again. After a success it is empty.
            pub fn send_loan_within(
                &mut self,
                loan: &mut Loan,
                timeout: Option<Duration>,
            ) -> Result<()> {
                self.0.send_loan(loan, timeout.into())
            }

            /// On a byte stream or with `?chunk`, finishes the message that a `try_` or timed send
            /// queued only in part. The next send would do so too.
            ///
            /// On `nats`, waits until a server has all that was sent, and fails with
            /// [`PeerLost`](crate::ErrorKind::PeerLost) if a connection was lost with messages
            /// unconfirmed. On other schemes there is never anything to do.
            pub fn flush(&mut self) -> Result<()> {
                self.0.flush(Deadline::Never)
            }

            /// Like [`flush`](Self::flush), but fails with [`TimedOut`](crate::ErrorKind::TimedOut)
            /// after `timeout`.
            pub fn flush_timeout(&mut self, timeout: Duration) -> Result<()> {
                self.0.flush(Deadline::In(timeout))
            }

            /// Leaves as an end that failed. The other side gets all that was sent, and then
            /// [`PeerLost`](crate::ErrorKind::PeerLost). On a scheme whose channels show no close,
            /// that needs `?chunk`.
            pub fn abort(mut self) {
                self.0.abort();
            }
        }
    };
}
pub(crate) use sending_methods;

/// The methods of an end that takes items, and its drop. `$end` keeps its
/// [`Handle`](super::handle::Handle) in the field `$handle`, and has `receive` and `close_in_place`.
macro_rules! receiving_methods {
    ($end:ty, $handle:tt, $item:ty, $noun:literal) => {
        receiving_methods!($end, $handle, $item, $noun, recv, try_recv, recv_timeout);
    };
    ($end:ty, $handle:tt, $item:ty, $noun:literal, $wait:ident, $try:ident, $timed:ident) => {
        impl $end {
            /// The address that this end was opened with. If it listens on port 0, this has the port
            /// that the kernel chose.
            pub fn address(&self) -> &Address {
                &self.$handle.address
            }

            #[doc = concat!("Waits for the next ", $noun, ".")]
            #[inline(always)]
            pub fn $wait(&mut self) -> Result<$item> {
                self.receive(stringify!($wait), Deadline::Never)
            }

            #[doc = concat!("Takes the next ", $noun, " if there is one.")]
            #[inline]
            pub fn $try(&mut self) -> Result<Option<$item>> {
                $crate::error::unless_timed_out(self.receive(stringify!($try), Deadline::Now))
            }

            #[doc = concat!("Waits for the next ", $noun, ",")]
            /// or fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
            #[inline]
            pub fn $timed(&mut self, timeout: std::time::Duration) -> Result<$item> {
                self.receive(stringify!($timed), Deadline::In(timeout))
            }

            /// A descriptor for another event loop. It is readable until the `try_` call gives
            /// `None`, and again when that may have changed.
            pub fn descriptor(&mut self) -> Result<std::os::fd::BorrowedFd<'_>> {
                self.$handle.descriptor()
            }
        }

        impl Drop for $end {
            fn drop(&mut self) {
                let _ = self.close_in_place();
            }
        }
    };
}
pub(crate) use receiving_methods;
