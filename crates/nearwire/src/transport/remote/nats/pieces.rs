//! A topic's messages that are over the server's `max_payload`, which `?chunk` sends in pieces.
//!
//! Each piece is a NATS message whose payload is a [record](nearwire_wire::chunk) as on the kernel's
//! queues. A stamp stays at the end of the message, and so travels in the last pieces.

use nearwire_wire::chunk::{self, Assembler, Piece};
use nearwire_wire::nats::Message;

/// The shortest payload that makes progress.
pub const SHORTEST: usize = chunk::HEADER + 1;

/// Each piece of `message`: all that goes before its bytes, and those. `max_payload` must leave
/// [`SHORTEST`] bytes beside the headers.
pub fn split<'a>(
    tag: u8,
    message: Message<'a>,
    max_payload: usize,
) -> impl Iterator<Item = (Vec<u8>, &'a [u8])> {
    let room = max_payload - message.headers.len() - chunk::HEADER;
    let (id, len) = (nearwire_sys::random(), message.payload.len() as u64);
    message.payload.chunks(room).enumerate().map(move |(index, bytes)| {
        let mut head = Vec::new();
        message.write_head_for(chunk::HEADER + bytes.len(), None, &mut head);
        head.extend(Piece { id, len, offset: (index * room) as u64, tag }.encode());
        (head, bytes)
    })
}

/// Puts the messages of all publishers together again.
#[derive(Default)]
pub struct Reassembly {
    limit: usize,
    assembler: Option<Assembler>,
}

impl Reassembly {
    pub fn new(limit: usize) -> Self {
        Self { limit, assembler: None }
    }

    /// Takes a piece's payload, and gives the message that it completes.
    pub fn push(&mut self, payload: &[u8]) -> Result<Option<Vec<u8>>, chunk::Error> {
        let assembler = self.assembler.get_or_insert_with(|| Assembler::new(self.limit));
        Ok(assembler.push(payload)?.map(|(_, whole)| whole))
    }

    /// Drops the messages that have begun.
    pub fn clear(&mut self) {
        self.assembler = None;
    }
}
