//! The `pipe` scheme.

use std::os::fd::OwnedFd;

use rustix::pipe::{PipeFlags, pipe_with};

use super::conduit::Conduit;
use super::{Reader, Writer};
use crate::Result;
use crate::error::Doing;
use crate::options::Options;

pub fn ends(output: OwnedFd, input: OwnedFd, options: &Options) -> (Writer, Reader) {
    (Writer::new(Conduit::pipe(output), options), Reader::new(Conduit::pipe(input), options))
}

pub fn channel(options: &Options) -> Result<(Writer, Reader)> {
    let (input, output) = pipe()?;
    Ok(ends(output, input, options))
}

/// The parent's ends, and its child's output and input.
pub fn for_child(options: &Options) -> Result<((Writer, Reader), Vec<OwnedFd>)> {
    let ((input, child_output), (child_input, output)) = (pipe()?, pipe()?);
    Ok((ends(output, input, options), vec![child_output, child_input]))
}

fn pipe() -> Result<(OwnedFd, OwnedFd)> {
    pipe_with(PipeFlags::CLOEXEC).doing("create a pipe")
}
