//! Topics: each message goes from a publisher to every subscriber.

pub mod publisher;
pub mod subscriber;
