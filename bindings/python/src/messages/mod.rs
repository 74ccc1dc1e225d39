//! The Python classes of what the ends send and receive.

pub mod array;
pub mod batch;
pub mod bytes_like;
pub mod loan;
pub mod message;
pub mod request;
