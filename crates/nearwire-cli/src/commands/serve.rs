//! `nearwire serve`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use nearwire_http::{AccessLog, Backend, Config, Headers, Host, Listen, Server};

use super::server_signals::ServerSignals;
use crate::error::{Usage, report};

#[derive(clap::Args)]
pub struct Args {
    /// The directory to serve [default: .]
    dir: Option<PathBuf>,
    /// Where to listen; give it again for more [default: 127.0.0.1:8080]
    #[arg(long, value_name = "HOST:PORT", value_parser = nearwire_net::host_and_port)]
    listen: Vec<String>,
    /// [default: one for each core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Write no access log
    #[arg(long, short)]
    quiet: bool,
    /// A TOML file with listeners, hosts, headers and limits; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// auto, uring or epoll [default: auto]
    #[arg(long, value_name = "BACKEND")]
    io: Option<Backend>,
    /// Speak HTTPS and HTTP/2, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// List directories that have no index file
    #[arg(long)]
    listing: bool,
    /// Answer for missing pages with /index.html, as a single-page application needs
    #[arg(long)]
    spa: bool,
    /// Add a header to every response; give it again for more
    #[arg(long, value_name = "'NAME: VALUE'")]
    header: Vec<String>,
    /// Read each file anew for each request, as files written through mmap need
    #[arg(long)]
    no_cache: bool,
}

pub fn run(args: Args) -> Result<()> {
    let config = args.config.as_deref().map(Config::load).transpose()?;
    let mut config = args.apply(config).map_err(Usage)?;
    if let Some((cert, key)) = args.cert.zip(args.key) {
        config.hosts.iter_mut().try_for_each(|host| host.load_certificate(&cert, &key))?;
    }
    let schemes: Vec<_> =
        config.listen.iter().map(|it| if it.tls { "https" } else { "http" }).collect();
    let what = match &config.hosts[..] {
        [only] => format!("{:?}", only.root),
        several => format!("{} hosts", several.len()),
    };
    let signals = ServerSignals::catch()?;
    let server = Server::start(config)?;
    let reload = || anyhow::bail!("this server reads them only when it starts");
    signals.forward_to(server.stopper(), reload, || Ok(()))?;
    let plural = if server.threads() == 1 { "" } else { "s" };
    report(format_args!("{} thread{plural} on {}", server.threads(), server.backend()));
    for (scheme, address) in schemes.iter().zip(server.addresses()) {
        report(format_args!("serving {what} at {scheme}://{address}/"));
    }
    Ok(server.wait()?)
}

impl Args {
    fn apply(&self, loaded: Option<Config>) -> Result<Config> {
        let mut config = loaded.unwrap_or_default();
        match (&self.dir, &mut config.hosts[..]) {
            (Some(dir), []) => config.hosts.push(Host::new(dir)),
            (Some(dir), [only]) => only.root = dir.clone(),
            (Some(_), _) => bail!("the file has several hosts, so give their roots there"),
            (None, hosts) => {
                ensure!(!hosts.is_empty(), "the file has no [[host]], so give a directory")
            }
        }
        // Moving a listener must not take its TLS away.
        let was_secure = config.listen.iter().any(|listen| listen.tls);
        if !self.listen.is_empty() {
            config.listen = self.listen.iter().map(Listen::new).collect();
        }
        if (was_secure || self.cert.is_some()) && config.listen.iter().all(|listen| !listen.tls) {
            config.listen.iter_mut().for_each(|listen| listen.tls = true);
        }
        let mut headers = Headers::default();
        for line in &self.header {
            let (name, value) = line
                .split_once(':')
                .with_context(|| format!("write --header {line:?} as 'Name: value'"))?;
            headers.add(name, value).map_err(anyhow::Error::msg)?;
        }
        for host in &mut config.hosts {
            host.listing |= self.listing;
            host.fallback = host.fallback.take().or(self.spa.then(|| "index.html".into()));
            host.headers.replace(&headers);
        }
        config.threads = self.threads.map_or(config.threads, usize::from);
        config.io = self.io.unwrap_or(config.io);
        config.cache.enabled &= !self.no_cache;
        if self.quiet {
            config.access_log = AccessLog::Off;
        }
        Ok(config)
    }
}
