//! The transports, which move messages, and the traits that they implement.
//!
//! No transport imports another, and only [`open`] names them all. A new one implements
//! [`Transport`], and gets a row in the table of schemes and a line in `open`. The traits for
//! services are in [`calls`].

pub mod abort_flag;
pub mod calls;
pub mod descriptors;
pub mod file;
pub mod kernel;
pub mod open;
pub mod remote;
pub mod shm;

use std::os::fd::{BorrowedFd, OwnedFd};

use self::abort_flag::AbortFlag;
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::message::limit::Limit;
use crate::message::loan::Loan;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

pub type Tx = Box<dyn Outgoing>;
pub type Rx = Box<dyn Incoming>;
pub type Batch<'a, 'b> = &'a mut dyn Iterator<Item = &'b [u8]>;

/// How a scheme makes and opens its channels. The owner of a name may change its address, to show
/// the port that the kernel chose. Only schemes with two-way connections have the last three calls.
pub trait Transport: Sync {
    /// The sending and the receiving end of a new channel without a name.
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)>;

    /// Makes a sender of the first descriptor of a [`pair`](Self::pair), in any process.
    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx>;

    /// Makes a receiver of the second descriptor of a [`pair`](Self::pair), in any process.
    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx>;

    fn open_sender(&self, _: &Address) -> Result<Tx> {
        Err(Error::of(ErrorKind::Unsupported))
    }

    fn open_receiver(&self, _: &mut Address) -> Result<Rx> {
        Err(Error::of(ErrorKind::Unsupported))
    }

    /// Makes one side of a two-way connection of either descriptor of a [`pair`](Self::pair).
    fn two_way(&self, _: OwnedFd, _: &Options) -> Result<(Tx, Rx)> {
        Err(Error::of(ErrorKind::Unsupported))
    }

    fn listen(&self, _: &mut Address) -> Result<Box<dyn Accepting>> {
        Err(Error::of(ErrorKind::Unsupported))
    }

    fn connect(&self, _: &Address) -> Result<(Tx, Rx)> {
        Err(Error::of(ErrorKind::Unsupported))
    }
}

/// A listener for two-way connections.
pub trait Accepting: Send + Sync {
    fn accept(&mut self, deadline: &mut Deadline) -> Result<(Tx, Rx)>;

    /// What to sleep on after an accept found nobody.
    fn wakeup(&self) -> Wakeup<'_>;

    /// Stops listening, and fails if that loses messages whose sender cannot learn of it.
    fn close(&mut self) -> Result<()>;
}

/// A sending end. The caller has checked each message against `?max_message`.
pub trait Outgoing: Send + Sync {
    /// The transport's own limit on a message's length, if it has one.
    fn limit(&self) -> Option<Limit> {
        None
    }

    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        fds: &[BorrowedFd<'_>],
        deadline: Deadline,
    ) -> Result<()>;

    /// Fails if `payload` cannot be sent for a reason other than its length.
    fn validate(&self, _payload: &[u8]) -> Result<()> {
        Ok(())
    }

    fn send_batch(&mut self, batch: Batch<'_, '_>) -> Result<()> {
        send_each(self, batch)
    }

    fn loan(&mut self, len: usize) -> Result<Loan> {
        Loan::private(len)
    }

    /// After a failure the loan is as it was.
    fn send_loan(&mut self, loan: &mut Loan, deadline: Deadline) -> Result<()> {
        self.send(loan.tag, loan, &[], deadline)
    }

    /// Finishes what earlier sends have left to do, such as a message that a timeout cut short.
    fn flush(&mut self, _deadline: &mut Deadline) -> Result<()> {
        Ok(())
    }

    /// Waits until the receiver has taken every message. A publisher has nobody to wait for.
    fn drain(&mut self, _deadline: Deadline) -> Result<()> {
        Ok(())
    }

