//! Channels without a name: between threads, across a fork, or to a new program.

use std::ffi::{OsStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use crate::arguments::{c_string, required, utf8};
use crate::channel::{nw_receiver, nw_sender, return_ends};
use crate::results::return_handle;
use crate::status::{Failure, Outcome, free, nw_status};

/// A sender on its way across a fork. One process opens it, and the other frees it.
pub struct nw_sender_token(nearwire::Token<nearwire::Sender>);

/// A receiver on its way across a fork. One process opens it, and the other frees it.
pub struct nw_receiver_token(nearwire::Token<nearwire::Receiver>);

/// Makes both ends of a one-way channel, on a scheme such as "shm" or "pipe?wait=spin".
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_channel(
    scheme: *const c_char,
    sender: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
    receiver: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    return_ends(sender, receiver, || {
        // SAFETY: the caller passes a string.
        let scheme = unsafe { utf8(scheme, "scheme") }?;
        Ok(nearwire::channel(scheme)?)
    })
}

/// # Safety
///
/// `argv` must be null, or an array of strings that ends with a null.
unsafe fn command(argv: *const *const c_char) -> Outcome<Command> {
    if argv.is_null() {
        return Err(Failure::Argument("argv", "is null"));
    }
    let word = |index| {
        // SAFETY: the callers below stop at the first null, so `index` is within the array.
        let word = unsafe { c_string(*argv.add(index), "argv[0]") };
        word.map(|word| OsStr::from_bytes(word.to_bytes()))
    };
    let mut command = Command::new(word(0)?);
    command.args((1..).map_while(|index| word(index).ok()));
    Ok(command)
}

/// Starts a program with a two-way connection to it, for which it calls nw_parent. `argv` is as for
/// execvp, and ends with a null. The caller waits for `*pid`.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_spawn(
    argv: *const *const c_char,
    scheme: *const c_char,
    pid: Option<&mut MaybeUninit<c_int>>,
    sender: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
    receiver: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    return_ends(sender, receiver, || {
        let pid = required(pid, "pid")?;
        // SAFETY: the caller passes strings, and a null after them.
        let command = unsafe { command(argv) }?;
        // SAFETY: the caller passes a string.
        let scheme = unsafe { utf8(scheme, "scheme") }?;
        let (child, tx, rx) = nearwire::spawn(command, scheme)?;
        pid.write(child.id() as c_int);
        Ok((tx, rx))
    })
}

/// In a program that a spawn started, gives the connection to its parent. It works once.
#[unsafe(no_mangle)]
extern "C" fn nw_parent(
    sender: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
    receiver: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    return_ends(sender, receiver, || Ok(nearwire::parent()?))
}

/// Turns a sender that has no loans into a token that can cross a fork. The sender's handle is used
/// up, even if the call fails.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_into_token(
    sender: Option<Box<nw_sender>>,
    out: Option<&mut MaybeUninit<Option<Box<nw_sender_token>>>>,
) -> nw_status {
    return_handle(out, || Ok(nw_sender_token(required(sender, "sender")?.end.into_token()?)))
}

/// Makes the end this process's own, which only one process can do. The token is used up, even if
/// the call fails.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_token_open(
    token: Option<Box<nw_sender_token>>,
    out: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
) -> nw_status {
    return_handle(out, || Ok(required(token, "token")?.0.open()?.into()))
}

/// Frees a token in the process that does not open it.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_token_free(token: Option<Box<nw_sender_token>>) {
    free(token);
}

/// Turns a receiver into a token that can cross a fork. It must own no name, and none of its large
/// messages may be in use. The receiver's handle is used up, even if the call fails.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_into_token(
    receiver: Option<Box<nw_receiver>>,
    out: Option<&mut MaybeUninit<Option<Box<nw_receiver_token>>>>,
) -> nw_status {
    return_handle(out, || {
        Ok(nw_receiver_token(required(receiver, "receiver")?.into_end().into_token()?))
    })
}

/// Makes the end this process's own, which only one process can do. The token is used up, even if
/// the call fails.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_token_open(
    token: Option<Box<nw_receiver_token>>,
    out: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    return_handle(out, || Ok(required(token, "token")?.0.open()?.into()))
}

/// Frees a token in the process that does not open it.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_token_free(token: Option<Box<nw_receiver_token>>) {
    free(token);
}
