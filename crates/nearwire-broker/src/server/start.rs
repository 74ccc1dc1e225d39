//! Starts a broker from its settings.

use std::io;
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use nearwire_net::{PassedSockets, Stopper, Threads, Warning, context};
use nearwire_proactor::Options;

use super::event_loop::EventLoop;
use super::listen::Listeners;
use super::mailbox::{Letter, Mailer, mailbox};
use super::reload::Reloader;
use crate::config::Config;
use crate::credentials::HashCheck;
use crate::engine::state::Engine;

/// A running broker. Dropping it stops it without waiting for requests.
pub struct Broker {
    threads: Threads,
    addresses: Vec<String>,
    reloader: Reloader,
}

impl Broker {
    /// Returns once it accepts connections. It raises the process's limit on descriptors as far as
    /// it may.
    pub fn start(config: Config) -> io::Result<Self> {
        Self::start_with(config, PassedSockets::default())
    }

    /// Like [`start`](Self::start), and listens on each of these sockets from systemd too.
    pub fn start_with(config: Config, passed: PassedSockets) -> io::Result<Self> {
        config.validate()?;
        nearwire_net::raise_descriptor_limit();
        let Listeners { all, addresses, info, .. } = Listeners::open(&config, passed)?;
        let (mailer, mailbox) = mailbox();
        let checks = start_checker(mailer.clone())?;
        let reloader = Reloader { mailer, first: config.clone() };
        let options = Options::default().backend(config.io).buffers(256, 64 << 10);
        let mut threads = Threads::default();
        let stopper = threads.stopper();
        threads.spawn("broker", options, move || {
            let warning = Some(Warning::default());
            let engine =
                Engine::new(config.limits, config.credentials, info, warning, Instant::now());
            EventLoop::new(engine, all, stopper, mailbox, checks)
        })?;
        Ok(Self { threads, addresses, reloader })
    }

    /// Where it listens, with the ports that the kernel chose for 0: for frames in their order,
    /// then `nats://`, then `http://`.
    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// The proactor's back end in words, with the reason if it is not io_uring.
    pub fn backend(&self) -> &str {
        self.threads.backend()
    }

    /// Gives the means to have it drain and stop.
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

/// Starts the thread that compares secrets with hashes. It ends by itself after the broker, so that
/// a stop does not wait for a check.
fn start_checker(mailer: Mailer) -> io::Result<Sender<HashCheck>> {
    let (sender, checks) = mpsc::channel::<HashCheck>();
    let run = move || {
        for check in checks {
            let has_passed = check.run();
            mailer.send(Letter::Checked(check, has_passed));
        }
    };
    let thread = std::thread::Builder::new().name("bcrypt".into());
    thread.spawn(run).map_err(context("cannot start a thread"))?;
    Ok(sender)
}
