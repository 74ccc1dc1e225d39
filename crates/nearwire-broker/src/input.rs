//! Joins received bytes into whole messages. Those that come whole are read where they are.

use std::sync::{Arc, Mutex, PoisonError};

use nearwire_proactor::Bytes;
use nearwire_wire::frame::{LONGEST_LEAD, lead};

/// From this size on, a message's buffer is used again, and the socket is read straight into it.
const LARGE: usize = 32 << 10;
/// A message of unknown length is given this much more at a time. No line is longer.
const STEP: usize = 5 << 10;
/// How many buffers are kept, and how many bytes in all.
const KEPT: [usize; 2] = [64, 32 << 20];

/// Buffers whose pages are there already. Fresh ones cost several times the copy into them.
#[derive(Clone, Default)]
pub struct Pool(Arc<Mutex<Vec<Vec<u8>>>>);

/// With how much at its start is padding.
struct Pooled(Vec<u8>, usize, Pool);

impl Pool {
    /// Also gives how much padding it starts with.
    fn take(&self, len: usize) -> Option<(Vec<u8>, usize)> {
        if len < LARGE {
            return Some((Vec::with_capacity(len), 0));
        }
        // Messages of about one size can then share buffers.
        let len = len.next_multiple_of(4096) + LONGEST_LEAD;
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let fit = kept.iter().rposition(|buffer| (len..2 * len).contains(&buffer.capacity()));
        let mut buffer = fit.map_or_else(Vec::new, |index| kept.remove(index));
        buffer.try_reserve_exact(len).ok()?;
        let lead = lead(&mut buffer);
        Some((buffer, lead))
    }

    fn freeze(&self, buffer: Vec<u8>, lead: usize) -> Bytes {
        Bytes::from_owner(Pooled(buffer, lead, self.clone()))
    }

    pub fn copy(&self, bytes: &[u8]) -> Bytes {
        match (bytes.len() >= LARGE).then(|| self.take(bytes.len())).flatten() {
            Some((mut buffer, lead)) => {
                buffer.extend_from_slice(bytes);
                self.freeze(buffer, lead)
            }
            None => Bytes::copy_from_slice(bytes),
        }
    }
}

impl AsRef<[u8]> for Pooled {
    fn as_ref(&self) -> &[u8] {
        &self.0[self.1..]
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let mut kept = self.2.0.lock().unwrap_or_else(PoisonError::into_inner);
        self.0.clear();
        kept.push(std::mem::take(&mut self.0));
        while kept.len() > KEPT[0] || kept.iter().map(Vec::capacity).sum::<usize>() > KEPT[1] {
            kept.remove(0);
        }
    }
}

/// Bytes that start with a message.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub bytes: &'a [u8],
    /// Whether none of it has been looked at before, so that it may be put off.
    pub is_fresh: bool,
    owner: Option<&'a Bytes>,
}

impl<'a> Source<'a> {
    pub fn of(bytes: &'a [u8]) -> Self {
        Self { bytes, is_fresh: false, owner: None }
    }

    /// A part of it, to keep.
    pub fn share(&self, part: &[u8], pool: &Pool) -> Bytes {
        self.owner.map_or_else(|| pool.copy(part), |owner| owner.slice_ref(part))
    }
}

/// What became of a [`Source`].
pub enum Step {
    /// A message of this length was handled, or is to be thrown away as it comes.
    Took(u64),
    /// The message has this length, and is not whole.
    Needs(usize),
    /// Not even its length is known.
    Partial,
    /// It and all that follows must wait.
    Later,
    /// Nothing more is wanted.
    Stop,
}

pub struct NoMemory;

#[derive(Default)]
pub struct Input {
    /// The start of a message after `lead` bytes of padding, and its whole length or 0.
    held: Vec<u8>,
    lead: usize,
    /// How much of it a read has.
    lent: usize,
    needs: usize,
    /// What was put off, and how much of that has been handled since.
    later: Vec<u8>,
    handled: usize,
    skip: u64,
}

