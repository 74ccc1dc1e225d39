//! Nearwire's codecs. They take and give bytes, and do no I/O.
//!
//! ```
//! use nearwire_wire::frame::{Decoder, Framing, Header};
//!
//! let bytes = [Header::new(5, 7).as_bytes(), b"hello"].concat();
//!
//! let mut decoder = Decoder::new(Framing::Frames, 1024);
//! decoder.space()?[..bytes.len()].copy_from_slice(&bytes);
//! decoder.filled(bytes.len());
//! assert_eq!(decoder.next_frame()?, Some((7, &b"hello"[..])));
//! # Ok::<(), nearwire_wire::frame::Error>(())
//! ```

pub mod chunk;
pub mod frame;
pub mod queue;
pub mod units;
