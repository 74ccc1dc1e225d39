//! `nearwire broker`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use nearwire_broker::{Backend, Broker, Config, PassedSockets};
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
    /// A TOML file with addresses, TLS, credentials and limits; flags override it, and SIGHUP reloads it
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
    let config = args.settings()?;
    let signals = ServerSignals::catch()?;
    let broker = Broker::start_with(config, PassedSockets::from_systemd()?)?;
    let reloader = broker.reloader();
    let reload = move || {
        // A pipe would now be empty, which would turn the credentials off.
        if let Some(path) = args.config.as_ref().filter(|path| path.exists()) {
            ensure!(path.is_file(), "{path:?} is not a regular file, so it cannot be read again");
        }
        Ok(reloader.reload(args.settings()?)?)
    };
    // Its only log is standard error, which has no name to open again.
    signals.forward_to(broker.stopper(), reload, || Ok(()))?;
    report(format_args!("broker on {}", broker.backend()));
    for address in broker.addresses() {
        report(format_args!("listening on {}", address.escape_debug()));
    }
    Ok(broker.wait()?)
}

impl Args {
    /// Reads the file, and applies the flags to it.
    fn settings(&self) -> Result<Config> {
        let mut config = self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        config.nats = self.nats.clone().or(config.nats);
        config.metrics = self.metrics.clone().or(config.metrics);
        config.io = self.io.unwrap_or(config.io);
        if !self.frames.is_empty() {
            config.frames = self.frames.clone();
        }
        Ok(config)
    }
}
