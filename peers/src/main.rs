//! Measures Nearwire beside iceoryx2, ZeroMQ and bare mechanisms, in alternating rounds.

mod bindings;
mod calls;
mod cases;
mod costs;
mod frames;
mod iceoryx;
mod kernel;
mod report;
mod topics;
mod twin;
mod zeromq;

use anyhow::{Result, bail, ensure};
use clap::{Parser, ValueEnum};
use nearwire_bench::{
    Job, OFFER, Rounds, Subject, WORKER, alternate_all, machine, work, work_over,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[derive(Parser)]
#[command(about)]
struct Args {
    /// What to measure [default: all]
    parts: Vec<Part>,
    /// Rounds of each subject
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Only these message sizes
    #[arg(long, value_delimiter = ',', value_parser = nearwire_wire::units::parse_size)]
    sizes: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Pingpong,
    Stream,
    Loan,
    OneCpu,
    Topics,
    Calls,
    Frames,
    Kernel,
    Python,
    Cpp,
    Costs,
}

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().take(3).collect();
    if let [_, worker, job] = &words[..]
        && worker == WORKER
    {
        return dispatch(&Job::parse(job)?);
    }
    if words.get(1).is_some_and(|word| word == OFFER) {
        return Ok(serde_json::to_writer(std::io::stdout(), &offer())?);
    }
    let args = Args::parse();
    let wanted = |part| args.parts.is_empty() || args.parts.contains(&part);
    let cpus = machine::two_cpus()?;
    if cpus[0] == cpus[1] {
        bail!("the peers poll, so this needs two CPUs");
    }
    println!("{}, CPUs {cpus:?}, {} rounds\n", machine::describe(), args.rounds);
    let mut verdicts = Vec::new();
    for (part, case) in cases::cases(cpus).into_iter().chain(bindings::cases(cpus)) {
        if wanted(part) && (args.sizes.is_empty() || args.sizes.contains(&case.jobs[0].size)) {
            let mut groups = [case.group()];
            ensure!(
                alternate_all(
                    &mut groups,
                    &Rounds { count: Some(args.rounds.into()), ..Rounds::default() }
                )?,
                "interrupted"
            );
            println!("{}\n{}", case.title, report::figures(&groups[0].series)?);
            verdicts.extend(report::verdicts(&case, &groups[0].series));
        }
    }
    if !verdicts.is_empty() {
        println!("{}", report::summary(verdicts));
    }
    if wanted(Part::Costs) {
        print!("{}", costs::measure(cpus)?);
    }
    Ok(())
}

/// The rows that `nearwire bench` gains, in the settings that are fastest for each work.
fn offer() -> Vec<(&'static str, Subject)> {
    let polling = |name| Subject { wait: "spin".into(), ..Subject::named(name) };
    let (trips, streams) = (iceoryx::FOR_ROUND_TRIPS, iceoryx::FOR_STREAMS);
    let rows = [
        ("pingpong", trips[0]),
        ("pingpong", trips[1]),
        ("stream", streams[0]),
        ("stream", streams[2]),
        ("paced", streams[2]),
    ];
    let zeromq =
        ["pingpong", "stream", "paced"].map(|experiment| (experiment, Subject::named("zeromq")));
    rows.map(|(experiment, name)| (experiment, polling(name))).into_iter().chain(zeromq).collect()
}

fn dispatch(job: &Job) -> Result<()> {
    match report::family(&job.subject) {
        "iceoryx2" => work_over::<iceoryx::Iceoryx>(job),
        family if family == bindings::CPP || family.starts_with(bindings::PYTHON) => {
            bindings::work(job)
        }
        bindings::RUST => twin::work(job),
        "zeromq" => work_over::<zeromq::ZeroMq>(job),
        "bare memory" => work(job),
        family if family.starts_with("bare ") => work_over::<kernel::Bare>(job),
        "batched" => work_over::<kernel::Batched>(job),
        "topic" => work_over::<topics::Topic>(job),
        "service" => work_over::<calls::Service>(job),
        "iceoryx2 calls" => work_over::<calls::Iceoryx>(job),
        "frames" => work_over::<frames::Fan<frames::Nearwire>>(job),
        "iceoryx2 frames" if job.subject.ends_with("&overflow") => {
            work_over::<frames::Fan<frames::Iceoryx<true>>>(job)
        }
        "iceoryx2 frames" => work_over::<frames::Fan<frames::Iceoryx<false>>>(job),
        _ => work(job),
    }
}

/// A number in a subject, such as the 16 of `iceoryx2?queue=16`.
fn setting(job: &Job, name: &str) -> Option<usize> {
    let mut settings = job.subject.split(['?', '&']).filter_map(|pair| pair.split_once('='));
    settings.find(|&(key, _)| key == name)?.1.parse().ok()
}

fn allow_all_descriptors() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
