//! Numbers that tell things apart.

use std::hash::{BuildHasher, RandomState};

/// A number that no other call gives, in this process or another.
pub fn random() -> u64 {
    // A forked child has its parent's hash keys, so the process id and the time must go in too.
    RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))
}
