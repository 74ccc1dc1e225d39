//! Topics: each publisher has a wheel to each subscriber, and one pool for them all.

mod fanout;
mod feed;
mod history;
mod keeper;
mod leftovers;
#[cfg(test)]
mod model;
pub(super) mod roster;
mod spool;
mod subscription;
mod tap;
mod terms;
mod wheel;

pub use self::fanout::Fanout;
pub use self::keeper::Keeper;
pub use self::leftovers::Leftover;
pub use self::subscription::Subscription;
pub use self::tap::Tap;
