//! `nearwire bench`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::value_parser;
use nearwire_bench::report::compare::Comparison;
use nearwire_bench::results::run::Run;
use nearwire_bench::runner::plan::Settings;
use nearwire_bench::runner::rounds::{MOST_ROUNDS, Rounds};
use nearwire_bench::{command, experiments};
use nearwire_wire::units::{parse_duration, parse_size};

use crate::error::{OUTPUT, Usage};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Args {
    #[command(subcommand)]
    saved: Option<Saved>,
    /// What to run in full [default: a short pingpong, stream, steady and busy]
    #[arg(value_name = "EXPERIMENT", ignore_case = true, value_parser = experiment())]
    experiments: Vec<String>,
    /// Show the experiments and their subjects
    #[arg(long)]
    list: bool,
    /// Only these subjects: a scheme for all its rows, or an address such as 'shm?wait=sleep'
    #[arg(long, value_delimiter = ',', value_name = "SUBJECTS")]
    only: Vec<String>,
    /// Message sizes, such as 32,1KiB
    #[arg(long, value_delimiter = ',', value_parser = size)]
    sizes: Vec<usize>,
    /// Messages or items in a round of bulk and buffer
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u64).range(1..=500_000_000))]
    counts: Vec<u64>,
    /// Slots in buffer
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u64).range(1..=65_536))]
    slots: Vec<u64>,
    /// Messages a second in paced and steady
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    rates: Vec<u64>,
    /// Subscribers in fanout and broker
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u64).range(1..=1024))]
    subscribers: Vec<u64>,
    /// Connections in http and broker
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u64).range(1..=20_000))]
    connections: Vec<u64>,
    /// Only these parts of http and broker; see --list
    #[arg(long, value_delimiter = ',')]
    parts: Vec<String>,
    /// In broker, call this one instead, whose workers run `nearwire reply ADDRESS --echo`
    #[arg(long, value_name = "ADDRESS")]
    broker: Vec<String>,
    /// Rounds of each subject [default: 10, or fewer where they are long]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MOST_ROUNDS as u64))]
    rounds: Option<u64>,
    /// How long a round measures, where it is not a count [default: 10ms, or more in paced, steady, busy, http and broker]
    #[arg(long, value_name = "TIME", value_parser = time)]
    duration: Option<Duration>,
    /// Add rounds until every ratio's margin is within this, such as 0.5%
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    precision: Option<f64>,
    /// How long each table may take to reach --precision [default: 1min]
    #[arg(long, value_name = "TIME", value_parser = time, requires = "precision")]
    patience: Option<Duration>,
    /// When a round counts as hung [default: 30s to 5min, by experiment]
    #[arg(long, value_name = "TIME", value_parser = time)]
    timeout: Option<Duration>,
    /// The CPUs of the two sides, or one for both [default: two cores]
    #[arg(long, value_name = "A,B", value_parser = cpus)]
    cpus: Option<[usize; 2]>,
    /// Also count and time system calls, in a separate pass under strace
    #[arg(long)]
    syscalls: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
