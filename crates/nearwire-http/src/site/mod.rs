//! What is served: from a request to a file, and from that to a response.

mod cache;
mod clock;
mod confine;
mod file;
mod listing;
mod media_type;
pub mod opener;
mod reply;
pub mod responder;
pub mod routes;
