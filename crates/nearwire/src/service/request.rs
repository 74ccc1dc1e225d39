//! A request, and the rules for answering it on every transport.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nearwire_sys::fork::Origin;

use crate::error::{Error, ErrorKind, Result, check_not_forked};
use crate::message::Message;
use crate::message::limit::Limit;
use crate::message::loan::Loan;
use crate::message::parts::copy_to_loan;
use crate::message::stamp::{self, Stamper};
use crate::transport::calls::{Answer, Responder};

/// The longest reason of an error reply, in bytes.
const LONGEST_REASON: usize = 4096;

/// A call that waits for its answer. It derefs to its bytes.
///
/// It may outlive its server, move to another thread, and be answered in any order, once. Dropped
/// instead, it fails the call with [`Unanswered`](ErrorKind::Unanswered). Answering waits only for
/// a socket to a broker or to NATS. An answer to a client that has gone is discarded without an
/// error.
pub struct Request {
    message: Message,
    pub(crate) responder: Responder,
    is_answered: AtomicBool,
    origin: Origin,
    /// The server's `?max_message`.
    longest_reply: usize,
    stamper: Option<Arc<Stamper>>,
}

impl Request {
    #[inline(always)]
    pub(super) fn new(
        message: Message,
        responder: Responder,
        longest_reply: usize,
        stamper: Option<Arc<Stamper>>,
    ) -> Self {
        Self {
            message,
            responder,
            is_answered: false.into(),
            origin: Origin::here(),
            longest_reply,
            stamper,
        }
    }

    /// The request as a message, for its [parts](Message::parts), its [sender](Message::sender) and
    /// the like.
    #[inline]
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Answers the call. If this fails, the call fails too, with the same cause.
    pub fn reply(&self, reply: &[u8]) -> Result<()> {
        self.answer(Answer::Reply(reply), reply.len())
    }

    /// Answers the call with one message of several [parts](crate::parts).
    pub fn reply_parts(&self, parts: &[impl AsRef<[u8]>]) -> Result<()> {
        self.reply_loan(copy_to_loan(parts, |len| self.loan(len))?)
    }

    /// Fails the call with [`Rejected`](ErrorKind::Rejected) and the first 4 KiB of `reason`.
    pub fn reject(&self, reason: &str) -> Result<()> {
        self.answer(Answer::Rejected(shortened(reason)), 0)
    }

    /// Fails the call as dropping the request would, unless it has been answered.
    pub fn dismiss(&self) {
        if self.claim().is_ok() {
            let _ = self.responder.send(Answer::Dropped);
        }
    }

    /// Lends `len` bytes to be filled and passed to [`reply_loan`](Self::reply_loan).
    pub fn loan(&self, len: usize) -> Result<Loan> {
        let lend = || {
            check_not_forked(self.origin)?;
            Limit::from_option(self.longest_reply).check(len)?;
            stamp::lend(self.stamper.as_deref(), len, |len| self.responder.route.loan(len))
        };
        lend().map_err(|error| error.at(self.responder.route.address(), "loan"))
    }

    /// Answers the call with a loan. One that was not made for this client is copied.
    pub fn reply_loan(&self, loan: Loan) -> Result<()> {
        loan.check_unsent().map_err(|error| error.at(self.responder.route.address(), "reply"))?;
        let len = loan.len();
        self.answer(Answer::Loan(loan), len)
    }

    /// Sends an answer, of which `len` bytes count against `?max_message`.
    #[inline(always)]
    fn answer(&self, answer: Answer<'_>, len: usize) -> Result<()> {
        let sent = self.claim().and_then(|()| {
            let allowed = Limit::from_option(self.longest_reply).check(len);
            let sent = allowed.and_then(|()| match &self.stamper {
                None => self.responder.send(answer),
                Some(stamper) => self.send_stamped(stamper, answer),
            });
            sent.inspect_err(|error| self.tell_client(error))
        });
        sent.map_err(|error| error.at(self.responder.route.address(), "reply"))
    }

    #[inline(never)]
    fn send_stamped(&self, stamper: &Stamper, answer: Answer<'_>) -> Result<()> {
        match answer {
            Answer::Reply(reply) if stamper.applies_to(reply) => {
                stamper.send(reply, |stamped| self.responder.send(Answer::Reply(stamped)))
            }
            Answer::Loan(mut loan) if stamper.applies_to(&loan) => {
                stamper.send_loan(&mut loan, |loan| self.responder.send(Answer::Loan(loan.take())))
            }
            answer => self.responder.send(answer),
        }
    }

    /// Claims the right to answer. Several threads may try, and only the first succeeds.
    #[inline(always)]
    fn claim(&self) -> Result<()> {
        check_not_forked(self.origin)?;
        if self.is_answered.swap(true, Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::InvalidData, "this request has been answered"));
        }
        Ok(())
    }

    /// Fails the call because its answer could not be sent, so that the client does not wait for it.
    #[cold]
    fn tell_client(&self, error: &Error) {
        let reason = format!("it could not send its reply: {}", error.cause());
        // The reply may have failed for lack of memory. A reason needs some too; `Dropped` does not.
        if self.responder.send(Answer::Rejected(shortened(&reason))).is_err() {
            let _ = self.responder.send(Answer::Dropped);
        }
    }
}

/// As much of `reason` as may be sent, in whole characters.
fn shortened(reason: &str) -> &str {
    let longest = LONGEST_REASON.min(reason.len());
    let end = (0..=longest).rfind(|&end| reason.is_char_boundary(end));
    &reason[..end.unwrap_or(0)]
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if !*self.is_answered.get_mut() {
            self.dismiss();
        }
    }
}

impl Deref for Request {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.message
    }
}

impl AsRef<[u8]> for Request {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.message).finish()
    }
}
