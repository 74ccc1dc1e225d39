//! What a subject must offer to be measured by `pingpong`, `stream`, `paced`, `steady` and `busy`.

use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Result, bail};

use crate::results::job::Job;

/// Opens one side of a connection, in the process that is to use it.
pub type Opener<C> = Box<dyn FnOnce() -> Result<C>>;

/// One side of a two-way connection between a leader and its follower.
pub trait Connection: Sized {
    /// False if `recv` copies out only a message's first four bytes, which hold its number.
    const COPIES: bool = true;

    /// Opens the side that `leads`, or the other. Each round has a `NEARWIRE_DIR` and a `TMPDIR` of
    /// its own, so the two can meet at a fixed name.
    fn open(job: &Job, leads: bool) -> Result<Self>;

    /// Starts `follower` and opens the leader's side. Override it to pass the follower its side.
    fn lead(job: &Job, mut follower: Command) -> Result<(Self, Child)> {
        let child = follower.spawn()?;
        Ok((Self::open(job, true)?, child))
    }

    /// Whether the follower can only be a forked child.
    fn needs_fork(_: &Job) -> bool {
        false
    }

    /// Makes the leader's and the follower's side, ahead of a fork.
    fn pair(_: &Job) -> Result<[Opener<Self>; 2]> {
        bail!("this subject cannot cross a fork")
    }

    /// Does what a short warm-up would leave undone. The side that `leads` begins.
    fn prepare(&mut self, _leads: bool) -> Result<()> {
        Ok(())
    }

    /// Whether messages can be lost.
    fn is_lossy(&self) -> bool {
        false
    }

    /// Like `recv`, but gives false after `timeout`. Only a lossy connection must keep to the time.
    fn recv_within(&mut self, into: &mut [u8], _timeout: Duration) -> Result<bool> {
        self.recv(into).map(|()| true)
    }

    /// Copies a message in and sends it.
    fn send(&mut self, message: &[u8]) -> Result<()>;

    /// Waits for a message of the job's size and copies it out.
    fn recv(&mut self, into: &mut [u8]) -> Result<()>;
}
