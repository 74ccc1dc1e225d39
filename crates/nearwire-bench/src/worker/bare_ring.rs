//! The lower bound on a subject's time: a busy-waiting ring each way, in memory or a mapped file.
//! With a reader that sleeps on a futex, it shows the least that a wake-up by the kernel costs.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{Child, Command};

use anyhow::Result;
use nearwire_sys::bench_ring::SpinRing;
use rustix::fs::{MemfdFlags, memfd_create};

use super::connection::Connection;
use crate::results::job::Job;
use crate::results::subject::BARE_FILE;

/// Gives the follower the path of the leader's descriptor for the file that holds both rings.
const VARIABLE: &str = "BARE_RING";

pub struct BareRing<const SLEEPS: bool = false> {
    outgoing: SpinRing,
    incoming: SpinRing,
    _file: File,
}

impl<const SLEEPS: bool> BareRing<SLEEPS> {
    fn map(job: &Job, file: File, leads: bool) -> Result<Self> {
        // With one message in flight, more slots than it needs would only crowd the cache.
        let fewest_slots = if job.experiment == "pingpong" { 1 } else { 4 };
        let [first, second] = SpinRing::pair(&file, job.size.try_into()?, fewest_slots)?;
        let (outgoing, incoming) = if leads { (first, second) } else { (second, first) };
        Ok(Self { outgoing, incoming, _file: file })
    }
}

impl<const SLEEPS: bool> Connection for BareRing<SLEEPS> {
    fn open(job: &Job, leads: bool) -> Result<Self> {
        let file = File::options().read(true).write(true).open(std::env::var(VARIABLE)?)?;
        Self::map(job, file, leads)
    }

    fn lead(job: &Job, mut follower: Command) -> Result<(Self, Child)> {
        let file = match job.subject.as_str() {
            BARE_FILE => tempfile::tempfile()?,
            _ => memfd_create("bare", MemfdFlags::CLOEXEC)?.into(),
        };
        follower.env(VARIABLE, format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()));
        Ok((Self::map(job, file, true)?, follower.spawn()?))
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        self.outgoing.write(message)?;
        if SLEEPS {
            self.outgoing.wake_reader()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        if SLEEPS {
            self.incoming.sleep_until_message();
        }
        Ok(self.incoming.read(into)?)
    }
}
