//! Channels without a name: between threads, across a fork, or to a new program.

use std::ffi::{OsStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use crate::arguments::{give, given, string, text};
use crate::channel::{give_pair, nw_receiver, nw_sender};
use crate::status::{free, nw_status};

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
    // SAFETY: the caller passes a string.
    give_pair(sender, receiver, || Ok(nearwire::channel(unsafe { text(scheme, "scheme") }?)?))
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
    give_pair(sender, receiver, || {
        let (pid, argv) = (given(pid, "pid")?, given((!argv.is_null()).then_some(argv), "argv")?);
        // SAFETY: the caller passes strings, and none is read past the null that ends them.
        let word = |index| unsafe { string(*argv.add(index), "argv[0]") };
        let word = |index| word(index).map(|word| OsStr::from_bytes(word.to_bytes()));
        let mut command = Command::new(word(0)?);
        command.args((1..).map_while(|index| word(index).ok()));
        // SAFETY: the caller passes a string.
        let (child, tx, rx) = nearwire::spawn(command, unsafe { text(scheme, "scheme") }?)?;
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
    give_pair(sender, receiver, || Ok(nearwire::parent()?))
}

/// Takes the sender, also if it fails. It must have no loans.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_into_token(
    sender: Option<Box<nw_sender>>,
    out: Option<&mut MaybeUninit<Option<Box<nw_sender_token>>>>,
) -> nw_status {
    give(out, || Ok(nw_sender_token(given(sender, "sender")?.0.into_token()?)))
}

/// Takes the token, also if it fails.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_token_open(
    token: Option<Box<nw_sender_token>>,
    out: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
) -> nw_status {
    give(out, || Ok(nw_sender(given(token, "token")?.0.open()?)))
}

#[unsafe(no_mangle)]
extern "C" fn nw_sender_token_free(token: Option<Box<nw_sender_token>>) {
    free(token);
}

/// Takes the receiver, also if it fails. It must own no name, and no large message may be in use.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_into_token(
    receiver: Option<Box<nw_receiver>>,
    out: Option<&mut MaybeUninit<Option<Box<nw_receiver_token>>>>,
) -> nw_status {
    give(out, || Ok(nw_receiver_token(given(receiver, "receiver")?.0.into_token()?)))
}

/// Takes the token, also if it fails.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_token_open(
    token: Option<Box<nw_receiver_token>>,
    out: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    give(out, || Ok(given(token, "token")?.0.open()?.into()))
}

#[unsafe(no_mangle)]
extern "C" fn nw_receiver_token_free(token: Option<Box<nw_receiver_token>>) {
    free(token);
}
