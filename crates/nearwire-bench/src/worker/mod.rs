//! What runs inside a round's processes.

pub(crate) mod daemon;
mod exchange;
mod floor;
mod memory;
mod meter;
mod partner;
mod payload;
mod port;

use anyhow::{Context, Result, ensure};
use nearwire::ErrorKind;

pub(crate) use self::exchange::Exchange;
pub(crate) use self::memory::Shared;
pub(crate) use self::meter::{Meter, Usage, now};
pub(crate) use self::partner::Partner;
pub(crate) use self::payload::Payload;
pub use self::payload::is_last;
pub use self::port::{Channel, Half, Port};

use self::floor::Ring;
use self::port::Loaned;
use crate::experiments::{self, paced, pingpong, stream};
use crate::job::{Job, Outcome, Sample};
use crate::subject::{FLOORS, LOANED, UNTOUCHED};

/// Does one process's share of a job whose subject is Nearwire's, and prints the result.
pub fn work(job: &Job) -> Result<()> {
    let experiment = experiments::find(&job.experiment).context("there is no such experiment")?;
    report(job, experiment.work)
}

/// Like [`work`] for another subject, in an experiment that needs only a [`Port`].
pub fn work_over<P: Port>(job: &Job) -> Result<()> {
    report(job, over::<P>)
}

fn report(job: &Job, work: fn(&Job) -> Result<Sample>) -> Result<()> {
    ensure!(job.size >= 4, "a message needs 4 bytes for its number");
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let outcome = match work(job) {
        Err(error)
            if error.downcast_ref().map(nearwire::Error::kind) == Some(ErrorKind::Exhausted) =>
        {
            Outcome::Skipped(error.to_string().replace("\n  ", "; "))
        }
        sample => Outcome::Done(sample?),
    };
    Ok(serde_json::to_writer(std::io::stdout(), &outcome)?)
}

/// Runs a job over the port that its subject names.
pub(crate) fn over_own_port(job: &Job) -> Result<Sample> {
    match job.subject.as_str() {
        UNTOUCHED => over::<Loaned<false>>(job),
        subject if subject.starts_with(LOANED) => over::<Loaned<true>>(job),
        subject if FLOORS.contains(&subject) => over::<Ring>(job),
        _ => over::<Channel>(job),
    }
}

fn over<P: Port>(job: &Job) -> Result<Sample> {
    match job.experiment.as_str() {
        "pingpong" => pingpong::measure::<P>(job),
        "stream" => stream::measure::<P>(job),
        "paced" => paced::measure::<P>(job),
        other => anyhow::bail!("{other} does not run over a port"),
    }
}
