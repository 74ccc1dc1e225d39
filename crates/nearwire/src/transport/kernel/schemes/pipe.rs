//! The `pipe` scheme.

use std::os::fd::OwnedFd;

use nearwire_sys::fd;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::address::options::Options;
use crate::error::{Doing, Result};
use crate::transport::kernel::fan_in::FanIn;
use crate::transport::kernel::stream::{self, Reader, StreamHalf, Writer};
use crate::transport::{Rx, Transport, Tx};

pub struct Pipe;

impl Transport for Pipe {
    fn pair(&self, _: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let (input, output) =
            fd::create_pair(|| pipe_with(PipeFlags::CLOEXEC)).doing("create a pipe")?;
        Ok((output, input))
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        Ok(Box::new(Writer::new(StreamHalf::Pipe(stream::Pipe::unnamed(fd)), options)))
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        Ok(FanIn::one(
            Box::new(Reader::new(StreamHalf::Pipe(stream::Pipe::unnamed(fd)), options)),
            options,
        ))
    }
}
