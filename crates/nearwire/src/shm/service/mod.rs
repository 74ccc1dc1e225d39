//! Services: a two-way connection for each client, with requests one way and answers the other.

mod caller;
mod desk;

pub use self::caller::Caller;
pub use self::desk::{Answer, Desk, Slip};
