//! Services: a two-way connection for each client, with requests one way and answers the other.
//!
//! ```text
//! client ── channel::sender ──── requests ───▶ channel::receiver ── server
//! client ── channel::receiver ◀── answers ──── answer_sender ────── a request, on any thread
//! ```

pub mod answer_sender;
pub mod client;
pub mod server;
