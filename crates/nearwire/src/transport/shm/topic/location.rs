//! What tells a topic from one of the same name on another machine, or in another container.

use std::os::unix::fs::MetadataExt;

use crate::address::Address;
use crate::error::{Doing, Result};
use crate::message::stamp::nanoseconds;
use crate::transport::Location;
use crate::transport::shm::names::name::{Name, TOPIC};

/// It holds for as long as the topic has a participant, since the last one removes the directory.
pub fn locate(address: &Address, boot: &str) -> Result<Location> {
    let path = Name::resolve(address.name())?.path(TOPIC);
    let directory = path.metadata().doing("examine the topic's directory")?;
    // Machines that were started from one snapshot differ only in this time.
    let made = directory.created().map_or(0, nanoseconds);
    let place = format!("{boot} {} {} {made}", directory.dev(), directory.ino());
    Ok(Location { places: vec![place], subject: String::new() })
}
