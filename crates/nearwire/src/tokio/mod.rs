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
//! Every call can be cancelled, by `select!` or `tokio::time::timeout`:
//!
//! - A cancelled receive or accept has taken nothing.
//! - A cancelled send has sent nothing, except that a byte stream or `?chunk` finishes a message that
//!   it has begun, during the next send or after a drop. A batch may have sent its first messages.
//! - A cancelled call may have reached the server, and its reply is discarded.

mod client;
mod closer;
mod ends;
mod incoming;
mod outgoing;
mod runtime;
mod sleeper;

pub use self::client::Client;
pub use self::ends::{
    Async, Listener, Publisher, Receiver, Sender, Server, Subscriber, connect, listen,
};
