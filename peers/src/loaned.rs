//! Nearwire's loans, with nothing touched but each message's number.

use std::process::{Child, Command};

use anyhow::Result;
use nearwire_bench::{Channel, Job, Port};

pub struct Loaned(Channel);

impl Port for Loaned {
    const COPIES: bool = false;

    fn lead(job: &Job, follower: Command) -> Result<(Self, Child)> {
        let (channel, child) =
            Channel::lead(&Job { subject: "shm".into(), ..job.clone() }, follower)?;
        Ok((Self(channel), child))
    }

    fn follow(job: &Job) -> Result<Self> {
        Channel::follow(job).map(Self)
    }

    fn send(&mut self, message: &[u8]) -> Result<()> {
        let mut loan = self.0.tx.loan(message.len())?;
        loan[..4].copy_from_slice(&message[..4]);
        Ok(self.0.tx.send_loan(loan)?)
    }

    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        into[..4].copy_from_slice(&self.0.rx.recv()?[..4]);
        Ok(())
    }
}
