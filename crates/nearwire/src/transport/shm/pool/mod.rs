//! What each side knows of the sender's pool, where large messages lie.

pub mod lent_chunks;
pub mod mapped;
