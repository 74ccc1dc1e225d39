//! Nearwire's topics, one each way.

use std::process::{Child, Command};

use anyhow::Result;
use nearwire::{Publisher, Subscriber};
use nearwire_bench::{Job, Port};

pub struct Topic {
    publisher: Publisher,
    subscriber: Subscriber,
}

impl Topic {
    fn open(job: &Job, leader: u32, [outgoing, incoming]: [&str; 2]) -> Result<Self> {
        let options = job.subject.split_once('?').map_or("", |(_, options)| options);
        let subscriber =
            Subscriber::open(format!("shm://nearwire-peers/{leader}/{incoming}?{options}"))?;
        let mut publisher = Publisher::open(format!("shm://nearwire-peers/{leader}/{outgoing}"))?;
        publisher.wait_for_subscribers(1)?;
        Ok(Self { publisher, subscriber })
    }
}

impl Port for Topic {
    fn lead(job: &Job, mut follower: Command) -> Result<(Self, Child)> {
        let child = follower.spawn()?;
        Ok((Self::open(job, std::process::id(), ["out", "back"])?, child))
    }

    fn follow(job: &Job) -> Result<Self> {
        Self::open(job, std::os::unix::process::parent_id(), ["back", "out"])
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        Ok(self.publisher.send(message)?)
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        into.copy_from_slice(&self.subscriber.recv()?);
        Ok(())
    }
}
