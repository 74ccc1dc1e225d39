//! Channels without a name: between threads, or to a new program.

use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use nearwire_sys::inherit::{self, NotInherited};

use super::connection::public_ends;
use super::receiver::Receiver;
use super::sender::Sender;
use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::address::scheme::Scheme;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::transport::open;

/// Makes both ends of a one-way channel, as in `channel("shm")` or `channel("pipe?wait=spin")`.
///
/// The ends can go to other threads, or through [`Token`](crate::Token)s to a forked child.
pub fn channel(scheme: impl AsRef<str>) -> Result<(Sender, Receiver)> {
    let address = Pattern::Unnamed.parse(scheme.as_ref(), "channel")?;
    let ends = open::channel(&address).map_err(|error| error.at(&address.redacted, "channel"))?;
    let (sender, mut receiver) = public_ends(ends, &address);
    if let Some(inspector) = &mut receiver.handle.inner.end.inspector {
        inspector.made_both_ends = true;
    }
    Ok((sender, receiver))
}

/// Starts a program with a two-way connection to it. There, [`parent`] gives the other ends.
pub fn spawn(command: Command, scheme: impl AsRef<str>) -> Result<(Child, Sender, Receiver)> {
    let program = command.get_program().to_owned();
    let started = start(scheme.as_ref(), |address, value, fds| {
        let child = inherit::spawn(command, value, fds).doing(format_args!("start {program:?}"));
        let child = child.map_err(|error| error.at(&address.redacted, "spawn"))?;
        Ok((child.id(), child))
    });
    started?
}

/// Like [`spawn`], with a language's own way to start a program.
///
/// `launch` gets the name and the value of a variable for the program's environment, and the
/// descriptors that it must inherit under their present numbers. It gives the process id and the
/// child. The inner error is `launch`'s own, and the outer one the library's.
pub fn spawn_with<T, E>(
    scheme: &str,
    launch: impl FnOnce(&str, &str, &[OwnedFd]) -> Result<(u32, T), E>,
) -> Result<Result<(T, Sender, Receiver), E>> {
    start(scheme, |_, value, fds| launch(inherit::VARIABLE, &value, &fds))
}

/// `launch` starts the program with what [`inherit::pass_to_child`] gives.
fn start<T, E>(
    scheme: &str,
    launch: impl FnOnce(&Address, String, Vec<OwnedFd>) -> Result<(u32, T), E>,
) -> Result<Result<(T, Sender, Receiver), E>> {
    let address = Pattern::Unnamed.parse(scheme, "spawn")?;
    let started = || {
        let (ends, fds) = open::to_child(&address)?;
        let (sender, mut receiver) = public_ends(ends, &address);
        // `launch` consumes the child's descriptors, and copies are needed if it fails.
        let copies: std::io::Result<Vec<_>> = fds.iter().map(OwnedFd::try_clone).collect();
        let copies = match copies.doing("duplicate a descriptor") {
            Ok(copies) => copies,
            Err(error) => {
                close_childs_ends(&address, fds);
                return Err(error);
            }
        };
        let passed = inherit::pass_to_child(address.as_ref(), fds);
        let launched = passed.map(|(value, fds)| launch(&address, value, fds));
        if !matches!(launched, Ok(Ok(_))) {
            close_childs_ends(&address, copies);
        }
        Ok(launched?.map(|(pid, child)| {
            if let Some(inspector) = &mut receiver.handle.inner.end.inspector {
                inspector.made_both_ends = true;
                inspector.watch_child(pid);
            }
            (child, sender, receiver)
        }))
    };
    started().map_err(|error: Error| error.at(&address.redacted, "spawn"))
}

/// Opens and closes the ends of a child that never started, which removes its System V queue.
fn close_childs_ends(address: &Address, fds: Vec<OwnedFd>) {
    drop(open::from_parent(address, fds).map(|ends| public_ends(ends, address)));
}

/// In a program started by [`spawn`], gives the connection to its parent. It works once.
pub fn parent() -> Result<(Sender, Receiver)> {
    let (address, fds) =
        inherit::take().map_err(|why| not_inherited(why).at(&"nearwire".into(), "parent"))?;
    let address = Pattern::Unnamed.parse(&address, "parent")?;
    let ends =
        open::from_parent(&address, fds).map_err(|error| error.at(&address.redacted, "parent"))?;
    Ok(public_ends(ends, &address))
}

/// Like [`spawn`], for a child that gets a descriptor in some other way, and passes it to
/// [`parent_connection`]. `address` is `shm`, with any options.
pub fn child_connection(address: &str) -> Result<(Sender, Receiver, OwnedFd)> {
    let address = on_shm(address)?;
    let (ends, mut fds) =
        open::to_child(&address).map_err(|error| error.at(&address.redacted, "spawn"))?;
    let (sender, receiver) = public_ends(ends, &address);
    Ok((sender, receiver, fds.remove(0)))
}

/// The child's side of what [`child_connection`] made.
pub fn parent_connection(address: &str, fd: OwnedFd) -> Result<(Sender, Receiver)> {
    let address = on_shm(address)?;
    let ends = open::from_parent(&address, vec![fd]);
    Ok(public_ends(ends.map_err(|error| error.at(&address.redacted, "parent"))?, &address))
}

/// Other schemes need more than one descriptor.
fn on_shm(address: &str) -> Result<Address> {
    let address = Pattern::Unnamed.parse(address, "spawn")?;
    if address.scheme() == Scheme::Shm {
        Ok(address)
    } else {
        Err(Error::of(ErrorKind::Unsupported))
    }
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
