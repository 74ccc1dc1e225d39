//! The `pipe` scheme.

use std::os::fd::OwnedFd;

use rustix::pipe::{PipeFlags, pipe_with};

use super::Mechanism;
use crate::Result;
use crate::end::{Rx, Tx};
use crate::error::Doing;
use crate::gather::Gather;
use crate::options::Options;
use crate::stream::{self, Conduit, Reader, Writer};
use crate::sys::fd;

pub struct Pipe;

impl Mechanism for Pipe {
    fn pair(&self, _: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let (input, output) =
            fd::create_pair(|| pipe_with(PipeFlags::CLOEXEC)).doing("create a pipe")?;
        Ok((output, input))
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        Ok(Box::new(Writer::new(Conduit::Pipe(stream::Pipe::unnamed(fd)), options)))
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        Ok(Gather::one(
            Box::new(Reader::new(Conduit::Pipe(stream::Pipe::unnamed(fd)), options)),
            options,
        ))
    }
}
