//! Topics: each publisher has a wheel to each subscriber, and one pool for them all.

pub mod broadcast_ring;
pub mod fan_in;
pub mod feed;
pub mod history;
pub mod late_joiners;
pub mod leftovers;
pub mod members;
#[cfg(test)]
pub mod model;
pub mod publisher;
pub mod spool;
pub mod subscriber;
pub mod tap;
pub mod terms;

pub use self::leftovers::Leftover;
pub use self::tap::Tap;
