//! The sending side of a topic.

use std::time::Duration;

use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::end::sending::Sending;
use crate::error::Result;
use crate::message::loan::Loan;
use crate::transport::open::{self, AnyPublisher};
use crate::wait::deadline::Deadline;

/// Sends each message to every [`Subscriber`](crate::Subscriber) of a topic. What it sent still
/// arrives after it has gone. Dropping it closes cleanly, and during a panic aborts.
///
/// It waits only for subscribers with `?overflow=block`. With `?retain=N` it has a thread, which
/// hands its last N messages to each new subscriber.
///
/// ```
/// # let name = format!("shm://doc-topic-{}", std::process::id());
/// let mut camera = nearwire::Publisher::open(&name)?;
/// let mut viewer = nearwire::Subscriber::open(format!("{name}?depth=1"))?;
/// camera.send(b"old")?;
/// camera.send(b"new")?;
///
/// let frame = viewer.recv()?;
/// assert_eq!((&*frame, frame.missed()), (&b"new"[..], 1));
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Debug)]
pub struct Publisher(pub(crate) Sending<AnyPublisher>);

impl Publisher {
    /// Joins a topic, with or without subscribers. It waits for nobody.
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Pattern::Topic.parse(address.as_ref(), "open")?;
        let transport =
            open::publisher(&address).map_err(|error| error.at(&address.redacted, "open"))?;
        Ok(Self(Sending::new(transport, address)))
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        self.0.address()
    }

    /// How many subscribers there are now. On `nats` it asks them, which takes 200 ms.
    pub fn subscribers(&mut self) -> Result<usize> {
        self.0.call("subscribers", 0, |transport| transport.subscribers())
    }

    /// Waits until there are at least `count` subscribers.
    pub fn wait_for_subscribers(&mut self, count: usize) -> Result<()> {
        self.0.call("wait_for_subscribers", 0, |transport| {
            transport.wait_for_subscribers(count, Deadline::Never)
        })
    }

    /// Like [`wait_for_subscribers`](Self::wait_for_subscribers), but fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn wait_for_subscribers_timeout(&mut self, count: usize, timeout: Duration) -> Result<()> {
        self.0.call("wait_for_subscribers_timeout", 0, |transport| {
            transport.wait_for_subscribers(count, Deadline::In(timeout))
        })
    }

    /// Publishes a message, and waits while a blocking subscriber has no room for it.
    #[inline(always)]
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.send_tagged(0, message)
    }

    /// Like [`send`](Self::send), with a tag for [`Message::tag`](crate::Message::tag).
    #[inline(always)]
    pub fn send_tagged(&mut self, tag: u8, message: &[u8]) -> Result<()> {
        self.submit("send", tag, message, Deadline::Never)
    }

    /// Publishes a message to all subscribers, or to none and fails with
    /// [`Full`](crate::ErrorKind::Full).
    #[inline]
    pub fn try_send(&mut self, message: &[u8]) -> Result<()> {
        self.try_send_tagged(0, message)
    }

    /// Like [`try_send`](Self::try_send), with a tag.
    #[inline]
    pub fn try_send_tagged(&mut self, tag: u8, message: &[u8]) -> Result<()> {
        self.submit("try_send", tag, message, Deadline::Now)
    }

    /// Publishes a message to all subscribers, or to none and fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut).
    #[inline]
    pub fn send_timeout(&mut self, message: &[u8], timeout: Duration) -> Result<()> {
        self.submit("send_timeout", 0, message, Deadline::In(timeout))
    }

    /// Publishes several messages in order. If one is over `?max_message`, none is published. After
    /// other errors, some may have been.
    pub fn send_batch(&mut self, messages: &[impl AsRef<[u8]>]) -> Result<()> {
        self.0.send_batch(messages)
    }

    /// Lends `len` bytes to be filled and passed to [`send_loan`](Self::send_loan). It never waits.
    pub fn loan(&mut self, len: usize) -> Result<Loan> {
        self.0.loan(len)
    }

    /// Publishes a loan, which all subscribers then read in place. Another end's loan is copied.
    pub fn send_loan(&mut self, mut loan: Loan) -> Result<()> {
        self.0.send_loan(&mut loan, Deadline::Never)
    }

    /// On `nats`, waits until a server has all that was sent. If a connection was lost with messages
    /// unconfirmed, it fails with [`PeerLost`](crate::ErrorKind::PeerLost). On `shm` it does nothing.
    pub fn flush(&mut self) -> Result<()> {
        self.0.flush(Deadline::Never)
    }

    /// Like [`flush`](Self::flush), but fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn flush_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.0.flush(Deadline::In(timeout))
    }

    /// Leaves cleanly. On `nats` it fails unless a server has confirmed all that was sent.
    pub fn close(mut self) -> Result<()> {
        self.0.close()
    }

    /// Leaves as a publisher that failed. Subscribers get all that was sent, and then
    /// [`PeerLost`](crate::ErrorKind::PeerLost).
    pub fn abort(mut self) {
        self.0.abort();
    }

    /// Every plain send. A short message on `shm` goes into the rings right here.
    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        call: &'static str,
        tag: u8,
        message: &[u8],
        deadline: Deadline,
    ) -> Result<()> {
        if self.0.is_direct(message.len())
            && let AnyPublisher::Shm(publisher) = &mut self.0.handle.inner
            && publisher.push_at_once(tag, message)
        {
            return Ok(());
        }
        self.0.send(call, tag, message, &[], deadline)
    }
}
