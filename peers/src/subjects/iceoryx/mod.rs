//! iceoryx2, polled, and trimmed to one peer. In a subject, `&pause` puts a spin hint between polls.

mod calls;
mod frames;
mod node;
mod topics;

use anyhow::Result;
use nearwire_bench::{Job, experiments::work_over, results::subject::family};

use super::frames::FanOut;

pub fn work(job: &Job) -> Result<()> {
    match (family(&job.subject), job.subject.ends_with("&overflow")) {
        ("iceoryx2 calls", _) => work_over::<calls::Service>(job),
        ("iceoryx2 frames", true) => work_over::<FanOut<frames::Iceoryx<true>>>(job),
        ("iceoryx2 frames", false) => work_over::<FanOut<frames::Iceoryx<false>>>(job),
        _ => work_over::<topics::Topics>(job),
    }
}
