//! System V message queues. A buffer for one starts with the message's type.
#![allow(unsafe_code)]

use libc::{c_int, c_long};
use rustix::io::Errno;

/// The bytes in front of a message in its buffer.
pub const TYPE: usize = size_of::<c_long>();

fn check(result: isize) -> Result<usize, Errno> {
    super::queue_result(result, Errno::NOMSG)
}

/// Finds a queue, or with a `mode`, creates one that must be new. Key 0 is always new.
pub fn get(key: i32, mode: Option<u32>) -> Result<c_int, Errno> {
    let flags = mode.map_or(0, |mode| libc::IPC_CREAT | libc::IPC_EXCL | mode as c_int);
    // SAFETY: the call takes no memory.
    check(unsafe { libc::msgget(key, flags) } as isize).map(|id| id as c_int)
}

pub fn remove(id: c_int) {
    // SAFETY: this command takes no memory.
    unsafe { libc::msgctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
}

/// The messages in a queue, and the bytes that it can hold.
pub fn status(id: c_int) -> Result<(usize, usize), Errno> {
    // SAFETY: zeroes are a valid `msqid_ds`, and the call writes one.
    unsafe {
        let mut found: libc::msqid_ds = std::mem::zeroed();
        check(libc::msgctl(id, libc::IPC_STAT, &raw mut found) as isize)?;
        Ok((found.msg_qnum as _, found.msg_qbytes as _))
    }
}

/// `kernel.msgmax`.
pub fn longest() -> Result<usize, Errno> {
    // SAFETY: zeroes are a valid `msginfo`, which is what this command writes.
    unsafe {
        let mut found: libc::msginfo = std::mem::zeroed();
        check(libc::msgctl(0, libc::IPC_INFO, (&raw mut found).cast()) as isize)?;
        Ok(found.msgmax as _)
    }
}

pub fn send(id: c_int, buffer: &[u8], block: bool) -> Result<(), Errno> {
    let (len, flags) = (buffer[TYPE..].len(), if block { 0 } else { libc::IPC_NOWAIT });
    // SAFETY: the kernel reads the type and `len` bytes, at any alignment.
    check(unsafe { libc::msgsnd(id, buffer.as_ptr().cast(), len, flags) } as isize).map(drop)
}

/// Takes a message of type `wanted`, or of any for 0. One that is too long is cut to fit.
pub fn receive(id: c_int, buffer: &mut [u8], wanted: c_long, block: bool) -> Result<usize, Errno> {
    let (len, flags) =
        (buffer[TYPE..].len(), libc::MSG_NOERROR | if block { 0 } else { libc::IPC_NOWAIT });
    // SAFETY: the kernel writes the type and up to `len` bytes, at any alignment.
    check(unsafe { libc::msgrcv(id, buffer.as_mut_ptr().cast(), len, wanted, flags) })
}
