//! Copying a message's bytes.
#![allow(unsafe_code)]

/// glibc copies more than this with `rep movsb`. On AMD processors that is slow for a few kilobytes,
/// unless both addresses are aligned alike. So a message for a ring or a slot is copied in such pieces.
pub const PIECE: usize = 2048;

/// Like `copy_from_slice`. For a short message, two overlapping moves of a fixed size are quicker than
/// a call, and far quicker when the C library's code has left the caches.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    match from.len() {
        16..=32 => both_ends::<16>(to, from),
        33..=64 => both_ends::<32>(to, from),
        65..=128 => both_ends::<64>(to, from),
        8..16 => both_ends::<8>(to, from),
        ..=PIECE => to.copy_from_slice(from),
        _ => by_pieces(to, from),
    }
}

#[inline(never)]
fn by_pieces(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    to.chunks_mut(PIECE).zip(from.chunks(PIECE)).for_each(|(to, from)| to.copy_from_slice(from));
}

#[inline(always)]
fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    let last = from.len() - N;
    by_words(&mut to[..N], &from[..N]);
    by_words(&mut to[last..], &from[last..]);
}

/// A program has usually just stored its message field by field. A load that spans two such stores has
/// to wait until they have reached the cache, behind the ring's own slow stores. A load of four bytes
/// gets its value straight from the store.
#[inline(always)]
fn by_words(to: &mut [u8], from: &[u8]) {
    #[repr(C, packed)]
    struct Unaligned(u32);

    for (to, from) in to.as_chunks_mut::<4>().0.iter_mut().zip(from.as_chunks::<4>().0) {
        // SAFETY: `from` is four bytes, and the type needs no alignment. The read is volatile so that
        // the compiler does not join it with its neighbours.
        let word = unsafe { from.as_ptr().cast::<Unaligned>().read_volatile() };
        *to = { word.0 }.to_ne_bytes();
    }
}
