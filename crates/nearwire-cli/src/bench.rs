//! `nearwire bench`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use nearwire::Address;
use nearwire_bench::Experiment;
use nearwire_bench::survey::Plan;
use nearwire_wire::units::parse_size;

#[derive(clap::Args)]
pub struct Args {
    /// What to run [default: all]
    #[arg(value_name = "EXPERIMENT", value_parser = experiment())]
    experiments: Vec<Experiment>,
    /// The schemes to measure, with any options, such as shm,shm?wait=sleep [default: all]
    #[arg(long, value_delimiter = ',', value_parser = subject, value_name = "SCHEMES")]
    only: Vec<String>,
    /// Message sizes [default: 32,1032,64KiB,1MiB]
    #[arg(long, value_delimiter = ',', value_parser = size)]
    sizes: Vec<usize>,
    /// Also save every round's figures as run.json in this directory
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

fn experiment() -> impl TypedValueParser<Value = Experiment> {
    PossibleValuesParser::new(Experiment::ALL.map(|(name, _)| name)).try_map(|typed| {
        let found = Experiment::ALL.into_iter().find(|(name, _)| *name == typed);
        found.map(|(_, experiment)| experiment).ok_or("there is no such experiment")
    })
}

fn subject(text: &str) -> Result<String> {
    let address = Address::parse(text)?;
    ensure!(address.name().is_empty(), "give a scheme without a name, such as shm");
    Ok(address.to_string())
}

fn size(text: &str) -> Result<usize, String> {
    let allowed = |size: &usize| (4..=1 << 30).contains(size);
    Some(parse_size(text)?).filter(allowed).ok_or_else(|| "sizes go from 4 B to 1 GiB".into())
}

pub fn run(args: Args) -> Result<()> {
    if cfg!(debug_assertions) {
        crate::complain("this is a debug build, so its figures are too slow; build with --release");
    }
    if let Some(directory) = &args.out {
        std::fs::create_dir_all(directory)
            .with_context(|| format!("cannot create {directory:?}"))?;
    }
    let survey =
        Plan { experiments: args.experiments, subjects: args.only, sizes: args.sizes }.run()?;
    let saved = args.out.map(|directory| survey.save(&directory));
    io::stdout().write_all(survey.table().as_bytes())?;
    saved.transpose()?;
    let failures = survey.failures();
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}
