//! The `file` scheme: a ring in a mapped file, laid out as in [`nearwire_wire::queue`].
//!
//! A record is written first and the tail moved after, and the head moves only when a message is
//! dropped. So the file is a valid queue at every instruction.

mod create;
mod reader;
mod receipt;
mod store;
mod writer;

use std::os::fd::OwnedFd;

pub use self::receipt::Receipt;

use self::reader::Reader;
use self::store::Store;
use self::writer::Writer;
use crate::end::{Rx, Tx};
use crate::error::Doing;
use crate::options::Options;
use crate::schemes::Mechanism;
use crate::{Address, Result};

pub struct File;

impl Mechanism for File {
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let file = create::unnamed(options)?;
        Ok((file.try_clone().doing("duplicate a descriptor")?, file))
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        Ok(Box::new(Writer::new(Store::new(fd, options)?, options)?))
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        Ok(Box::new(Reader::new(Store::new(fd, options)?, options)?))
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        self.sender(create::open(&address.path(), &address.options)?, &address.options)
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        self.receiver(create::open(&address.path(), &address.options)?, &address.options)
    }
}
