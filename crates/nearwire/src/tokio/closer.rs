//! Closes or aborts an end, on a blocking thread if that may wait.

use std::ops::{Deref, DerefMut};

use super::runtime::unblock;
use crate::address::scheme::Scheme;
use crate::error::Result;
use crate::wait::deadline::Deadline;
use crate::wait::linger::{left_after, linger};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaving {
    Close,
    Abort,
}

/// An end that can be made async.
pub trait End: Send + Sized + 'static {
    const CLOSE: fn(Self) -> Result<()>;
    /// Only an end that sends can abort. Any other is dropped, and so closes.
    const ABORT: fn(Self) = drop;

    /// Whether leaving may wait for its peer.
    fn lingers(&mut self, _: Leaving) -> bool {
        false
    }

    /// Sends what a `Sink` had taken.
    fn send_unsent(&mut self, _message: &[u8], _: Deadline) -> Result<()> {
        Ok(())
    }
}

macro_rules! sending_methods {
    () => {
        const CLOSE: fn(Self) -> Result<()> = Self::close;
        const ABORT: fn(Self) = Self::abort;

        fn send_unsent(&mut self, message: &[u8], deadline: Deadline) -> Result<()> {
            self.submit("close", 0, message, deadline)
        }
    };
}

impl End for crate::Sender {
    fn lingers(&mut self, how: Leaving) -> bool {
        match self.address().scheme() {
            Scheme::Shm => false,
            Scheme::Tcp => true,
            // An abort may have to wait for room to say so.
            _ => how == Leaving::Abort || self.has_tail(),
        }
    }

    sending_methods!();
}

impl End for crate::Publisher {
    fn lingers(&mut self, _: Leaving) -> bool {
        self.address().is_remote()
    }

    sending_methods!();
}

impl End for crate::Receiver {
    const CLOSE: fn(Self) -> Result<()> = Self::close;

    /// On a two-way TCP connection whose sender has closed already, closing the receiver closes the
    /// socket. It first waits until the peer has acknowledged all that the sender wrote.
    fn lingers(&mut self, _: Leaving) -> bool {
        self.address().scheme() == Scheme::Tcp && self.handle.is_owned()
    }
}

impl End for crate::Server {
    const CLOSE: fn(Self) -> Result<()> = Self::close;

    fn lingers(&mut self, _: Leaving) -> bool {
        self.address().is_remote() && self.0.is_owned()
    }
}

impl End for crate::Listener {
    const CLOSE: fn(Self) -> Result<()> = Self::close;
}

impl End for crate::Subscriber {
    const CLOSE: fn(Self) -> Result<()> = Self::close;
}

/// Holds an end, and makes it leave when dropped.
pub struct Closer<E: End> {
    /// `None` once it has left.
    end: Option<E>,
    /// What a `Sink` has taken and not yet sent.
    pub unsent: Option<Vec<u8>>,
    /// Set when the end starts to leave. From then on a drop finishes that on the thread where it
    /// happens, so the end leaves even if a runtime that shuts down drops the blocking task unrun.
    leaving: Option<Leaving>,
}

impl<E: End> Closer<E> {
    pub fn new(end: E) -> Self {
        Self { end: Some(end), unsent: None, leaving: None }
    }

    pub fn into_inner(mut self) -> E {
        let mut end = self.end.take().expect("it has its end");
        if let Some(message) = self.unsent.take() {
            // If this fails the peer has gone, which the end's next call reports.
            let _ = end.send_unsent(&message, Deadline::Never);
        }
        end
    }

    pub async fn leave(mut self, how: Leaving) -> Result<()> {
        self.leaving = Some(how);
        if self.may_wait(how) { unblock(move || self.finish()).await } else { self.finish() }
    }

    fn may_wait(&mut self, how: Leaving) -> bool {
        self.unsent.is_some() || self.end.as_mut().is_some_and(|end| end.lingers(how))
    }

    fn finish(&mut self) -> Result<()> {
        let Some(mut end) = self.end.take() else { return Ok(()) };
        let sent = self.unsent.take().map_or(Ok(()), |message| {
            linger(|deadline| left_after(end.send_unsent(&message, *deadline), 1))
        });
        // If that message is lost, a clean close would tell the peer that it has had them all.
        if sent.is_ok() && self.leaving == Some(Leaving::Close) {
            return E::CLOSE(end);
        }
        E::ABORT(end);
        sent
    }
}

impl<E: End> Deref for Closer<E> {
    type Target = E;

    fn deref(&self) -> &E {
        self.end.as_ref().expect("it has its end")
    }
}

impl<E: End> DerefMut for Closer<E> {
    fn deref_mut(&mut self) -> &mut E {
        self.end.as_mut().expect("it has its end")
    }
}

impl<E: End> Drop for Closer<E> {
    fn drop(&mut self) {
        if self.leaving.is_none() {
            // This must be decided here, since a blocking thread would know nothing of the panic.
            let how = if std::thread::panicking() { Leaving::Abort } else { Leaving::Close };
            self.leaving = Some(how);
            if let Ok(runtime) = ::tokio::runtime::Handle::try_current()
                && self.may_wait(how)
            {
                let moved =
                    Self { end: self.end.take(), unsent: self.unsent.take(), leaving: Some(how) };
                runtime.spawn_blocking(move || drop(moved));
            }
        }
        let _ = self.finish();
    }
}
