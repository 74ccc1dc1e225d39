//! Puts settings into effect, at the start and while a server runs.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use nearwire_net::{PassedSockets, Tls};

use super::listeners::Listeners;
use super::update::{Update, Updates};
use super::worker::Shared;
use crate::access_log;
use crate::config::{Config, Listen};
use crate::disk::helpers::lock;
use crate::site::opener::Opener;

/// How long a reload waits for the serving threads to take it up. One that has stopped never does.
const APPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// Changes a running server's settings from any thread. No connection is closed by that.
#[derive(Clone)]
pub struct Reloader {
    shared: Arc<Shared>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Has the settings in effect.
    opener: Option<Arc<Opener>>,
    listeners: Listeners,
    threads: Vec<Arc<Updates>>,
    /// `threads` as the first settings gave it, which may be 0.
    threads_asked: usize,
}

impl Reloader {
    /// Serves by `config` from the next request on, or changes nothing and fails. It gives the names
    /// of the changed settings that only a restart applies.
    pub fn reload(&self, mut config: Config) -> io::Result<Vec<&'static str>> {
        let mut state = lock(&self.state);
        let io = state.opener.as_ref().map_or(config.io, |opener| opener.config.io);
        let has_other_threads =
            ![state.threads_asked, state.threads.len()].contains(&config.threads);
        let fixed = [("threads", has_other_threads), ("io", config.io != io)];
        (config.threads, config.io) = (state.threads.len(), io);
        let (_, applied) = self.apply(&mut state, config, PassedSockets::default())?;
        let _ = applied.recv_timeout(APPLY_TIMEOUT);
        Ok(fixed.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect())
    }

    /// Opens the access log's path again, as is needed after the file has been renamed. After a
    /// failure, the log goes on in the old file.
    pub fn reopen_log(&self) -> io::Result<()> {
        let state = lock(&self.state);
        if let Some(opener) = &state.opener {
            self.shared.log.switch(access_log::open(&opener.config.access_log)?);
        }
        Ok(())
    }

    /// The listeners that are open now, each with the address that it has got.
    pub fn listeners(&self) -> Vec<(Listen, SocketAddr)> {
        lock(&self.state).listeners.open.iter().map(|it| (it.listen.clone(), it.bound)).collect()
    }

    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, state: Arc::default() }
    }

    /// Applies the first settings. It gives the updates of each thread that is to be started.
    pub(super) fn begin(
        &self,
        mut config: Config,
        passed: PassedSockets,
    ) -> io::Result<(Arc<Opener>, Vec<Arc<Updates>>)> {
        let mut state = lock(&self.state);
        state.threads_asked = config.threads;
        if config.threads == 0 {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let for_each = descriptors_of_a_thread(config.listen.len());
            config.threads =
                cores.min(nearwire_net::raise_descriptor_limit() / 8 / for_each).max(1);
        }
        state.threads = (0..config.threads).map(|_| Arc::default()).collect();
        let (opener, _) = self.apply(&mut state, config, passed)?;
        Ok((opener, state.threads.clone()))
    }

    /// The receiver is disconnected once every thread serves by the new settings.
    fn apply(
        &self,
        state: &mut State,
        mut config: Config,
        passed: PassedSockets,
    ) -> io::Result<(Arc<Opener>, mpsc::Receiver<()>)> {
        let limit = nearwire_net::raise_descriptor_limit();
        let tls = check(&mut config)?;
        let (listeners, acceptors) = state.listeners.change(&config, passed)?;
        let log = access_log::open(&config.access_log)?;

        // Nothing below can fail.
        self.shared.log.switch(log);
        self.share_descriptors(&mut config, listeners.open.len(), limit);
        let opener = Arc::new(Opener::new(config, state.opener.as_deref()));
        let (sender, applied) = mpsc::channel();
        for (updates, acceptors) in state.threads.iter().zip(acceptors) {
            let (opener, roles) = (Arc::clone(&opener), listeners.roles(tls.as_ref()));
            updates.send(Update { opener, acceptors, roles, _applied: sender.clone() });
        }
        (state.opener, state.listeners) = (Some(Arc::clone(&opener)), listeners);
        Ok((opener, applied))
    }

    /// Fits the connections and the cache to `limit` descriptors, and keeps some for opening files.
    fn share_descriptors(&self, config: &mut Config, listeners: usize, limit: usize) {
        let free = limit.saturating_sub(8 + config.threads * descriptors_of_a_thread(listeners));
        let for_files = (free / 8).max(16).min(free / 2);
        config.cache.descriptors = config.cache.descriptors.min(for_files / 2);
        self.shared.served.set_limit(config.limits.connections.min(free - for_files).max(1));
        self.shared.refused.set_limit((for_files / 4).min(1024));
    }
}

fn descriptors_of_a_thread(listeners: usize) -> usize {
    2 + 2 * listeners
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
