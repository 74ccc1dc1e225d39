//! The sending side of a topic.

use std::time::Duration;

use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::end::methods::sending_methods;
use crate::end::sending::Sending;
use crate::error::Result;
use crate::message::loan::Loan;
use crate::transport::open::{self, AnyPublisher};
use crate::wait::deadline::Deadline;

/// Sends each message to every [`Subscriber`](crate::Subscriber) of a topic. What it sent still
/// arrives after it has gone. Dropping it closes cleanly, and during a panic aborts.
///
/// It waits for room only at subscribers with `?overflow=block`, and a send that finds none in time
/// reaches no subscriber. All subscribers read a loan in place. With `?retain=N` it has a thread,
/// which hands its last N messages to each new subscriber.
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

sending_methods!(Publisher);

impl Publisher {
    /// Joins a topic, with or without subscribers. It waits for nobody.
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Pattern::Topic.parse(address.as_ref(), "open")?;
        let transport =
            open::publisher(&address).map_err(|error| error.at(&address.redacted, "open"))?;
        Ok(Self(Sending::new(transport, address)))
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

    /// Leaves cleanly. On `nats` it fails unless a server has confirmed all that was sent.
    pub fn close(mut self) -> Result<()> {
        self.0.close()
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
            && publisher.push_at_once(tag, message, deadline)
        {
            return Ok(());
        }
        self.0.send(call, tag, message, &[], deadline)
    }
}
