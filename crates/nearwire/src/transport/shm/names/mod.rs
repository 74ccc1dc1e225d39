//! Names in the file system, and the statistics that their owners publish.

pub mod directory;
pub mod name;
pub mod socket;
pub mod statistics;
