//! Topics: each publisher has a broadcast ring to each subscriber, and one pool for them all.
//!
//! ```text
//! late_joiners               the thread of a publisher with `?retain`
//! publisher/   subscriber/   the two ends, which share only what follows
//! background                 starts and stops a publisher's threads
//! members                    the topic's directory, in which the ends find each other
//! spool                      files in place of a ring, for a subscriber that has stopped
//! queue_policy               `depth` and `overflow`: what happens when a subscriber falls behind
//! broadcast_ring             the ring, which `model` runs under loom
//! ```

pub mod background;
pub mod broadcast_ring;
pub mod late_joiners;
pub mod location;
pub mod members;
#[cfg(test)]
pub mod model;
pub mod publisher;
pub mod queue_policy;
pub mod spool;
pub mod subscriber;
