//! Async ends for tokio. Needs the `tokio` feature, and a runtime with its I/O driver.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> nearwire::Result<()> {
//! # let name = format!("shm://doc-tokio-{}", std::process::id());
//! let mut rx = nearwire::tokio::Receiver::open(&name).await?;
//! let mut tx = nearwire::tokio::Sender::open(&name).await?;
//! tx.send(b"hello").await?;
//! assert_eq!(&*rx.recv().await?, b"hello");
//! # Ok(()) }
//! ```
//!
//! Every call can be cancelled, by `select!` or `tokio::time::timeout`. A cancelled receive or
//! accept has taken nothing. A cancelled send has sent nothing, except that a byte stream or
//! `?chunk` finishes a message that it has begun, during the next send or after a drop. A cancelled call may have
//! reached the server, and its reply is discarded.

mod client;
mod closer;
mod incoming;
mod outgoing;
mod sleeper;

use std::fmt;

use self::closer::{Closer, End};
use self::sleeper::Sleeper;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};

pub use self::client::Client;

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
    sleeper: Sleeper,
    end: Closer<E>,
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

    fn with(sleeper: Sleeper, end: E) -> Self {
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
}

impl<E: End + fmt::Debug> fmt::Debug for Async<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Async").field(&*self.end).finish()
    }
}

/// Like [`crate::listen`].
pub async fn listen(address: impl AsRef<str>) -> Result<Listener> {
    Async::new(opening(address, crate::listen).await?)
}

/// Like [`crate::connect`].
pub async fn connect(address: impl AsRef<str>) -> Result<(Sender, Receiver)> {
    let (tx, rx) = opening(address, crate::connect).await?;
    Ok((Async::new(tx)?, Async::new(rx)?))
}

/// Opening may wait for a name or look a host up, so it happens off the runtime's threads.
async fn opening<T: Send + 'static>(
    address: impl AsRef<str>,
    open: fn(Address) -> Result<T>,
) -> Result<T> {
    let address = Address::parse(address.as_ref())?;
    ::tokio::task::spawn_blocking(move || open(address)).await.unwrap_or_else(|_| Err(stopped()))
}

fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the runtime is shutting down").remedy("")
}
