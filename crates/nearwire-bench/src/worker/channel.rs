//! A pair of Nearwire's channels as a [`Connection`].

use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Result, ensure};
use nearwire::{ErrorKind, Receiver, Scheme, Sender};

use super::connection::{Connection, Opener};
use super::payload::copy_out;
use crate::results::job::Job;
use crate::results::subject::{LOANED, UNTOUCHED};

/// Channels on the scheme that the job's subject names. By default they use plain `send` and `recv`.
///
/// With `LOANS` they send loans. Each payload is then written and checked in place if it `TOUCHES`
/// them, and otherwise only its number is.
#[derive(Debug)]
pub struct Channel<const LOANS: bool = false, const TOUCHES: bool = true> {
    /// The way to the other process.
    pub tx: Sender,
    /// The way from it.
    pub rx: Receiver,
}

fn address(job: &Job) -> &str {
    if job.subject == UNTOUCHED { "shm" } else { job.subject.trim_start_matches(LOANED) }
}

impl<const LOANS: bool, const TOUCHES: bool> Connection for Channel<LOANS, TOUCHES> {
    const COPIES: bool = !LOANS;

    fn open(_: &Job, _leads: bool) -> Result<Self> {
        let (tx, rx) = nearwire::parent()?;
        Ok(Self { tx, rx })
    }

    fn lead(job: &Job, follower: Command) -> Result<(Self, Child)> {
        let (child, tx, rx) = nearwire::spawn(follower, address(job))?;
        Ok((Self { tx, rx }, child))
    }

    fn needs_fork(job: &Job) -> bool {
        address(job).to_lowercase().contains("memory=anon")
    }

    fn pair(job: &Job) -> Result<[Opener<Self>; 2]> {
        let (leader_tx, follower_rx) = nearwire::channel(address(job))?;
        let (follower_tx, leader_rx) = nearwire::channel(address(job))?;
        let opener = |tx: Sender, rx: Receiver| -> Result<Opener<Self>> {
            let (tx, rx) = (tx.into_token()?, rx.into_token()?);
            Ok(Box::new(move || Ok(Self { tx: tx.open()?, rx: rx.open()? })))
        };
        Ok([opener(leader_tx, leader_rx)?, opener(follower_tx, follower_rx)?])
    }

    /// The first lap of a file's ring faults every page in, and takes far longer than a round.
    fn prepare(&mut self, leads: bool) -> Result<()> {
        if self.tx.address().scheme() != Scheme::File {
            return Ok(());
        }
        let filler = vec![0; self.tx.max_message() / 64];
        for _ in 0..64 {
            leads.then(|| self.tx.send(&filler)).transpose()?;
            self.rx.recv()?;
            (!leads).then(|| self.tx.send(&filler)).transpose()?;
        }
        Ok(())
    }

    fn is_lossy(&self) -> bool {
        !self.tx.address().scheme().capabilities().reliable
    }

    fn recv_within(&mut self, into: &mut [u8], timeout: Duration) -> Result<bool> {
        match self.rx.recv_timeout(timeout) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(false),
            message => copy_out(&message?, into).map(|()| true),
        }
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        if LOANS { self.send_loan(message) } else { Ok(self.tx.send(message)?) }
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        if LOANS { self.recv_loan(into) } else { copy_out(&self.rx.recv()?, into) }
    }
}

impl<const LOANS: bool, const TOUCHES: bool> Channel<LOANS, TOUCHES> {
    fn send_loan(&mut self, message: &[u8]) -> Result<()> {
        let mut loan = self.tx.loan(message.len())?;
        let len = if TOUCHES { message.len() } else { 4 };
        loan[..len].copy_from_slice(&message[..len]);
        Ok(self.tx.send_loan(loan)?)
    }

    /// `expected` holds the payload that must arrive, and gets the message's number.
    fn recv_loan(&mut self, expected: &mut [u8]) -> Result<()> {
        let message = self.rx.recv()?;
        let is_right =
            message.len() == expected.len() && (!TOUCHES || message[4..] == expected[4..]);
        ensure!(is_right, "a payload arrived damaged");
        expected[..4].copy_from_slice(&message[..4]);
        Ok(())
    }
}
