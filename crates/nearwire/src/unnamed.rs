//! Channels without a name: between threads, or to a new program.

use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use crate::connection::handles;
use crate::schemes::{Mechanism, mechanism};
use crate::sys::inherit;
use crate::wired::Socket;
use crate::{Address, Error, Receiver, Result, Sender, shm};

/// Makes both ends of a one-way channel, as in `channel("shm")` or `channel("pipe?wait=spin")`.
///
/// The ends can go to other threads, or through [`Token`](crate::Token)s to a forked child.
pub fn channel(scheme: impl AsRef<str>) -> Result<(Sender, Receiver)> {
    let address = Address::unnamed(scheme.as_ref(), "channel")?;
    let options = &address.options;
    let ends = match mechanism(address.scheme()) {
        None => shm::channel(options).map(|ends| handles(ends, &address)),
        Some(mechanism) => mechanism
            .pair(options)
            .and_then(|(output, input)| take_up(mechanism, vec![output, input], &address)),
    };
    ends.map_err(|error| error.at(&address.text, "channel"))
}

/// Starts a program with a two-way connection to it. There, [`parent`] gives the other ends.
pub fn spawn(command: Command, scheme: impl AsRef<str>) -> Result<(Child, Sender, Receiver)> {
    start(scheme.as_ref(), |value, fds| inherit::spawn(command, value, fds))
}

/// `launch` starts the program with what [`inherit::bequeath`] gives.
pub(crate) fn start<T>(
    scheme: &str,
    launch: impl FnOnce(String, Vec<OwnedFd>) -> Result<T>,
) -> Result<(T, Sender, Receiver)> {
    let address = Address::unnamed(scheme, "spawn")?;
    let launch =
        |fds| inherit::bequeath(&address.text, fds).and_then(|(value, fds)| launch(value, fds));
    let started = match mechanism(address.scheme()) {
        None => shm::for_child(&address.options).and_then(|(ends, fds)| {
            let (sender, receiver) = handles(ends, &address);
            Ok((launch(fds)?, sender, receiver))
        }),
        Some(mechanism) => start_over(mechanism, launch, &address),
    };
    started.map_err(|error| error.at(&address.text, "spawn"))
}

fn start_over<T>(
    mechanism: &dyn Mechanism,
    launch: impl FnOnce(Vec<OwnedFd>) -> Result<T>,
    address: &Address,
) -> Result<(T, Sender, Receiver)> {
    let (output, child_input) = mechanism.pair(&address.options)?;
    let (mut ours, mut theirs) = (vec![output], vec![child_input]);
    if !address.scheme().capabilities().duplex {
        let (child_output, input) = mechanism.pair(&address.options)?;
        ours.push(input);
        theirs.insert(0, child_output);
    }
    let (sender, receiver) = take_up(mechanism, ours, address)?;
    let spare: Vec<_> = theirs.iter().filter_map(|fd| fd.try_clone().ok()).collect();
    // Opening and closing the ends of a child that never started removes its queue, if it has one.
    let child = launch(theirs).inspect_err(|_| drop(take_up(mechanism, spare, address)))?;
    Ok((child, sender, receiver))
}

/// Makes handles of one two-way socket, or of an output and an input.
fn take_up(
    mechanism: &dyn Mechanism,
    mut fds: Vec<OwnedFd>,
    address: &Address,
) -> Result<(Sender, Receiver)> {
    let options = &address.options;
    match (fds.pop(), fds.pop()) {
        (Some(socket), None) => Ok(handles(Socket::new(socket, options)?.ends(options)?, address)),
        (Some(input), Some(output)) => {
            let receiver = Receiver::new(mechanism.receiver(input, options)?, address);
            Ok((Sender::new(mechanism.sender(output, options)?, address), receiver))
        }
        (None, _) => Err(Error::corrupt("list of descriptors")),
    }
}

/// In a program started by [`spawn`], gives the connection to its parent. It works once.
pub fn parent() -> Result<(Sender, Receiver)> {
    let (address, mut fds) =
        inherit::take().map_err(|error| error.at(&"nearwire".into(), "parent"))?;
    let address = Address::unnamed(&address, "parent")?;
    let ends = match mechanism(address.scheme()) {
        None => {
            shm::from_parent(fds.remove(0), &address.options).map(|ends| handles(ends, &address))
        }
        Some(mechanism) => take_up(mechanism, fds, &address),
    };
    ends.map_err(|error| error.at(&address.text, "parent"))
}
