//! A queue file with any changes is refused and left alone, or is read to its end.
#![no_main]

const VALID: [&[u8]; 2] = [
    include_bytes!("../../crates/nearwire/tests/fixtures/version-1.queue"),
    include_bytes!("../../crates/nearwire/tests/fixtures/version-2.queue"),
];

/// An offset, and the bytes to write there.
type Patch<'a> = (u16, &'a [u8]);

libfuzzer_sys::fuzz_target!(|input: (bool, Option<u16>, Vec<Patch<'_>>)| {
    let (is_second, len, patches) = input;
    let mut bytes = VALID[usize::from(is_second)].to_vec();
    for (at, patch) in patches {
        let at = usize::from(at) % bytes.len();
        bytes[at..].iter_mut().zip(patch).for_each(|(byte, new)| *byte = *new);
    }
    bytes.resize(len.map_or(bytes.len(), usize::from), 0);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &bytes).unwrap();

    let address = format!("file://{}", file.path().display());
    let Ok(mut rx) = nearwire::Receiver::open(&address) else {
        return assert!(std::fs::read(&file).unwrap() == bytes);
    };
    // Each message and each error uses up some of the ring.
    let most = bytes.len() / 8;
    let found: Vec<_> = std::iter::from_fn(|| rx.try_recv().transpose()).take(most).collect();
    assert!(found.len() < most);
    assert!(found.iter().flatten().map(|message| message.len() + 9).sum::<usize>() <= bytes.len());

    // Finishing the youngest first leaves gaps, and moves the others.
    found.into_iter().rev().for_each(drop);
    drop(rx);
    assert!(nearwire::Receiver::open(&address).unwrap().try_recv().unwrap().is_none());
});
