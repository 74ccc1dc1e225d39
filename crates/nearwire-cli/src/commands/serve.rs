//! `nearwire serve`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use nearwire_http::{
    AccessLog, Backend, Config, Headers, Host, Listen, PassedSockets, Reloader, Server,
};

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
    /// Read each file anew for each request
    #[arg(long)]
    no_cache: bool,
}

pub fn run(args: Args) -> Result<()> {
    let config = args.load()?;
    let signals = ServerSignals::catch()?;
    let what = describe(&config);
    let server = Server::start_on(config, PassedSockets::from_systemd()?)?;
    let (settings, log) = (server.reloader(), server.reloader());
    let listeners = settings.listeners();
    let reload = move || args.reload(&settings);
    signals.forward_to(server.stopper(), reload, move || Ok(log.reopen_log()?))?;
    let plural = if server.threads() == 1 { "" } else { "s" };
    report(format_args!("{} thread{plural} on {}", server.threads(), server.backend()));
    announce(&what, &listeners);
    Ok(server.wait()?)
}

fn describe(config: &Config) -> String {
    match &config.hosts[..] {
        [only] => format!("{:?}", only.root),
        several => format!("{} hosts", several.len()),
    }
}

fn announce(what: &str, listeners: &[(Listen, SocketAddr)]) {
    for (listen, address) in listeners {
        let scheme = if listen.tls { "https" } else { "http" };
        report(format_args!("serving {what} at {scheme}://{address}/"));
    }
}

impl Args {
    /// Reads the settings and the certificates, and applies the flags.
    fn load(&self) -> Result<Config> {
        let config = self.config.as_deref().map(Config::load).transpose()?;
        let mut config = self.apply(config).map_err(Usage)?;
        if let (Some(cert), Some(key)) = (&self.cert, &self.key) {
            config.hosts.iter_mut().try_for_each(|host| host.load_certificate(cert, key))?;
        }
        Ok(config)
    }

    fn reload(&self, server: &Reloader) -> Result<Vec<&'static str>> {
        // A second read of a pipe would wait for ever, or give empty settings.
        for path in [&self.config, &self.cert, &self.key].into_iter().flatten() {
            let is_stream = path.metadata().is_ok_and(|found| !found.is_file());
            ensure!(!is_stream, "{path:?} is not a file, so it can be read only once");
        }
        let (config, before) = (self.load()?, server.listeners());
        let what = describe(&config);
        let unapplied = server.reload(config)?;
        let mut new = server.listeners();
        new.retain(|(listen, at)| {
            !before.iter().any(|old| (old.0.tls, old.1) == (listen.tls, *at))
        });
        announce(&what, &new);
        Ok(unapplied)
    }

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
