//! Forwarding from a file queue, which keeps each job until the other side has it.

use anyhow::Result;
use nearwire::{Address, Message};

use super::downstream::{Attempt, Downstream};
use crate::error::report;

/// How many jobs share one wait for another machine's answer. After a loss they are all sent again.
const NETWORK_BATCH: usize = 256;

/// The jobs that were taken and have not arrived yet. Dropping this leaves them in their queue.
pub struct Jobs {
    taken: Vec<Message>,
    batch: usize,
}

impl Jobs {
    pub fn new(to: &Address) -> Self {
        let batch = if to.scheme().capabilities().network { NETWORK_BATCH } else { 1 };
        Self { taken: Vec::new(), batch }
    }

    pub fn push(&mut self, job: Message, to: &mut Downstream) -> Result<()> {
        self.taken.push(job);
        if self.taken.len() >= self.batch { self.deliver(to) } else { Ok(()) }
    }

    /// Sends the jobs until they have arrived, and then acknowledges them.
    pub fn deliver(&mut self, to: &mut Downstream) -> Result<()> {
        while !self.taken.is_empty() {
            if self.send(to)? && to.confirm()? {
                self.taken.iter().try_for_each(Message::ack)?;
                self.taken.clear();
            }
        }
        Ok(())
    }

    /// False if the other side was lost meanwhile.
    fn send(&mut self, to: &mut Downstream) -> Result<bool> {
        to.connect()?;
        to.wait_for_subscriber()?;
        for job in self.taken.iter().filter(|job| job.awaits_ack()) {
            match to.send(job, &[])? {
                Attempt::Sent => {}
                Attempt::Again => return Ok(false),
                Attempt::Refused(error) => {
                    job.nack()?;
                    report(format_args!("a job stays in its queue: {error}"));
                }
            }
        }
        Ok(true)
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        for job in &self.taken {
            let _ = job.nack();
        }
    }
}
