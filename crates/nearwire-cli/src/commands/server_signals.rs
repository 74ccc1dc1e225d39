//! SIGTERM and Ctrl-C for `serve` and `broker`.

use anyhow::{Context, Result};
use nearwire_net::Stopper;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// Collects the signals from before the server starts, so that an early one is not lost.
pub struct ServerSignals(Signals);

impl ServerSignals {
    pub fn catch() -> Result<Self> {
        Signals::new([SIGINT, SIGTERM]).map(Self).context("cannot catch signals")
    }

    /// Starts a thread that uses `stopper` once for each signal.
    pub fn forward_to(mut self, stopper: Stopper) -> Result<()> {
        let each = move || self.0.forever().for_each(|_| stopper.stop());
        std::thread::Builder::new().spawn(each).map(drop).context("cannot start a thread")
    }
}
