//! The receiving end of a channel, on any scheme.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::cut_flag::CutFlag;
use crate::deadline::Deadline;
use crate::end::Rx;
use crate::schemes::mechanism;
use crate::sys::fork::Origin;
use crate::sys::private::Pass;
use crate::token::{Tenure, Token};
use crate::waiting::{Fetch, Nap, Watched, waitable};
use crate::{Address, Error, ErrorKind, Message, Result, shm};

/// The receiving end of a channel.
///
/// After a sender's last message comes [`ErrorKind::PeerLost`] if it died. [`ErrorKind::Closed`]
/// comes when no sender is left and at least one closed cleanly. A named receiver reports each of
/// these once, and can then go on to wait for new senders. Any other stays `Closed`.
pub struct Receiver {
    pub(crate) watched: Watched<Flavour>,
    tenure: Tenure,
    address: Address,
    owns_name: bool,
    /// The message behind the last decoded value. A file must not release it yet.
    pub(crate) in_hand: Option<Message>,
}

// Boxing the large variant would put a load on the path that is worth its size.
#[allow(clippy::large_enum_variant)]
pub(crate) enum Flavour {
    Shm(shm::Inbox),
    Other(Rx),
}

impl From<shm::Inbox> for Flavour {
    fn from(inbox: shm::Inbox) -> Self {
        Self::Shm(inbox)
    }
}

impl From<Rx> for Flavour {
    fn from(reader: Rx) -> Self {
        Self::Other(reader)
    }
}

impl Fetch for Flavour {
    type Item = Message;

    #[inline]
    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Message> {
        match self {
            Self::Shm(inbox) => inbox.recv(deadline),
            Self::Other(reader) => reader.recv(deadline),
        }
    }

    fn arm(&mut self) -> Option<Nap<'_>> {
        match self {
            Self::Shm(inbox) => inbox.arm(),
            Self::Other(reader) => reader.arm(),
        }
    }

    fn glance(&mut self) -> bool {
        if let Self::Shm(inbox) = self { inbox.glance() } else { false }
    }

    fn may_fetch_unasked(&self) -> bool {
        matches!(self, Self::Shm(_))
    }

    fn crowding(&self) -> Option<bool> {
        if let Self::Shm(inbox) = self { Some(inbox.is_crowded()) } else { None }
    }
}

waitable!(Receiver, tenure, in_hand);

