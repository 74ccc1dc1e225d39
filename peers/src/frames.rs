//! A loaned frame to `?subscribers=N`, which all live in the follower and are read in turn.
//!
//! Only a frame's number is touched. When all have it, the follower says so over an `shm` channel,
//! the same for both subjects.

use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use iceoryx2::port::update_connections::UpdateConnections;
use iceoryx2::port::{publisher, subscriber};
use iceoryx2::prelude::{PortFactory as _, *};
use iceoryx2::service::port_factory::publish_subscribe::PortFactory;
use nearwire_bench::{Channel, Job, Port};

use crate::setting;

pub const FRAME: usize = 1920 * 1080 * 3;

type Number = [u8; 4];

pub trait Frames {
    type Publisher;
    type Subscriber;

    /// Returns once `count` subscribers are there.
    fn publisher(name: &str, count: usize) -> Result<Self::Publisher>;

    fn subscribers(name: &str, count: usize) -> Result<Vec<Self::Subscriber>>;

    fn publish(publisher: &mut Self::Publisher, number: Number) -> Result<()>;

    fn receive(subscriber: &mut Self::Subscriber) -> Result<Number>;
}

pub struct Fan<F: Frames> {
    publisher: Option<F::Publisher>,
    subscribers: Vec<F::Subscriber>,
    receipts: Channel,
}

impl<F: Frames> Port for Fan<F> {
    const COPIES: bool = false;

    fn lead(job: &Job, follower: Command) -> Result<(Self, Child)> {
        let (receipts, child) =
            Channel::lead(&Job { subject: "shm?wait=spin".into(), ..job.clone() }, follower)?;
        let name = format!("nearwire-peers/{}/frames", std::process::id());
        let publisher =
            F::publisher(&name, setting(job, "subscribers").context("no subscribers")?)?;
        Ok((Self { publisher: Some(publisher), subscribers: Vec::new(), receipts }, child))
    }

    fn follow(job: &Job) -> Result<Self> {
        let name = format!("nearwire-peers/{}/frames", std::os::unix::process::parent_id());
        let subscribers =
            F::subscribers(&name, setting(job, "subscribers").context("no subscribers")?)?;
        Ok(Self { publisher: None, subscribers, receipts: Channel::follow(job)? })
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

    fn publisher(name: &str, count: usize) -> Result<Self::Publisher> {
        let mut publisher = nearwire::Publisher::open(format!("shm://{name}"))?;
        publisher.wait_for_subscribers(count)?;
        Ok(publisher)
    }

    fn subscribers(name: &str, count: usize) -> Result<Vec<Self::Subscriber>> {
        (0..count)
            .map(|_| Ok(nearwire::Subscriber::open(format!("shm://{name}?depth=1"))?))
            .collect()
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

/// With `OVERFLOWS`, a slow subscriber gets the latest frame, as Nearwire's does here.
pub struct Iceoryx<const OVERFLOWS: bool>;

impl<const OVERFLOWS: bool> Iceoryx<OVERFLOWS> {
    fn service(name: &str, count: usize) -> Result<PortFactory<ipc::Service, [u8], ()>> {
        Ok(crate::iceoryx::node()?
            .service_builder(&name.try_into()?)
            .publish_subscribe::<[u8]>()
            .max_publishers(1)
            .max_subscribers(count)
            .history_size(0)
            .subscriber_max_buffer_size(1)
            .subscriber_max_borrowed_samples(1)
            .enable_safe_overflow(OVERFLOWS)
            .open_or_create()?)
    }
}

impl<const OVERFLOWS: bool> Frames for Iceoryx<OVERFLOWS> {
    type Publisher = publisher::Publisher<ipc::Service, [u8], ()>;
    type Subscriber = subscriber::Subscriber<ipc::Service, [u8], ()>;

    fn publisher(name: &str, count: usize) -> Result<Self::Publisher> {
        let service = Self::service(name, count)?;
        let publisher = service
            .publisher_builder()
            .initial_max_slice_len(FRAME)
            .max_loaned_samples(1)
            .create()?;
        while service.dynamic_config().number_of_subscribers() < count {
            std::thread::yield_now();
        }
        publisher.update_connections()?;
        Ok(publisher)
    }

    fn subscribers(name: &str, count: usize) -> Result<Vec<Self::Subscriber>> {
        let service = Self::service(name, count)?;
        (0..count).map(|_| Ok(service.subscriber_builder().create()?)).collect()
    }

    #[allow(unsafe_code)]
    fn publish(publisher: &mut Self::Publisher, number: Number) -> Result<()> {
        let mut frame = publisher.loan_slice_uninit(FRAME)?;
        frame.payload_mut()[..4].copy_from_slice(&number.map(std::mem::MaybeUninit::new));
        // SAFETY: shared memory starts out zeroed, so every byte has a value.
        unsafe { frame.assume_init() }.send()?;
        Ok(())
    }

    fn receive(subscriber: &mut Self::Subscriber) -> Result<Number> {
        loop {
            if let Some(frame) = subscriber.receive()? {
                return Ok(frame.payload()[..4].try_into()?);
            }
            std::hint::spin_loop();
        }
    }
}
