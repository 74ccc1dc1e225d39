//! The experiments. Each plans its jobs, measures one of them in a worker, and explains the results.
//! A new one needs its own file, a place in [`ALL`], and a line in [`work`].

pub mod broker;
mod buffer;
mod bulk;
pub mod busy;
mod experiment;
mod fanout;
mod http;
mod paced;
mod pingpong;
pub mod steady;
mod stream;

use anyhow::{Result, bail};

pub use self::experiment::Experiment;
use crate::results::job::Job;
use crate::results::subject::{BARE_FILE, BARE_FUTEX, BARE_MEMORY, LOANED, UNTOUCHED};
use crate::worker;
use crate::worker::bare_ring::BareRing;
use crate::worker::channel::Channel;
use crate::worker::connection::Connection;

/// Every experiment.
pub const ALL: &[&Experiment] = &[
    &pingpong::PINGPONG,
    &stream::STREAM,
    &bulk::BULK,
    &buffer::BUFFER,
    &paced::PACED,
    &fanout::FANOUT,
    &busy::BUSY,
    &steady::STEADY,
    &http::HTTP,
    &broker::BROKER,
];

/// Those that have a short form, which runs when no experiment is named. Each has the seconds that
/// one of its groups may then take. With 3, 2, 1 and 2 groups, they add up to under a minute.
pub(crate) const SHORT: [(&Experiment, u64); 4] =
    [(&pingpong::PINGPONG, 10), (&stream::STREAM, 4), (&steady::STEADY, 9), (&busy::BUSY, 4)];

pub(crate) fn find(name: &str) -> Option<&'static Experiment> {
    ALL.iter().copied().find(|experiment| experiment.name.eq_ignore_ascii_case(name))
}

/// Does one process's share of a job whose subject this crate has, and prints the outcome.
pub fn work(job: &Job) -> Result<()> {
    match (job.experiment.as_str(), job.subject.as_str()) {
        ("bulk", _) => worker::run(job, bulk::measure),
        ("buffer", _) => worker::run(job, buffer::measure),
        ("fanout", _) => worker::run(job, fanout::measure),
        ("http", _) => worker::run(job, http::measure),
        ("broker", _) => worker::run(job, broker::round::measure),
        (_, BARE_MEMORY | BARE_FILE) => work_over::<BareRing>(job),
        (_, BARE_FUTEX) => work_over::<BareRing<true>>(job),
        (_, UNTOUCHED) => work_over::<Channel<true, false>>(job),
        (_, subject) if subject.starts_with(LOANED) => work_over::<Channel<true>>(job),
        _ => work_over::<Channel>(job),
    }
}

/// Like [`work`] for any subject, in one of the experiments that need only a [`Connection`].
pub fn work_over<C: Connection>(job: &Job) -> Result<()> {
    match job.experiment.as_str() {
        "pingpong" => worker::run(job, pingpong::measure::<C>),
        "stream" => worker::run(job, stream::measure::<C>),
        "paced" => worker::run(job, paced::measure::<C>),
        "steady" => worker::run(job, steady::measure::<C>),
        "busy" => worker::run(job, busy::measure::<C>),
        other => bail!("there is no experiment {other:?} for this subject"),
    }
}
