//! Starts a server from its settings.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nearwire_net::{PassedSockets, Stopper, Threads};
use nearwire_proactor::Options;

use super::reload::Reloader;
use super::worker::{Shared, Worker};
use crate::access_log::Writer;
use crate::config::Config;

/// A running server. Dropping it stops it without waiting for responses.
pub struct Server {
    shared: Arc<Shared>,
    threads: Threads,
    reloader: Reloader,
    addresses: Vec<SocketAddr>,
}

impl Server {
    /// Returns once it accepts connections. It raises the process's limit on descriptors as far as
    /// it may, and needs SIGPIPE to be ignored, as it is in Rust programs.
    pub fn start(config: Config) -> io::Result<Self> {
        Self::start_on(config, PassedSockets::default())
    }

    /// The same, with sockets from systemd. Each stands for the listener that has its address. One
    /// that none has replaces the default listener, and speaks TLS if any host has a certificate.
    pub fn start_on(config: Config, passed: PassedSockets) -> io::Result<Self> {
        // Polling would spend CPU time that clients on a network gain nothing from.
        let options = Options::default().backend(config.io).spin(Duration::ZERO);
        let threads = Threads::default();
        let (served, refused) = Default::default();
        let shared = Shared { log: Writer::start()?, stopper: threads.stopper(), served, refused };
        let shared = Arc::new(shared);
        let reloader = Reloader::new(Arc::clone(&shared));
        let mut server = Self { shared, threads, reloader, addresses: Vec::new() };
        let (opener, all_updates) = server.reloader.begin(config, passed)?;
        server.addresses = server.reloader.listeners().iter().map(|(_, bound)| *bound).collect();
        for updates in all_updates {
            let (shared, opener) = (Arc::clone(&server.shared), Arc::clone(&opener));
            let worker = move || Worker::new(shared, opener, updates);
            server.threads.spawn("serve", options.clone(), worker)?;
        }
        Ok(server)
    }

    /// Where each listener was at the start, with the port that the kernel chose for 0.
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

    /// Gives the means to change its settings.
    pub fn reloader(&self) -> Reloader {
        self.reloader.clone()
    }

    /// Waits until it has stopped.
    pub fn wait(mut self) -> io::Result<()> {
        self.threads.join()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.threads.abort();
        self.shared.log.close();
    }
}
