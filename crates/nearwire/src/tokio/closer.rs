//! Closes an end off the runtime's threads if that may wait.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::stopped;
use crate::address::scheme::Scheme;
use crate::error::Result;
use crate::wait::linger::{left_after, linger};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaving {
    Close,
    Abort,
}

/// An end that can be made async.
pub trait End: Send + Sized + 'static {
    /// Whether leaving may wait for its peer.
    fn lingers(&mut self, _: Leaving) -> bool {
        false
    }

    fn leave(self, _how: Leaving) -> Result<()> {
        Ok(())
    }

    /// Sends what a `Sink` had taken, waiting up to `timeout`.
    fn send_unsent(&mut self, _message: &[u8], _timeout: Option<Duration>) -> Result<()> {
        Ok(())
    }
}

macro_rules! sends {
    () => {
        fn leave(self, how: Leaving) -> Result<()> {
            if how == Leaving::Close {
                return self.close();
            }
            self.abort();
            Ok(())
        }

        fn send_unsent(&mut self, message: &[u8], timeout: Option<Duration>) -> Result<()> {
            self.submit("close", 0, message, timeout.into())
        }
    };
}

impl End for crate::Sender {
    sends!();

    fn lingers(&mut self, how: Leaving) -> bool {
        match self.address().scheme() {
            Scheme::Shm => false,
            Scheme::Tcp => true,
            // An abort may have to wait for room to say so.
            _ => how == Leaving::Abort || self.has_tail(),
        }
    }
}

impl End for crate::Receiver {
    fn lingers(&mut self, _: Leaving) -> bool {
        self.address().scheme() == Scheme::Tcp && self.handle.owner.is_here()
    }

    fn leave(self, _: Leaving) -> Result<()> {
        self.close()
    }
}

impl End for crate::Listener {
    fn leave(self, _: Leaving) -> Result<()> {
        self.close()
    }
}

impl End for crate::Publisher {
    sends!();

    fn lingers(&mut self, _: Leaving) -> bool {
        self.address().scheme() == Scheme::Nats
    }
}

impl End for crate::Subscriber {}

impl End for crate::Server {
    fn lingers(&mut self, _: Leaving) -> bool {
        self.address().scheme() == Scheme::Nats
    }
}

pub struct Closer<E: End> {
    /// It is empty only while it leaves.
    end: Option<E>,
    /// What a `Sink` has taken and not yet sent.
    pub unsent: Option<Vec<u8>>,
}

/// An end on its way out. It leaves when dropped too, as by a runtime that is shutting down.
struct Departure<E: End> {
    end: Option<E>,
    unsent: Option<Vec<u8>>,
    how: Leaving,
}

impl<E: End> Departure<E> {
    fn may_wait(&mut self) -> bool {
        self.unsent.is_some() || self.end.as_mut().is_some_and(|end| end.lingers(self.how))
    }

    fn finish(&mut self) -> Result<()> {
        let Some(mut end) = self.end.take() else { return Ok(()) };
        let sent = self.unsent.take().map_or(Ok(()), |message| {
            linger(|deadline| left_after(end.send_unsent(&message, deadline.left()), 1))
        });
        // A peer that misses a message must not take the rest for complete.
        let how = if sent.is_ok() { self.how } else { Leaving::Abort };
        sent.and(end.leave(how))
    }
}

impl<E: End> Drop for Departure<E> {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

impl<E: End> Closer<E> {
    pub fn new(end: E) -> Self {
        Self { end: Some(end), unsent: None }
    }

    pub fn into_inner(mut self) -> E {
        let mut end = self.end.take().expect("it has its end");
        // If this fails the peer has gone, which the end's next call reports.
        let _ = self.unsent.take().map(|message| end.send_unsent(&message, None));
        end
    }

    fn depart(&mut self, how: Leaving) -> Departure<E> {
        Departure { end: self.end.take(), unsent: self.unsent.take(), how }
    }

    /// Once it has been polled, the end leaves even if the call is cancelled.
    pub async fn leave(mut self, how: Leaving) -> Result<()> {
        let mut departure = self.depart(how);
        if !departure.may_wait() {
            return departure.finish();
        }
        let left = ::tokio::task::spawn_blocking(move || departure.finish()).await;
        left.unwrap_or_else(|_| Err(stopped()))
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
        // The thread that it may move to would know nothing of the panic.
        let how = if std::thread::panicking() { Leaving::Abort } else { Leaving::Close };
        let mut departure = self.depart(how);
        if let Ok(runtime) = ::tokio::runtime::Handle::try_current()
            && departure.may_wait()
        {
            runtime.spawn_blocking(move || drop(departure));
        }
    }
}
