//! The `pipe` scheme.

use std::os::fd::OwnedFd;

use nearwire_sys::fd;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::address::options::Options;
use crate::error::{Doing, Result};
use crate::transport::kernel::fan_in::FanIn;
use crate::transport::kernel::pipe::Pipe;
use crate::transport::kernel::stream::half::StreamHalf;
use crate::transport::kernel::stream::reader::StreamReader;
use crate::transport::kernel::stream::writer::StreamWriter;
use crate::transport::{Rx, Transport, Tx};

pub struct UnnamedPipe;

impl Transport for UnnamedPipe {
    fn pair(&self, _: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let (input, output) =
            fd::create_pair(|| pipe_with(PipeFlags::CLOEXEC)).doing("create a pipe")?;
        Ok((output, input))
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        Ok(Box::new(StreamWriter::new(StreamHalf::Pipe(Pipe::unnamed(fd)), options)))
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        let reader = StreamReader::new(StreamHalf::Pipe(Pipe::unnamed(fd)), options);
        Ok(FanIn::one(Box::new(reader), options))
    }
}
