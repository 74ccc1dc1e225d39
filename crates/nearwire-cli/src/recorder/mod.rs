//! Records topics. One thread receives, so that all messages get their times in one order.
//!
//! ```text
//! run         waits on all sources, and decides when to end
//! ├─ finder   joins the topics that appear later, on threads of its own
//! ├─ source   one subscriber, and the count of what it lost
//! │  └─ late  what a topic's publishers sent before it was joined
//! └─ log      gives messages their channels and times, and collects them in batches
//!    └─ disk  the queue of batches, and the thread that writes them
//! selection   the addresses and patterns that were asked for
//! ```

pub mod disk;
mod finder;
mod late;
mod log;
pub mod run;
pub mod selection;
mod source;
