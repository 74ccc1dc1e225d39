//! Reading files that may change meanwhile, from disks that may be slow.
//!
//! No socket is ever given a file's own pages. `sendfile` only lends them, so a later write would
//! change bytes that count as sent: on loopback, until the client has read them. Bytes are copied
//! and then checked by a [`reader::Reader`], and a busy file gets a [`snapshot::Snapshot`] that is
//! safe to lend.

pub mod arena;
pub mod buffers;
pub mod download;
pub mod file_system;
pub mod helpers;
pub mod history;
pub mod reader;
pub mod snapshot;
pub mod stamp;
pub mod version;
