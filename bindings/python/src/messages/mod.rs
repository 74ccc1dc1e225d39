//! The Python classes of what the ends send and receive.

pub mod array;
pub mod array_loans;
pub mod batch;
pub mod bytes_like;
pub mod content;
pub mod decoding;
pub mod loan;
pub mod message;
pub mod object;
pub mod parts;
pub mod peer;
pub mod private_bytes;
pub mod request;
pub mod table;
pub mod tensor;
