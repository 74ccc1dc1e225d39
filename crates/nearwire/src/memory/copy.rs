//! Copying a message's bytes.

/// Like `copy_from_slice`. For a short message, two overlapping moves of a fixed size are quicker than
/// a call, and far quicker when the C library's code has left the caches.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    match from.len() {
        16..=32 => both_ends::<16>(to, from),
        33..=64 => both_ends::<32>(to, from),
        65..=128 => both_ends::<64>(to, from),
        8..16 => both_ends::<8>(to, from),
        _ => to.copy_from_slice(from),
    }
}

#[inline(always)]
fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..].copy_from_slice(&from[last..]);
}
