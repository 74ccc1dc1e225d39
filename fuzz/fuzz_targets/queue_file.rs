//! A queue file with any changes is read or refused, and reading it writes nothing.
#![no_main]

const VALID: &[u8] = include_bytes!("../../crates/nearwire/tests/fixtures/version-1.queue");

libfuzzer_sys::fuzz_target!(|input: (Option<u16>, Vec<(u16, &[u8])>)| {
    let mut bytes = VALID.to_vec();
    for (at, patch) in input.1 {
        bytes
            .iter_mut()
            .skip(usize::from(at) % VALID.len())
            .zip(patch)
            .for_each(|(byte, new)| *byte = *new);
    }
    bytes.resize(input.0.map_or(VALID.len(), usize::from), 0);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &bytes).unwrap();

    let mut kept = Vec::new();
    if let Ok(mut rx) = nearwire::Receiver::open(format!("file://{}", file.path().display())) {
        kept.extend(std::iter::from_fn(|| rx.try_recv().ok().flatten()));
    }
    assert!(kept.iter().map(|message| message.len() + 9).sum::<usize>() <= bytes.len());
    assert!(std::fs::read(&file).unwrap() == bytes);
});
