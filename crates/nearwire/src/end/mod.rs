//! What the public ends of every pattern share: which process owns one, how a sender leaves, and
//! when a receiver is `Closed`.

pub mod handle;
pub mod inspector;
pub mod methods;
pub mod receiving;
pub mod sending;
