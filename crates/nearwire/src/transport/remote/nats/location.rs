//! What tells a subject from the same one on another cluster, or in another account.
//!
//! A cluster's name is no help, since many have the same.

use std::os::unix::fs::MetadataExt;

use crate::address::Address;
use crate::error::Result;
use crate::transport::Location;
use crate::transport::remote::servers::{Credentials, ServerList};

pub fn locate(address: &Address, boot: &str, server_id: Option<String>) -> Result<Location> {
    let ServerList { credentials, hosts, subject } = ServerList::of(address)?;
    // Two users may be in accounts that share no subject.
    let user = match credentials {
        Some(Credentials::Password(user, _)) => user,
        _ => ["creds", "nkey", "cert"].map(|file| address.option(file).unwrap_or("")).concat(),
    };
    // Two ends can be on different servers of a cluster. Then their addresses tell, but only within
    // one network.
    let network = std::fs::metadata("/proc/self/ns/net").map_or(0, |found| found.ino());
    let mut hosts: Vec<_> = hosts.iter().map(|it| format!("{}:{}", it.name, it.port)).collect();
    hosts.sort();
    let by_address = format!("{boot} {network} {}", hosts.join(","));
    let places = server_id.into_iter().chain([by_address]).map(|place| format!("{place} {user}"));
    Ok(Location { places: places.collect(), subject })
}
