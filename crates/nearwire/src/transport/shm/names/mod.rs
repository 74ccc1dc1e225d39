//! Names in the file system, and the statistics that their owners publish.
//!
//! ```text
//! socket       an owner's listening socket, which puts the name back if it is removed
//! group        a name that several processes share, as a directory of their own names
//! claim        the lock that makes a process the owner
//! name         the paths of a name's files, and connecting to its owner
//! directory    where names live, and who may use them
//! statistics   what an end leaves for `nearwire ls` to read
//! ```

pub mod claim;
pub mod directory;
pub mod group;
pub mod name;
pub mod schema;
pub mod socket;
pub mod statistics;
