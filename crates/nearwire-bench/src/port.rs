//! What a subject must offer to be measured.

use std::process::{Child, Command};

use anyhow::{Result, ensure};
use nearwire::{Receiver, Sender};

use crate::Job;

/// One side of a two-way connection between a leader and its follower.
pub trait Port: Sized {
    /// False if only a message's first four bytes, its number, are moved.
    const COPIES: bool = true;

    /// Starts `follower` and connects to it.
    fn lead(job: &Job, follower: Command) -> Result<(Self, Child)>;

    /// Connects to the leader.
    fn follow(job: &Job) -> Result<Self>;

    /// Copies a message in and sends it.
    fn send(&mut self, message: &[u8]) -> Result<()>;

    /// Waits for a message of the job's size and copies it out.
    fn recv(&mut self, into: &mut [u8]) -> Result<()>;
}

/// Nearwire's plain `send` and `recv`, on the scheme that the job's subject names.
#[derive(Debug)]
pub struct Channel {
    /// The way to the other process.
    pub tx: Sender,
    /// The way from it.
    pub rx: Receiver,
}

impl Port for Channel {
    fn lead(job: &Job, follower: Command) -> Result<(Self, Child)> {
        let (child, tx, rx) = nearwire::spawn(follower, &job.subject)?;
        Ok((Self { tx, rx }, child))
    }

    fn follow(_: &Job) -> Result<Self> {
        let (tx, rx) = nearwire::parent()?;
        Ok(Self { tx, rx })
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        Ok(self.tx.send(message)?)
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        let message = self.rx.recv()?;
        ensure!(message.len() == into.len(), "a message of {} bytes arrived", message.len());
        into.copy_from_slice(&message);
        Ok(())
    }
}
