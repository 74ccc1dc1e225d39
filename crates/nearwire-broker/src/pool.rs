//! Buffers for large messages, which are used again. Faulting in the pages of a fresh buffer costs
//! several times as much as copying into it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nearwire_proactor::Bytes;
use nearwire_sys::page;

/// From this size on, a message's buffer is pooled, and the socket is read straight into it.
pub const LARGE: usize = 32 << 10;
const MAX_KEPT_BUFFERS: usize = 64;
const MAX_KEPT_BYTES: usize = 32 << 20;

/// The free buffers, oldest first.
#[derive(Clone, Default)]
pub struct Pool(Arc<Mutex<Vec<Vec<u8>>>>);

/// A message in a buffer that goes back to the pool when this is dropped.
struct Pooled {
    buffer: Vec<u8>,
    /// The bytes in front of the message.
    padding: usize,
    pool: Pool,
}

impl Pool {
    /// Gives a buffer with room for `len` more bytes, and the length of the padding that it starts
    /// with. `None` if there is no memory.
    pub fn take(&self, len: usize) -> Option<(Vec<u8>, usize)> {
        if len < LARGE {
            return Some((Vec::with_capacity(len), 0));
        }
        // Rounding up lets messages of about the same size use each other's buffers.
        let len = len.next_multiple_of(4096) + page::MAX_PADDING;
        let mut kept = self.kept();
        let fit = kept.iter().rposition(|buffer| (len..2 * len).contains(&buffer.capacity()));
        let mut buffer = fit.map_or_else(Vec::new, |index| kept.remove(index));
        buffer.try_reserve_exact(len).ok()?;
        let padding = page::pad(&mut buffer);
        Some((buffer, padding))
    }

    /// Makes a filled buffer from [`take`](Self::take) a message that can be shared.
    pub fn freeze(&self, buffer: Vec<u8>, padding: usize) -> Bytes {
        Bytes::from_owner(Pooled { buffer, padding, pool: self.clone() })
    }

    pub fn copy(&self, bytes: &[u8]) -> Bytes {
        if bytes.len() >= LARGE
            && let Some((mut buffer, padding)) = self.take(bytes.len())
        {
            buffer.extend_from_slice(bytes);
            return self.freeze(buffer, padding);
        }
        Bytes::copy_from_slice(bytes)
    }

    fn kept(&self) -> MutexGuard<'_, Vec<Vec<u8>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsRef<[u8]> for Pooled {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[self.padding..]
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let mut kept = self.pool.kept();
        self.buffer.clear();
        kept.push(std::mem::take(&mut self.buffer));
        while kept.len() > MAX_KEPT_BUFFERS
            || kept.iter().map(Vec::capacity).sum::<usize>() > MAX_KEPT_BYTES
        {
            kept.remove(0);
        }
    }
}
