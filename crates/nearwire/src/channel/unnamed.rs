//! Channels without a name: between threads, or to a new program.

use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use nearwire_sys::inherit::{self, NotInherited};

use super::connection::public_ends;
use super::receiver::Receiver;
use super::sender::Sender;
use crate::address::Address;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::transport::open;

/// Makes both ends of a one-way channel, as in `channel("shm")` or `channel("pipe?wait=spin")`.
///
/// The ends can go to other threads, or through [`Token`](crate::Token)s to a forked child.
pub fn channel(scheme: impl AsRef<str>) -> Result<(Sender, Receiver)> {
    let address = Address::unnamed(scheme.as_ref(), "channel")?;
    let ends = open::channel(&address).map_err(|error| error.at(&address.redacted, "channel"))?;
    Ok(public_ends(ends, &address))
}

/// Starts a program with a two-way connection to it. There, [`parent`] gives the other ends.
pub fn spawn(command: Command, scheme: impl AsRef<str>) -> Result<(Child, Sender, Receiver)> {
    let program = command.get_program().to_owned();
    start(scheme.as_ref(), |value, fds| {
        inherit::spawn(command, value, fds).doing(format_args!("start {program:?}"))
    })
}

/// `launch` starts the program with what [`inherit::pass_to_child`] gives.
pub(crate) fn start<T>(
    scheme: &str,
    launch: impl FnOnce(String, Vec<OwnedFd>) -> Result<T>,
) -> Result<(T, Sender, Receiver)> {
    let address = Address::unnamed(scheme, "spawn")?;
    let started = || {
        let (ends, fds) = open::to_child(&address)?;
        let (sender, receiver) = public_ends(ends, &address);
        let spare: Vec<_> = fds.iter().filter_map(|fd| fd.try_clone().ok()).collect();
        let passed = inherit::pass_to_child(address.as_ref(), fds).map_err(Error::from);
        let child = passed.and_then(|(value, fds)| launch(value, fds));
        if child.is_err() && !spare.is_empty() {
            // Closing the ends of the child that never started removes its queue, if it has one.
            drop(open::from_parent(&address, spare).map(|ends| public_ends(ends, &address)));
        }
        Ok((child?, sender, receiver))
    };
    started().map_err(|error: Error| error.at(&address.redacted, "spawn"))
}

/// In a program started by [`spawn`], gives the connection to its parent. It works once.
pub fn parent() -> Result<(Sender, Receiver)> {
    let (address, fds) =
        inherit::take().map_err(|why| not_inherited(why).at(&"nearwire".into(), "parent"))?;
    let address = Address::unnamed(&address, "parent")?;
    let ends =
        open::from_parent(&address, fds).map_err(|error| error.at(&address.redacted, "parent"))?;
    Ok(public_ends(ends, &address))
}

fn not_inherited(why: NotInherited) -> Error {
    match why {
        NotInherited::Missing => {
            Error::new(ErrorKind::NotFound, "this process has no channel from its parent")
                .remedy("start it with nearwire::spawn, through no program that closes descriptors")
        }
        NotInherited::Taken => {
            Error::new(ErrorKind::InUse, "the channel to the parent was already taken")
                .remedy("call parent once, and keep its ends")
        }
    }
}