struct Output {
    /// Also print the machine's settings, context switches, CPU migrations and page faults
    #[arg(long)]
    details: bool,
    /// Write run.json, rounds.csv, report.html and the plots into this directory
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Saved {
    /// Print a saved run again, and with --out draw it again
    Report {
        /// A run.json, or its directory
        file: PathBuf,
        #[command(flatten)]
        output: Output,
    },
    /// Show what changed from one saved run to another
    Compare {
        before: PathBuf,
        after: PathBuf,
        /// Exit with 1 if a row is surely slower by more than this, such as 10%, or has begun to fail
        #[arg(long, value_name = "PERCENT", value_parser = percent)]
        fail_over: Option<f64>,
    },
}

fn experiment() -> PossibleValuesParser {
    PossibleValuesParser::new(
        experiments::ALL.iter().map(|experiment| experiment.name).chain(["all"]),
    )
}

fn size(text: &str) -> Result<usize, String> {
    let allowed = |size: &usize| (4..=1 << 30).contains(size);
    Some(parse_size(text)?).filter(allowed).ok_or_else(|| "sizes go from 4 B to 1 GiB".into())
}

fn time(text: &str) -> Result<Duration, String> {
    let allowed =
        |time: &Duration| (Duration::from_micros(1)..=Duration::from_secs(86_400)).contains(time);
    Some(parse_duration(text)?).filter(allowed).ok_or_else(|| "times go from 1 µs to a day".into())
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let percent =
        text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    percent
        .filter(|percent| (0.0..=1e6).contains(percent))
        .map(|percent| percent / 100.0)
        .ok_or("write a percentage, such as 0.5%")
}

fn cpus(text: &str) -> Result<[usize; 2], &'static str> {
    let (first, second) = text.split_once(',').unwrap_or((text, text));
    let both = first.trim().parse().ok().zip(second.trim().parse().ok());
    both.map(Into::into).ok_or("write one CPU's number or two, such as 2,3")
}

pub fn run(args: Args) -> Result<()> {
    match args.saved {
        Some(Saved::Report { file, output }) => {
            let run = Run::load(&file)?;
            output.prepare()?;
            output.show(&run)
        }
        Some(Saved::Compare { before, after, fail_over }) => compare(&before, &after, fail_over),
        None if args.list => print(&command::list()),
        None => measure(args),
    }
}

fn measure(args: Args) -> Result<()> {
    let numbers = [
        ("counts", args.counts),
        ("slots", args.slots),
        ("rates", args.rates),
        ("subscribers", args.subscribers),
        ("connections", args.connections),
    ];
    let settings = Settings {
        experiments: args.experiments,
        only: args.only,
        sizes: args.sizes,
        numbers: numbers.into(),
        parts: args.parts,
        brokers: args.broker.iter().map(|address| address.parse()).collect::<Result<_, _>>()?,
        duration: args.duration,
        cpus: args.cpus,
    };
    let rounds = Rounds {
        count: args.rounds.map(|count| count as usize),
        precision: args.precision,
        patience: args.patience,
        timeout: args.timeout,
        syscalls: args.syscalls,
    };
    let mut run = command::plan(&settings).map_err(Usage)?;
    args.output.prepare()?;
    command::measure(&mut run, &rounds)?;
    // The figures are saved before anything else can go wrong, and printed even if that fails.
    let saved = args.output.out.as_ref().map_or(Ok(()), |directory| run.save(directory));
    saved.and(args.output.show(&run))?;
    ensure!(!run.interrupted, "interrupted");
    let failures = run.failures();
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

fn compare(before: &Path, after: &Path, fail_over: Option<f64>) -> Result<()> {
    let (before, after) = (Run::load(before)?, Run::load(after)?);
    let found = Comparison::new(&before, &after, fail_over.unwrap_or(0.0));
    let printed = print(&found.text);
    ensure!(found.compared > 0, "the two runs have no row in common");
    if fail_over.is_some() {
        ensure!(!after.interrupted, "the second run was interrupted, so it proves nothing");
        ensure!(found.regressions == 0, "rows that have regressed: {}", found.regressions);
        ensure!(
            found.unsure < found.compared,
            "no row has enough rounds to tell; take 4 or more with --rounds"
        );
    }
    printed
}

impl Output {
    fn prepare(&self) -> Result<()> {
        let create = |directory| {
            std::fs::create_dir_all(directory)
                .with_context(|| format!("cannot create {directory:?}"))
        };
        self.out.as_ref().map_or(Ok(()), create)
    }

    fn show(&self, run: &Run) -> Result<()> {
        let report = command::explain(run);
        let saved = self.out.as_ref().map_or(Ok(()), |directory| report.save(directory));
        saved.and(print(&report.to_text(self.details)))
    }
}

fn print(text: &str) -> Result<()> {
    io::stdout().write_all(text.as_bytes()).context(OUTPUT)
}
