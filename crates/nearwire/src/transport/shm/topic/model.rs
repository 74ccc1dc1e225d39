//! Runs the real broadcast ring under loom, with a writer that overwrites and revokes.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU64;
use loom::thread;

use super::broadcast_ring::{Reader, Writer};
use crate::memory::layout::{LINE, RECEIVER, RING, SENDER, SlotHeader, slot_kind};
use crate::transport::shm::ring::model::{Model, explore};

fn ring(slots: usize, depth: usize) -> (Writer<Model>, Reader<Model>) {
    let words = (RING..RING + slots * LINE).step_by(8).chain([SENDER.position, RECEIVER.position]);
    let memory = Model::with_words(slots, words);
    (Writer::new(memory.clone()), Reader::new(memory, depth))
}

/// Reads with `take` while the writer runs and once more afterwards, and checks the count.
fn drain(
    mut reader: Reader<Model>,
    writer: thread::JoinHandle<()>,
    sent: u64,
    mut take: impl FnMut(&Reader<Model>, SlotHeader, [u64; 7]) -> bool,
) {
    let (mut writer, mut received, mut missed, mut last) = (Some(writer), 0, 0, None);
    loop {
        match reader.peek(&mut missed).unwrap() {
            Some((header, words)) => {
                assert_eq!(u64::from(header.tag()), reader.position(), "the wrong message");
                assert_eq!(received + missed, reader.position(), "a wrong count");
                match take(&reader, header, words) {
                    true => (received, last) = (received + 1, Some(reader.position())),
                    false => missed += 1,
                }
                reader.advance();
            }
            None => match writer.take() {
                Some(writer) => writer.join().unwrap(),
                None => break,
            },
        }
    }
    assert_eq!((received + missed, last), (sent, Some(sent - 1)));
    assert_eq!(reader.written(), reader.position());
}

#[test]
fn an_overwritten_line_is_counted_and_never_torn() {
    explore(|| {
        let (mut writer, reader) = ring(2, 1);
        let writer = thread::spawn(move || {
            (0..3).for_each(|number| {
                _ = writer.push(slot_kind::INLINE, number, 16, &[u64::from(number) + 1; 2])
            });
        });
        drain(reader, writer, 3, |reader, _, words| {
            assert_eq!(words[..2], [reader.position() + 1; 2], "a torn message");
            true
        });
    });
}

#[test]
fn a_small_message_whose_chunk_is_used_again_is_never_delivered() {
    explore(|| {
        let (mut writer, reader) = ring(2, 1);
        let chunk = Rc::new(AtomicU64::new(0));
        let shared = Rc::clone(&chunk);
        let writer = thread::spawn(move || {
            shared.store(7, Relaxed);
            writer.push(slot_kind::SMALL, 0, 0, &[]);
            for number in 1..3 {
                assert!(!writer.is_past(0));
                writer.push(slot_kind::INLINE, number, 0, &[]);
            }
            assert!(writer.is_past(0));
            shared.store(8, Relaxed);
        });
        drain(reader, writer, 3, |reader, header, _| {
            let copy = (header.kind() == slot_kind::SMALL).then(|| chunk.load(Relaxed));
            let intact = copy.is_none() || reader.is_intact();
            assert!(!intact || copy != Some(8), "a torn message");
            intact
        });
    });
}

#[test]
fn a_large_message_is_either_claimed_or_revoked() {
    explore(|| {
        let (mut writer, reader) = ring(2, 1);
        // loom reports a read of a chunk that is not ordered against both of its writes.
        let chunk = Rc::new(loom::cell::UnsafeCell::new(()));
        let owners = Rc::new(std::cell::Cell::new(0));
        let (shared, revoked) = (Rc::clone(&chunk), Rc::clone(&owners));
        let writer = thread::spawn(move || {
            shared.with_mut(|_| ());
            let header = writer.push(slot_kind::LARGE, 0, 0, &[7]);
            writer.push(slot_kind::INLINE, 1, 0, &[]);
            if writer.revoke(0, header) {
                revoked.set(revoked.get() + 1);
                shared.with_mut(|_| ());
            }
            writer.push(slot_kind::LARGE, 2, 0, &[9]);
        });
        drain(reader, writer, 3, |reader, header, words| {
            let claimed = header.kind() == slot_kind::LARGE && reader.claim(header);
            assert!(!claimed || words[0] == 7 + reader.position(), "another message's place");
            if claimed && reader.position() == 0 {
                owners.set(owners.get() + 1);
                chunk.with(|_| ());
            }
            claimed || header.kind() == slot_kind::INLINE
        });
        assert_eq!(owners.get(), 1);
    });
}
