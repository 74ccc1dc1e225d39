//! What other threads hand to the broker's own.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use nearwire_net::Tls;

use crate::config::Limits;
use crate::credentials::{Credentials, HashCheck};

pub enum Letter {
    /// New settings. `done` is told when they are in force, or why they are not.
    Reload {
        limits: Limits,
        credentials: Option<Credentials>,
        tls: Option<Tls>,
        done: Sender<io::Result<()>>,
    },
    /// A check, and whether it has passed.
    Checked(HashCheck, bool),
}

/// Each sender waits for its letter to be handled before it sends another, which bounds the queue.
pub struct Mailbox {
    letters: Receiver<Letter>,
    waker: Arc<OnceLock<Waker>>,
}

#[derive(Clone)]
pub struct Mailer {
    letters: Sender<Letter>,
    waker: Arc<OnceLock<Waker>>,
}

pub fn mailbox() -> (Mailer, Mailbox) {
    let (sender, receiver) = mpsc::channel();
    let waker = Arc::default();
    (Mailer { letters: sender, waker: Arc::clone(&waker) }, Mailbox { letters: receiver, waker })
}

impl Mailbox {
    /// Has `waker` woken by each letter, and at once for those that came before.
    pub fn register(&self, waker: Waker) {
        self.waker.get_or_init(|| waker).wake_by_ref();
    }

    pub fn take(&self) -> Option<Letter> {
        self.letters.try_recv().ok()
    }
}

impl Mailer {
    /// The letter is dropped if the broker has stopped.
    pub fn send(&self, letter: Letter) {
        let _ = self.letters.send(letter);
        self.waker.get().inspect(|waker| waker.wake_by_ref());
    }
}
