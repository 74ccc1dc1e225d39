//! What runs inside a round's processes. The worker *leads*, and the other side *follows*.

pub(crate) mod bare_ring;
pub mod busy_loop;
pub mod channel;
pub mod connection;
pub(crate) mod exchange;
pub(crate) mod follower;
pub(crate) mod meter;
pub mod payload;
pub mod subprocess;

use anyhow::{Result, ensure};
use nearwire::ErrorKind;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::results::job::{Job, Outcome, Sample};

/// Does a job with `measure`, and prints its [`Outcome`] for the process that started this one.
pub fn run(job: &Job, measure: fn(&Job) -> Result<Sample>) -> Result<()> {
    ensure!(job.size >= 4, "a message needs 4 bytes for its number");
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let kind = |error: &anyhow::Error| error.downcast_ref().map(nearwire::Error::kind);
    let outcome = match measure(job) {
        Err(error) if kind(&error) == Some(ErrorKind::Exhausted) => {
            Outcome::Skipped(error.to_string().replace("\n  ", "; "))
        }
        sample => Outcome::Done(sample?),
    };
    Ok(serde_json::to_writer(std::io::stdout(), &outcome)?)
}
