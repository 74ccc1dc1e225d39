//! Nearwire's topics, services and batches.

use std::process::{Child, Command};

use anyhow::{Context, Result};
use nearwire::{Call, Client, Publisher, Request, Server, Subscriber};
use nearwire_bench::Job;
use nearwire_bench::machine::limits::raise_descriptor_limit;
use nearwire_bench::results::subject::options;
use nearwire_bench::worker::{channel::Channel, connection::Connection, payload::is_last};

/// A topic each way.
pub struct Topics {
    publisher: Publisher,
    subscriber: Subscriber,
}

impl Connection for Topics {
    fn open(job: &Job, leads: bool) -> Result<Self> {
        let [outgoing, incoming] = if leads { ["out", "back"] } else { ["back", "out"] };
        let subscriber = Subscriber::open(format!("shm://{incoming}?{}", options(&job.subject)))?;
        let mut publisher = Publisher::open(format!("shm://{outgoing}"))?;
        publisher.wait_for_subscribers(1)?;
        Ok(Self { publisher, subscriber })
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

/// The leader is the client. With `?idle=N`, that many more clients each make one call and then
/// stay connected.
pub enum Service {
    Client { busy: Box<Client>, call: Option<Call>, _idle: Vec<Client> },
    Server(Box<Server>, Option<Request>),
}

impl Connection for Service {
    fn open(job: &Job, leads: bool) -> Result<Self> {
        raise_descriptor_limit();
        let idle = 0..job.option("idle").unwrap_or(0);
        if !leads {
            let mut server = Server::open("shm://calls")?;
            idle.into_iter().try_for_each(|_| server.recv()?.reply(b""))?;
            return Ok(Self::Server(server.into(), None));
        }
        let call_once = |mut client: Client| client.call(b"").map(|_| client);
        let _idle =
            idle.map(|_| call_once(Client::open("shm://calls")?)).collect::<Result<_, _>>()?;
        Ok(Self::Client { busy: Client::open("shm://calls")?.into(), call: None, _idle })
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        match self {
            Self::Client { busy, call, .. } => *call = Some(busy.start(message)?),
            Self::Server(_, request) => request.take().context("no request")?.reply(message)?,
        }
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        match self {
            Self::Client { busy, call, .. } => {
                into.copy_from_slice(&busy.wait(call.context("no call")?)?)
            }
            Self::Server(server, request) => into.copy_from_slice(request.insert(server.recv()?)),
        }
        Ok(())
    }
}

/// A channel on `shm` whose receiver uses `recv_into`.
pub struct CopiesInto(Channel);

impl Connection for CopiesInto {
    fn open(job: &Job, leads: bool) -> Result<Self> {
        Channel::open(job, leads).map(Self)
    }

    fn lead(job: &Job, follower: Command) -> Result<(Self, Child)> {
        let (channel, child) =
            Channel::lead(&Job { subject: "shm".into(), ..job.clone() }, follower)?;
        Ok((Self(channel), child))
    }

    fn send(&mut self, message: &[u8]) -> Result<()> {
        self.0.send(message)
    }

    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        let len = self.0.rx.recv_into(into)?;
        anyhow::ensure!(len == into.len(), "a message arrived with {len} bytes");
        Ok(())
    }
}

/// `send_batch` with up to 64 messages at a time, on the scheme in `batched?SCHEME`.
pub struct Batches {
    channel: Channel,
    waiting: Vec<Vec<u8>>,
    count: usize,
}

impl Batches {
    fn new(channel: Channel, job: &Job) -> Self {
        Self { channel, waiting: vec![vec![0; job.size]; 64], count: 0 }
    }
}

impl Connection for Batches {
    fn open(job: &Job, leads: bool) -> Result<Self> {
        Ok(Self::new(Channel::open(job, leads)?, job))
    }

    fn lead(job: &Job, follower: Command) -> Result<(Self, Child)> {
        let subject = options(&job.subject).into();
        let (channel, child) = Channel::lead(&Job { subject, ..job.clone() }, follower)?;
        Ok((Self::new(channel, job), child))
    }

    fn send(&mut self, message: &[u8]) -> Result<()> {
        self.waiting[self.count].copy_from_slice(message);
        self.count += 1;
        if self.count == self.waiting.len() || is_last(message) {
            self.channel.tx.send_batch(&self.waiting[..std::mem::take(&mut self.count)])?;
        }
        Ok(())
    }

    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        self.channel.recv(into)
    }
}
