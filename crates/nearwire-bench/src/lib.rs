//! Measures ways of moving messages between real, pinned processes.
//!
//! [`Settings`] turn [`experiments`] into groups of [`Job`]s. A job is one short round of one
//! subject. Running it starts the current program again as a worker, so the program must pass its
//! [`WORKER`] argument on to [`work`]. Rounds of different subjects alternate, and are compared in
//! pairs, so that a machine's drift cancels out:
//!
//! ```
//! use nearwire_bench::stats::{interval, ratios};
//!
//! let (slow, fast) = ([400.0, 900.0, 440.0], [100.0, 200.0, 110.0]);
//! let ratio = interval(&ratios(&slow, &fast)).unwrap();
//! assert!(ratio.median == 4.0 && !ratio.is_tie());
//! ```

pub mod doctor;
pub mod experiments;
mod job;
mod latency;
mod launch;
mod legacy;
mod litter;
pub mod machine;
mod peers;
mod plan;
pub mod report;
mod results;
mod rounds;
pub mod stats;
mod subject;
mod syscalls;
pub mod table;
mod worker;

pub use job::{Figures, Job, WORKER};
pub use latency::Latency;
pub use peers::OFFER;
pub use plan::Settings;
pub use results::{Group, Run, Series};
pub use rounds::{MOST_ROUNDS, Rounds, alternate_all};
pub use subject::{FLOORS, Subject, UNTOUCHED};
pub use worker::{Channel, Half, Port, is_last, work, work_over};
