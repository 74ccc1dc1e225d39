//! iceoryx2's side of [`crate::subjects::frames`].

use anyhow::Result;
use iceoryx2::port::update_connections::UpdateConnections;
use iceoryx2::port::{publisher, subscriber};
use iceoryx2::prelude::{PortFactory as _, *};
use iceoryx2::service::port_factory::publish_subscribe::PortFactory;

use super::node;
use crate::subjects::frames::{FRAME, Frames, Number};

/// With `OVERFLOWS`, a slow subscriber gets the latest frame, as Nearwire's does here.
pub struct Iceoryx<const OVERFLOWS: bool>;

impl<const OVERFLOWS: bool> Iceoryx<OVERFLOWS> {
    fn service(count: usize) -> Result<PortFactory<ipc::Service, [u8], ()>> {
        Ok(node::create()?
            .service_builder(&"frames".try_into()?)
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

    fn publisher(count: usize) -> Result<Self::Publisher> {
        let service = Self::service(count)?;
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

    fn subscribers(count: usize) -> Result<Vec<Self::Subscriber>> {
        let service = Self::service(count)?;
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
