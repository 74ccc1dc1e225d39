//! Context for I/O errors.

use std::fmt::Display;
use std::io;

/// The same error, with what was being done.
pub fn context(what: impl Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{what}: {error}"))
}
