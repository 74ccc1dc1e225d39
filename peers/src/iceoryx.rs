//! iceoryx2: a publish-subscribe service each way, polled, and trimmed to one peer.

use std::process::{Child, Command};

use anyhow::{Context, Result};
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::port::update_connections::UpdateConnections;
use iceoryx2::prelude::*;
use nearwire_bench::{Job, Port};

/// The settings that are tried. `pause` puts a spin hint between polls.
pub const FOR_ROUND_TRIPS: &[&str] =
    &["iceoryx2?queue=1", "iceoryx2?queue=1&pause", "iceoryx2?queue=16&pause"];
pub const FOR_STREAMS: &[&str] =
    &["iceoryx2?queue=64&pause", "iceoryx2?queue=1024", "iceoryx2?queue=1024&pause"];

pub fn node() -> Result<Node<ipc::Service>> {
    set_log_level(LogLevel::Error);
    // Its files go into the round's directory, or are named after it, so that they are removed.
    let (mut config, scratch) = (Config::default(), std::env::temp_dir());
    config.global.set_root_path(&Path::new(scratch.as_os_str().as_encoded_bytes())?);
    config.global.prefix =
        FileName::new(scratch.file_name().context("no directory")?.as_encoded_bytes())?;
    Ok(NodeBuilder::new()
        .config(&config)
        .signal_handling_mode(SignalHandlingMode::Disabled)
        .create()?)
}

pub struct Iceoryx {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    pauses: bool,
    _node: Node<ipc::Service>,
}

impl Iceoryx {
    fn open(job: &Job, leader: u32, [outgoing, incoming]: [&str; 2]) -> Result<Self> {
        let (node, queue) = (node()?, crate::setting(job, "queue").context("no queue")?);
        let service = |direction| -> Result<_> {
            Ok(node
                .service_builder(
                    &format!("nearwire-peers/{leader}/{direction}").as_str().try_into()?,
                )
                .publish_subscribe::<[u8]>()
                .payload_alignment(
                    Alignment::new(if job.size > 64 { 64 } else { 8 }).context("alignment")?,
                )
                .max_publishers(1)
                .max_subscribers(1)
                .history_size(0)
                .subscriber_max_buffer_size(queue)
                .subscriber_max_borrowed_samples(1)
                .enable_safe_overflow(false)
                .open_or_create()?)
        };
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
}

impl Port for Iceoryx {
    fn lead(job: &Job, mut follower: Command) -> Result<(Self, Child)> {
        let child = follower.spawn()?;
        Ok((Self::open(job, std::process::id(), ["out", "back"])?, child))
    }

    fn follow(job: &Job) -> Result<Self> {
        Self::open(job, std::os::unix::process::parent_id(), ["back", "out"])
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
