//! Where `nearwire work` puts a job after its last attempt.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nearwire::embed::forwarding::Destination;
use nearwire::embed::{interruptible, queue_status};
use nearwire::{Address, ErrorKind, Message, Scheme, Sender};

use crate::error::Usage;

/// How long a job may wait to be taken there.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct FailedJobs {
    destination: Destination,
    /// `None` until the default queue is needed, and after an error.
    tx: Option<Sender>,
}

impl FailedJobs {
    /// An address that was `given` is opened at once, so that a mistake in it shows before any work.
    pub fn new(given: Option<&str>, queue: &Address) -> Result<Self> {
        let Some(given) = given else {
            return Ok(Self { destination: Destination::new(beside(queue)?)?, tx: None });
        };
        let destination = Destination::new(Address::parse(given)?)?;
        let address = destination.address();
        let tx = Sender::open(address)?;
        let file = |address: &Address| address.path().canonicalize().ok();
        if address.scheme() == Scheme::File && file(address) == file(queue) {
            return Err(Usage(anyhow!("--failed names the queue itself")).into());
        }
        if !address.scheme().capabilities().reliable {
            return Err(Usage(anyhow!("--failed names a scheme that can lose messages")).into());
        }
        Ok(Self { destination, tx: Some(tx) })
    }

    /// The address without its options or credentials.
    pub fn place(&self) -> String {
        self.destination.address().redacted().split('?').next().unwrap_or_default().into()
    }

    /// Returns when the job is in that queue, or has been taken by that receiver.
    pub fn put(&mut self, job: &Message) -> nearwire::Result<()> {
        // The receiver of the last job may have left since, and another come.
        let kept = self.tx.take().map(|tx| self.put_through(tx, job));
        match kept {
            Some(Err(error)) if matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerLost) => {
            }
            Some(outcome) => return outcome,
            None => {}
        }
        self.put_through(Sender::open(self.destination.address())?, job)
    }

    fn put_through(&mut self, mut tx: Sender, job: &Message) -> nearwire::Result<()> {
        let start = Instant::now();
        // Forwarded, it keeps its tag and its time, and stays as untrusted as it was.
        let is_late = move || start.elapsed() > PATIENCE;
        interruptible(is_late, || self.destination.send(&mut tx, job, &[]))?;
        let is_queue = self.destination.address().scheme().capabilities().persistent;
        if is_queue { tx.flush_timeout(PATIENCE) } else { tx.drain_timeout(PATIENCE) }?;
        self.tx = Some(tx);
        Ok(())
    }
}

/// The queue `PATH.failed`. A new one is as large as `queue`, so that any job fits.
fn beside(queue: &Address) -> nearwire::Result<Address> {
    let mut address = Address::parse(&format!("file://{}.failed?sync", queue.name()))?;
    if !address.path().exists() {
        address = address.capacity(queue_status(queue)?.capacity as usize)?;
    }
    if let Some(schema) = queue.schema() {
        address = address.with("schema", schema)?;
    }
    address.max_message(queue.message_limit())
}
