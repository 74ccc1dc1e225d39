//! A client of a work queue. The broker answers each connection's requests in order.

use std::collections::VecDeque;

use nearwire_wire::work::{CLIENT, DATA, ERROR};

use super::connection::{Connection, is_transient};
use super::dial::LocalDial;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::calls::{Answers, Calling};
use crate::transport::remote::responder::rejection;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

pub struct BrokerClient {
    connection: Connection,
    /// The calls that went on this connection and have no answer yet, in order.
    unanswered: VecDeque<u64>,
}

impl BrokerClient {
    pub fn open(address: &Address, local: LocalDial) -> Result<Self> {
        let connection = Connection::open(address, CLIENT, local)?;
        Ok(Self { connection, unanswered: VecDeque::new() })
    }

    /// Takes in every answer that has arrived.
    fn collect(&mut self, answers: &mut Answers) -> Result<()> {
        loop {
            match self.receive_one(&mut Deadline::Now, answers) {
                Err(error) if error.is_wait() => return Ok(()),
                received => received?,
            }
        }
    }

    /// Handles one frame. Any error that is not transient has ended the connection, and its calls.
    fn receive_one(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        let answer = match self.connection.recv(deadline) {
            Ok(reply) if reply.tag() == DATA => Ok(reply),
            Ok(reason) if reason.tag() == ERROR => Err(rejection(&reason)),
            Ok(_) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::TooLarge => Err(error),
            Err(error) if is_transient(&error) => return Err(error),
            Err(error) => return Err(self.fail_all(error, answers)),
        };
        let Some(call) = self.unanswered.pop_front() else {
            // An error that answers no call is the broker's reason for closing.
            let cause = answer.err().unwrap_or(Error::corrupt("answer"));
            return Err(self.fail_all(cause, answers));
        };
        answers.push((call, answer));
        Ok(())
    }

    /// Ends the connection, and answers its calls with the error that this gives.
    fn fail_all(&mut self, cause: Error, answers: &mut Answers) -> Error {
        self.connection.hang_up();
        let error = match cause.kind() {
            ErrorKind::PeerLost | ErrorKind::Closed | ErrorKind::Io => {
                Error::new(ErrorKind::PeerLost, "the broker went before it replied")
                    .remedy("the request is not sent again; the next call connects again")
            }
            _ => cause,
        };
        answers.extend(self.unanswered.drain(..).map(|call| (call, Err(error.clone()))));
        error
    }
}

impl Calling for BrokerClient {
    fn send(
        &mut self,
        call: u64,
        request: &[u8],
        deadline: &mut Deadline,
        answers: &mut Answers,
    ) -> Result<()> {
        // If the broker has gone since the last call, find that out before this call is lost with it.
        if self.unanswered.is_empty() && self.connection.is_open() {
            let _ = self.collect(answers);
        }
        let writer = self.connection.reach(deadline)?;
        self.unanswered.push_back(call);
        let sent = writer.send(DATA, request, deadline, Some(&mut || self.collect(answers)));
        let Err(error) = sent else { return Ok(()) };
        if error.is_wait() || error.kind() == ErrorKind::TooLarge {
            self.unanswered.retain(|&other| other != call);
            return Err(error);
        }
        // Replies may have come before the connection ended. So may the broker's reason for ending
        // it, which then counts as this call's answer and says more than the failed write.
        let cause = self.collect(answers).err().unwrap_or(error);
        let error = self.fail_all(cause, answers);
        match answers.iter().find(|(answered, _)| *answered == call) {
            Some((_, Err(reason))) => Err(reason.clone()),
            _ => Err(error),
        }
    }

    fn receive(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        // What comes on a connection that is still opening belongs to its handshake.
        if !self.connection.is_open() {
            return Err(Error::of(ErrorKind::TimedOut));
        }
        match self.receive_one(deadline, answers) {
            Err(error) if is_transient(&error) => Err(error),
            // Any other error is among the answers.
            _ => Ok(()),
        }
    }

    fn absence(&self) -> Option<Error> {
        (!self.connection.is_open()).then(|| self.connection.not_reached())
    }
}

impl Pollable for BrokerClient {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        // Without a connection no answer can come, and only the next call makes a new one.
        if self.connection.is_open() { self.connection.arm() } else { Some(Wakeup::default()) }
    }
}
