//! `nearwire broker`.

use std::path::PathBuf;

use anyhow::Result;
use nearwire_broker::{Backend, Broker, Config};
use nearwire_net::host_and_port;

use super::server_signals::ServerSignals;
use crate::error::report;

#[derive(clap::Args)]
#[command(after_help = DEFAULTS)]
pub struct Args {
    /// Where NATS clients connect
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    nats: Option<String>,
    /// A tcp://, unix:// or shm:// address for clients and workers; give it again for more
    #[arg(long, value_name = "ADDRESS", value_parser = Config::check_frames)]
    frames: Vec<String>,
    /// Where /metrics and /healthz are served
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    metrics: Option<String>,
    /// A TOML file with addresses, TLS, credentials and limits; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// auto, uring or epoll [default: auto]
    #[arg(long, value_name = "BACKEND")]
    io: Option<Backend>,
}

const DEFAULTS: &str = "\
With no address for either protocol, it is as if given
  --nats 127.0.0.1:4222 --frames tcp://127.0.0.1:4223 --metrics 127.0.0.1:8222";

pub fn run(args: Args) -> Result<()> {
    let mut config = args.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
    config.nats = args.nats.or(config.nats);
    config.metrics = args.metrics.or(config.metrics);
    config.io = args.io.unwrap_or(config.io);
    if !args.frames.is_empty() {
        config.frames = args.frames;
    }
    let signals = ServerSignals::catch()?;
    let broker = Broker::start(config)?;
    let reload = || anyhow::bail!("this server reads them only when it starts");
    signals.forward_to(broker.stopper(), reload, || Ok(()))?;
    report(format_args!("broker on {}", broker.backend()));
    for address in broker.addresses() {
        report(format_args!("listening on {}", address.escape_debug()));
    }
    Ok(broker.wait()?)
}
