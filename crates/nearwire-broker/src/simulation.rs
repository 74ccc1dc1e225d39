//! A broker with no sockets and no clock, for simulations and fuzzing.

use std::time::{Duration, Instant};

use nearwire_net::Outbox;

use crate::config::Config;
use crate::engine::peer::{Protocol, State, Transport};
use crate::engine::state::{Engine, ServerInfo};

impl Transport for Outbox {
    fn outbox(&mut self) -> &mut Outbox {
        self
    }

    fn backlog(&self) -> usize {
        self.len()
    }

    fn describe(&self) -> String {
        String::new()
    }
}

/// A broker whose peers are numbers.
pub struct Simulation {
    pub(crate) engine: Engine<Outbox>,
}

impl Simulation {
    /// Only the limits and the credentials count.
    pub fn new(config: Config) -> Self {
        let info =
            ServerInfo { id: "N".into(), address: ([127, 0, 0, 1], 0).into(), is_secure: false };
        let engine = Engine::new(config.limits, config.credentials, info, None, Instant::now());
        Self { engine }
    }

    /// Adds a peer that speaks NATS, or else frames.
    pub fn connect(&mut self, nats: bool) -> u64 {
        let protocol = if nats { Protocol::Nats } else { Protocol::Frames };
        self.engine.add(Outbox::default(), protocol, false)
    }

    /// Gives the broker a peer's bytes.
    pub fn send(&mut self, peer: u64, bytes: &[u8]) {
        self.engine.receive(peer, bytes);
        self.flush();
    }

    /// Takes what the broker has for a peer, and says whether that is still open.
    pub fn read(&mut self, peer: u64) -> (Vec<u8>, bool) {
        let Some(found) = self.engine.peer(peer) else { return (Vec::new(), false) };
        let taken = (found.transport.take().concat(), found.state == State::Open);
        self.engine.progress(peer);
        self.flush();
        taken
    }

    /// Shuts a peer's sending side down.
    pub fn shut_down(&mut self, peer: u64) {
        self.engine.end_input(peer);
        self.flush();
    }

    /// Removes a peer, as its death does.
    pub fn kill(&mut self, peer: u64) {
        self.engine.remove(peer);
        self.flush();
    }

    /// Lets time pass.
    pub fn wait(&mut self, time: Duration) {
        let end = self.engine.now + time;
        while let Some(next) = self.engine.next_tick().filter(|&next| next <= end) {
            self.engine.now = self.engine.now.max(next);
            self.engine.tick();
            self.flush();
        }
        self.engine.now = end;
    }

    fn flush(&mut self) {
        while self.engine.next_dirty().is_some() {}
    }
}
