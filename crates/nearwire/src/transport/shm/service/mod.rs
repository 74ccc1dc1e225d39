//! Services: a two-way connection for each client, with requests one way and answers the other.
//!
//! ```text
//! client ── channel::sender ──── requests ───▶ channel::receiver ── server
//! client ── answer_reader ◀────── answers ──── answer_sender ────── a request, on any thread
//! ```
//!
//! Where several servers have one name, the requests take another way, which is in `shared`.

mod answer_reader;
pub mod answer_sender;
pub mod client;
pub mod server;
pub mod shared;
