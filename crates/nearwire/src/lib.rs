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
//! | One way, between threads or across a fork | [`channel`], [`Token`] |
//! | Both ways, to a new program | [`spawn`], [`parent`] |
//! | From any number of publishers to any number of subscribers | [`Publisher`], [`Subscriber`] |
//! | Calls from many clients, and their replies | [`Server`], [`Client`] |
//! | The same through a broker, or on NATS | Those, with `tcp://host:port?queue=name` or `nats://host:port/subject` |
//! | The first of several to be ready | [`WaitSet`], or the `tokio` feature |
//! | Arrays to and from NumPy | [`array`](mod@array) |
//!
//! An [`Address`] chooses the [`Scheme`] and carries the options: `shm://jobs?wait=spin`.

#[cfg(not(target_os = "linux"))]
compile_error!("Nearwire runs on Linux only");

mod acceptor;
mod address;
pub mod array;
mod client;
mod connection;
mod cut_flag;
mod deadline;
mod departures;
pub mod embed;
mod end;
mod error;
mod file;
mod gather;
mod interrupt;
pub mod io;
mod loan;
mod message;
mod options;
mod pattern;
mod publisher;
mod receiver;
mod record;
mod remote;
mod scheme;
mod schemes;
mod sender;
mod server;
mod shm;
mod spin;
mod stall;
mod stream;
mod subscriber;
mod sys;
mod token;
#[cfg(feature = "tokio")]
pub mod tokio;
#[cfg(feature = "serde")]
mod typed;
mod unnamed;
mod waiting;
mod wired;

pub use address::Address;
pub use client::{Call, Client};
pub use connection::{Listener, connect, listen};
pub use error::{Error, ErrorKind, Result};
pub use loan::Loan;
pub use message::Message;
pub use options::{Memory, Wait};
pub use publisher::Publisher;
pub use receiver::Receiver;
pub use scheme::{Capabilities, Scheme};
pub use sender::Sender;
pub use server::{Request, Server};
pub use shm::census::{Kind, Status, names};
pub use subscriber::Subscriber;
pub use token::Token;
pub use unnamed::{channel, parent, spawn};
pub use waiting::{WaitSet, Waitable};

/// The manual's examples compile and run with the tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/channels.md")]
#[doc = include_str!("../../../docs/file-queue.md")]
#[doc = include_str!("../../../docs/rust.md")]
#[doc = include_str!("../../../docs/services.md")]
#[doc = include_str!("../../../docs/topics.md")]
#[doc = include_str!("../../../docs/waiting.md")]
struct Manual;
