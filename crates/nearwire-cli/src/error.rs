//! Errors that several commands share, and printing to standard error.

use std::fmt::{self, Display};
use std::io::{self, Write};

pub const OUTPUT: &str = "cannot write to standard output";

/// Arguments that parse but make no sense, for which the exit status is 2.
#[derive(Debug)]
pub struct Usage(pub anyhow::Error);

impl Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for Usage {}

/// A failure whose exit status is 1 even after a signal, because that is how its command is ended.
#[derive(Debug)]
pub struct Failed(pub anyhow::Error);

impl Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for Failed {}

/// Prints a line to standard error. Unlike `eprintln!`, it does not panic if that is closed.
pub fn report(text: impl Display) {
    let _ = writeln!(io::stderr(), "nearwire: {text}");
}
