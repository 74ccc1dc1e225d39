//! A loaned frame to `?subscribers=N`, which all live in the follower and are read in turn.
//!
//! Only a frame's number is touched. When all have it, the follower says so over an `shm` channel,
//! the same for both subjects.

use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use nearwire_bench::Job;
use nearwire_bench::worker::{channel::Channel, connection::Connection};

pub const FRAME: usize = 1920 * 1080 * 3;

pub type Number = [u8; 4];

/// A library's way to publish loaned frames.
pub trait Frames {
    type Publisher;
    type Subscriber;

    /// Returns once `count` subscribers are there.
    fn publisher(count: usize) -> Result<Self::Publisher>;

    fn subscribers(count: usize) -> Result<Vec<Self::Subscriber>>;

    fn publish(publisher: &mut Self::Publisher, number: Number) -> Result<()>;

    fn receive(subscriber: &mut Self::Subscriber) -> Result<Number>;
}

pub struct FanOut<F: Frames> {
    publisher: Option<F::Publisher>,
    subscribers: Vec<F::Subscriber>,
    receipts: Channel,
}

fn subscribers(job: &Job) -> Result<usize> {
    job.option("subscribers").context("the subject has no ?subscribers")
}

impl<F: Frames> Connection for FanOut<F> {
    const COPIES: bool = false;

    fn open(job: &Job, leads: bool) -> Result<Self> {
        let subscribers = F::subscribers(subscribers(job)?)?;
        Ok(Self { publisher: None, subscribers, receipts: Channel::open(job, leads)? })
    }

    fn lead(job: &Job, follower: Command) -> Result<(Self, Child)> {
        let receipts_job = Job { subject: "shm?wait=spin".into(), ..job.clone() };
        let (receipts, child) = Channel::lead(&receipts_job, follower)?;
        let publisher = Some(F::publisher(subscribers(job)?)?);
        Ok((Self { publisher, subscribers: Vec::new(), receipts }, child))
    }

    fn send(&mut self, message: &[u8]) -> Result<()> {
        match &mut self.publisher {
            Some(publisher) => F::publish(publisher, message[..4].try_into()?),
            None => self.receipts.send(&message[..4]),
        }
    }

    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        let Some((first, others)) = self.subscribers.split_first_mut() else {
            return self.receipts.recv(&mut into[..4]);
        };
        let number = F::receive(first)?;
        for other in others {
            ensure!(F::receive(other)? == number, "the subscribers got different frames");
        }
        into[..4].copy_from_slice(&number);
        Ok(())
    }
}

pub struct Nearwire;

impl Frames for Nearwire {
    type Publisher = nearwire::Publisher;
    type Subscriber = nearwire::Subscriber;

    fn publisher(count: usize) -> Result<Self::Publisher> {
        let mut publisher = nearwire::Publisher::open("shm://frames")?;
        publisher.wait_for_subscribers(count)?;
        Ok(publisher)
    }

    fn subscribers(count: usize) -> Result<Vec<Self::Subscriber>> {
        (0..count).map(|_| Ok(nearwire::Subscriber::open("shm://frames?depth=1")?)).collect()
    }

    fn publish(publisher: &mut Self::Publisher, number: Number) -> Result<()> {
        let mut frame = publisher.loan(FRAME)?;
        frame[..4].copy_from_slice(&number);
        Ok(publisher.send_loan(frame)?)
    }

    fn receive(subscriber: &mut Self::Subscriber) -> Result<Number> {
        Ok(subscriber.recv()?[..4].try_into()?)
    }
}
