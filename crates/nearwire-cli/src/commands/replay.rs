//! `nearwire replay`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueHint;
use nearwire_wire::units::counted;

use crate::error::{OUTPUT, Usage};
use crate::player::list::list;
use crate::player::pace::{Pace, Speed};
use crate::player::play::Player;
use crate::player::routes::{Remap, Routes};
use crate::progress::Progress;
use crate::recording::contents::Contents;
use crate::stop;

#[derive(clap::Args)]
pub struct Args {
    /// The recording
    #[arg(value_name = "FILE.mcap", value_hint = ValueHint::FilePath)]
    file: PathBuf,
    /// Play N times as fast, or with max without any pause
    #[arg(long, value_name = "N|max", default_value = "1", value_parser = Speed::parse)]
    speed: Speed,
    /// Play it again and again
    #[arg(long = "loop")]
    repeats: bool,
    /// Publish the topic FROM on the address TO. A * in FROM stands for any text, and in TO for that text
    #[arg(long, value_name = "FROM=TO")]
    remap: Vec<String>,
    /// First wait until the topics have N subscribers together
    #[arg(long, value_name = "N", default_value_t = 0)]
    wait_for: usize,
    /// Publish nothing, and print each topic's count, size, rate and gaps
    #[arg(long, conflicts_with_all = ["speed", "repeats", "remap", "wait_for"])]
    list: bool,
}

pub fn run(args: &Args) -> Result<()> {
    stop::catch();
    let remaps = args.remap.iter().map(|text| Remap::parse(text));
    let remaps = remaps.collect::<Result<Vec<_>>>().map_err(Usage)?;
    let (file, mut progress) = (args.file.display(), Progress::new());
    let contents = Contents::read(&args.file, |share| {
        progress.show(|| format!("opening: {:.0}%", share * 100.0));
        stop::check()
    });
    let contents = contents.with_context(|| file.to_string())?;
    if args.list {
        let (table, faults) = list(&contents, &mut progress)?;
        drop(progress);
        io::stdout().write_all(table.as_bytes()).context(OUTPUT)?;
        return faults.check(&contents).with_context(|| file.to_string());
    }

    let routes = Routes::new(&contents.channels, &remaps).map_err(Usage)?;
    for (topic, address) in &routes.renamed {
        progress.report(format_args!("the topic {topic} becomes {address}"));
    }
    let mut player = Player::open(routes, Pace::new(args.speed))?;
    player.wait_for_subscribers(args.wait_for, &mut progress)?;
    let faults = player.play(&contents, &mut progress).inspect_err(|_| {
        // A replay that does not reach the end still says what is known of that.
        contents.ending.fault().inspect(|fault| progress.report(format_args!("{file}: {fault}")));
    })?;
    let checked = faults.check(&contents).with_context(|| file.to_string());
    if player.sent == 0 {
        progress.report(format_args!("{file} has no messages"));
    } else if args.repeats {
        if let Err(error) = checked {
            progress.report(format_args!("{error:#}"));
        }
        loop {
            let sent_before = player.sent;
            player.play(&contents, &mut progress)?;
            ensure!(player.sent > sent_before, "{file} has changed, and has no messages now");
        }
    }
    let sent = player.sent;
    player.close()?;
    progress.conclude(format_args!("replayed {}", counted(sent, "message")));
    checked
}
