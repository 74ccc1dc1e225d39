//! A channel as a stream of bytes, for `io::copy` and for serializers.
//!
//! ```
//! use std::io::{Read, Write};
//!
//! let (tx, rx) = nearwire::channel("shm")?;
//! let mut writer = nearwire::io::Writer::new(tx)?;
//! write!(writer, "{} bottles", 99)?;
//! writer.finish()?;
//!
//! let mut text = String::new();
//! nearwire::io::Reader::new(rx)?.read_to_string(&mut text)?;
//! assert_eq!(text, "99 bottles");
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Where a receiver cannot see its sender close, an empty message marks the end of the stream, and
//! a message of eight fixed bytes marks an abort.

mod end_marks;
mod reader;
mod wait_limits;
mod writer;

pub use self::reader::Reader;
pub use self::writer::Writer;
