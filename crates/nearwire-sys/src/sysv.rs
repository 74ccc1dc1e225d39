//! System V message queues. A buffer for one starts with the message's type.
#![allow(unsafe_code)]

use libc::{c_int, c_long};
use rustix::io::Errno;

/// The bytes in front of a message in its buffer.
pub const TYPE: usize = size_of::<c_long>();

fn check(result: isize) -> Result<usize, Errno> {
    crate::error::queue_result(result, Errno::NOMSG)
}

/// Finds a queue, or with a `mode`, creates one that must be new. Key 0 is always new.
pub fn get(key: i32, mode: Option<u32>) -> Result<c_int, Errno> {
    let flags = mode.map_or(0, |mode| libc::IPC_CREAT | libc::IPC_EXCL | mode as c_int);
    // SAFETY: the call takes no memory.
    check(unsafe { libc::msgget(key, flags) } as isize).map(|id| id as c_int)
}

/// Removes a queue with its messages, if it can. Calls that wait on it fail with `EIDRM`.
pub fn remove(id: c_int) {
    // SAFETY: this command takes no memory.
    unsafe { libc::msgctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
}

/// Some of `struct msqid_ds`.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// How many messages are in the queue.
    pub queued: usize,
    /// The bytes that the queue can hold.
    pub capacity: usize,
    /// Its permissions.
    pub mode: u32,
    /// The users that own it and that made it. Each has the owner's permissions.
    pub owners: [u32; 2],
}

impl From<&libc::msqid_ds> for Status {
    fn from(found: &libc::msqid_ds) -> Self {
        let mode = found.msg_perm.mode as _;
        let owners = [found.msg_perm.uid, found.msg_perm.cuid];
        Self { queued: found.msg_qnum as _, capacity: found.msg_qbytes as _, mode, owners }
    }
}

fn examine(id: c_int) -> Result<libc::msqid_ds, Errno> {
    // SAFETY: zeroes are a valid `msqid_ds`, and the call writes one.
    unsafe {
        let mut found: libc::msqid_ds = std::mem::zeroed();
        check(libc::msgctl(id, libc::IPC_STAT, &raw mut found) as isize).map(|_| found)
    }
}

/// Looks at a queue, which takes the permission to read it.
pub fn status(id: c_int) -> Result<Status, Errno> {
    examine(id).map(|found| Status::from(&found))
}

/// Changes a queue's capacity or mode, which only its owner may.
pub fn change(id: c_int, edit: impl FnOnce(&mut Status)) -> Result<(), Errno> {
    let mut found = examine(id)?;
    let mut status = Status::from(&found);
    edit(&mut status);
    (found.msg_qbytes, found.msg_perm.mode) = (status.capacity as _, status.mode as _);
    // SAFETY: the call reads one `msqid_ds`.
    check(unsafe { libc::msgctl(id, libc::IPC_SET, &raw mut found) } as isize).map(drop)
}

/// `kernel.msgmax` and `kernel.msgmnb`: the longest message, and the capacity of a new queue.
pub fn limits() -> Result<(usize, usize), Errno> {
    // SAFETY: zeroes are a valid `msginfo`, which is what this command writes.
    unsafe {
        let mut found: libc::msginfo = std::mem::zeroed();
        check(libc::msgctl(0, libc::IPC_INFO, (&raw mut found).cast()) as isize)?;
        Ok((found.msgmax as _, found.msgmnb as _))
    }
}

/// Sends the type and the message in `buffer`. Unless it may `block`, a full queue gives `EAGAIN`.
pub fn send(id: c_int, buffer: &[u8], block: bool) -> Result<(), Errno> {
    let len = buffer.len().checked_sub(TYPE).ok_or(Errno::INVAL)?;
    let flags = if block { 0 } else { libc::IPC_NOWAIT };
    // SAFETY: the kernel reads the type and `len` bytes, at any alignment.
    check(unsafe { libc::msgsnd(id, buffer.as_ptr().cast(), len, flags) } as isize).map(drop)
}

/// Takes a message of type `wanted`, or of any for 0, and gives its length. One that is too long is
/// cut to fit. Unless it may `block`, it gives `EAGAIN` if there is none.
pub fn receive(id: c_int, buffer: &mut [u8], wanted: c_long, block: bool) -> Result<usize, Errno> {
    let len = buffer.len().checked_sub(TYPE).ok_or(Errno::INVAL)?;
    let flags = libc::MSG_NOERROR | if block { 0 } else { libc::IPC_NOWAIT };
    // SAFETY: the kernel writes the type and up to `len` bytes, at any alignment.
    check(unsafe { libc::msgrcv(id, buffer.as_mut_ptr().cast(), len, wanted, flags) })
}
