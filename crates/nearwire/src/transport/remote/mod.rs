//! Topics and services that go through another program: a broker's work queue, or NATS.

pub mod broker;
#[cfg(any(feature = "tls", feature = "nkeys"))]
mod key_file;
pub mod nats;
mod responder;
mod servers;
mod socket;
mod tls;

use self::broker::dial::LocalDial;
use super::calls::{Calling, Serving};
use crate::address::Address;
use crate::address::scheme::Scheme;
use crate::error::Result;

pub fn server(address: &Address, local: LocalDial) -> Result<Box<dyn Serving>> {
    Ok(match address.scheme() {
        Scheme::Nats => Box::new(nats::server::NatsServer::open(address)?),
        _ => Box::new(broker::worker::Worker::open(address, local)?),
    })
}

pub fn client(address: &Address, local: LocalDial) -> Result<Box<dyn Calling>> {
    Ok(match address.scheme() {
        Scheme::Nats => Box::new(nats::client::NatsClient::open(address)?),
        _ => Box::new(broker::client::BrokerClient::open(address, local)?),
    })
}
