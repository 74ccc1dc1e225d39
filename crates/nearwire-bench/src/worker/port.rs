//! What a subject must offer to be measured.

use std::process::{Child, Command};

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nearwire::{Address, ErrorKind, Receiver, Scheme, Sender};

use crate::Job;
use crate::subject::{LOANED, UNTOUCHED};

/// One side of a connection that has yet to reach its process.
pub type Half<P> = Box<dyn FnOnce() -> Result<P>>;

/// One side of a two-way connection between a leader and its follower.
pub trait Port: Sized {
    /// False if `recv` copies out only a message's first four bytes, its number.
    const COPIES: bool = true;

    /// Starts `follower` and connects to it.
    fn lead(job: &Job, follower: Command) -> Result<(Self, Child)>;

    /// Connects to the leader.
    fn follow(job: &Job) -> Result<Self>;

    /// Whether the follower can only be a forked child.
    fn needs_fork(_: &Job) -> bool {
        false
    }

    /// Makes the leader's and the follower's side, ahead of a fork.
    fn pair(_: &Job) -> Result<[Half<Self>; 2]> {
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

    /// Like `recv`, but false after `timeout`. Only a lossy port needs to keep to that.
    fn recv_within(&mut self, into: &mut [u8], _timeout: Duration) -> Result<bool> {
        self.recv(into).map(|()| true)
    }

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
        let (child, tx, rx) = nearwire::spawn(follower, address(job))?;
        Ok((Self { tx, rx }, child))
    }

    fn follow(_: &Job) -> Result<Self> {
        let (tx, rx) = nearwire::parent()?;
        Ok(Self { tx, rx })
    }

    fn needs_fork(job: &Job) -> bool {
        address(job).to_lowercase().contains("memory=anon")
    }

    fn pair(job: &Job) -> Result<[Half<Self>; 2]> {
        let address = Address::parse(address(job))?;
        let ((out, their_in), (their_out, back)) =
            (nearwire::channel(&address)?, nearwire::channel(&address)?);
        let half = |tx: Sender, rx: Receiver| -> Result<Half<Self>> {
            let (tx, rx) = (tx.into_token()?, rx.into_token()?);
            Ok(Box::new(move || Ok(Self { tx: tx.open()?, rx: rx.open()? })))
        };
        Ok([half(out, back)?, half(their_out, their_in)?])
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
        Ok(self.tx.send(message)?)
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        copy_out(&self.rx.recv()?, into)
    }
}

fn address(job: &Job) -> &str {
    if job.subject == UNTOUCHED { "shm" } else { job.subject.trim_start_matches(LOANED) }
}

#[inline(always)]
fn copy_out(message: &[u8], into: &mut [u8]) -> Result<()> {
    ensure!(message.len() == into.len(), "a message of {} bytes arrived", message.len());
    into.copy_from_slice(message);
    Ok(())
}

/// Loans. If it `TOUCHES` them, each payload is written and checked in place. Otherwise only its
/// number is.
pub(super) struct Loaned<const TOUCHES: bool>(Channel);

impl<const TOUCHES: bool> Port for Loaned<TOUCHES> {
    const COPIES: bool = false;

    fn lead(job: &Job, follower: Command) -> Result<(Self, Child)> {
        Channel::lead(job, follower).map(|(channel, child)| (Self(channel), child))
    }

    fn follow(job: &Job) -> Result<Self> {
        Channel::follow(job).map(Self)
    }

    fn needs_fork(job: &Job) -> bool {
        Channel::needs_fork(job)
    }

    fn pair(job: &Job) -> Result<[Half<Self>; 2]> {
        Ok(Channel::pair(job)?.map(|half| Box::new(|| half().map(Self)) as Half<Self>))
    }

    fn send(&mut self, message: &[u8]) -> Result<()> {
        let (mut loan, len) =
            (self.0.tx.loan(message.len())?, if TOUCHES { message.len() } else { 4 });
        loan[..len].copy_from_slice(&message[..len]);
        Ok(self.0.tx.send_loan(loan)?)
    }

    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        let message = self.0.rx.recv()?;
        ensure!(
            message.len() == into.len() && (!TOUCHES || message[4..] == into[4..]),
            "a payload arrived damaged"
        );
        into[..4].copy_from_slice(&message[..4]);
        Ok(())
    }
}
