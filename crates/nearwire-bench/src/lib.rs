//! Measures ways of moving messages between real, pinned processes.
//!
//! A *subject* is one thing that is measured, such as a scheme with some options, and a [`Job`] is
//! one short round of one subject. Each job runs in a *worker*: the current program, started again
//! with the argument [`WORKER`], on which it must call [`work`]. Rounds of different subjects
//! alternate and are compared in pairs, so that a machine's drift cancels out:
//!
//! ```
//! use nearwire_bench::results::stats::{interval, ratios};
//!
//! let (slow, fast) = ([400.0, 900.0, 440.0], [100.0, 200.0, 110.0]);
//! let ratio = interval(&ratios(&slow, &fast)).unwrap();
//! assert!(ratio.median == 4.0 && !ratio.is_tie());
//! ```
//!
//! The modules are layers. Each imports only from those below it in this list: [`command`],
//! [`experiments`], [`runner`], [`report`], [`worker`], [`results`], [`machine`], [`table`].

pub mod command;
pub mod experiments;
pub mod machine;
pub mod report;
pub mod results;
pub mod runner;
pub mod table;
pub mod worker;

pub use command::doctor;
pub use experiments::work;
pub use results::job::{Job, WORKER};
