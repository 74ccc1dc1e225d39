//! The limit on the length of a message.

use nearwire_wire::units::format_count;

use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};

/// The longest message, and how to raise that.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub bytes: usize,
    pub remedy: &'static str,
}

impl Limit {
    pub fn of(options: &Options) -> Self {
        Self::from_option(options.max_message)
    }

    /// The limit that `?max_message` sets.
    #[inline(always)]
    pub fn from_option(bytes: usize) -> Self {
        Self { bytes, remedy: "split it, or raise ?max_message" }
    }

    #[inline(always)]
    pub fn check(self, len: usize) -> Result<()> {
        if len <= self.bytes { Ok(()) } else { Err(self.error(len as u64)) }
    }

    /// The error for a message that a receiver passed over.
    pub fn skipped(options: &Options, len: usize) -> Error {
        let remedy = "it was skipped; raise ?max_message here, or give the sender the same limit";
        Self { bytes: options.max_message, remedy }.error(len as u64)
    }

    /// The lower of the two.
    pub fn and(self, other: Self) -> Self {
        if other.bytes < self.bytes { other } else { self }
    }

    #[cold]
    pub fn error(self, len: u64) -> Error {
        let (len, limit) = (format_count(len), format_count(self.bytes as u64));
        let cause = format!("a {len}-byte message is over the limit of {limit} bytes");
        Error::new(ErrorKind::TooLarge, cause).remedy(self.remedy)
    }
}
