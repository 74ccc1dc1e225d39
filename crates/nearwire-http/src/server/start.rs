//! Starts a server from its settings.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nearwire_net::{Acceptor, Stopper, Threads, Tls};
use nearwire_proactor::Options;

use super::worker::{Listener, Quota, REFUSAL, Shared, Worker};
use crate::access_log::Writer;
use crate::config::Config;
use crate::site::routes::Site;

/// A running server. Dropping it stops it without waiting for responses.
pub struct Server {
    shared: Arc<Shared>,
    threads: Threads,
    addresses: Vec<SocketAddr>,
}

impl Server {
    /// Returns once it accepts connections. It raises the process's limit on descriptors as far as
    /// it may, and needs SIGPIPE to be ignored, as it is in Rust programs.
    pub fn start(mut config: Config) -> io::Result<Self> {
        let tls = check(&mut config)?;
        let (served, refused) =
            share_descriptors(&mut config, nearwire_net::raise_descriptor_limit());
        let sockets =
            config.listen.iter().map(|it| nearwire_net::bind(&it.address, config.threads));
        let mut sockets = sockets.collect::<io::Result<Vec<_>>>()?;
        let addresses = sockets.iter().map(|copies| copies[0].local_addr());
        let addresses = addresses.collect::<io::Result<Vec<_>>>()?;
        let https = config.listen.iter().position(|it| it.tls).map(|index| addresses[index].port());

        let log = Writer::start(&config.access_log)?;
        let threads = Threads::default();
        let shared = Arc::new(Shared { log, stopper: threads.stopper(), served, refused });
        let mut server = Self { shared, threads, addresses };
        // Polling would spend CPU time that clients on a network gain nothing from.
        let options = Options::default().backend(config.io).spin(Duration::ZERO);
        let config = Arc::new(config);
        for _ in 0..config.threads {
            let mut listeners = Vec::new();
            for (tag, (listen, copies)) in (0..).zip(config.listen.iter().zip(&mut sockets)) {
                let Some(listener) = copies.pop() else { continue };
                // Accepted sockets inherit this. The acknowledgement of the first request then
                // travels with its response, which saves a packet.
                rustix::net::sockopt::set_tcp_quickack(&listener, false)?;
                listeners.push(Listener {
                    acceptor: Acceptor::new(listener, tag, if listen.tls { b"" } else { REFUSAL })?,
                    tls: tls.clone().filter(|_| listen.tls),
                    redirect: https.filter(|_| listen.redirect_to_https),
                });
            }
            let (shared, config) = (Arc::clone(&server.shared), Arc::clone(&config));
            let worker = move || Worker::new(shared, Site::new(config), listeners);
            server.threads.spawn("serve", options.clone(), worker)?;
        }
        Ok(server)
    }

    /// Where each listener is, with the port that the kernel chose for 0.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// How many threads serve.
    pub fn threads(&self) -> usize {
        self.threads.count()
    }

    /// The proactor's back end in words, with the reason if it is not io_uring.
    pub fn backend(&self) -> &str {
        self.threads.backend()
    }

    /// Gives the means to stop it.
    pub fn stopper(&self) -> Stopper {
        self.threads.stopper()
    }

    /// Waits until it has stopped.
    pub fn wait(mut self) -> io::Result<()> {
        self.threads.join()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.threads.abort();
        if let Some(log) = &self.shared.log {
            log.close();
        }
    }
}

/// Makes roots absolute, and sets TLS up if any host has a certificate.
fn check(config: &mut Config) -> io::Result<Option<Tls>> {
    let invalid = |text| Err(io::Error::new(io::ErrorKind::InvalidInput, text));
    if config.hosts.is_empty() || config.listen.is_empty() {
        return invalid("a server needs a host and a listener");
    }
    let (mut named, mut default) = (Vec::new(), None);
    for host in &mut config.hosts {
        host.check_root()?;
        host.root = std::path::absolute(&host.root)?.components().collect();
        let Some(certificate) = &host.certificate else { continue };
        named.extend(host.names.iter().map(|name| (name.clone(), certificate.clone())));
        if default.is_none() || host.names.is_empty() {
            default = Some(certificate.clone());
        }
    }
    named.sort_by_key(|(name, _)| (name.starts_with('*'), std::cmp::Reverse(name.len())));
    match default {
        None if config.listen.iter().any(|listen| listen.tls) => invalid(
            "a listener with tls needs a [[host]] with a cert and a key, or --cert and --key",
        ),
        None => Ok(None),
        Some(default) => Tls::new(named, default, &["h2", "http/1.1", "http/1.0"]).map(Some),
    }
}

/// Fits the threads and the cache to `limit` descriptors, and keeps some for opening files. Gives
/// the quotas of connections to serve and to answer with 503.
fn share_descriptors(config: &mut Config, limit: usize) -> (Quota, Quota) {
    let for_each_thread = 2 + 2 * config.listen.len();
    if config.threads == 0 {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        config.threads = cores.min(limit / 8 / for_each_thread).max(1);
    }
    let free = limit.saturating_sub(8 + config.threads * for_each_thread);
    let for_files = (free / 8).max(16).min(free / 2);
    config.cache.descriptors = config.cache.descriptors.min(for_files / 2);
    let served = config.limits.connections.min(free - for_files).max(1);
    let refused = (for_files / 4).min(1024);
    (Quota::new(served), Quota::new(refused))
}
