//! The subjects that `nearwire-bench` does not have itself.

mod aeron;
mod bindings;
pub mod frames;
#[cfg(feature = "iceoryx2")]
mod iceoryx;
mod kernel;
mod patterns;
mod rabbitmq;
mod round_trips;
mod servers;
mod zeromq;

use anyhow::Result;
use nearwire_bench::experiments::work_over;
use nearwire_bench::results::subject::{BARE_FUTEX, BARE_MEMORY, Subject, family};
use nearwire_bench::{Job, worker};

/// The rows that `nearwire bench` gains, by experiment, each in its fastest settings.
pub fn offers() -> Vec<(&'static str, Subject)> {
    let iceoryx = [
        ("pingpong", "iceoryx2?queue=1"),
        ("pingpong", "iceoryx2?queue=1&pause"),
        ("stream", "iceoryx2?queue=64&pause"),
        ("stream", "iceoryx2?queue=1024&pause"),
        ("paced", "iceoryx2?queue=1024&pause"),
    ];
    let mut offers = Vec::new();
    if cfg!(feature = "iceoryx2") {
        offers.extend(iceoryx.map(|(it, name)| (it, Subject::named(name).waiting("spin"))));
    }
    offers
        .extend(["pingpong", "stream", "paced", "broker"].map(|it| (it, Subject::named("zeromq"))));
    let rabbitmq = Subject { unavailable: rabbitmq::missing(), ..Subject::named("rabbitmq") };
    offers.push(("broker", rabbitmq));
    offers
}

/// Does one process's share of a job, and prints the outcome.
pub fn work(job: &Job) -> Result<()> {
    match family(&job.subject) {
        #[cfg(feature = "iceoryx2")]
        name if name.starts_with("iceoryx2") => iceoryx::work(job),
        "zeromq" if job.experiment == "broker" => worker::run(job, zeromq::measure_proxy),
        "zeromq" => work_over::<zeromq::Pair>(job),
        "rabbitmq" => worker::run(job, rabbitmq::measure),
        "aeron" => worker::run(job, aeron::measure),
        "c++" => bindings::run_cpp(job),
        name if name.starts_with("python ") => bindings::run_python(job),
        "servers" | "sole server" => servers::work(job),
        "rust" => round_trips::work(job),
        BARE_MEMORY | BARE_FUTEX => nearwire_bench::work(job),
        name if name.starts_with("bare ") => work_over::<kernel::Bare>(job),
        "batched" => work_over::<patterns::Batches>(job),
        "recv_into" => work_over::<patterns::CopiesInto>(job),
        "topic" => work_over::<patterns::Topics>(job),
        "service" => work_over::<patterns::Service>(job),
        "frames" => work_over::<frames::FanOut<frames::Nearwire>>(job),
        _ => nearwire_bench::work(job),
    }
}
