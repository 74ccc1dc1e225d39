//! Settles the jobs and requests that the program does not settle itself.
//!
//! A job from a file queue is *settled* by `ack` or `nack`, and a request by its answer. Most
//! programs just let go of a job, so the binding works out whether its handler ended well. When
//! that cannot be known, the job is *in doubt* and stays in its queue.

pub mod caught_loops;
pub mod copied;
pub mod rebinding;
pub mod unsettled;
