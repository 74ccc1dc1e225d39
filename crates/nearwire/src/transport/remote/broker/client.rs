//! A client of a work queue. The broker sends each answer as it is ready.

use std::collections::VecDeque;

use nearwire_wire::work::{CANCEL, CLIENT_WITH_IDS, DATA, ERROR, ID, encode_id, parse_id};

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
    /// The calls that went on this connection, are still wanted and have no answer yet, in order.
    unanswered: VecDeque<u64>,
    ids: Ids,
}

/// Where a connection is in its count of requests and answers.
#[derive(Default)]
struct Ids {
    /// The call whose request has the id 0.
    first_call: Option<u64>,
    /// The id of the request that the next answer is for.
    answers_next: u64,
    /// Whether the last frame gave that id.
    is_given: bool,
}

impl BrokerClient {
    pub fn open(address: &Address, local: LocalDial) -> Result<Self> {
        let connection = Connection::open(address, CLIENT_WITH_IDS, local)?;
        Ok(Self { connection, unanswered: VecDeque::new(), ids: Ids::default() })
    }

    /// Says whether the call was unanswered.
    fn remove(&mut self, call: u64) -> bool {
        let index = match self.unanswered.front() {
            Some(&first) if first == call => Some(0),
            _ => self.unanswered.binary_search(&call).ok(),
        };
        index.and_then(|index| self.unanswered.remove(index)).is_some()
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
            Ok(reason) if reason.tag() == ERROR && self.ids.is_given => Err(rejection(&reason)),
            // An error without an id is the broker's reason for closing.
            Ok(reason) if reason.tag() == ERROR => {
                return Err(self.fail_all(rejection(&reason), answers));
            }
            Ok(id) if id.tag() == ID => {
                let id =
                    parse_id(&id).ok_or_else(|| self.fail_all(Error::corrupt("id"), answers))?;
                self.ids.answers_next = id;
                self.ids.is_given = true;
                return Ok(());
            }
            Ok(_) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::TooLarge => Err(error),
            Err(error) if is_transient(&error) => return Err(error),
            Err(error) => return Err(self.fail_all(error, answers)),
        };
        let id = self.ids.answers_next;
        self.ids.answers_next = id.wrapping_add(1);
        self.ids.is_given = false;
        let Some(call) = self.ids.first_call.and_then(|first| first.checked_add(id)) else {
            return Err(self.fail_all(Error::corrupt("answer"), answers));
        };
        // The answer to a call that was cancelled may have been on its way.
        if self.remove(call) {
            answers.push((call, answer));
        }
        Ok(())
    }

    /// Ends the connection, and answers its calls with the error that this gives.
    fn fail_all(&mut self, cause: Error, answers: &mut Answers) -> Error {
        self.connection.hang_up();
        self.ids = Ids::default();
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
        self.ids.first_call.get_or_insert(call);
        self.unanswered.push_back(call);
        let sent = writer.send(DATA, request, deadline, &mut || self.collect(answers));
        let Err(error) = sent else { return Ok(()) };
        if error.is_wait() || error.kind() == ErrorKind::TooLarge {
            self.remove(call);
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

    fn forget(&mut self, call: u64) {
        if let Some(first) = self.ids.first_call
            && self.remove(call)
        {
            self.connection.post(CANCEL, &encode_id(call - first));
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
