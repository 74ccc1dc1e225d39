//! Drops an end off the runtime's threads if that may wait.

use std::ops::{Deref, DerefMut};

use crate::Scheme;
use crate::deadline::Deadline;

/// An end that can be made async.
pub trait End: Send + Sized + 'static {
    /// Whether dropping it may wait for its peer.
    fn lingers(&mut self) -> bool {
        false
    }
}

impl End for crate::Sender {
    fn lingers(&mut self) -> bool {
        self.flush_by(Deadline::Now)
            .map_or_else(|error| error.is_wait(), |()| self.address().scheme() == Scheme::Tcp)
    }
}

impl End for crate::Receiver {
    fn lingers(&mut self) -> bool {
        self.address().scheme() == Scheme::Tcp && self.is_here()
    }
}

impl End for crate::Listener {}
impl End for crate::Publisher {
    fn lingers(&mut self) -> bool {
        self.address().scheme() == Scheme::Nats
    }
}

impl End for crate::Subscriber {}

impl End for crate::Server {
    fn lingers(&mut self) -> bool {
        self.address().scheme() == Scheme::Nats
    }
}

/// It is empty only while it is dropped.
pub struct Closer<E: End>(Option<E>);

impl<E: End> Closer<E> {
    pub fn new(end: E) -> Self {
        Self(Some(end))
    }

    pub fn into_inner(mut self) -> E {
        self.0.take().expect("it has its end")
    }
}

impl<E: End> Deref for Closer<E> {
    type Target = E;

    fn deref(&self) -> &E {
        self.0.as_ref().expect("it has its end")
    }
}

impl<E: End> DerefMut for Closer<E> {
    fn deref_mut(&mut self) -> &mut E {
        self.0.as_mut().expect("it has its end")
    }
}

impl<E: End> Drop for Closer<E> {
    fn drop(&mut self) {
        if let Ok(runtime) = ::tokio::runtime::Handle::try_current()
            && let Some(end) = self.0.take_if(E::lingers)
        {
            runtime.spawn_blocking(|| drop(end));
        }
    }
}
