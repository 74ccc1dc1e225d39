//! Topics and services on NATS. Each handle has a connection, and a thread that looks after it.

pub mod connection;
pub mod publisher;
pub mod pump;
pub mod service;
pub mod stamp;
pub mod subscriber;

use std::hash::{BuildHasher, RandomState};

use nearwire_wire::nats::{is_literal, is_pattern};

use super::servers::Place;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};

/// The start of the subjects on which publishers count their subscribers.
const OWN_SUBJECTS: &str = "_NEARWIRE.";
/// The bytes, and by default the messages, that wait for a handle to take them.
const MOST_HELD: [usize; 2] = [64 << 20, 65_536];

/// Only an end that receives may have `wildcards`.
fn place(address: &Address, wildcards: bool) -> Result<Place> {
    let place = Place::of(address)?;
    let fault = match place.subject.as_bytes() {
        subject if !is_pattern(subject) || subject.len() > 2048 => {
            "a subject is up to 2,048 bytes of words with dots between them, and no space"
        }
        subject if !wildcards && !is_literal(subject) => {
            "only a subscriber or a server can have * or > in its subject"
        }
        _ => return Ok(place),
    };
    Err(Error::new(ErrorKind::InvalidAddress, fault))
}

/// A word that no other handle has. A forked child starts with its parent's random keys.
fn unique() -> String {
    format!(
        "{:016x}",
        RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
    )
}
