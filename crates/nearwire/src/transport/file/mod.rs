//! The `file` scheme: a ring in a mapped file, laid out as in [`nearwire_wire::queue`].
//!
//! A sender writes a record and then advances the tail. When a job is done, the receiver advances
//! the head past it, or turns it into a gap if an older job is still unfinished. Each of these steps
//! takes effect with one store, so the file is a valid queue wherever a process is killed.

pub mod compact;
pub mod create;
pub mod identity;
pub mod jobs;
pub mod locate;
pub mod moves;
pub mod reader;
pub mod schema;
pub mod status;
pub mod store;
pub mod tracker;
pub mod wait;
pub mod writer;

use std::os::fd::OwnedFd;

use nearwire_wire::units::format_size;

use self::reader::Reader;
use self::store::Store;
use self::writer::Writer;
use super::{Rx, Transport, Tx};
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Doing, Error, ErrorKind, Result};

pub struct File;

impl Transport for File {
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let file = create::new_queue(&std::env::temp_dir(), None, options)?;
        Ok((file.try_clone().doing("duplicate a descriptor")?, file))
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        Ok(Box::new(Writer::new(Store::new(fd, None, options)?, options)?))
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        Ok(Box::new(Reader::new(Store::new(fd, None, options)?, options)?))
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        let store = open(address)?;
        check_capacity(&store, address)?;
        let writer = Writer::new(store, &address.options)?;
        schema::set_or_compare(&writer.store, address.schema())?;
        Ok(Box::new(writer))
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        let reader = Reader::new(open(address)?, &address.options)?;
        schema::set_or_compare(&reader.tracker.store, address.schema())?;
        Ok(Box::new(reader))
    }
}

fn open(address: &Address) -> Result<Store> {
    let path = locate::path(address)?;
    let file = create::open(&path, &address.options)?;
    let store = Store::new(file, Some(path), &address.options)?;
    schema::compare(&store, address.schema())?;
    Ok(store)
}

/// Refuses a sender that counts on more room than the file has. A receiver needs no room, and must
/// always be able to empty the queue.
fn check_capacity(store: &Store, address: &Address) -> Result<()> {
    let (asked, found) = (address.options.capacity, store.capacity as usize);
    if asked <= found || address.option("capacity").is_none() {
        return Ok(());
    }
    let (asked, found) = (format_size(asked), format_size(found));
    let cause = format!("the queue exists with a capacity of {found}, and cannot grow to {asked}");
    Err(Error::new(ErrorKind::InvalidAddress, cause)
        .remedy("drop ?capacity, or empty the queue and delete its file to start a larger one"))
}
