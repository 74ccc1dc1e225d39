//! What Nearwire's servers share: listeners that shed load, connections that buffer and encrypt
//! their output, settings files whose errors give the line, and what systemd asks of a service.
//!
//! ```
//! let mut outbox = nearwire_net::Outbox::default();
//! outbox.write(b"a small part is copied, ");
//! outbox.share(vec![0; 100_000].into());
//! assert_eq!(outbox.take().len(), 2);
//! ```

mod acceptor;
mod error;
mod listen;
mod notify;
mod outbox;
mod passed;
pub mod settings;
mod stopper;
mod stream;
mod threads;
mod tls;
mod warning;

pub use acceptor::{Acceptor, raise_descriptor_limit};
pub use error::context;
pub use listen::{bind, host_and_port, when_free};
pub use notify::{State, notify};
pub use outbox::Outbox;
pub use passed::{Endpoint, PassedSocket, PassedSockets};
pub use stopper::Stopper;
pub use stream::{Stream, peer_address};
pub use threads::Threads;
pub use tls::{Certificate, Tls, matches_name};
pub use warning::Warning;
