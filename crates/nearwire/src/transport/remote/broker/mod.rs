//! A broker's client and worker.

pub mod connection;
pub mod link;

use std::collections::VecDeque;

use nearwire_wire::work::{CLIENT, DATA, ERROR, WORKER};

use self::connection::{Connection, LocalDial};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::transport::calls::{Answers, Calling, Responder, Serving};
use crate::transport::remote::responder::{rejection, responder};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

pub struct Calls {
    connection: Connection,
    /// Those that this connection owes an answer, in order.
    sent: VecDeque<u64>,
}

impl Calls {
    pub fn open(address: &Address, dial: LocalDial) -> Result<Self> {
        Ok(Self { connection: Connection::open(address, CLIENT, dial)?, sent: VecDeque::new() })
    }

    /// Takes in all that has come. An error is that of a connection that has ended.
    fn collect(&mut self, answers: &mut Answers) -> Result<()> {
        match std::iter::repeat_with(|| self.take(&mut Deadline::Now, answers))
            .find_map(Result::err)
        {
            Some(error) if !error.is_wait() => Err(error),
            _ => Ok(()),
        }
    }

    fn take(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        let answer = match self.connection.recv(deadline) {
            Ok(reply) if reply.tag() == DATA => Ok(reply),
            Ok(reason) if reason.tag() == ERROR => Err(rejection(&reason)),
            Ok(_) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::TooLarge => Err(error),
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Exhausted) => {
                return Err(error);
            }
            Err(error) => return Err(self.fail(error, answers)),
        };
        match self.sent.pop_front() {
            Some(call) => answers.push((call, answer)),
            None => {
                return Err(self.fail(answer.err().unwrap_or(Error::corrupt("answer")), answers));
            }
        }
        Ok(())
    }

    fn fail(&mut self, cause: Error, answers: &mut Answers) -> Error {
        self.connection.hang_up();
        let error = match cause.kind() {
            ErrorKind::PeerLost | ErrorKind::Closed | ErrorKind::Io => {
                Error::new(ErrorKind::PeerLost, "the broker went before it replied")
                    .remedy("the request is not sent again; the next call connects again")
            }
            _ => cause,
        };
        self.sent.drain(..).for_each(|call| answers.push((call, Err(error.clone()))));
        error
    }
}

impl Calling for Calls {
    fn send(
        &mut self,
        call: u64,
        request: &[u8],
        deadline: &mut Deadline,
        answers: &mut Answers,
    ) -> Result<()> {
        // A broker that has gone since the last call must not cost this one.
        if self.sent.is_empty() && self.connection.absence().is_none() {
            let _ = self.collect(answers);
        }
        let writer = self.connection.reach(deadline)?;
        self.sent.push_back(call);
        match writer.send(DATA, request, deadline, Some(&mut || self.collect(answers))) {
            Ok(()) => {}
            Err(error) if error.is_wait() || error.kind() == ErrorKind::TooLarge => {
                self.sent.retain(|&sent| sent != call);
                return Err(error);
            }
            Err(error) => {
                // Replies, or the broker's reason, may have come before the connection ended.
                let cause = self.collect(answers).err().unwrap_or(error);
                let error = self.fail(cause, answers);
                return Err(answers
                    .iter()
                    .find(|(failed, _)| *failed == call)
                    .and_then(|(_, answer)| answer.as_ref().err().cloned())
                    .unwrap_or(error));
            }
        }
        Ok(())
    }

    fn receive(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        if self.connection.absence().is_some() {
            return Err(Error::of(ErrorKind::TimedOut));
        }
        match self.take(deadline, answers) {
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Exhausted) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    fn absence(&self) -> Option<Error> {
        self.connection.absence()
    }
}

pub struct Worker(Connection);

impl Worker {
    pub fn open(address: &Address, dial: LocalDial) -> Result<Self> {
        Connection::open(address, WORKER, dial).map(Self)
    }
}

impl Serving for Worker {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<(Message, Responder)> {
        loop {
            let writer = self.0.connect(deadline)?;
            let back = move |answer: Result<&[u8], &str>| {
                let (tag, payload) =
                    answer.map_or_else(|reason| (ERROR, reason.as_bytes()), |reply| (DATA, reply));
                match writer.send(tag, payload, &mut Deadline::Never, None) {
                    Err(error)
                        if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::TooLarge) =>
                    {
                        Err(error)
                    }
                    _ => Ok(()),
                }
            };
            match self.0.recv(deadline) {
                Ok(request) if request.tag() == DATA => {
                    return Ok((request, responder(&self.0.address, back)));
                }
                Ok(other) if other.tag() == ERROR => self.0.hang_up(),
                Ok(_) => {}
                Err(error) => match error.kind() {
                    ErrorKind::TooLarge => back(Err(error.cause()))?,
                    ErrorKind::TimedOut | ErrorKind::Exhausted | ErrorKind::PermissionDenied => {
                        return Err(error);
                    }
                    _ => {}
                },
            }
        }
    }

    fn close(&mut self) -> Result<()> {
        self.0.settle()
    }
}

impl Pollable for Calls {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.connection.arm(false)
    }
}

impl Pollable for Worker {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.0.arm(true)
    }
}
