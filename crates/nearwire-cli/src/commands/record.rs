//! `nearwire record`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use clap::{ValueEnum, ValueHint, value_parser};
use mcap::Compression;
use nearwire_wire::units::{counted, parse_duration};

use crate::error::Failed;
use crate::recorder::disk::Target;
use crate::recorder::run::Recorder;
use crate::recorder::selection::Selection;
use crate::recording::format::Losses;
use crate::stop;

#[derive(clap::Args)]
pub struct Args {
    /// The topics, such as shm://camera, 'shm://camera/*' or 'nats://host/sensors.>'
    #[arg(required = true, value_name = "ADDRESS")]
    addresses: Vec<String>,
    /// The file to write
    #[arg(long, short, value_name = "FILE.mcap", value_hint = ValueHint::FilePath)]
    out: PathBuf,
    /// End after N messages
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// End after this long, such as 10s or 5min
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    duration: Option<Duration>,
    /// How to compress the file. That takes CPU time, and may not keep up with video
    #[arg(long, value_enum, value_name = "HOW", default_value_t = Compress::None)]
    compress: Compress,
    /// Overwrite the file if it exists
    #[arg(long)]
    force: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Compress {
    Zstd,
    Lz4,
    None,
}

pub fn run(args: &Args) -> Result<()> {
    stop::catch();
    let selection = Selection::parse(&args.addresses)?;
    let compression = match args.compress {
        Compress::Zstd => Some(Compression::Zstd),
        Compress::Lz4 => Some(Compression::Lz4),
        Compress::None => None,
    };
    let target = Target { path: args.out.clone(), overwrites: args.force, compression };
    let recorder = Recorder::open(&selection, target, args.count)?;
    match recorder.run(args.duration).and_then(|losses| check(args, losses)) {
        Err(error) if error.is::<stop::Stopped>() => {
            Err(anyhow!("{} was left unfinished", args.out.display()))
        }
        ended => Ok(ended.map_err(Failed)?),
    }
}

fn check(args: &Args, losses: Losses) -> Result<()> {
    let file = args.out.display();
    if losses.gaps > 0 {
        let remedy = if losses.has_unknown {
            "to miss none from the start of a topic, name it in full"
        } else {
            "to miss none, name each topic in full and add ?overflow=block"
        };
        bail!("{file} lacks {}\n  {remedy}", losses.describe_gaps());
    }
    if losses.lost_peers > 0 {
        bail!("{file} has all that arrived, but notes {}", counted(losses.lost_peers, "lost peer"));
    }
    Ok(())
}
