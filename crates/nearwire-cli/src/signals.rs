//! SIGTERM and Ctrl-C, for the servers, which another thread can tell to stop.

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// Keeps the signals that come from its making on.
pub struct Stops(Signals);

impl Stops {
    pub fn catch() -> Result<Self> {
        Signals::new([SIGINT, SIGTERM]).map(Self).context("cannot catch signals")
    }

    /// Calls `stop` for each, from another thread.
    pub fn forward(mut self, stop: impl Fn() + Send + 'static) -> Result<()> {
        let each = move || self.0.forever().for_each(|_| stop());
        std::thread::Builder::new().spawn(each).map(drop).context("cannot start a thread")
    }
}
