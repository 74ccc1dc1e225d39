//! Topics and services that go through another program: a broker's work queue, or NATS.

mod caller;
mod frames;
mod linger;
mod nats;
mod place;
mod slip;
mod socket;
mod tls;

pub use self::caller::Caller;
pub use self::nats::{Feed, Listening};
pub use self::slip::Slip;

use crate::deadline::Deadline;
use crate::waiting::Nap;
use crate::{Address, Message, Result, Scheme};

/// The reason that stands for [`Unanswered`](crate::ErrorKind::Unanswered).
const UNANSWERED: &str = "the server dropped the request without a reply";

/// Where a server's requests come from.
pub trait Requests: Send + Sync {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<(Message, Slip)>;

    /// As for [`Fetch::arm`](crate::waiting::Fetch::arm).
    fn arm(&mut self) -> Option<Nap<'_>>;

    /// Leaves cleanly, and fails if an answer could not be delivered. Only the process that owns
    /// the end calls this, and only once.
    fn close(&mut self) -> Result<()>;
}

pub fn serve(address: &Address) -> Result<Box<dyn Requests>> {
    Ok(match address.scheme() {
        Scheme::Nats => Box::new(nats::Service::open(address)?),
        _ => Box::new(frames::Worker::open(address)?),
    })
}

pub fn call(address: &Address) -> Result<Caller> {
    Ok(Caller::new(match address.scheme() {
        Scheme::Nats => Box::new(nats::Calls::open(address)?),
        _ => Box::new(frames::Calls::open(address)?),
    }))
}