    /// The descriptor that turns writable when there may be room, if there is one.
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// What to sleep on after a call ran out of time. `None` if another is worth trying at once.
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        Some(Wakeup::for_room(self.fd()))
    }

    /// Leaves cleanly, and fails if a message that counted as sent is known not to arrive. Only the
    /// process that owns the end calls this or [`abort`](Self::abort); a mere drop tells nobody.
    fn close(&mut self) -> Result<()> {
        Ok(())
    }

    /// Leaves so that the receiver gets all that was sent and then `PeerLost`, where that can show.
    fn abort(&mut self) {}

    /// Frees the buffer space that was kept back so that the mark of an aborted stream fits.
    fn use_reserve(&self) {}

    /// Where an aborted stream of bytes is noted if the queue has no room for its mark.
    fn abort_flag(&self) -> Option<AbortFlag> {
        None
    }

    /// Prepares the end to become a token, and so to go on in another process.
    fn depart(&mut self) -> Result<()> {
        Ok(())
    }

    /// Carries on in the process that opened this end's token.
    fn arrive(&mut self) -> Result<()> {
        Ok(())
    }
}

pub fn send_each(end: &mut (impl Outgoing + ?Sized), mut batch: Batch<'_, '_>) -> Result<()> {
    (&mut batch).try_for_each(|payload| end.send(0, payload, &[], Deadline::Never))
}

/// What happened at a receiving end. [`Receiving`](crate::end::receiving::Receiving) decides from
/// these when a receive gives `Closed`.
pub enum Event {
    Message(Message),
    /// The transport made progress that gives no message, such as one piece of a long one.
    Nothing,
    /// A sender closed cleanly, and all its messages have been taken.
    Closed,
    /// A sender died, aborted or broke the protocol, and all its messages have been taken.
    Failed(Error),
    /// After a sender has gone, none is connected or waits to be accepted. New ones may come.
    NoSenders,
    /// No sender is left, and none can come. Every later receive gives this again.
    Ended,
}

/// A receiving end.
pub trait Incoming: Pollable + Send + Sync {
    /// Waits for the next event, or fails with `TimedOut`. After an `Err` the end goes on.
    fn next(&mut self, deadline: &mut Deadline) -> Result<Event>;

    /// How many senders are connected, if the transport knows.
    fn senders(&self) -> usize {
        0
    }

    /// Whether a message may be taken before the program has asked for one. From a queue that
    /// outlives this end it may not, since dropping the end would then lose it.
    fn may_fetch_unasked(&self) -> bool {
        false
    }

    /// Leaves cleanly, and fails if that loses a message whose sender cannot learn of it.
    fn close(&mut self) -> Result<()>;

    /// Before a close, returns the message that was received last to its queue. True if it could.
    fn put_back(&mut self) -> bool {
        false
    }

    /// As for [`Outgoing::abort_flag`].
    fn abort_flag(&self) -> Option<AbortFlag> {
        None
    }

    /// The descriptor that an end without a name needs on the other side of a fork.
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// As for [`Outgoing::depart`].
    fn depart(&mut self) -> Result<()> {
        Ok(())
    }

    /// As for [`Outgoing::arrive`].
    fn arrive(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Where a topic is, in a form that two programs can compare.
#[derive(Clone, Debug, Default)]
pub struct Location {
    /// Ends that have one of these in common, and the same subject, are on the same topic. When in
    /// doubt they differ: to take two topics for one would lose messages.
    pub places: Vec<String>,
    /// Empty on `shm`.
    pub subject: String,
}

/// A topic's sending end.
pub trait Publishing: Outgoing {
    fn subscribers(&mut self) -> Result<usize>;

    fn wait_for_subscribers(&mut self, count: usize, deadline: Deadline) -> Result<()>;

    /// What the server that carries the topic calls itself, if there is one.
    fn server_id(&self) -> Option<String> {
        None
    }
}

/// A topic's receiving end.
pub trait Subscribing: Incoming {
    /// How many messages were lost, from all publishers together.
    fn missed(&self) -> u64;

    /// See [`take_in_the_rest`](crate::embed::take_in_the_rest).
    fn take_in_the_rest(&mut self) -> Result<()> {
        Ok(())
    }

    /// As for [`Publishing::server_id`].
    fn server_id(&self) -> Option<String> {
        None
    }
}

/// The sender of a two-way connection whose peer only sends.
pub struct Nowhere;

impl Outgoing for Nowhere {
    fn send(&mut self, _: u8, _: &[u8], _: &[BorrowedFd<'_>], _: Deadline) -> Result<()> {
        Err(Error::new(ErrorKind::Closed, "the peer opened this name only to send"))
    }
}
