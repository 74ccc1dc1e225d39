//! Joins received bytes into whole messages, for any of the protocols.
//!
//! A message that arrives whole is handled in the receive buffer, without a copy, and an idle
//! connection holds no memory. The library's frame decoder does neither: it owns a buffer.

use nearwire_proactor::Bytes;

use crate::pool::{LARGE, Pool};

/// A message of unknown length grows by this much between parses. No NATS line is longer.
const STEP: usize = 5 << 10;

/// Bytes that start with a message.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub bytes: &'a [u8],
    /// Whether none of it has been parsed before. Only such a message may be deferred.
    pub is_fresh: bool,
    /// The pooled buffer that holds `bytes`, if they are in one.
    owner: Option<&'a Bytes>,
}

impl Source<'_> {
    /// Gives a part of it to keep, without a copy if it is in a pooled buffer.
    pub fn share(&self, part: &[u8], pool: &Pool) -> Bytes {
        self.owner.map_or_else(|| pool.copy(part), |owner| owner.slice_ref(part))
    }
}

/// What a protocol made of a [`Source`].
pub enum Step {
    /// A message of this length was handled, or is to be thrown away as it comes.
    Took(u64),
    /// The message has this length, and is not whole.
    Needs(usize),
    /// Not even its length is known.
    Partial,
    /// It and all that follows are deferred until the next [`Input::feed`].
    Defer,
    /// Nothing more is wanted.
    Stop,
}

pub struct NoMemory;

/// A connection's input that has not been handled yet.
#[derive(Default)]
pub struct Input {
    /// The start of an incomplete message, after `padding` bytes of padding.
    held: Vec<u8>,
    padding: usize,
    /// The length of `held` while a read has taken it away.
    lent: usize,
    /// The whole length of that message, or 0 if it is not known yet.
    needs: usize,
    /// Bytes that were deferred.
    deferred: Vec<u8>,
    /// How many of those have been handled since.
    handled: usize,
    /// How many bytes to throw away before the next message.
    skip: u64,
}

impl Input {
    pub fn len(&self) -> usize {
        self.held.len() + self.lent + self.deferred.len()
    }

    pub fn is_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Takes the start of a large message, for a read to add to, and says how much is missing.
    /// [`restore`](Self::restore) puts it back.
    pub fn lend(&mut self) -> Option<(Vec<u8>, usize)> {
        if self.needs < LARGE {
            return None;
        }
        let missing = (self.padding + self.needs).checked_sub(self.held.len())?;
        self.lent = self.held.len();
        Some((std::mem::take(&mut self.held), missing))
    }

    pub fn restore(&mut self, held: Vec<u8>) {
        self.held = held;
        self.lent = 0;
    }

    /// Gives `handle` each message of what was deferred, and then of `received`.
    pub fn feed(
        &mut self,
        received: &[u8],
        pool: &Pool,
        handle: impl FnMut(Source<'_>) -> Step,
    ) -> Result<(), NoMemory> {
        if self.deferred.is_empty() {
            let left = self.run(received, pool, handle)?;
            self.deferred.extend_from_slice(&received[received.len() - left..]);
            return Ok(());
        }
        let mut deferred = std::mem::take(&mut self.deferred);
        deferred.extend_from_slice(received);
        let left = self.run(&deferred[self.handled..], pool, handle)?;
        if left == 0 {
            self.handled = 0;
        } else {
            self.handled = deferred.len() - left;
            self.deferred = deferred;
        }
        Ok(())
    }

    /// Handles the messages in `bytes`, and gives how many bytes at their end are deferred.
    fn run(
        &mut self,
        mut bytes: &[u8],
        pool: &Pool,
        mut handle: impl FnMut(Source<'_>) -> Step,
    ) -> Result<usize, NoMemory> {
        loop {
            let skipped = bytes.len().min(self.skip.try_into().unwrap_or(usize::MAX));
            bytes = &bytes[skipped..];
            self.skip -= skipped as u64;
            let before = self.held.len().saturating_sub(self.padding);
            // A read into the lent buffer may have completed the message, with no new bytes here.
            let is_whole = before > 0 && before == self.needs;
            if bytes.is_empty() && !is_whole {
                return Ok(0);
            }
            let (step, added) = match before {
                0 => (handle(Source { bytes, is_fresh: true, owner: None }), bytes.len()),
                _ => self.join(bytes, pool, &mut handle),
            };
            match step {
                Step::Took(len) => {
                    (self.held, self.padding, self.needs) = Default::default();
                    self.skip = len - before as u64;
                    continue;
                }
                Step::Defer => return Ok(bytes.len()),
                Step::Stop => {
                    *self = Self::default();
                    return Ok(0);
                }
                Step::Needs(len) if len != self.needs => {
                    let (mut buffer, padding) = pool.take(len).ok_or(NoMemory)?;
                    buffer.extend_from_slice(&self.held);
                    (self.held, self.padding, self.needs) = (buffer, padding, len);
                }
                Step::Needs(_) | Step::Partial => {}
            }
            if before == 0 {
                self.held.extend_from_slice(bytes);
            }
            bytes = &bytes[added..];
        }
    }

    /// Adds to the held message, and handles it if it may be whole. Also gives how much was added.
    fn join(
        &mut self,
        bytes: &[u8],
        pool: &Pool,
        handle: &mut impl FnMut(Source<'_>) -> Step,
    ) -> (Step, usize) {
        let wanted =
            if self.needs > 0 { self.padding + self.needs - self.held.len() } else { STEP };
        let added = bytes.len().min(wanted);
        self.held.extend_from_slice(&bytes[..added]);
        let step = match self.needs {
            needs if self.held.len() < self.padding + needs => Step::Needs(needs),
            LARGE.. => {
                let whole = pool.freeze(std::mem::take(&mut self.held), self.padding);
                handle(Source { bytes: &whole, is_fresh: false, owner: Some(&whole) })
            }
            _ => handle(Source { bytes: &self.held, is_fresh: false, owner: None }),
        };
        (step, added)
    }
}
