//! The receiving end of a channel, on any scheme.

use std::fmt;
use std::ops::ControlFlow;
use std::time::Duration;

use nearwire_sys::close_on_fork::Pass;

use super::token::{self, Token};
use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::end::handle::waitable;
use crate::end::methods::receiving_methods;
use crate::end::receiving::{Receiving, ReceivingHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::message::limit::Limit;
use crate::transport::open::{self, AnyReceiver};
use crate::wait::deadline::Deadline;
use crate::wait::watched::{Pollable, Watched};

/// The receiving end of a channel.
///
/// After a sender's last message comes [`ErrorKind::PeerLost`] if it died. [`ErrorKind::Closed`]
/// comes when no sender is left and at least one closed cleanly. A named receiver reports each of
/// these once, and can then go on to wait for new senders. Any other stays `Closed`.
pub struct Receiver {
    pub(crate) handle: ReceivingHandle<AnyReceiver>,
    owns_name: bool,
    /// The job behind the last decoded or copied value, which stays in its queue until the next receive.
    pub(super) decoded_job: Option<Message>,
}

waitable!(Receiver, handle, decoded_job);
receiving_methods!(Receiver, handle, Message, "message");

impl Receiver {
    /// Becomes the owner of a name, which any number of [`Sender`](crate::Sender)s may open. They
    /// are served in turn.
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let mut address = Pattern::Channel.parse(address.as_ref(), "open")?;
        let transport =
            open::receiver(&mut address).map_err(|error| error.at(&address.redacted, "open"))?;
        let mut receiver = Self::new(transport, address);
        receiver.owns_name = true;
        Ok(receiver)
    }

    pub(super) fn new(transport: AnyReceiver, address: Address) -> Self {
        let handle = Receiving::handle(transport, "sender", address);
        Self { handle, owns_name: false, decoded_job: None }
    }

    /// How many senders were connected during the last call. Always 0 without connections.
    pub fn senders(&self) -> usize {
        self.handle.inner.end.transport.senders()
    }

    /// Whether [`try_recv`](Self::try_recv) is worth calling, for a loop that polls. It makes no
    /// system call, and only on `shm` can it say no.
    #[inline]
    pub fn may_be_ready(&mut self) -> bool {
        let is_direct = self.handle.is_direct();
        match &mut self.handle.inner.end.transport {
            AnyReceiver::Shm(receiver) if is_direct => receiver.may_be_ready(),
            _ => true,
        }
    }

    /// Waits for the next message and lends its bytes to `read`, on `shm` without a copy. Its tag is
    /// not shown, and descriptors that came with it are closed.
    #[inline]
    pub fn recv_with<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.decoded_job = None;
        self.handle.call("recv_with", |watched| {
            let mut read = read;
            while watched.is_plain()
                && let AnyReceiver::Shm(receiver) = &mut watched.end.transport
            {
                let event = match receiver.lend_next(read)? {
                    ControlFlow::Break(value) => return Ok(value),
                    ControlFlow::Continue((event, unused)) => {
                        read = unused;
                        event
                    }
                };
                if let Some(message) = watched.end.outcome(event)? {
                    return Ok(read(&message));
                }
            }
            watched.take(&mut Deadline::Never).map(|message| read(&message))
        })
    }

    /// Waits for the next message, copies it to the start of `buffer`, and gives its length. Its tag is
    /// not shown, and descriptors that came with it are closed. A job from `file` is done at the next
    /// receive or close.
    ///
    /// On `shm` this is the quickest way to a copy of a large message, because it starts while the
    /// sender is still writing. So it may also overwrite the rest of `buffer`, even if it fails.
    ///
    /// A message that does not fit gives [`ErrorKind::TooLarge`], and stays for the next receive.
    ///
    /// ```
    /// let (mut tx, mut rx) = nearwire::channel("shm")?;
    /// tx.send(b"hello")?;
    /// let mut buffer = [0; 64];
    /// let len = rx.recv_into(&mut buffer)?;
    /// assert_eq!(&buffer[..len], b"hello");
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    #[inline]
    pub fn recv_into(&mut self, buffer: &mut [u8]) -> Result<usize> {
        self.recv_into_within(buffer, None)
    }

    /// Like [`recv_into`](Self::recv_into), but fails with [`ErrorKind::TimedOut`] after `timeout`.
    #[inline]
    pub fn recv_into_within(
        &mut self,
        buffer: &mut [u8],
        timeout: Option<Duration>,
    ) -> Result<usize> {
        let message = self.take_into(buffer, timeout)?;
        let len = message.len();
        if message.awaits_ack() {
            self.decoded_job = Some(message);
        }
        Ok(len)
    }

    /// Like [`recv_into_within`](Self::recv_into_within), but gives the message that it has copied. A
    /// binding may have to put that back, and has its own rules for jobs.
    #[doc(hidden)]
    #[inline]
    pub fn take_into(&mut self, buffer: &mut [u8], timeout: Option<Duration>) -> Result<Message> {
        let mut deadline = Deadline::from(timeout);
        let (message, copied) = match self.take_overlapped(buffer, &mut deadline)? {
            Some(taken) => taken,
            None => (self.receive("recv_into", deadline)?, 0),
        };
        let Some(to) = buffer.get_mut(..message.len()) else {
            return Err(self.keep_for_longer_buffer(message, buffer.len()));
        };
        let copied = copied.min(to.len());
        to[copied..].copy_from_slice(&message[copied..]);
        Ok(message)
    }

    /// A message from `shm`, if one comes soon, and how much of it is in `buffer` already.
    #[inline]
    fn take_overlapped(
        &mut self,
        buffer: &mut [u8],
        deadline: &mut Deadline,
    ) -> Result<Option<(Message, usize)>> {
        self.handle.call("recv_into", |watched| {
            if watched.is_plain()
                && let AnyReceiver::Shm(receiver) = &mut watched.end.transport
                && let Some((event, copied)) = receiver.next_into(buffer, deadline)
            {
                return Ok(watched.end.outcome(event?)?.map(|message| (message, copied)));
            }
            Ok(None)
        })
    }

    #[cold]
    fn keep_for_longer_buffer(&mut self, message: Message, bytes: usize) -> Error {
        let limit = Limit { bytes, remedy: "it is kept; receive it with a longer buffer" };
        let error = limit.error(message.len() as u64).at(&self.address().redacted, "recv_into");
        self.handle.inner.put_back(Ok(message));
        error
    }

    /// Leaves, as dropping it does. It fails if that loses messages whose sender cannot be told,
    /// because it has closed or takes them for delivered. It also gives a `Corrupt` that only a
    /// wait set has seen.
    pub fn close(mut self) -> Result<()> {
        self.close_in_place()
    }

    fn close_in_place(&mut self) -> Result<()> {
        self.handle.close(|watched| {
            // The job is acknowledged before the close lets the next receiver in, which would get
            // it again. In a panic it is dropped instead, and so stays in the queue.
            let job = self.decoded_job.take().filter(|_| !std::thread::panicking());
            let acked = job.map_or(Ok(()), |job| job.ack());
            let returned = return_unseen(watched);
            let closed = watched.end.transport.close();
            acked.and(returned).and(closed)
        })
    }

    /// Turns this end into a token that can cross a `fork`. It must not own a name, and none of
    /// its large messages may still be in use.
    pub fn into_token(mut self) -> Result<Token<Self>> {
        self.decoded_job = None;
        let claim = token::depart(&mut self.handle, |watched| {
            if self.owns_name {
                let error =
                    Error::new(ErrorKind::Unsupported, "the owner of a name cannot become a token");
                return Err(error.remedy("open the name after forking"));
            }
            watched.end.transport.depart()
        })?;
        let pass = self.handle.inner.end.transport.fd().and_then(Pass::new);
        Ok(Token { pass, end: self, claim })
    }

    /// Every plain receive. A short message on `shm` is taken from the ring right here.
    #[inline(always)]
    pub(crate) fn receive(&mut self, call: &'static str, deadline: Deadline) -> Result<Message> {
        if self.handle.is_direct()
            && let AnyReceiver::Shm(receiver) = &mut self.handle.inner.end.transport
            && let Some(message) = receiver.recv_short(!matches!(deadline, Deadline::Now))
        {
            return Ok(message);
        }
        self.receive_slowly(call, deadline)
    }

    #[inline(never)]
    fn receive_slowly(&mut self, call: &'static str, mut deadline: Deadline) -> Result<Message> {
        if self.handle.is_direct()
            && let AnyReceiver::Shm(receiver) = &mut self.handle.inner.end.transport
            && let Some(message) = receiver.recv_plain()
        {
            return Ok(message);
        }
        self.decoded_job = None;
        self.handle.call(call, |watched| watched.take(&mut deadline))
    }
}

/// Before a close, puts a message that only a wait set has seen back into its queue. It fails if
/// that message is lost, or if the wait set saw damage, which no later receiver would report.
fn return_unseen(watched: &mut Watched<Receiving<AnyReceiver>>) -> Result<()> {
    match watched.ahead.take() {
        Some(Ok(message)) => {
            let is_kept = message.put_back() || watched.end.transport.put_back();
            if is_kept { Ok(()) } else { Err(Error::untaken()) }
        }
        Some(Err(error)) if error.kind() == ErrorKind::Corrupt => Err(error),
        _ => Ok(()),
    }
}

impl Token<Receiver> {
    /// Makes the end this process's own. Only one process can.
    pub fn open(self) -> Result<Receiver> {
        let Self { pass, end: mut receiver, claim } = self;
        drop(pass);
        token::arrive(&mut receiver.handle, &claim, |watched| watched.end.transport.arrive())?;
        Ok(receiver)
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receiver").field(self.address()).finish()
    }
}
