//! Measures Nearwire beside iceoryx2, ZeroMQ and bare mechanisms, in alternating rounds.

mod bare;
mod costs;
mod iceoryx;
mod kernel;
mod loaned;
mod report;
mod zeromq;

use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Parser, ValueEnum};
use nearwire_bench::rounds::alternate;
use nearwire_bench::{Channel, Experiment, Job, WORKER, machine, work};

use crate::report::{Bound, Case, Goal};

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
    Kernel,
    Costs,
}

const ROUND: Duration = Duration::from_millis(40);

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
    for (part, case) in cases(cpus) {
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
        _ => work::<Channel>(job),
    }
}

/// Every comparison, with Nearwire as the first job of each.
fn cases(cpus: [usize; 2]) -> Vec<(Part, Case)> {
    use Bound::{AtMost, Faster};
    use Experiment::{PingPong, Stream};
    let job = |subject: &str, experiment, size, cpus| Job {
        subject: subject.into(),
        experiment,
        size,
        cpus,
        duration: ROUND,
    };
    let goal = |peer: &str, bound| Goal { peer: peer.into(), bound };
    let mut cases = Vec::new();
    for (experiment, size, goals) in [
        (PingPong, 32, vec![goal("iceoryx2", Faster(4.0)), goal("bare ring", AtMost(1.25))]),
        (PingPong, 1032, vec![goal("iceoryx2", Faster(1.8))]),
        (PingPong, 64 << 10, vec![goal("iceoryx2", AtMost(1.1))]),
        (PingPong, 1 << 20, vec![goal("iceoryx2", AtMost(1.1))]),
        (Stream, 32, vec![goal("iceoryx2", Faster(10.0))]),
        (Stream, 1032, vec![goal("iceoryx2", Faster(3.0))]),
    ] {
        let (part, work, settings) = match experiment {
            PingPong => (Part::Pingpong, "Round trip", iceoryx::FOR_ROUND_TRIPS),
            Stream => (Part::Stream, "Stream", iceoryx::FOR_STREAMS),
        };
        let subjects = ["shm", "bare ring"].iter().chain(settings).chain(&["zeromq"]);
        let jobs = subjects.map(|subject| job(subject, experiment, size, cpus)).collect();
        let title = format!("{work}, {}", nearwire_wire::units::format_size(size));
        cases.push((part, Case { title, jobs, goals }));
    }
    let jobs = [("loan?64 MiB", 64 << 20), ("loan?64 KiB", 64 << 10)];
    cases.push((
        Part::Loan,
        Case {
            title: "Loaned round trip, 64 MiB".into(),
            jobs: jobs.map(|(subject, size)| job(subject, PingPong, size, cpus)).into(),
            goals: vec![goal("loan", AtMost(2.0))],
        },
    ));
    cases.push((
        Part::OneCpu,
        Case {
            title: "Round trip on one CPU, 32 B".into(),
            jobs: ["shm", "bare pipe"]
                .map(|subject| job(subject, PingPong, 32, [cpus[0]; 2]))
                .into(),
            goals: vec![goal("bare pipe", AtMost(1.2))],
        },
    ));
    let mut pair = |ours: &str, peer: String, experiment, size, bound| {
        let title =
            format!("{experiment:?} on {ours}, {}", nearwire_wire::units::format_size(size));
        let jobs = [ours, &peer].map(|subject| job(subject, experiment, size, cpus)).into();
        cases.push((Part::Kernel, Case { title, jobs, goals: vec![goal(&peer, bound)] }));
    };
    for scheme in ["pipe", "fifo", "unix", "tcp", "seqpacket", "dgram", "udp", "mq", "sysv"] {
        let bare = format!("bare {}", if scheme == "fifo" { "pipe" } else { scheme });
        for size in [32, 1032] {
            pair(scheme, bare.clone(), PingPong, size, AtMost(1.1));
            if scheme != "udp" {
                pair(scheme, bare.clone(), Stream, size, Faster(0.9));
            }
        }
    }
    pair("batched?unix", "unix".into(), Stream, 32, Faster(10.0));
    pair("file?wait=sleep", "bare pipe".into(), Stream, 1032, Faster(2.0));
    cases
}
