//! Memory that is filled first and sent afterwards.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::alloc::zeroed_aligned;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::pool::Chunk;

/// A message being written in place. It derefs to its bytes.
///
/// It is aligned to 64 bytes. On `shm` it is the shared memory itself, and starts out holding whatever
/// an earlier message on this channel left there. Dropped instead of sent, it sends nothing. It
/// may outlive its sender and move to another thread.
pub struct Loan {
    space: Space,
    pub(crate) len: usize,
    pub(crate) tag: u8,
    is_sent: bool,
}

enum Space {
    Shared(Chunk),
    /// A buffer, and the aligned place in it where the message starts.
    Private(Vec<u8>, usize),
}

impl Loan {
    pub(crate) fn shared(chunk: Chunk, len: usize) -> Self {
        Self { space: Space::Shared(chunk), len, tag: 0, is_sent: false }
    }

    pub(crate) fn private(len: usize) -> Result<Self> {
        let (buffer, start) = zeroed_aligned(len)?;
        Ok(Self { space: Space::Private(buffer, start), len, tag: 0, is_sent: false })
    }

    pub(crate) fn chunk(&self) -> Option<&Chunk> {
        match &self.space {
            Space::Shared(chunk) => Some(chunk),
            Space::Private(..) => None,
        }
    }

    /// Leaves the loan empty. The chunk is shrunk to the loan's length, since limits on queued
    /// memory count the lengths of messages.
    pub(crate) fn take_chunk(&mut self) -> Option<Chunk> {
        let len = std::mem::take(&mut self.len);
        match std::mem::replace(&mut self.space, Space::Private(Vec::new(), 0)) {
            Space::Shared(mut chunk) => {
                chunk.shrink(len);
                Some(chunk)
            }
            Space::Private(..) => None,
        }
    }

    /// Lengthens the message by `bytes`, if its memory has room for them.
    pub(crate) fn append(&mut self, bytes: &[u8]) -> bool {
        let space = match &mut self.space {
            Space::Shared(chunk) if !chunk.is_here() => return false,
            Space::Shared(chunk) => chunk.bytes_mut(),
            Space::Private(buffer, start) => &mut buffer[*start..],
        };
        let Some(place) = space[self.len..].get_mut(..bytes.len()) else { return false };
        place.copy_from_slice(bytes);
        self.len += bytes.len();
        true
    }

    /// Lets go of the memory, which the receiver may be reading by now.
    pub(crate) fn mark_sent(&mut self) {
        drop(self.take());
    }

    /// Moves the loan out, and leaves one that counts as sent.
    pub(crate) fn take(&mut self) -> Self {
        let sent = Self { space: Space::Private(Vec::new(), 0), len: 0, tag: 0, is_sent: true };
        std::mem::replace(self, sent)
    }

    /// Refuses a loan that has been sent, which would otherwise go again as an empty message.
    #[inline]
    pub(crate) fn check_unsent(&self) -> Result<()> {
        if self.is_sent {
            let error = Error::new(ErrorKind::InvalidData, "this loan has been sent");
            return Err(error.remedy("take a new loan for each message"));
        }
        Ok(())
    }

    /// Whether a `_within` call has sent this loan, and so left it empty. It cannot be sent again.
    pub fn is_sent(&self) -> bool {
        self.is_sent
    }

    /// Sets the tag that the message will carry.
    pub fn set_tag(&mut self, tag: u8) {
        self.tag = tag;
    }

    /// Shortens the message to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for Loan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.space {
            Space::Shared(chunk) => &chunk.bytes()[..self.len],
            Space::Private(buffer, start) => &buffer[*start..][..self.len],
        }
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.space {
            Space::Shared(chunk) => &mut chunk.bytes_mut()[..self.len],
            Space::Private(buffer, start) => &mut buffer[*start..][..self.len],
        }
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Loan {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("tag", &self.tag).field("len", &self.len).finish()
    }
}
