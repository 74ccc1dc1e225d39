//! The sending side of a topic.

use std::fmt;
use std::time::Duration;

use crate::deadline::Deadline;
use crate::end::Limit;
use crate::shm::topic::{Fanout, Keeper};
use crate::sys::fork::Origin;
use crate::waiting::Nap;
use crate::{Address, Error, ErrorKind, Loan, Result, remote};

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
    Nats(remote::Feed),
    Closed,
}

/// A publisher's end, for the length of a call.
enum End<'a> {
    Shm(&'a mut Fanout),
    Nats(&'a mut remote::Feed),
}

/// Does the same with either end.
macro_rules! either {
    ($end:ident => $work:expr) => {
        |end| match end {
            End::Shm($end) => $work,
            End::Nats($end) => $work,
        }
    };
}

impl Publisher {
    /// Joins a topic, with or without subscribers. It waits for nobody.
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Address::topic(address.as_ref())?;
        let flavour = match address.options.retain {
            _ if address.is_remote() => remote::Feed::open(&address).map(Flavour::Nats),
            0 => Fanout::open(&address).map(Flavour::Alone),
            _ => Fanout::open(&address).and_then(Keeper::start).map(Flavour::Kept),
        };
        let flavour = flavour.map_err(|error| error.at(&address.text, "open"))?;
        Ok(Self { flavour, origin: Origin::here(), address })
    }

    /// The address that this end was opened with.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// How many subscribers there are now. On `nats` it asks them, which takes 200 ms.
    pub fn subscribers(&mut self) -> Result<usize> {
        self.call("subscribers", 0, either!(end => end.subscribers()))
    }

    /// Waits until there are at least `count` subscribers.
    pub fn wait_for_subscribers(&mut self, count: usize) -> Result<()> {
        self.call("wait_for_subscribers", 0, either!(end => end.wait_for(count, Deadline::Never)))
    }

    /// Like [`wait_for_subscribers`](Self::wait_for_subscribers), but fails with
    /// [`ErrorKind::TimedOut`] after `timeout`.
    pub fn wait_for_subscribers_timeout(&mut self, count: usize, timeout: Duration) -> Result<()> {
        self.call(
            "wait_for_subscribers_timeout",
            0,
            either!(end => end.wait_for(count, Deadline::In(timeout))),
        )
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
        self.call("loan", len, |end| {
            if let End::Shm(fanout) = end { fanout.loan(len) } else { Loan::private(len) }
        })
    }

    /// Publishes a loan, which all subscribers then read in place. Another end's loan is copied.
    pub fn send_loan(&mut self, mut loan: Loan) -> Result<()> {
        self.submit_loan(&mut loan, Deadline::Never)
    }

    /// After a failure the loan is as it was.
    pub(crate) fn submit_loan(&mut self, loan: &mut Loan, deadline: Deadline) -> Result<()> {
        self.call("send_loan", loan.len, |end| match end {
            End::Shm(fanout) => fanout.send_loan(loan, deadline),
            End::Nats(feed) => feed.send(loan.tag, loan, deadline),
        })
    }

    /// On `nats`, waits until a server has all that was sent. It fails with [`ErrorKind::PeerLost`]
    /// if a connection was lost with messages unconfirmed. On `shm` there is nothing to do.
    pub fn flush(&mut self) -> Result<()> {
        self.flush_by(Deadline::Never)
    }

    pub(crate) fn flush_by(&mut self, deadline: Deadline) -> Result<()> {
        self.call(
            "flush",
            0,
            |end| if let End::Nats(feed) = end { feed.flush(deadline) } else { Ok(()) },
        )
    }

    /// Leaves cleanly. On `nats` it fails unless a server has confirmed all that was sent.
    pub fn close(mut self) -> Result<()> {
        self.leave(true).map_err(|error| error.at(&self.address.text, "close"))
    }

    /// Leaves as a publisher that failed. Subscribers get all that was sent, and then
    /// [`PeerLost`](ErrorKind::PeerLost).
    pub fn abort(mut self) {
        let _ = self.leave(false);
    }

    fn leave(&mut self, is_clean: bool) -> Result<()> {
        match std::mem::replace(&mut self.flavour, Flavour::Closed) {
            Flavour::Alone(mut fanout) if self.origin.is_here() => fanout.close(is_clean),
            Flavour::Kept(keeper) if self.origin.is_here() => keeper.close(is_clean),
            Flavour::Nats(feed) if self.origin.is_here() => return feed.close(is_clean),
            // The thread did not come along, and may have been in the middle of a change.
            Flavour::Kept(keeper) => std::mem::forget(keeper),
            Flavour::Alone(_) | Flavour::Nats(_) | Flavour::Closed => {}
        }
        Ok(())
    }

    /// Gives `sleep` what to sleep on after a call found no room.
    pub(crate) fn arm(&mut self, sleep: impl FnOnce(Option<Nap<'_>>) -> Result<()>) -> Result<()> {
        // The thread that `retain` starts can take the event that was meant for the sleeper.
        let limit = (self.address.options.retain > 0).then_some(Duration::from_millis(10));
        self.call("send", 0, |end| match end {
            End::Shm(fanout) => sleep(fanout.arm().map(|nap| nap.within(limit))),
            End::Nats(_) => sleep(Some(Nap::timed(Nap::RETRY))),
        })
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
        self.call(call, message.len(), either!(end => end.send(tag, message, deadline)))
    }

    /// Runs a call about `len` bytes after the checks that all share.
    fn call<T>(
        &mut self,
        call: &'static str,
        len: usize,
        run: impl FnOnce(End<'_>) -> Result<T>,
    ) -> Result<T> {
        let limit = Limit::of(&self.address.options);
        let result = self.origin.check().and_then(|()| match &mut self.flavour {
            _ if len > limit.bytes => Err(limit.error(len as u64)),
            Flavour::Alone(fanout) => run(End::Shm(fanout)),
            Flavour::Nats(feed) => run(End::Nats(feed)),
            Flavour::Kept(keeper) => run(End::Shm(&mut keeper.lock())),
            Flavour::Closed => Err(Error::of(ErrorKind::Closed)),
        });
        result.map_err(|error| error.at(&self.address.text, call))
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        let _ = self.leave(!std::thread::panicking());
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Publisher").field(&self.address).finish()
    }
}
