//! Where `nearwire work` puts a job after its last attempt.

use std::time::Duration;

use anyhow::{Result, anyhow};
use nearwire::embed::queue_status;
use nearwire::{Address, Message, Scheme, Sender};

use crate::error::Usage;

/// How long a job may wait to be taken there.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct FailedJobs {
    address: Address,
    /// `None` until the default queue is needed, and after an error.
    tx: Option<Sender>,
}

impl FailedJobs {
    /// An address that was `given` is opened at once, so that a mistake in it shows before any work.
    pub fn new(given: Option<&str>, queue: &Address) -> Result<Self> {
        let Some(given) = given else { return Ok(Self { address: beside(queue)?, tx: None }) };
        let address = Address::parse(given)?;
        let tx = Sender::open(&address)?;
        let file = |address: &Address| address.path().canonicalize().ok();
        if address.scheme() == Scheme::File && file(&address) == file(queue) {
            return Err(Usage(anyhow!("--failed names the queue itself")).into());
        }
        if !address.scheme().capabilities().reliable {
            return Err(Usage(anyhow!("--failed names a scheme that can lose messages")).into());
        }
        Ok(Self { address, tx: Some(tx) })
    }

    /// The address without its options or credentials.
    pub fn place(&self) -> String {
        self.address.redacted().split('?').next().unwrap_or_default().into()
    }

    /// Returns when the job is in that queue, or has been taken by that receiver.
    pub fn put(&mut self, job: &Message) -> nearwire::Result<()> {
        let mut tx = self.tx.take().map_or_else(|| Sender::open(&self.address), Ok)?;
        let can = self.address.scheme().capabilities();
        tx.send_within(if can.tags { job.tag() } else { 0 }, job, Some(PATIENCE))?;
        if can.persistent { tx.flush_timeout(PATIENCE) } else { tx.drain_timeout(PATIENCE) }?;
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
    address.max_message(queue.message_limit())
}
