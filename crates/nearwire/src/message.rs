//! Received messages, and the buffers that keep them from allocating.

use std::fmt;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nearwire_wire::units::format_size;

use crate::shm::Held;
use crate::shm::layout::FIRST_LINE;
use crate::{Error, ErrorKind, Result};

/// The longest message whose buffer is used again.
const LONGEST_SPARE: usize = 64 << 10;
/// How many messages a program can keep at once before receiving allocates.
const SPARES: usize = 64;

/// A received message. It derefs to its bytes.
///
/// It borrows nothing: it may outlive its receiver, move to another thread, and be dropped in any
/// order. A large message from `shm` is the shared memory itself.
pub struct Message {
    body: Body,
    tag: u8,
    // Boxed twice to be one word: most messages have none, and all are moved on the hot path.
    #[allow(clippy::box_collection)]
    fds: Option<Box<Vec<OwnedFd>>>,
}

pub(crate) enum Body {
    Inline { bytes: [u8; FIRST_LINE], len: usize },
    Spare(Arc<Vec<u8>>),
    Owned(Vec<u8>),
    Held(Held),
}

impl Body {
    #[inline(always)]
    pub fn inline(bytes: &[u8; FIRST_LINE], len: usize) -> Self {
        Self::Inline { bytes: *bytes, len }
    }
}

impl Message {
    #[inline(always)]
    pub(crate) fn new(tag: u8, body: Body) -> Self {
        Self { body, tag, fds: None }
    }

    pub(crate) fn with_fds(mut self, fds: Vec<OwnedFd>) -> Self {
        self.fds = (!fds.is_empty()).then(|| Box::new(fds));
        self
    }

    /// The tag that the message was sent with, or 0.
    #[inline]
    pub fn tag(&self) -> u8 {
        self.tag
    }

    /// Takes the descriptors that came with the message. Those left are closed with it.
    pub fn take_fds(&mut self) -> Vec<OwnedFd> {
        self.fds.take().map_or_else(Vec::new, |fds| *fds)
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.body {
            Body::Inline { bytes, len } => &bytes[..*len],
            Body::Spare(bytes) => bytes,
            Body::Owned(bytes) => bytes,
            Body::Held(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = self[..self.len().min(32)].escape_ascii();
        let more = if self.len() > 32 { "…" } else { "" };
        write!(f, "Message {{ tag: {}, len: {}, \"{start}{more}\" }}", self.tag, self.len())
    }
}

/// A receiver's buffers. One is free again when its message is dropped, on whichever thread.
#[derive(Debug, Default)]
pub(crate) struct Spares {
    buffers: Vec<Arc<Vec<u8>>>,
    last: usize,
}

impl Spares {
    /// Copies a message of any size.
    pub fn try_copy(&mut self, bytes: &[u8]) -> Result<Body> {
        if bytes.len() <= LONGEST_SPARE {
            return Ok(self.copy(bytes));
        }
        let mut owned = reserve(bytes.len())?;
        owned.extend_from_slice(bytes);
        Ok(Body::Owned(owned))
    }

    /// Copies a message of up to 64 KiB.
    pub fn copy(&mut self, bytes: &[u8]) -> Body {
        if bytes.len() <= FIRST_LINE {
            let mut line = [0; FIRST_LINE];
            line[..bytes.len()].copy_from_slice(bytes);
            return Body::inline(&line, bytes.len());
        }
        for index in (self.last..self.buffers.len()).chain(0..self.last) {
            let buffer = &mut self.buffers[index];
            if Arc::strong_count(buffer) == 1
                && let Some(free) = Arc::get_mut(buffer)
            {
                free.clear();
                free.extend_from_slice(bytes);
                self.last = index;
                return Body::Spare(Arc::clone(buffer));
            }
        }
        let buffer = Arc::new(bytes.to_vec());
        if self.buffers.len() == SPARES {
            self.buffers.swap_remove(self.last);
        }
        self.buffers.push(Arc::clone(&buffer));
        Body::Spare(buffer)
    }
}

/// An empty vector with room for `len` bytes, or an error in place of an abort.
pub(crate) fn reserve(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match bytes.try_reserve_exact(len) {
        Ok(()) => Ok(bytes),
        Err(_) => {
            Err(Error::new(ErrorKind::Exhausted, format!("cannot allocate {}", format_size(len))))
        }
    }
}
