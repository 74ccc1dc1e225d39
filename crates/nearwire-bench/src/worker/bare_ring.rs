//! The lower bound on a subject's time: a busy-waiting ring each way, in memory or a mapped file.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{Child, Command};

use anyhow::Result;
use nearwire_sys::bench_ring::SpinRing;
use rustix::fs::{MemfdFlags, memfd_create};

use super::connection::Connection;
use crate::results::job::Job;
use crate::results::subject::BARE_MEMORY;

/// Gives the follower the path of the leader's descriptor for the file that holds both rings.
const VARIABLE: &str = "BARE_RING";

pub struct BareRing {
    outgoing: SpinRing,
    incoming: SpinRing,
    _file: File,
}

impl BareRing {
    fn map(job: &Job, file: File, leads: bool) -> Result<Self> {
        // With one message in flight, more slots than it needs would only crowd the cache.
        let fewest_slots = if job.experiment == "pingpong" { 1 } else { 4 };
        let [first, second] = SpinRing::pair(&file, job.size.try_into()?, fewest_slots)?;
        let (outgoing, incoming) = if leads { (first, second) } else { (second, first) };
        Ok(Self { outgoing, incoming, _file: file })
    }
}

impl Connection for BareRing {
    fn open(job: &Job, leads: bool) -> Result<Self> {
        let file = File::options().read(true).write(true).open(std::env::var(VARIABLE)?)?;
        Self::map(job, file, leads)
    }

    fn lead(job: &Job, mut follower: Command) -> Result<(Self, Child)> {
        let file = match job.subject.as_str() {
            BARE_MEMORY => memfd_create("bare", MemfdFlags::CLOEXEC)?.into(),
            _ => tempfile::tempfile()?,
        };
        follower.env(VARIABLE, format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()));
        Ok((Self::map(job, file, true)?, follower.spawn()?))
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        Ok(self.outgoing.write(message)?)
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        Ok(self.incoming.read(into)?)
    }
}
