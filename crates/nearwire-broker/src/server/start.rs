//! Starts a broker from its settings.

use std::io;
use std::time::Instant;

use nearwire_net::{Stopper, Threads, Warning};
use nearwire_proactor::Options;

use super::event_loop::EventLoop;
use super::listen::Listeners;
use crate::config::Config;
use crate::engine::state::Engine;

/// A running broker. Dropping it stops it without waiting for requests.
pub struct Broker {
    threads: Threads,
    addresses: Vec<String>,
}

impl Broker {
    /// Returns once it accepts connections. It raises the process's limit on descriptors as far as
    /// it may.
    pub fn start(mut config: Config) -> io::Result<Self> {
        if config.nats.is_none() && config.frames.is_empty() {
            config.nats = Some("127.0.0.1:4222".into());
            config.frames.push("tcp://127.0.0.1:4223".into());
            config.metrics.get_or_insert("127.0.0.1:8222".into());
        }
        nearwire_net::raise_descriptor_limit();
        let Listeners { all, addresses, info } = Listeners::open(&config)?;
        let options = Options::default().backend(config.io).buffers(256, 64 << 10);
        let mut threads = Threads::default();
        let stopper = threads.stopper();
        threads.spawn("broker", options, move || {
            let warning = Some(Warning::default());
            let engine =
                Engine::new(config.limits, config.credentials, info, warning, Instant::now());
            EventLoop::new(engine, all, stopper)
        })?;
        Ok(Self { threads, addresses })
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

    /// Waits until it has stopped.
    pub fn wait(mut self) -> io::Result<()> {
        self.threads.join()
    }
}
