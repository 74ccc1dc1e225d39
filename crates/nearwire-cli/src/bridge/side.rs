//! What the two sides of a bridge have in common: an address, and opening it until that works.

use std::time::Duration;

use anyhow::Result;
use nearwire::embed::cause;
use nearwire::{Address, Error, ErrorKind, Scheme};

use crate::backoff::Backoff;
use crate::error::report;
use crate::stop;

/// The pause before the other side is tried again, so that a peer that keeps failing costs little.
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Side {
    pub address: Address,
    pub is_topic: bool,
}

/// Whether an error says that the other side is away, and so may pass.
pub fn is_absence(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), NotFound | TimedOut | Closed | PeerLost | Exhausted)
}

/// Calls `open` until the other side is there. It fails at a stop, and at an error that will not pass.
pub fn open_patiently<T>(address: &Address, open: impl Fn() -> nearwire::Result<T>) -> Result<T> {
    let name = address.redacted();
    let mut backoff = Backoff::default();
    let mut has_waited = false;
    loop {
        stop::check()?;
        let error = match stop::during(|| Ok(open()))? {
            Ok(end) if has_waited => {
                report(format_args!("{name}: connected"));
                return Ok(end);
            }
            Ok(end) => return Ok(end),
            Err(error) => error,
        };
        stop::check()?;
        // Whoever opens a file creates it, so there is nobody to wait for.
        if !is_absence(&error) || address.scheme() == Scheme::File {
            return Err(error.into());
        }
        has_waited = true;
        backoff.pause_after(&format_args!("{name}: {}; still trying", cause(&error)));
    }
}