impl Receiver {
    /// Becomes the owner of a name, which any number of [`Sender`](crate::Sender)s may open. They
    /// are served in turn.
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let mut address = Address::named(address.as_ref(), "open")?;
        let flavour = match mechanism(address.scheme()) {
            None => shm::open_receiver(&address).map(Flavour::from),
            Some(mechanism) => mechanism.open_receiver(&mut address).map(Flavour::from),
        };
        let flavour = flavour.map_err(|error| error.at(&address.text, "open"))?;
        let mut receiver = Self::new(flavour, &address);
        receiver.owns_name = true;
        Ok(receiver)
    }

    pub(crate) fn new(flavour: impl Into<Flavour>, address: &Address) -> Self {
        Self {
            watched: Watched::new(flavour.into()),
            tenure: Tenure::Of(Origin::here()),
            address: address.clone(),
            owns_name: false,
            in_hand: None,
        }
    }

    /// The address that this end was opened with. For port 0, it has the port that the kernel chose.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// How many senders were connected during the last call. Always 0 without connections.
    pub fn senders(&self) -> usize {
        match &self.watched.end {
            Flavour::Shm(inbox) => inbox.senders(),
            Flavour::Other(reader) => reader.senders(),
        }
    }

    /// Waits for the next message.
    #[inline(always)]
    pub fn recv(&mut self) -> Result<Message> {
        self.receive("recv", Deadline::Never)
    }

    /// Takes the next message if there is one.
    #[inline]
    pub fn try_recv(&mut self) -> Result<Option<Message>> {
        crate::error::unless_timed_out(self.receive("try_recv", Deadline::Now))
    }

    /// Whether [`try_recv`](Self::try_recv) is worth calling, for a loop that polls. It makes no
    /// system call, and only on `shm` can it say no.
    #[inline]
    pub fn may_be_ready(&mut self) -> bool {
        let is_plain = self.tenure.is_here() && self.watched.ahead.is_none();
        if let (true, Flavour::Shm(inbox)) = (is_plain, &mut self.watched.end) {
            inbox.glance()
        } else {
            true
        }
    }

    /// Waits for the next message, or fails with [`ErrorKind::TimedOut`] after `timeout`.
    #[inline]
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Message> {
        self.receive("recv_timeout", Deadline::In(timeout))
    }

    /// Waits for the next message and lends its bytes to `read`, on `shm` where they lie. Its tag is not
    /// shown, and descriptors that came with it are closed.
    #[inline]
    pub fn recv_with<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.call("recv_with", |watched| match (watched.is_plain(), &mut watched.end) {
            (true, Flavour::Shm(inbox)) => inbox.recv_with(read),
            _ => watched.take(&mut Deadline::Never).map(|message| read(&message)),
        })
    }

    /// A descriptor for another event loop. It is readable until [`try_recv`](Self::try_recv) gives
    /// `None`, and again when that may have changed.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let descriptor = self.tenure.check().and_then(|()| self.watched.descriptor());
        descriptor.map_err(|error| error.at(&self.address.text, "descriptor"))
    }

    /// Leaves, as dropping it does. It fails if that loses messages whose sender cannot be told,
    /// because it has closed or takes them for delivered. It also gives a `Corrupt` that only a
    /// wait set has seen.
    pub fn close(mut self) -> Result<()> {
        self.close_in_place()
    }

    fn close_in_place(&mut self) -> Result<()> {
        if !self.tenure.end() {
            return Ok(());
        }
        // The job must be done before a successor can open the queue. In a panic, dropping keeps it.
        let in_hand = self.in_hand.take().filter(|_| !std::thread::panicking());
        let acked = in_hand.map_or(Ok(()), |job| job.ack());
        let (fetched_ahead, intact) = match self.watched.ahead.take().map(|ahead| *ahead) {
            // Damage is passed over when it is found, so no later receiver would report it.
            Some(Err(error)) if error.kind() == ErrorKind::Corrupt => (None, Err(error)),
            ahead => (ahead.and_then(Result::ok), Ok(())),
        };
        let mut is_lost = fetched_ahead.is_some_and(|message| !message.put_back());
        let closed = match &mut self.watched.end {
            Flavour::Shm(inbox) => inbox.close(),
            Flavour::Other(reader) => {
                is_lost = is_lost && !reader.put_back();
                reader.close()
            }
        };
        let closed = if is_lost { Err(Error::untaken()) } else { closed };
        acked.and(intact).and(closed).map_err(|error| error.at(&self.address.text, "close"))
    }

    pub(crate) fn cut_flag(&self) -> Option<CutFlag> {
        match &self.watched.end {
            Flavour::Shm(_) => None,
            Flavour::Other(reader) => reader.cut_flag(),
        }
    }

    /// Turns this end into a token that can cross a `fork`. It must not own a name, and none of
    /// its large messages may still be in use.
    pub fn into_token(mut self) -> Result<Token<Self>> {
        let owns_name = self.owns_name;
        let ticket = self.call("into_token", |watched| {
            if owns_name {
                let error =
                    Error::new(ErrorKind::Unsupported, "the owner of a name cannot become a token");
                return Err(error.remedy("open the name after forking"));
            }
            let ticket = crate::token::ticket()?;
            match &mut watched.end {
                Flavour::Shm(inbox) => inbox.depart().map(|()| ticket),
                Flavour::Other(reader) => reader.depart().map(|()| ticket),
            }
        })?;
        self.tenure = Tenure::Travelling;
        let pass = match &self.watched.end {
            Flavour::Shm(_) => None,
            Flavour::Other(reader) => reader.fd().and_then(Pass::new),
        };
        Ok(Token { pass, end: self, ticket })
    }

    #[inline(always)]
    pub(crate) fn receive(&mut self, call: &'static str, deadline: Deadline) -> Result<Message> {
        if let Flavour::Shm(inbox) = &mut self.watched.end
            && self.watched.ahead.is_none()
            && self.tenure.is_here()
            && let Some(message) = inbox.recv_short(!matches!(deadline, Deadline::Now))
        {
            return Ok(message);
        }
        self.receive_slowly(call, deadline)
    }

    #[inline(never)]
    fn receive_slowly(&mut self, call: &'static str, mut deadline: Deadline) -> Result<Message> {
        self.call(call, |watched| watched.take(&mut deadline))
    }

    #[inline(always)]
    fn call<T>(
        &mut self,
        call: &'static str,
        run: impl FnOnce(&mut Watched<Flavour>) -> Result<T>,
    ) -> Result<T> {
        self.in_hand = None;
        let result = self.tenure.check().and_then(|()| run(&mut self.watched));
        result.map_err(|error| error.at(&self.address.text, call))
    }
}

impl Token<Receiver> {
    /// Makes the end this process's own. Only one process can.
    pub fn open(self) -> Result<Receiver> {
        let Self { pass, end: mut receiver, ticket } = self;
        drop(pass);
        receiver.tenure =
            Tenure::redeem(&ticket).map_err(|e| e.at(&receiver.address.text, "open"))?;
        receiver.call("open", |watched| match &mut watched.end {
            Flavour::Shm(inbox) => inbox.arrive(),
            Flavour::Other(reader) => reader.arrive(),
        })?;
        Ok(receiver)
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let _ = self.close_in_place();
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receiver").field(&self.address).finish()
    }
}
