//! Recordings, which are MCAP files. `docs/formats.md` has their layout.
//!
//! ```text
//! writer      a file: its header, its chunks and its summary
//! └─ encode   a batch as one chunk
//! order       a file's blocks, by time, and their messages merged
//! ├─ contents what a first walk through the file finds: its channels, and how it ends
//! ├─ decode   one block as a batch
//! └─ walk     finds the blocks: chunks, and rows of messages outside chunks
//! batch       messages in memory
//! format      what Nearwire keeps in MCAP's channels, and the limits
//! ```

pub mod batch;
pub mod contents;
mod decode;
mod encode;
pub mod format;
pub mod order;
mod walk;
pub mod writer;

#[cfg(test)]
mod tests;
