//! What Nearwire's servers share: listeners that shed load, connections that buffer and encrypt
//! their output, and settings files whose errors give the line.
//!
//! ```
//! let mut outbox = nearwire_net::Outbox::default();
//! outbox.write(b"a small part is copied, ");
//! outbox.share(vec![0; 100_000].into());
//! assert_eq!(outbox.take().len(), 2);
//! ```

mod door;
mod link;
mod outbox;
mod send_queue;
pub mod settings;
mod stopper;
mod tls;

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

pub use door::{Door, bind, host_and_port, raise_descriptor_limit, when_free};
pub use link::Link;
pub use outbox::Outbox;
pub use stopper::Stopper;
pub use tls::{Certificate, Tls, matches_name};

/// Tells the operator of a trouble on standard error, at most once in 10 s.
#[derive(Default)]
pub struct Notice(Option<Instant>);

impl Notice {
    /// Prints, unless this notice did so lately or standard error would block.
    pub fn give(&mut self, text: impl Display) {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        if self.0.is_some_and(|last| last.elapsed() < Duration::from_secs(10)) {
            return;
        }
        self.0 = Some(Instant::now());
        let mut errors = io::stderr();
        if poll(&mut [PollFd::new(&errors, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1) {
            let _ = errors.write_all(format!("nearwire: {text}\n").as_bytes());
        }
    }
}

/// The same error, with what was being done.
pub fn context(what: impl Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{what}: {error}"))
}
