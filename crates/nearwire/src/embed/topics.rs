//! What a tool needs that learns of its topics while it runs.

use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::address::scheme::Scheme;
use crate::error::Result;
pub use crate::transport::shm::list::watch::TopicWatch;
use crate::transport::shm::names::name::Name;

/// Checks a topic's scheme, its options and on `shm` its name, without joining it.
pub fn topic_address(text: &str) -> Result<Address> {
    let address = Pattern::Topic.parse(text, "parse")?;
    if address.scheme() == Scheme::Shm {
        Name::check(address.name()).map_err(|error| error.at(&address.redacted, "parse"))?;
    }
    Ok(address)
}
