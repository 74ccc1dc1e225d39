//! What a transport implements to carry services. It only moves requests and answers; the table of
//! open calls and the rules for answering are in [`service`](crate::service).

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::message::Message;
use crate::message::loan::Loan;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// Answers that have arrived, each with the number of its call. A call that is lost with its
/// connection is answered with that error.
pub type Answers = Vec<(u64, Result<Message>)>;

/// A client's end. Each method that can wait adds the answers that come meanwhile to `answers`.
pub trait Calling: Pollable + Send + Sync {
    /// Sends the request of `call`, whose number is one more than that of the last request that
    /// was sent. After an error the request has reached nobody.
    fn send(
        &mut self,
        call: u64,
        request: &[u8],
        deadline: &mut Deadline,
        answers: &mut Answers,
    ) -> Result<()>;

    fn loan(&mut self, len: usize, _: &mut Deadline, _: &mut Answers) -> Result<Loan> {
        Loan::private(len)
    }

    /// Like [`send`](Self::send). After a failure the loan is as it was.
    fn send_loan(
        &mut self,
        call: u64,
        loan: &mut Loan,
        deadline: &mut Deadline,
        answers: &mut Answers,
    ) -> Result<()> {
        self.send(call, loan, deadline, answers)
    }

    /// Waits for anything to happen, which need not be an answer, or fails with `TimedOut`.
    fn receive(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()>;

    /// Says that a call's answer is no longer wanted.
    fn forget(&mut self, _call: u64) {}

    /// If the last request could not be sent for lack of a server, the `NotFound` that says so.
    fn absence(&self) -> Option<Error>;

    /// What to sleep on after a request could not be sent. `None` if it is worth trying at once.
    fn arm_send(&mut self) -> Option<Wakeup<'_>> {
        Some(Wakeup::timed(Wakeup::RETRY))
    }

    /// Whether that request is worth trying again because of something that was received since,
    /// which the wake-up from [`arm_send`](Self::arm_send) does not report.
    #[cfg(feature = "tokio")]
    fn may_send(&mut self) -> bool {
        false
    }

    /// Leaves cleanly. Only the process that owns the end calls this.
    fn close(&mut self) {}
}

/// A server's end.
pub trait Serving: Pollable + Send + Sync {
    /// Waits for the next request. What goes wrong with one client is not the server's error.
    fn recv(&mut self, deadline: &mut Deadline) -> Result<(Message, Responder)>;

    /// How many clients are connected, if the transport knows.
    fn clients(&self) -> usize {
        0
    }

    /// Leaves cleanly, and fails if an answer could not be delivered. Only the process that owns
    /// the end calls this, and only once.
    fn close(&mut self) -> Result<()>;
}

/// What a server says to one request.
pub enum Answer<'a> {
    Reply(&'a [u8]),
    Loan(Loan),
    /// An error, with its reason.
    Rejected(&'a str),
    /// The server dropped the request.
    Dropped,
}

/// The way back to a client. Requests keep it alive, and use it from any thread.
pub trait ReplyRoute: Send + Sync {
    /// The server's address, for errors.
    fn address(&self) -> &Arc<str>;

    /// Answers the request with this number. A client that has gone is no error.
    fn send(&self, request: u64, answer: Answer<'_>) -> Result<()>;

    fn loan(&self, len: usize) -> Result<Loan> {
        Loan::private(len)
    }

    /// Whether a send can wait for room.
    fn may_wait(&self) -> bool;
}

/// Where the answer to one request goes.
pub struct Responder {
    pub route: Arc<dyn ReplyRoute>,
    /// Tells the request from others on the same route.
    pub request: u64,
}

impl Responder {
    #[inline(always)]
    pub fn send(&self, answer: Answer<'_>) -> Result<()> {
        self.route.send(self.request, answer)
    }
}
