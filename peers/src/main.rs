//! Measures Nearwire beside Aeron, iceoryx2, ZeroMQ and bare mechanisms, with `nearwire-bench`'s
//! rounds. It is also the worker for the rows of `nearwire bench` that need a peer's library.

mod cases;
mod costs;
mod report;
mod subjects;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use nearwire_bench::machine::{cpus, facts};
use nearwire_bench::runner::{peers::LIST_OFFERS, rounds::Rounds};
use nearwire_bench::{Job, WORKER, command};

use crate::cases::Part;

#[derive(Parser)]
#[command(about)]
struct Args {
    /// What to measure [default: all]
    parts: Vec<Part>,
    /// Rounds of each subject; where rounds are long, a third as many are taken
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Only these message sizes
    #[arg(long, value_delimiter = ',', value_parser = nearwire_wire::units::parse_size)]
    sizes: Vec<usize>,
    /// In steady and random, only these numbers of messages a second
    #[arg(long, value_delimiter = ',')]
    rates: Vec<u64>,
}

fn main() -> Result<()> {
    match &std::env::args().collect::<Vec<_>>()[..] {
        [_, word, job] if word == WORKER => subjects::work(&Job::parse(job)?),
        [_, word] if word == LIST_OFFERS => {
            Ok(serde_json::to_writer(std::io::stdout(), &subjects::offers())?)
        }
        _ => measure(&Args::parse()),
    }
}

fn measure(args: &Args) -> Result<()> {
    let is_wanted = |part| args.parts.is_empty() || args.parts.contains(&part);
    let cpus = cpus::choose_two()?;
    ensure!(cpus[0] != cpus[1], "the peers poll, so this needs two CPUs");
    println!("{}, CPUs {cpus:?}, {} rounds\n", facts::summary(), args.rounds);
    let mut cases = cases::all(cpus);
    cases.retain(|case| is_wanted(case.part));
    cases.retain(|case| args.sizes.is_empty() || args.sizes.contains(&case.group.job().size));
    cases.retain(|case| {
        let rate = case.group.job().number("rate");
        args.rates.is_empty() || rate == 0 || args.rates.contains(&rate)
    });
    ensure!(!cases.is_empty() || is_wanted(Part::Costs), "these parts have no such size or rate");
    for case in &mut cases {
        let count = usize::from(args.rounds).div_ceil(if case.has_long_rounds { 3 } else { 1 });
        // Python's own pool takes tens of seconds for one long `map`.
        let timeout = (case.part == Part::Pools).then_some(Duration::from_secs(300));
        let rounds = Rounds { count: Some(count), timeout, ..Rounds::default() };
        ensure!(command::alternate(std::slice::from_mut(&mut case.group), &rounds)?, "interrupted");
        println!("{} (rounds: {count})\n{}", case.group.title, report::figures(&case.group)?);
    }
    if !cases.is_empty() {
        println!("{}", report::goals(&cases));
    }
    if is_wanted(Part::Costs) {
        print!("{}", costs::measure(cpus)?);
    }
    Ok(())
}
