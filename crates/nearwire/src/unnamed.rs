//! Channels without a name: between threads, or to a new program.

use std::process::{Child, Command};

use crate::connection::handles;
use crate::sys::inherit;
use crate::{Address, Error, Receiver, Result, Scheme, Sender, shm, stream};

/// Makes both ends of a one-way channel, as in `channel("shm")` or `channel("pipe?wait=spin")`.
///
/// The ends can go to other threads, or through [`Token`](crate::Token)s to a forked child.
pub fn channel(scheme: impl AsRef<str>) -> Result<(Sender, Receiver)> {
    let address = Address::unnamed(scheme.as_ref(), "channel")?;
    let options = &address.options;
    let ends = match address.scheme() {
        Scheme::Shm => shm::channel(options).map(|ends| handles(ends, &address)),
        Scheme::Pipe => stream::pipe::channel(options).map(|ends| handles(ends, &address)),
        Scheme::Unix => stream::unix::channel(options).map(|ends| handles(ends, &address)),
    };
    ends.map_err(|error| error.at(&address.text, "channel"))
}

/// Starts a program with a two-way connection to it. There, [`parent`] gives the other ends.
pub fn spawn(command: Command, scheme: impl AsRef<str>) -> Result<(Child, Sender, Receiver)> {
    let address = Address::unnamed(scheme.as_ref(), "spawn")?;
    let options = &address.options;
    let prepared = match address.scheme() {
        Scheme::Shm => shm::for_child(options).map(|(ends, fds)| (handles(ends, &address), fds)),
        Scheme::Pipe => {
            stream::pipe::for_child(options).map(|(ends, fds)| (handles(ends, &address), fds))
        }
        Scheme::Unix => {
            stream::unix::for_child(options).map(|(ends, fds)| (handles(ends, &address), fds))
        }
    };
    let started = prepared.and_then(|((sender, receiver), fds)| {
        Ok((inherit::spawn(command, &address.text, fds)?, sender, receiver))
    });
    started.map_err(|error| error.at(&address.text, "spawn"))
}

/// In a program started by [`spawn`], gives the connection to its parent. It works once.
pub fn parent() -> Result<(Sender, Receiver)> {
    let (address, mut fds) =
        inherit::take().map_err(|error| error.at(&"nearwire".into(), "parent"))?;
    let address = Address::unnamed(&address, "parent")?;
    let options = &address.options;
    let ends = match (address.scheme(), fds.pop(), fds.pop()) {
        (Scheme::Shm, Some(socket), None) => {
            shm::from_parent(socket, options).map(|ends| handles(ends, &address))
        }
        (Scheme::Pipe, Some(input), Some(output)) => {
            Ok(handles(stream::pipe::ends(output, input, options), &address))
        }
        (Scheme::Unix, Some(socket), None) => {
            Ok(handles(stream::socket_ends(socket, options), &address))
        }
        _ => Err(Error::corrupt("list of descriptors")),
    };
    ends.map_err(|error| error.at(&address.text, "parent"))
}
