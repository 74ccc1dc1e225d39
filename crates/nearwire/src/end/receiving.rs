//! When a receiver or a subscriber is `Closed`, on every transport.
//!
//! A transport only reports what happens: a sender closed, a sender failed, no sender is left. A
//! name can get new senders, so it is `Closed` once for each group of them, and only if one closed
//! cleanly or as many have gone as `?senders` asks for. Any other end stays `Closed`.

use std::ops::DerefMut;

use super::handle::Handle;
use super::inspector::Inspector;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::transport::{Event, Incoming};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::{Fetch, Pollable, Watched};

/// All that a public receiver or subscriber holds.
pub type ReceivingHandle<T> = Handle<Watched<Receiving<T>>>;

/// A transport's receiving end, and the count of its senders that have gone.
pub struct Receiving<T> {
    pub transport: T,
    pub inspector: Option<Inspector>,
    /// What errors call a sender.
    peer: &'static str,
    /// What `?senders` asks for.
    expected: Option<usize>,
    /// The senders that have gone since `Closed` was last reported.
    departed: usize,
    /// Whether one of those closed cleanly.
    has_clean_departure: bool,
}

impl<T: DerefMut<Target: Incoming>> Receiving<T> {
    pub fn handle(transport: T, peer: &'static str, address: Address) -> ReceivingHandle<T> {
        let expected = address.options.senders;
        let inspector = Inspector::new(&address);
        let receiving =
            Self { transport, inspector, peer, expected, departed: 0, has_clean_departure: false };
        Handle::new(Watched::new(receiving), address)
    }

    /// What a receive gives for an event. `None` if it goes on waiting.
    #[inline(always)]
    pub fn outcome(&mut self, event: Event) -> Result<Option<Message>> {
        match event {
            Event::Message(message) => return Ok(Some(message)),
            Event::Nothing => {}
            Event::Closed => {
                self.departed += 1;
                self.has_clean_departure = true;
            }
            Event::Failed(error) => {
                self.departed += 1;
                return Err(error);
            }
            Event::NoSenders => self.check_closed()?,
            Event::Ended => return Err(Error::new(ErrorKind::Closed, "the sender has gone")),
        }
        Ok(None)
    }

    /// With no sender left: fails with `Closed` if that is due, and starts counting again.
    #[cold]
    fn check_closed(&mut self) -> Result<()> {
        let is_due = match self.expected {
            Some(expected) => self.departed >= expected,
            None => self.has_clean_departure,
        };
        if !is_due {
            return Ok(());
        }
        self.departed = 0;
        self.has_clean_departure = false;
        let error = Error::new(ErrorKind::Closed, format!("every {} has closed", self.peer));
        Err(error.remedy("receive again to wait for new ones"))
    }
}

impl<T: DerefMut<Target: Incoming>> Fetch for Receiving<T> {
    type Item = Message;

    #[inline]
    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Message> {
        loop {
            // A message is matched here, since each further move of it shows in a stream's rate.
            match self.transport.next(deadline) {
                Ok(Event::Message(message)) if self.inspector.is_none() => return Ok(message),
                Ok(Event::Message(mut message)) => {
                    let inspected =
                        self.inspector.iter_mut().try_for_each(|by| by.inspect(&mut message));
                    let remedy = "the message was skipped; give both the same ?schema";
                    return inspected.map(|()| message).map_err(|error| error.remedy(remedy));
                }
                event => drop(self.outcome(event?)?),
            }
        }
    }

    fn may_fetch_unasked(&self) -> bool {
        self.transport.may_fetch_unasked()
    }
}

impl<T: DerefMut<Target: Incoming>> Pollable for Receiving<T> {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.transport.arm()
    }

    #[inline]
    fn may_be_ready(&mut self) -> bool {
        self.transport.may_be_ready()
    }

    fn shares_cpu(&self) -> Option<bool> {
        self.transport.shares_cpu()
    }
}
