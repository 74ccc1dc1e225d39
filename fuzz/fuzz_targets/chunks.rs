//! Any records are assembled or refused, and no message passes the limit.
#![no_main]

use nearwire_wire::chunk::Assembler;

libfuzzer_sys::fuzz_target!(|records: Vec<&[u8]>| {
    let mut assembler = Assembler::new(16);
    for record in records {
        if let Ok(Some((_, message))) = assembler.push(record) {
            assert!(message.len() <= 16);
        }
    }
});
