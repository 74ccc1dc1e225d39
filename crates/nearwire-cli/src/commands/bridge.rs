//! `nearwire bridge`.

use anyhow::{Result, anyhow};
use nearwire::{Address, Scheme};

use crate::bridge::{self, Side};
use crate::error::Usage;
use crate::stop;

#[derive(clap::Args)]
pub struct Args {
    /// Where to receive, such as shm://camera, tcp://0.0.0.0:7000 or file:///var/tmp/jobs.queue
    from: String,
    /// Where to send, such as nats://HOST:4222/camera
    to: String,
    /// FROM is a topic on shm://, and not a channel
    #[arg(long)]
    from_topic: bool,
    /// TO is a topic on shm://, and not a channel
    #[arg(long)]
    to_topic: bool,
}

pub fn run(args: &Args) -> Result<()> {
    stop::catch();
    bridge::run(side(&args.from, args.from_topic)?, side(&args.to, args.to_topic)?)
}

fn side(text: &str, is_topic: bool) -> Result<Side> {
    let address = Address::parse(text)?;
    if is_topic && !matches!(address.scheme(), Scheme::Shm | Scheme::Nats) {
        let cause = "only shm:// and nats:// have topics";
        return Err(Usage(anyhow!("{}: {cause}", address.redacted())).into());
    }
    Ok(Side { is_topic: is_topic || address.scheme() == Scheme::Nats, address })
}
