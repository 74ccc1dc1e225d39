//! A queue keeps the `?schema` of the first end that had one, in its header.

use std::sync::atomic::Ordering::SeqCst;

use nearwire_wire::queue::{SCHEMA, SCHEMA_KEY, schema_key};
use rustix::io::{pread, pwrite};

use super::store::Store;
use crate::address::options::LONGEST_SCHEMA;
use crate::error::{Doing, Error, Result};

/// Fails if the queue has a schema other than `ours`.
pub fn compare(store: &Store, ours: Option<&str>) -> Result<()> {
    let Some(ours) = ours else { return Ok(()) };
    if [0, schema_key(ours).to_le()].contains(&store.word(SCHEMA_KEY).load(SeqCst)) {
        return Ok(());
    }
    let error = Error::other_schema(ours, "the queue", &read_name(store)?);
    Err(error.remedy("give both the same ?schema, or use another file"))
}

/// Like [`compare`], but it gives the schema to a queue that has none. It is the last step of an
/// open, so that an end which fails to open leaves no schema behind.
pub fn set_or_compare(store: &Store, ours: Option<&str>) -> Result<()> {
    let Some(name) = ours else { return Ok(()) };
    // One store decides between ends that open at once. The text is only for the error.
    let _ = store.word(SCHEMA_KEY).compare_exchange(0, schema_key(name).to_le(), SeqCst, SeqCst);
    compare(store, ours)?;
    if read_name(store)? != name {
        let mut text = [0; LONGEST_SCHEMA];
        text[..name.len()].copy_from_slice(name.as_bytes());
        pwrite(&store.file, &text, SCHEMA as u64).doing("write the queue's schema")?;
    }
    Ok(())
}

fn read_name(store: &Store) -> Result<String> {
    let mut text = [0; LONGEST_SCHEMA];
    pread(&store.file, &mut text, SCHEMA as u64).doing("read the queue's schema")?;
    Ok(String::from_utf8_lossy(&text).trim_end_matches('\0').into())
}
