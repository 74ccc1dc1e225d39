//! A broker that spreads requests over workers, and speaks core NATS.
//!
//! ```
//! use nearwire_broker::{Broker, Config};
//!
//! let mut config = Config::default();
//! config.frames.push("tcp://127.0.0.1:0".into());
//! let broker = Broker::start(config)?;
//! let address = format!("{}?queue=shout", broker.addresses()[0]);
//!
//! let mut worker = nearwire::Server::open(&address)?;
//! std::thread::spawn(move || {
//!     let request = worker.recv()?;
//!     request.reply(&request.to_ascii_uppercase())
//! });
//! assert_eq!(&*nearwire::Client::open(&address)?.call(b"hello")?, b"HELLO");
//! # Ok::<(), std::io::Error>(())
//! ```

// Imports point one way: `server` and `simulation`, then `engine`, then the other files.
mod config;
mod config_file;
mod connect;
mod credentials;
mod engine;
mod job;
mod pool;
mod reassembly;
mod router;
mod server;
mod simulation;
mod subjects;
#[cfg(test)]
mod tests;
mod worker;

pub use config::{Config, Limits};
pub use credentials::Credentials;
pub use nearwire_net::{PassedSockets, Stopper};
pub use nearwire_proactor::Backend;
pub use server::reload::Reloader;
pub use server::start::Broker;
#[doc(hidden)]
pub use simulation::Simulation;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/broker.md")]
struct Manual;
