//! Starting and joining a server's threads.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use nearwire_proactor::{Handler, Options, Proactor};

use crate::error::context;
use crate::stopper::Stopper;

/// A server's threads, each of which runs one handler on a proactor of its own. Dropping this
/// [aborts](Self::abort) them.
#[derive(Default)]
pub struct Threads {
    stopper: Stopper,
    handles: Vec<JoinHandle<io::Result<()>>>,
    backend: String,
}

impl Threads {
    /// Starts a thread, and returns once its proactor is set up. The handler is made on that
    /// thread, and must stop the proactor after the [`stopper`](Self::stopper) has been used.
    pub fn spawn<H: Handler + 'static>(
        &mut self,
        name: &str,
        options: Options,
        handler: impl FnOnce() -> H + Send + 'static,
    ) -> io::Result<()> {
        let guard = StopOnExit(self.stopper());
        let (tx, rx) = mpsc::channel();
        let serve = move || {
            let _guard = guard;
            let mut proactor = Proactor::with(&options)?;
            let _ = tx.send(proactor.description());
            proactor.handle().add(handler());
            proactor.run()
        };
        let handle = thread::Builder::new().name(name.into()).spawn(serve);
        self.handles.push(handle.map_err(context("cannot start a thread"))?);
        // A thread that sends nothing has failed, and joining it gives the error.
        let Ok(backend) = rx.recv() else { return self.join() };
        if self.backend.is_empty() {
            self.backend = backend;
        } else if !self.backend.ends_with(&backend) {
            // Locked memory for io_uring can run out after some of the threads.
            self.backend += &format!("; and in further threads, {backend}");
        }
        Ok(())
    }

    /// How many threads have been started and not joined.
    pub fn count(&self) -> usize {
        self.handles.len()
    }

    /// The proactors' back end in words, with the reason if it is not io_uring.
    pub fn backend(&self) -> &str {
        &self.backend
    }

    /// Gives the means to stop them.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Waits until all have ended, and gives the first error.
    pub fn join(&mut self) -> io::Result<()> {
        let mut result = Ok(());
        for handle in self.handles.drain(..) {
            let ended = handle.join().unwrap_or(Err(io::Error::other("a thread panicked")));
            result = result.and(ended);
        }
        result
    }

    /// Stops them without letting their work finish, and waits until they have ended.
    pub fn abort(&mut self) {
        // The second stop cuts the first short.
        self.stopper.stop();
        self.stopper.stop();
        let _ = self.join();
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.abort();
    }
}

/// Stops the other threads when one fails, since nobody would accept its share of connections.
struct StopOnExit(Stopper);

impl Drop for StopOnExit {
    fn drop(&mut self) {
        if self.0.count() == 0 {
            self.0.stop();
        }
    }
}
