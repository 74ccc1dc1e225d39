//! The Python classes of the ends, and of what takes an end: tokens, streams and wait sets.

pub mod alarm;
pub mod class;
pub mod client;
pub mod iterator;
pub mod pairs;
pub mod receiving;
mod receiving_into;
mod receiving_objects;
pub mod sending;
mod sending_content;
mod settling;
pub mod stream;
pub mod token;
pub mod wait_set;
