//! Large buffers that are used again. `malloc` gives such memory back to the kernel, and the page
//! faults of getting it anew would double the cost of a download.

use std::sync::Mutex;

use nearwire_proactor::Bytes;

use super::helpers::lock;

pub const SIZE: usize = 256 << 10;
/// No more than this many wait to be used.
const MAX_SPARE: usize = 64;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

struct Lent(Vec<u8>);

/// An empty buffer with room for at least `len` bytes.
pub fn take(len: usize) -> Vec<u8> {
    if len <= SIZE / 4 || len > SIZE {
        return Vec::with_capacity(len);
    }
    let spare = lock(&SPARE).pop();
    spare.unwrap_or_else(|| Vec::with_capacity(SIZE))
}

/// Has a buffer come back once nothing refers to its bytes.
pub fn lend(buffer: Vec<u8>) -> Bytes {
    if buffer.capacity() == SIZE { Bytes::from_owner(Lent(buffer)) } else { buffer.into() }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let mut spare = lock(&SPARE);
        if spare.len() < MAX_SPARE {
            self.0.clear();
            spare.push(std::mem::take(&mut self.0));
        }
    }
}
