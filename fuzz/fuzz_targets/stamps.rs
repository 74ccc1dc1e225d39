//! Any bytes have no stamp, or one that encodes to the same bytes. One more stamp keeps them whole.
#![no_main]

use nearwire::embed::Stamp;

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    if let Some((payload, stamp)) = Stamp::split(message) {
        assert_eq!([payload, &stamp.encode(payload.len())].concat(), message);
    }
    let stamped = [message, &Stamp::default().encode(message.len())].concat();
    assert_eq!(Stamp::split(&stamped), Some((message, Stamp::default())));
});