impl Input {
    pub fn len(&self) -> usize {
        self.held.len() + self.lent + self.later.len()
    }

    pub fn is_put_off(&self) -> bool {
        !self.later.is_empty()
    }

    /// The start of a large message and how much is missing, for a read to add to.
    pub fn lend(&mut self) -> Option<(Vec<u8>, usize)> {
        let missing = (self.lead + self.needs)
            .checked_sub(self.held.len())
            .filter(|_| self.needs >= LARGE)?;
        self.lent = self.held.len();
        Some((std::mem::take(&mut self.held), missing))
    }

    pub fn restore(&mut self, held: Vec<u8>) {
        (self.held, self.lent) = (held, 0);
    }

    /// Gives `handle` what was put off, and then `received`.
    pub fn feed(
        &mut self,
        received: &[u8],
        pool: &Pool,
        handle: impl FnMut(Source<'_>) -> Step,
    ) -> Result<(), NoMemory> {
        if self.later.is_empty() {
            let left = self.run(received, pool, handle)?;
            self.later.extend_from_slice(&received[received.len() - left..]);
            return Ok(());
        }
        let mut later = std::mem::take(&mut self.later);
        later.extend_from_slice(received);
        let left = self.run(&later[self.handled..], pool, handle)?;
        (self.handled, self.later) =
            if left == 0 { Default::default() } else { (later.len() - left, later) };
        Ok(())
    }

    /// Gives how many bytes were put off.
    fn run(
        &mut self,
        mut bytes: &[u8],
        pool: &Pool,
        mut handle: impl FnMut(Source<'_>) -> Step,
    ) -> Result<usize, NoMemory> {
        loop {
            let skipped = bytes.len().min(self.skip.try_into().unwrap_or(usize::MAX));
            (bytes, self.skip) = (&bytes[skipped..], self.skip - skipped as u64);
            let before = self.held.len().saturating_sub(self.lead);
            if bytes.is_empty() && (before == 0 || before != self.needs) {
                return Ok(0);
            }
            let (step, added) = match before {
                0 => (handle(Source { bytes, is_fresh: true, owner: None }), bytes.len()),
                _ => self.join(bytes, pool, &mut handle),
            };
            match step {
                Step::Took(len) => {
                    (self.held, self.lead, self.needs) = Default::default();
                    self.skip = len - before as u64;
                    continue;
                }
                Step::Later => return Ok(bytes.len()),
                Step::Stop => {
                    *self = Self::default();
                    return Ok(0);
                }
                Step::Needs(len) if len != self.needs => {
                    let (mut buffer, lead) = pool.take(len).ok_or(NoMemory)?;
                    buffer.extend_from_slice(&self.held);
                    (self.held, self.lead, self.needs) = (buffer, lead, len);
                }
                Step::Needs(_) | Step::Partial => {}
            }
            self.held.extend_from_slice(if before == 0 { bytes } else { &[] });
            bytes = &bytes[added..];
        }
    }

    /// Adds to the held message, and gives how much.
    fn join(
        &mut self,
        bytes: &[u8],
        pool: &Pool,
        handle: &mut impl FnMut(Source<'_>) -> Step,
    ) -> (Step, usize) {
        let added = bytes.len().min(if self.needs > 0 {
            self.lead + self.needs - self.held.len()
        } else {
            STEP
        });
        self.held.extend_from_slice(&bytes[..added]);
        let step = match self.needs {
            needs if self.held.len() < self.lead + needs => Step::Needs(needs),
            LARGE.. => {
                let whole = pool.freeze(std::mem::take(&mut self.held), self.lead);
                handle(Source { bytes: &whole, is_fresh: false, owner: Some(&whole) })
            }
            _ => handle(Source::of(&self.held)),
        };
        (step, added)
    }
}
