//! Messages between Linux processes: one small API over the kernel's mechanisms, with a
//! shared-memory path that survives `kill -9`.
//!
//! ```
//! # let name = format!("shm://doc-{}", std::process::id());
//! let mut rx = nearwire::Receiver::open(&name)?; // such as "shm://jobs"
//! let mut tx = nearwire::Sender::open(&name)?; // in this process or any other
//!
//! tx.send(b"hello")?;
//! assert_eq!(&*rx.recv()?, b"hello");
//!
//! let mut frame = tx.loan(6_220_800)?; // the shared memory itself
//! frame.fill(7);
//! tx.send_loan(frame)?;
//! assert_eq!(rx.recv()?.len(), 6_220_800);
//!
//! drop(tx);
//! assert_eq!(rx.recv().unwrap_err().kind(), nearwire::ErrorKind::Closed);
//! # Ok::<(), nearwire::Error>(())
//! ```
//!
//! | To get | Call |
//! | --- | --- |
//! | One way, from many senders to a name | [`Receiver::open`], [`Sender::open`] |
//! | Both ways, to a name | [`listen`], [`connect`] |
//! | One way, between threads or across a fork | [`channel()`], [`Token`] |
//! | Both ways, to a new program | [`spawn`], [`parent`] |
//! | From any number of publishers to any number of subscribers | [`Publisher`], [`Subscriber`] |
//! | Calls from many clients, and their replies | [`Server`], [`Client`] |
//! | The same through a broker, or on NATS | Those, with `tcp://host:port?queue=name` or `nats://host:port/subject` |
//! | The first of several to be ready | [`WaitSet`], or the `tokio` feature |
//! | Arrays to and from NumPy | [`array`](mod@array), or for several with metadata, [`arrays`] |
//! | Several buffers in one message | [`parts`] |
//! | Plain structs, read in place | The `zerocopy` feature, and its module `typed` |
//!
//! An [`Address`] chooses the [`Scheme`] and carries the options: `shm://jobs?wait=spin`.

#[cfg(not(target_os = "linux"))]
compile_error!("Nearwire runs on Linux only");

mod address;
mod channel;
#[doc(hidden)]
pub mod embed;
mod end;
mod error;
mod memory;
mod message;
mod service;
#[cfg(feature = "tokio")]
pub mod tokio;
mod topic;
mod transport;
#[cfg(feature = "zerocopy")]
pub mod typed;
mod wait;

pub use address::Address;
pub use address::options::{Memory, Wait};
pub use address::scheme::{Capabilities, Scheme};
pub use channel::connection::{Listener, connect, listen};
pub use channel::io;
pub use channel::receiver::Receiver;
pub use channel::sender::Sender;
pub use channel::token::Token;
pub use channel::unnamed::{channel, parent, spawn};
pub use error::{Error, ErrorKind, Result};
pub use message::loan::Loan;
pub use message::peer::Peer;
pub use message::{Message, array, arrays, parts};
pub use service::client::{Call, Client};
pub use service::request::Request;
pub use service::server::Server;
pub use topic::publisher::Publisher;
pub use topic::subscriber::Subscriber;
pub use transport::shm::list::{Kind, Status, names};
pub use wait::set::{WaitSet, Waitable};

/// The manual's examples compile and run with the tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/channels.md")]
#[doc = include_str!("../../../docs/file-queue.md")]
#[doc = include_str!("../../../docs/rust.md")]
#[doc = include_str!("../../../docs/services.md")]
#[doc = include_str!("../../../docs/topics.md")]
#[doc = include_str!("../../../docs/waiting.md")]
struct Manual;
