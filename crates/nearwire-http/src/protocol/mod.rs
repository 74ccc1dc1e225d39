//! HTTP without sockets: bytes in, requests to a responder, bytes out.

pub mod conditions;
pub mod encoding;
mod header;
pub mod http1;
pub mod http2;
pub mod prepared;
pub mod range;
pub mod request;
pub mod responder;
pub mod response;
pub mod target;
