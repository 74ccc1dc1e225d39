//! A queue keeps the `?schema` of the first end that had one, in its header.

use std::sync::atomic::Ordering::SeqCst;

use nearwire_wire::queue::{SCHEMA, SCHEMA_KEY, schema_key};
use rustix::io::{pread, pwrite};

use super::store::Store;
use crate::address::options::LONGEST_SCHEMA;
use crate::error::{Doing, Error, Result};

/// Gives the queue this schema if it has none, and fails if it has another.
pub fn set_or_compare(store: &Store, ours: &str) -> Result<()> {
    // One store decides between ends that open at once. The text is only for the error.
    let key = schema_key(ours).to_le();
    let earlier = store.word(SCHEMA_KEY).compare_exchange(0, key, SeqCst, SeqCst).err();
    let mut text = [0; LONGEST_SCHEMA];
    pread(&store.file, &mut text, SCHEMA as u64).doing("read the queue's schema")?;
    let theirs = String::from_utf8_lossy(&text);
    let theirs = theirs.trim_end_matches('\0');
    if earlier.is_some_and(|earlier| earlier != key) {
        let error = Error::other_schema(ours, "the queue", theirs);
        return Err(error.remedy("give both the same ?schema, or use another file"));
    }
    if theirs != ours {
        text.fill(0);
        text[..ours.len()].copy_from_slice(ours.as_bytes());
        pwrite(&store.file, &text, SCHEMA as u64).doing("write the queue's schema")?;
    }
    Ok(())
}
