//! Memory that is filled first and sent afterwards.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::alloc::zeroed;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::pool::Chunk;

/// A message being written in place. It derefs to its bytes.
///
/// On `shm` it is the shared memory itself, aligned to 64 bytes, and starts out holding whatever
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
    Private(Vec<u8>),
}

impl Loan {
    pub(crate) fn shared(chunk: Chunk, len: usize) -> Self {
        Self { space: Space::Shared(chunk), len, tag: 0, is_sent: false }
    }

    pub(crate) fn private(len: usize) -> Result<Self> {
        Ok(Self { space: Space::Private(zeroed(len)?), len, tag: 0, is_sent: false })
    }

    pub(crate) fn chunk(&self) -> Option<&Chunk> {
        match &self.space {
            Space::Shared(chunk) => Some(chunk),
            Space::Private(_) => None,
        }
    }

    /// Leaves the loan empty. The chunk is shrunk to the loan's length, since limits on queued
    /// memory count the lengths of messages.
    pub(crate) fn take_chunk(&mut self) -> Option<Chunk> {
        let len = std::mem::take(&mut self.len);
        match std::mem::replace(&mut self.space, Space::Private(Vec::new())) {
            Space::Shared(mut chunk) => {
                chunk.shrink(len);
                Some(chunk)
            }
            Space::Private(_) => None,
        }
    }

    /// Lets go of the memory, which the receiver may be reading by now.
    pub(crate) fn mark_sent(&mut self) {
        *self = Self { space: Space::Private(Vec::new()), len: 0, tag: 0, is_sent: true };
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
            Space::Private(bytes) => &bytes[..self.len],
        }
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.space {
            Space::Shared(chunk) => &mut chunk.bytes_mut()[..self.len],
            Space::Private(bytes) => &mut bytes[..self.len],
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
