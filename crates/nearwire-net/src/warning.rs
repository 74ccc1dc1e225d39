//! Warnings that can neither flood standard error nor block a server.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

const INTERVAL: Duration = Duration::from_secs(10);

/// One kind of warning, which is printed at most once in 10 s.
#[derive(Default)]
pub struct Warning {
    last: Option<Instant>,
}

impl Warning {
    /// Prints to standard error, unless this warning was printed lately or the write would block.
    pub fn print(&mut self, text: impl Display) {
        if self.last.is_some_and(|last| last.elapsed() < INTERVAL) {
            return;
        }
        self.last = Some(Instant::now());
        let mut stderr = io::stderr();
        let ready = poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&Timespec::default()));
        if ready == Ok(1) {
            let _ = stderr.write_all(format!("nearwire: {text}\n").as_bytes());
        }
    }
}
