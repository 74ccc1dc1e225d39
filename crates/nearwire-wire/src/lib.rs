//! Nearwire's codecs. They take and give bytes, and do no I/O.
//!
//! ```
//! use nearwire_wire::frame::{Decoder, Header};
//!
//! let bytes = [Header::new(5, 7).as_bytes(), b"hello"].concat();
//!
//! let mut decoder = Decoder::new(1024);
//! decoder.space()?[..bytes.len()].copy_from_slice(&bytes);
//! decoder.filled(bytes.len());
//! assert_eq!(decoder.next_frame()?, Some((7, &b"hello"[..])));
//! # Ok::<(), nearwire_wire::frame::Error>(())
//! ```

pub mod frame;
pub mod units;
