//! One line of progress on standard error, if that is a terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use crate::error::report;

const REDRAW_EVERY: Duration = Duration::from_millis(200);
const CLEAR_LINE: &str = "\r\x1b[K";

/// The line is wiped when this is dropped.
pub struct Progress {
    is_terminal: bool,
    /// When the line was drawn, if it is on the screen.
    drawn: Option<Instant>,
}

impl Progress {
    pub fn new() -> Self {
        Self { is_terminal: io::stderr().is_terminal(), drawn: None }
    }

    /// Draws the line, unless it was drawn a moment ago.
    pub fn show(&mut self, line: impl FnOnce() -> String) {
        if self.is_terminal && self.drawn.is_none_or(|then| then.elapsed() >= REDRAW_EVERY) {
            self.drawn = Some(Instant::now());
            let _ = io::stderr().write_all(format!("{CLEAR_LINE}{}", line()).as_bytes());
        }
    }

    /// Prints a line that stays, also where there is no terminal.
    pub fn report(&mut self, text: impl Display) {
        self.wipe();
        report(text);
    }

    /// Prints a line that stays, on a terminal only.
    pub fn conclude(&mut self, text: impl Display) {
        if self.is_terminal {
            self.report(text);
        }
    }

    fn wipe(&mut self) {
        if self.drawn.take().is_some() {
            let _ = io::stderr().write_all(CLEAR_LINE.as_bytes());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.wipe();
    }
}
