//! A worker on a work queue. It connects again whenever its broker is lost.

use nearwire_wire::work::{DATA, ERROR, WORKER};

use super::connection::{Connection, is_transient};
use super::dial::LocalDial;
use super::link::Writer;
use crate::address::Address;
use crate::error::{ErrorKind, Result};
use crate::message::Message;
use crate::transport::calls::{Responder, Serving};
use crate::transport::remote::responder::responder;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

pub struct Worker(Connection);

impl Worker {
    pub fn open(address: &Address, local: LocalDial) -> Result<Self> {
        Connection::open(address, WORKER, local).map(Self)
    }
}

/// Sends a reply or a reason. A lost connection is no error, since the broker then gives the request
/// to another worker.
fn send_answer(writer: &Writer, answer: Result<&[u8], &str>) -> Result<()> {
    let (tag, payload) = match answer {
        Ok(reply) => (DATA, reply),
        Err(reason) => (ERROR, reason.as_bytes()),
    };
    match writer.send(tag, payload, &mut Deadline::Never, None) {
        Err(error) if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::TooLarge) => {
            Err(error)
        }
        _ => Ok(()),
    }
}

impl Serving for Worker {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<(Message, Responder)> {
        loop {
            let writer = self.0.connect(deadline)?;
            match self.0.recv(deadline) {
                Ok(request) if request.tag() == DATA => {
                    let send = move |answer: Result<&[u8], &str>| send_answer(&writer, answer);
                    return Ok((request, responder(self.0.address(), send)));
                }
                Ok(other) if other.tag() == ERROR => self.0.hang_up(),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::TooLarge => {
                    send_answer(&writer, Err(error.cause()))?;
                }
                Err(error) if is_transient(&error) => return Err(error),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
                // The connection has ended, and the next turn makes a new one.
                Err(_) => {}
            }
        }
    }

    fn close(&mut self) -> Result<()> {
        self.0.linger()
    }
}

impl Pollable for Worker {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.0.arm()
    }
}
