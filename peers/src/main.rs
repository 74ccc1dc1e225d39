//! Measures Nearwire beside iceoryx2, ZeroMQ and bare mechanisms, in alternating rounds.

mod bare;
mod calls;
mod cases;
mod costs;
mod frames;
mod iceoryx;
mod kernel;
mod loaned;
mod report;
mod topics;
mod zeromq;

use anyhow::{Result, bail};
use clap::{Parser, ValueEnum};
use nearwire_bench::rounds::alternate;
use nearwire_bench::{Channel, Job, WORKER, machine, work};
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
    Costs,
}

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().take(3).collect();
    if let [_, worker, job] = &words[..]
        && worker == WORKER
    {
        return dispatch(&Job::parse(job)?);
    }
    let args = Args::parse();
    let wanted = |part| args.parts.is_empty() || args.parts.contains(&part);
    let cpus = machine::two_cpus()?;
    if cpus[0] == cpus[1] {
        bail!("the peers poll, so this needs two CPUs");
    }
    println!("{}, CPUs {cpus:?}, {} rounds\n", machine::describe(), args.rounds);
    let mut verdicts = Vec::new();
    for (part, case) in cases::cases(cpus) {
        if wanted(part) && (args.sizes.is_empty() || args.sizes.contains(&case.jobs[0].size)) {
            let series = alternate(case.jobs.clone(), args.rounds.into());
            println!("{}\n{}", case.title, report::figures(&series)?);
            verdicts.extend(report::verdicts(&case, &series));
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

fn dispatch(job: &Job) -> Result<()> {
    match report::family(&job.subject) {
        "iceoryx2" => work::<iceoryx::Iceoryx>(job),
        "zeromq" => work::<zeromq::ZeroMq>(job),
        "bare ring" => work::<bare::Ring>(job),
        family if family.starts_with("bare ") => work::<kernel::Bare>(job),
        "batched" => work::<kernel::Batched>(job),
        "loan" => work::<loaned::Loaned>(job),
        "topic" => work::<topics::Topic>(job),
        "service" => work::<calls::Service>(job),
        "iceoryx2 calls" => work::<calls::Iceoryx>(job),
        "frames" => work::<frames::Fan<frames::Nearwire>>(job),
        "iceoryx2 frames" if job.subject.ends_with("&overflow") => {
            work::<frames::Fan<frames::Iceoryx<true>>>(job)
        }
        "iceoryx2 frames" => work::<frames::Fan<frames::Iceoryx<false>>>(job),
        _ => work::<Channel>(job),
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
