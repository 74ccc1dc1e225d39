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
pub mod nats;
pub mod queue;
pub mod text;
pub mod units;
pub mod work;

/// What the start of some bytes holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parsed<T> {
    /// This, in that many bytes.
    Whole(T, usize),
    /// The start of something of this length.
    Needs(usize),
    /// Too little to tell even that.
    Partial,
}

impl<T> Parsed<T> {
    #[inline]
    fn map<U>(self, change: impl FnOnce(T) -> U) -> Parsed<U> {
        match self {
            Self::Whole(found, len) => Parsed::Whole(change(found), len),
            Self::Needs(len) => Parsed::Needs(len),
            Self::Partial => Parsed::Partial,
        }
    }
}
