//! A publish-subscribe service each way.

use anyhow::{Context, Result};
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::port::update_connections::UpdateConnections;
use iceoryx2::prelude::*;
use nearwire_bench::{Job, worker::connection::Connection};

use super::node;

pub struct Topics {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    pauses: bool,
    _node: Node<ipc::Service>,
}

impl Connection for Topics {
    fn open(job: &Job, leads: bool) -> Result<Self> {
        let (node, queue) = (node::create()?, job.option("queue").context("no queue")?);
        let alignment = Alignment::new(if job.size > 64 { 64 } else { 8 }).context("alignment")?;
        let service = |name: &str| -> Result<_> {
            Ok(node
                .service_builder(&name.try_into()?)
                .publish_subscribe::<[u8]>()
                .payload_alignment(alignment)
                .max_publishers(1)
                .max_subscribers(1)
                .history_size(0)
                .subscriber_max_buffer_size(queue)
                .subscriber_max_borrowed_samples(1)
                .enable_safe_overflow(false)
                .open_or_create()?)
        };
        let [outgoing, incoming] = if leads { ["out", "back"] } else { ["back", "out"] };
        let (outgoing, incoming) = (service(outgoing)?, service(incoming)?);
        let subscriber = incoming.subscriber_builder().create()?;
        let publisher = outgoing
            .publisher_builder()
            .initial_max_slice_len(job.size)
            .max_loaned_samples(1)
            .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
            .create()?;
        // What is published before the subscriber exists is dropped.
        while outgoing.dynamic_config().number_of_subscribers() == 0 {
            std::thread::yield_now();
        }
        publisher.update_connections()?;
        Ok(Self { publisher, subscriber, pauses: job.subject.ends_with("&pause"), _node: node })
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        self.publisher.loan_slice_uninit(message.len())?.write_from_slice(message).send()?;
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        loop {
            if let Some(sample) = self.subscriber.receive()? {
                into.copy_from_slice(sample.payload());
                return Ok(());
            }
            if self.pauses {
                std::hint::spin_loop();
            }
        }
    }
}
