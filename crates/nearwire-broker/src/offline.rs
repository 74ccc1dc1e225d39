//! A broker with no sockets and no clock, for simulations and fuzzing.

use std::time::{Duration, Instant};

use nearwire_net::Outbox;

use crate::Config;
use crate::hub::{Greeting, Hub, Port, Protocol, State};

impl Port for Outbox {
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
pub struct Offline(pub(crate) Hub<Outbox>);

impl Offline {
    /// Only the limits and the credentials count.
    pub fn new(config: Config) -> Self {
        let greeting =
            Greeting { id: "N".into(), address: ([127, 0, 0, 1], 0).into(), is_secure: false };
        Self(Hub::new(config.limits, config.credentials, greeting, None, Instant::now()))
    }

    /// Adds a peer that speaks NATS, or else frames.
    pub fn connect(&mut self, nats: bool) -> u64 {
        self.0.add(Outbox::default(), if nats { Protocol::Nats } else { Protocol::Frames }, false)
    }

    /// Gives the broker a peer's bytes.
    pub fn send(&mut self, peer: u64, bytes: &[u8]) {
        self.0.receive(peer, bytes);
        self.settle();
    }

    /// Takes what the broker has for a peer, and says whether that is still open.
    pub fn read(&mut self, peer: u64) -> (Vec<u8>, bool) {
        let Some(found) = self.0.peer(peer) else { return (Vec::new(), false) };
        let taken = (found.port.take().concat(), found.state == State::Open);
        self.0.progress(peer);
        self.settle();
        taken
    }

    /// Removes a peer, as its death does.
    pub fn kill(&mut self, peer: u64) {
        self.0.remove(peer);
        self.settle();
    }

    /// Lets time pass.
    pub fn wait(&mut self, time: Duration) {
        let end = self.0.now + time;
        while let Some(next) = self.0.next_tick().filter(|&next| next <= end) {
            self.0.now = self.0.now.max(next);
            self.0.tick();
            self.settle();
        }
        self.0.now = end;
    }

    fn settle(&mut self) {
        while self.0.next_touched().is_some() {}
    }
}
