//! The sending side of a topic.

use std::fmt;
use std::time::Duration;

use crate::deadline::Deadline;
use crate::end::Limit;
use crate::shm::topic::{Fanout, Keeper};
use crate::sys::fork::Origin;
use crate::{Address, Error, ErrorKind, Loan, Result};

/// Sends each message to every [`Subscriber`](crate::Subscriber) of a topic. Dropping it closes
/// cleanly, and what it sent still arrives.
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
pub struct Publisher {
    flavour: Flavour,
    origin: Origin,
    address: Address,
}

// Boxing the large variant would put a load on the path that is worth its size.
#[allow(clippy::large_enum_variant)]
enum Flavour {
    Alone(Fanout),
    Kept(Keeper),
    Closed,
}

impl Publisher {
    /// Joins a topic, with or without subscribers. It waits for nobody.
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Address::pattern(address.as_ref())?;
        let flavour = Fanout::open(&address).and_then(|fanout| match address.options.retain {
            0 => Ok(Flavour::Alone(fanout)),
            _ => Keeper::start(fanout).map(Flavour::Kept),
        });
        let flavour = flavour.map_err(|error| error.at(&address.text, "open"))?;
        Ok(Self { flavour, origin: Origin::here(), address })
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// How many subscribers there are now.
    pub fn subscribers(&mut self) -> Result<usize> {
        self.call("subscribers", 0, Fanout::subscribers)
    }

    /// Waits until there are at least `count` subscribers.
    pub fn wait_for_subscribers(&mut self, count: usize) -> Result<()> {
        self.call("wait_for_subscribers", 0, |fanout| fanout.wait_for(count, Deadline::Never))
    }

    /// Like [`wait_for_subscribers`](Self::wait_for_subscribers), but fails with
    /// [`ErrorKind::TimedOut`] after `timeout`.
    pub fn wait_for_subscribers_timeout(&mut self, count: usize, timeout: Duration) -> Result<()> {
        self.call("wait_for_subscribers_timeout", 0, |fanout| {
            fanout.wait_for(count, Deadline::In(timeout))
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

    /// Publishes a message to all, or fails with [`ErrorKind::Full`] and publishes it to none.
    #[inline]
    pub fn try_send(&mut self, message: &[u8]) -> Result<()> {
        self.submit("try_send", 0, message, Deadline::Now)
    }

    /// Publishes a message to all, or fails with [`ErrorKind::TimedOut`] and publishes it to none.
    #[inline]
    pub fn send_timeout(&mut self, message: &[u8], timeout: Duration) -> Result<()> {
        self.submit("send_timeout", 0, message, Deadline::In(timeout))
    }

    /// Lends `len` bytes to be filled and passed to [`send_loan`](Self::send_loan). It never waits.
    pub fn loan(&mut self, len: usize) -> Result<Loan> {
        self.call("loan", len, |fanout| fanout.loan(len))
    }

    /// Publishes a loan, which all subscribers then read in place. Another end's loan is copied.
    pub fn send_loan(&mut self, mut loan: Loan) -> Result<()> {
        self.submit_loan(&mut loan, Deadline::Never)
    }

    /// After a failure the loan is as it was.
    pub(crate) fn submit_loan(&mut self, loan: &mut Loan, deadline: Deadline) -> Result<()> {
        self.call("send_loan", loan.len, |fanout| fanout.send_loan(loan, deadline))
    }

    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        call: &'static str,
        tag: u8,
        message: &[u8],
        deadline: Deadline,
    ) -> Result<()> {
        if let Flavour::Alone(fanout) = &mut self.flavour
            && self.origin.is_here()
            && message.len() <= self.address.options.max_message
            && fanout.push_at_once(tag, message)
        {
            return Ok(());
        }
        self.send_slowly(call, tag, message, deadline)
    }

    #[inline(never)]
    fn send_slowly(
        &mut self,
        call: &'static str,
        tag: u8,
        message: &[u8],
        deadline: Deadline,
    ) -> Result<()> {
        self.call(call, message.len(), |fanout| fanout.send(tag, message, deadline))
    }

    /// Runs a call about `len` bytes after the checks that all share.
    pub(crate) fn call<T>(
        &mut self,
        call: &'static str,
        len: usize,
        run: impl FnOnce(&mut Fanout) -> Result<T>,
    ) -> Result<T> {
        let limit = Limit::of(&self.address.options);
        let result = self.origin.check().and_then(|()| match &mut self.flavour {
            _ if len > limit.bytes => Err(limit.error(len as u64)),
            Flavour::Alone(fanout) => run(fanout),
            Flavour::Kept(keeper) => run(&mut keeper.lock()),
            Flavour::Closed => Err(Error::of(ErrorKind::Closed)),
        });
        result.map_err(|error| error.at(&self.address.text, call))
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.flavour, Flavour::Closed) {
            Flavour::Alone(mut fanout) if self.origin.is_here() => fanout.close(),
            Flavour::Kept(keeper) if self.origin.is_here() => keeper.close(),
            // The thread did not come along, and may have been in the middle of a change.
            Flavour::Kept(keeper) => std::mem::forget(keeper),
            Flavour::Alone(_) | Flavour::Closed => {}
        }
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Publisher").field(&self.address).finish()
    }
}
