//! Any bytes decode to the same messages, however they are split.
#![no_main]

use nearwire_wire::frame::{Decoder, Framing};

const LIMIT: usize = 300;

/// The messages, and whether the stream was refused after them.
fn decode(framing: Framing, mut bytes: &[u8], step: usize) -> (Vec<(u8, Vec<u8>)>, bool) {
    let (mut decoder, mut messages) = (Decoder::new(framing, LIMIT), Vec::new());
    loop {
        match decoder.next_frame() {
            Err(_) => return (messages, true),
            Ok(Some((tag, payload))) => {
                assert!(payload.len() <= LIMIT);
                messages.push((tag, payload.to_vec()));
            }
            Ok(None) if bytes.is_empty() => return (messages, false),
            Ok(None) => {
                let space = decoder.space().unwrap();
                let (piece, rest) = bytes.split_at(space.len().min(step).min(bytes.len()));
                space[..piece.len()].copy_from_slice(piece);
                decoder.filled(piece.len());
                bytes = rest;
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (step, bytes) = (usize::from(input.0) + 1, input.1);
    for framing in [Framing::Frames, Framing::Lines] {
        assert_eq!(decode(framing, bytes, step), decode(framing, bytes, usize::MAX));
    }
    let pieces = decode(Framing::None, bytes, step).0;
    assert_eq!(pieces.into_iter().flat_map(|(_, piece)| piece).collect::<Vec<_>>(), bytes);
});
