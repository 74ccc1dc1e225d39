//! Plays or lists a recording.
//!
//! ```text
//! play        publishes the messages
//! ├─ routes   which address each topic goes to
//! └─ pace     when each message is due
//! list        sums up each topic
//! pass        goes through the file once, with a thread that reads ahead
//! ```

pub mod list;
pub mod pace;
pub mod pass;
pub mod play;
pub mod routes;
