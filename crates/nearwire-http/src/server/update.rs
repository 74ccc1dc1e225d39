//! How settings and listeners reach a serving thread, at its start and at each reload.

use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::task::Waker;

use nearwire_net::{Acceptor, Tls};

use crate::disk::helpers::lock;
use crate::site::opener::Opener;

pub struct Update {
    pub opener: Arc<Opener>,
    /// New listeners, each with its tag.
    pub acceptors: Vec<(u64, Acceptor)>,
    /// For every listener that is to be open, by tag.
    pub roles: Vec<(u64, Role)>,
    /// Nothing is sent. Its drop says that the update has taken effect.
    pub _applied: mpsc::Sender<()>,
}

/// What a listener's connections get.
#[derive(Clone, Default)]
pub struct Role {
    pub tls: Option<Tls>,
    /// The port of HTTPS, if they are sent there.
    pub redirect: Option<u16>,
}

/// One thread's updates.
#[derive(Default)]
pub struct Updates {
    queue: Mutex<Vec<Update>>,
    /// The thread sets this before its first `take`.
    pub waker: OnceLock<Waker>,
}

impl Updates {
    pub fn send(&self, update: Update) {
        lock(&self.queue).push(update);
        self.waker.get().inspect(|waker| waker.wake_by_ref());
    }

    pub fn take(&self) -> Vec<Update> {
        std::mem::take(&mut lock(&self.queue))
    }
}
