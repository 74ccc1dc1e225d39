//! Measures ways of moving messages between two real, pinned processes.
//!
//! A [`Job`] is one short round of one subject. Running it starts the current program again as a
//! worker, so the program must pass its [`WORKER`] argument on to [`work`]. Rounds of different
//! subjects alternate, and are compared in pairs, so that a machine's drift cancels out:
//!
//! ```
//! use nearwire_bench::stats::paired_ratio;
//!
//! let (slow, fast) = ([400.0, 900.0, 440.0], [100.0, 200.0, 110.0]);
//! assert_eq!(paired_ratio(&slow, &fast).unwrap().median, 4.0);
//! ```

pub mod doctor;
mod job;
pub mod machine;
mod port;
pub mod rounds;
pub mod stats;
pub mod survey;
pub mod table;
mod worker;

pub use job::{Experiment, Job, Outcome, WORKER};
pub use port::{Channel, Port};
pub use worker::{is_last, work};
