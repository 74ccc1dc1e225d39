//! A worker on a work queue. It connects again whenever its broker is lost.

use std::sync::Arc;

use nearwire_wire::work::{DATA, ERROR, WORKER};

use super::answer_sender::AnswerSender;
use super::connection::{Connection, is_transient};
use super::dial::LocalDial;
use super::link::Writer;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::transport::calls::{Answer, Responder, Serving};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

pub struct Worker {
    connection: Connection,
    /// The way back on this connection, once a request has come on it, and how many have.
    route: Option<(Arc<AnswerSender>, u64)>,
}

impl Worker {
    pub fn open(address: &Address, local: LocalDial) -> Result<Self> {
        Ok(Self { connection: Connection::open(address, WORKER, local)?, route: None })
    }

    /// Counts a request that came on the connection of `writer`, and gives the way to answer it.
    fn responder(&mut self, writer: Writer) -> Responder {
        let (route, count) = self.route.get_or_insert_with(|| {
            (Arc::new(AnswerSender::new(writer, self.connection.address())), 0)
        });
        let request = std::mem::replace(count, *count + 1);
        Responder { route: route.clone(), request }
    }
}

/// Whether the broker would refuse a new connection for the same reason.
fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Incompatible)
}

impl Serving for Worker {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<(Message, Responder)> {
        loop {
            if !self.connection.is_open() {
                // Ids count from 0 on each connection.
                self.route = None;
            }
            let writer = self.connection.connect(deadline)?;
            match self.connection.recv(deadline) {
                Ok(request) if request.tag() == DATA => {
                    return Ok((request, self.responder(writer)));
                }
                Ok(other) if other.tag() == ERROR => self.connection.hang_up(),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::TooLarge => {
                    self.responder(writer).send(Answer::Rejected(error.cause()))?;
                }
                Err(error) if is_transient(&error) || is_refusal(&error) => return Err(error),
                // The connection has ended, and the next turn makes a new one.
                Err(_) => {}
            }
        }
    }

    fn close(&mut self) -> Result<()> {
        self.connection.linger()
    }
}

impl Pollable for Worker {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.connection.arm()
    }
}
