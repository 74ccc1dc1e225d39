//! Topics and services that go through another program: a broker's work queue, or NATS.

pub mod broker;
mod linger;
pub mod nats;
mod responder;
mod servers;
mod socket;
mod tls;

use self::broker::connection::LocalDial;
use super::calls::{Calling, Serving};
use crate::address::Address;
use crate::address::scheme::Scheme;
use crate::error::Result;

pub fn server(address: &Address, dial: LocalDial) -> Result<Box<dyn Serving>> {
    Ok(match address.scheme() {
        Scheme::Nats => Box::new(nats::service::Service::open(address)?),
        _ => Box::new(broker::Worker::open(address, dial)?),
    })
}

pub fn client(address: &Address, dial: LocalDial) -> Result<Box<dyn Calling>> {
    Ok(match address.scheme() {
        Scheme::Nats => Box::new(nats::service::Calls::open(address)?),
        _ => Box::new(broker::Calls::open(address, dial)?),
    })
}
