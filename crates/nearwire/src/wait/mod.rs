//! How calls wait: deadlines, spinning, sleeping on descriptors, and waiting for several ends.

pub mod deadline;
pub mod descriptor;
pub mod interrupt;
pub mod poller;
pub mod set;
pub mod spin;
pub mod wakeup;
pub mod watched;
pub mod write_retry;
