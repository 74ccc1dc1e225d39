//! Any header of parts is refused, or gives aligned parts that lie in order inside the message.
#![no_main]

use nearwire::parts::{ALIGNMENT, Parts};

libfuzzer_sys::fuzz_target!(|rest: &[u8]| {
    for message in [rest, &[b"NWPT\x01\0", rest].concat()] {
        let Ok(parts) = Parts::read(message) else { continue };
        let mut end = 0;
        for (range, part) in parts.ranges().iter().zip(parts.iter()) {
            assert!(
                range.start >= end && range.start % ALIGNMENT == 0 && range.len() == part.len()
            );
            end = range.end;
        }
        assert!(end <= message.len());
    }
});
