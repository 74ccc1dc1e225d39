//! The server's threads, each with a proactor and a share of every listener.

mod connection;
mod crowd;
mod worker;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use nearwire_net::{Door, Stopper, Tls, context};
use nearwire_proactor::{Options, Proactor};

use self::worker::{Common, Entrance, REFUSAL, Worker};
use crate::config::Config;
use crate::log::Writer;
use crate::site::Site;

/// A running server. Dropping it stops it without waiting for responses.
pub struct Server {
    common: Arc<Common>,
    threads: Vec<JoinHandle<io::Result<()>>>,
    addresses: Vec<SocketAddr>,
    backend: String,
}

impl Server {
    /// Returns once it accepts connections. It raises the process's limit on descriptors as far as
    /// it may, and needs SIGPIPE to be ignored, as it is in Rust programs.
    pub fn start(mut config: Config) -> io::Result<Self> {
        let tls = check(&mut config)?;
        let limits = share_descriptors(&mut config, nearwire_net::raise_descriptor_limit());
        let listeners =
            config.listen.iter().map(|it| nearwire_net::bind(&it.address, config.threads));
        let mut listeners = listeners.collect::<io::Result<Vec<_>>>()?;
        let addresses = listeners.iter().map(|copies| copies[0].local_addr());
        let addresses = addresses.collect::<io::Result<Vec<_>>>()?;
        let https = config.listen.iter().position(|it| it.tls).map(|index| addresses[index].port());

        let (log, (stopper, counts)) = (Writer::start(&config.access_log)?, Default::default());
        let common = Arc::new(Common { log, stopper, limits, counts });
        let mut server = Self { common, threads: Vec::new(), addresses, backend: String::new() };
        let (config, mut backends) = (Arc::new(config), Vec::new());
        for _ in 0..config.threads {
            let mut entrances = Vec::new();
            for (tag, (listen, copies)) in (0..).zip(config.listen.iter().zip(&mut listeners)) {
                let Some(listener) = copies.pop() else { continue };
                // Accepted sockets inherit this, and their first response acknowledges its request.
                rustix::net::sockopt::set_tcp_quickack(&listener, false)?;
                entrances.push(Entrance {
                    door: Door::new(listener, tag, if listen.tls { b"" } else { REFUSAL })?,
                    tls: tls.clone().filter(|_| listen.tls),
                    redirect: https.filter(|_| listen.redirect_to_https),
                });
            }
            backends.push(server.spawn(Arc::clone(&config), entrances)?);
        }
        // Locked memory can run out after some of the threads.
        backends.dedup();
        server.backend = backends.join("; and in further threads, ");
        Ok(server)
    }

    /// Gives the thread's back end, once it has one.
    fn spawn(&mut self, config: Arc<Config>, entrances: Vec<Entrance>) -> io::Result<String> {
        let (common, (tell, told)) = (Arc::clone(&self.common), mpsc::channel());
        let serve = move || {
            let _alarm = StopAll(common.stopper.clone());
            // Polling would spend CPU time that clients on a network gain nothing from.
            let options = Options::default().backend(config.io).spin(Duration::ZERO);
            let mut proactor = Proactor::with(&options)?;
            let _ = tell.send(proactor.description());
            proactor.handle().add(Worker::new(common, Site::new(config), entrances));
            proactor.run()
        };
        let thread = std::thread::Builder::new().name("serve".into()).spawn(serve);
        self.threads.push(thread.map_err(context("cannot start a thread"))?);
        told.recv().or_else(|_| self.join().and(Err(io::ErrorKind::Other.into())))
    }

    /// Where each listener is, with the port that the kernel chose for 0.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// How many threads serve.
    pub fn threads(&self) -> usize {
        self.threads.len()
    }

    /// The proactor's back end in words, with the reason if it is not io_uring.
    pub fn backend(&self) -> &str {
        &self.backend
    }

    /// Gives the means to stop it.
    pub fn stopper(&self) -> Stopper {
        self.common.stopper.clone()
    }

    /// Waits until it has stopped.
    pub fn wait(mut self) -> io::Result<()> {
        self.join()
    }

    fn join(&mut self) -> io::Result<()> {
        let ends: Vec<_> = self.threads.drain(..).map(JoinHandle::join).collect();
        ends.into_iter()
            .try_for_each(|end| end.unwrap_or(Err(io::Error::other("a thread panicked"))))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        (0..2).for_each(|_| self.common.stopper.stop());
        let _ = self.join();
        self.common.log.as_ref().inspect(|log| log.close());
    }
}

/// A thread that fails takes the others with it, since its share of connections would be lost.
struct StopAll(Stopper);

impl Drop for StopAll {
    fn drop(&mut self) {
        if self.0.count() == 0 {
            self.0.stop();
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

/// Fits the threads and the cache to `limit` descriptors. Gives how many connections are served and
/// how many are refused politely, which leaves some for the files that they ask for.
fn share_descriptors(config: &mut Config, limit: usize) -> [usize; 2] {
    let for_each_thread = 2 + 2 * config.listen.len();
    if config.threads == 0 {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        config.threads = cores.min(limit / 8 / for_each_thread).max(1);
    }
    let free = limit.saturating_sub(8 + config.threads * for_each_thread);
    let for_files = (free / 8).max(16).min(free / 2);
    config.cache.descriptors = config.cache.descriptors.min(for_files / 2);
    [config.limits.connections.min(free - for_files).max(1), (for_files / 4).min(1024)]
}
