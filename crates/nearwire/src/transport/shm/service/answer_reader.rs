//! Turns the messages on the way back from one server into answers.

use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::answer;
use crate::message::Message;
use crate::message::limit::Limit;
use crate::transport::Event;
use crate::transport::shm::connection::link::Link;

/// What a server has told its client.
pub enum Told {
    /// The answer to the request with this number.
    Answer(u64, Result<Message>),
    /// It takes no more requests than this many, which it may still answer.
    Closing(u64),
    /// It has gone for this reason, and its ring has been removed.
    Gone(Error),
    /// It has broken the protocol.
    Nonsense,
    Nothing,
}

pub struct AnswerReader {
    /// Its ring's key in the client's fan-in.
    pub key: usize,
    /// The request that the next answer is for.
    next: u64,
    /// How many replies have come. The ring's own count includes other records.
    replies: u64,
    /// Names the server in errors.
    server: String,
}

impl AnswerReader {
    pub fn new(key: usize, to_server: &Link) -> Self {
        Self { key, next: 0, replies: 0, server: to_server.control.peer.describe("server") }
    }

    /// After an error the ring goes on.
    #[inline(always)]
    pub fn read(&mut self, event: Result<Event>, options: &Options) -> Result<Told> {
        match event {
            Ok(Event::Message(mut reply))
                if reply.tag() == answer::REPLY && reply.len() <= options.max_message =>
            {
                reply.set_sequence(self.replies);
                self.replies += 1;
                Ok(self.answer(Ok(reply)))
            }
            event => self.read_other(event, options),
        }
    }

    #[inline(never)]
    fn read_other(&mut self, event: Result<Event>, options: &Options) -> Result<Told> {
        let message = match event {
            Ok(Event::Message(message)) => message,
            Ok(Event::Nothing | Event::NoSenders | Event::Ended) => return Ok(Told::Nothing),
            Ok(Event::Closed) => return Ok(Told::Gone(Error::of(ErrorKind::Closed))),
            Ok(Event::Failed(error)) => return Ok(Told::Gone(error)),
            Err(error) if error.kind() == ErrorKind::TooLarge => return Ok(self.answer(Err(error))),
            Err(error) => return Err(error),
        };
        let failure = match (message.tag(), message[..].try_into().map(u64::from_ne_bytes)) {
            (answer::REPLY, _) => Limit::skipped(options, message.len()),
            (answer::ERROR, _) => Error::rejected(String::from_utf8_lossy(&message).into()),
            (answer::DROPPED, _) => Error::of(ErrorKind::Unanswered),
            (answer::SEEK, Ok(number)) => {
                self.next = number;
                return Ok(Told::Nothing);
            }
            (answer::CLOSING, Ok(taken)) => return Ok(Told::Closing(taken)),
            _ => return Ok(Told::Nonsense),
        };
        Ok(self.answer(Err(failure)))
    }

    #[inline(always)]
    fn answer(&mut self, answer: Result<Message>) -> Told {
        let request = self.next;
        self.next = request.wrapping_add(1);
        Told::Answer(request, answer)
    }

    /// Puts the loss of the server in a client's words.
    #[cold]
    pub fn explain(&self, error: Error) -> Error {
        let went = match error.kind() {
            ErrorKind::Closed => "closed",
            ErrorKind::PeerLost => "died",
            _ => return error,
        };
        Error::new(error.kind(), format!("{} {went} before it replied", self.server))
            .remedy("the request is not sent again; the next call connects again")
    }
}
