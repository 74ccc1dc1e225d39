//! The type that makes an end async, and the calls that all such ends have.

use std::fmt;

use super::closer::{Closer, End, Leaving};
use super::runtime::open;
use super::sleeper::Sleeper;
use crate::error::Result;

/// An async [`crate::Sender`], which is also a `Sink`.
pub type Sender = Async<crate::Sender>;
/// An async [`crate::Receiver`], which is also a `Stream`.
pub type Receiver = Async<crate::Receiver>;
/// An async [`crate::Listener`], which is also a `Stream`.
pub type Listener = Async<crate::Listener>;
/// An async [`crate::Publisher`], which is also a `Sink`.
pub type Publisher = Async<crate::Publisher>;
/// An async [`crate::Subscriber`], which is also a `Stream`.
pub type Subscriber = Async<crate::Subscriber>;
/// An async [`crate::Server`], which is also a `Stream`. Answering a request waits only for a
/// full socket to a broker or to NATS.
pub type Server = Async<crate::Server>;

/// The async form of an end.
pub struct Async<E: End> {
    pub(super) sleeper: Sleeper,
    pub(super) end: Closer<E>,
}

impl<E: End> Async<E> {
    /// Makes an end async, such as one from [`channel`](crate::channel) or [`spawn`](crate::spawn).
    ///
    /// # Panics
    ///
    /// Outside a runtime that has its I/O driver.
    pub fn new(end: E) -> Result<Self> {
        Ok(Self::with(Sleeper::new()?, end))
    }

    pub(super) fn with(sleeper: Sleeper, end: E) -> Self {
        Self { sleeper, end: Closer::new(end) }
    }

    /// The end itself.
    pub fn get_ref(&self) -> &E {
        &self.end
    }

    /// The end itself, for its calls that never wait: `try_recv`, `loan` and the like.
    pub fn get_mut(&mut self) -> &mut E {
        &mut self.end
    }

    /// Makes the end a blocking one again. It first sends what a `Sink` has taken and not flushed,
    /// and blocks until there is room for that.
    pub fn into_inner(self) -> E {
        self.end.into_inner()
    }

    /// Like the blocking end's `close`, such as [`crate::Sender::close`]. Once it has been polled, the
    /// end closes even if the call is cancelled.
    pub async fn close(self) -> Result<()> {
        self.end.leave(Leaving::Close).await
    }
}

impl<E: End + fmt::Debug> fmt::Debug for Async<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Async").field(&*self.end).finish()
    }
}

/// Like [`crate::listen`].
pub async fn listen(address: impl AsRef<str>) -> Result<Listener> {
    Async::new(open(address, crate::listen).await?)
}

/// Like [`crate::connect`].
pub async fn connect(address: impl AsRef<str>) -> Result<(Sender, Receiver)> {
    let (tx, rx) = open(address, crate::connect).await?;
    Ok((Async::new(tx)?, Async::new(rx)?))
}
