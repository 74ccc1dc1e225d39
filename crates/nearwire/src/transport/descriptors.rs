//! Channels without a name, for the transports whose ends are descriptors.

use std::os::fd::OwnedFd;

use super::{Rx, Transport, Tx};
use crate::address::options::Options;
use crate::error::{Error, Result};

pub fn channel(transport: &dyn Transport, options: &Options) -> Result<(Tx, Rx)> {
    let (output, input) = transport.pair(options)?;
    ends(transport, vec![output, input], options)
}

/// A parent's side of a two-way connection, and the descriptors that give its child the other.
pub fn to_child(transport: &dyn Transport, options: &Options) -> Result<((Tx, Rx), Vec<OwnedFd>)> {
    let (output, child_input) = transport.pair(options)?;
    if options.scheme.capabilities().duplex {
        return Ok((transport.two_way(output, options)?, vec![child_input]));
    }
    let opened = transport.pair(options).and_then(|(child_output, input)| {
        Ok((ends(transport, vec![output, input], options)?, child_output))
    });
    match opened {
        Ok((ends, child_output)) => Ok((ends, vec![child_output, child_input])),
        Err(error) => {
            // Only its receiver's close removes an unnamed System V queue.
            let _ = transport.receiver(child_input, options).map(|mut receiver| receiver.close());
            Err(error)
        }
    }
}

/// Makes ends of one two-way socket, or of an output and an input.
pub fn ends(
    transport: &dyn Transport,
    mut fds: Vec<OwnedFd>,
    options: &Options,
) -> Result<(Tx, Rx)> {
    match (fds.pop(), fds.pop()) {
        (Some(socket), None) => transport.two_way(socket, options),
        (Some(input), Some(output)) => {
            let mut receiver = transport.receiver(input, options)?;
            // As above, a mere drop would leave a System V queue behind.
            let sender =
                transport.sender(output, options).inspect_err(|_| drop(receiver.close()))?;
            Ok((sender, receiver))
        }
        (None, _) => Err(Error::corrupt("list of descriptors")),
    }
}
