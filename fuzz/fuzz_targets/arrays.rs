//! Any parts are refused as named arrays, or give arrays whose items fit their shapes.
#![no_main]

use nearwire::arrays::Arrays;
use nearwire::parts::{Kind, Layout};

libfuzzer_sys::fuzz_target!(|parts: Vec<&[u8]>| {
    // The outer header is valid, so that the search reaches the names and the arrays' own headers.
    let layout = Layout::of_kind(Kind::Arrays, parts.iter().map(|part| part.len())).unwrap();
    let mut message = vec![0; layout.message_len()];
    layout.write(&mut message).unwrap().zip(parts).for_each(|(to, part)| to.copy_from_slice(part));
    let Ok(arrays) = Arrays::read(&message) else { return };
    for (name, layout, items) in arrays.iter() {
        assert_eq!(items.len(), layout.item_size() * layout.shape().iter().product::<usize>());
        assert_eq!(arrays.get(name).unwrap().1.as_ptr(), items.as_ptr());
    }
});
