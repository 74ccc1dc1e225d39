//! Bytes that wait to be written.

use nearwire_proactor::Bytes;

/// Copied bytes are gathered in parts of about this size, so that growing never moves many.
const PART: usize = 64 << 10;

/// A queue of bytes. Small ones are copied together, and large ones are shared. Empty, it holds no
/// memory.
#[derive(Default)]
pub struct Outbox {
    parts: Vec<Bytes>,
    /// The bytes in `parts`.
    in_parts: usize,
    /// The part that copies are being appended to.
    tail: Vec<u8>,
}

impl Outbox {
    /// Fewer bytes than this are copied, which costs less than one more part in a vectored write.
    pub const SHARED_FROM: usize = 2048;

    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.in_parts + self.tail.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Gives its end to append to, with room for `len` bytes.
    pub fn reserve(&mut self, len: usize) -> &mut Vec<u8> {
        if self.tail.len() + len > PART.max(self.tail.capacity()) && !self.tail.is_empty() {
            self.seal();
            self.tail.reserve(len.max(PART));
        }
        self.tail.reserve(len);
        &mut self.tail
    }

    /// Appends a copy.
    pub fn write(&mut self, bytes: &[u8]) {
        self.reserve(bytes.len()).extend_from_slice(bytes);
    }

    /// Appends bytes, without a copy unless they are few.
    pub fn share(&mut self, bytes: Bytes) {
        if bytes.len() < Self::SHARED_FROM {
            return self.write(&bytes);
        }
        self.seal();
        self.in_parts += bytes.len();
        self.parts.push(bytes);
    }

    /// Takes all that it has.
    pub fn take(&mut self) -> Vec<Bytes> {
        self.seal();
        self.in_parts = 0;
        std::mem::take(&mut self.parts)
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            self.in_parts += self.tail.len();
            self.parts.push(std::mem::take(&mut self.tail).into());
        }
    }
}
