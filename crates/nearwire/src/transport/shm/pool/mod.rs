//! Large messages lie in the sender's [pool](crate::memory::pool), and the ring has only their
//! location. These are each side's records of them:
//!
//! ```text
//! large_queue   the sender's: the messages that wait in the ring, and the limit on their bytes
//! lent_chunks   the sender's: the chunks that it must not reuse until the receiver releases them
//! mapped        the receiver's: the segments that it has mapped, and the messages held in them
//! ```

pub mod large_queue;
pub mod lent_chunks;
pub mod mapped;
