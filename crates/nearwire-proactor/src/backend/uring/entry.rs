//! Each operation as a submission, and what its completion means.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};

use bytes::Bytes;
use io_uring::squeue::{Entry, Flags};
use io_uring::{Probe, opcode, types};
use rustix::fs::StatxFlags;

use super::buffers::GROUP;
use crate::backend::nonblocking::{NEW_FILE, NEW_SOCKET, poll_flags, send_flags, stat_flags};
use crate::backend::table::{Slot, UringState};
use crate::op::completion::{Stat, Value};
use crate::op::fd::{Fd, Kind};
use crate::op::submission::{Interest, Work, writable_parts};

/// The opcodes in use. Linux 5.11 has them all, unless it was built without some.
const OPCODES: [u8; 12] = [
    opcode::Accept::CODE,
    opcode::AsyncCancel::CODE,
    opcode::Close::CODE,
    opcode::OpenAt::CODE,
    opcode::PollAdd::CODE,
    opcode::Read::CODE,
    opcode::Recv::CODE,
    opcode::Send::CODE,
    opcode::SendMsg::CODE,
    opcode::Statx::CODE,
    opcode::Timeout::CODE,
    opcode::Writev::CODE,
];

pub fn are_supported(probe: &Probe) -> bool {
    OPCODES.iter().all(|&code| probe.is_supported(code))
}

fn target(fd: &Fd) -> types::Fd {
    types::Fd(fd.as_raw_fd())
}

pub fn poll(fd: &Fd, interest: Interest) -> Entry {
    opcode::PollAdd::new(target(fd), poll_flags(interest).bits().into()).build()
}

/// A timer that is longer the greater the `count` of pauses before it.
pub fn pause(count: usize) -> Entry {
    const fn millis(count: u32) -> types::Timespec {
        types::Timespec::new().nsec(count * 1_000_000)
    }
    static PAUSES: [types::Timespec; 5] =
        [millis(1), millis(2), millis(8), millis(30), millis(100)];
    opcode::Timeout::new(&PAUSES[count.min(PAUSES.len() - 1)]).build()
}

/// Builds a submission that points only to memory which the slot owns. `None` means that the
/// operation is to be a non-blocking system call instead: a connect gains nothing from the ring,
/// and sending a file would be a splice, which runs on one of the kernel's worker threads.
///
/// `buffer_size` is `None` while the kernel has no buffer to receive into.
pub fn build(slot: &mut Slot, multishot: bool, buffer_size: Option<u32>) -> Option<Entry> {
    let Slot { work, uring, .. } = slot;
    if uring.direct {
        return None;
    }
    let multishot = multishot && !uring.single_shot && work.repeats();
    let accepted = NEW_SOCKET.bits() as i32;
    Some(match work {
        Work::Accept { fd, .. } if multishot => {
            opcode::AcceptMulti::new(target(fd)).flags(accepted).build()
        }
        Work::Accept { fd, .. } => {
            let (address, len) = (std::ptr::null_mut(), std::ptr::null_mut());
            opcode::Accept::new(target(fd), address, len).flags(accepted).build()
        }
        Work::Receive { .. } if buffer_size.is_none() => return None,
        // Multishot is only for TCP. On a Unix socket, some kernels miss a close that comes with
        // the last bytes.
        Work::Receive { fd, .. } if multishot && fd.kind() == Kind::Tcp => {
            opcode::RecvMulti::new(target(fd), GROUP).build()
        }
        // Before Linux 6.0, a length of 0 does not stand for the whole buffer.
        Work::Receive { fd, .. } => {
            opcode::Recv::new(target(fd), std::ptr::null_mut(), buffer_size?)
                .buf_group(GROUP)
                .build()
                .flags(Flags::BUFFER_SELECT)
        }
        Work::Read { fd, buffer, len, offset } => {
            let space = buffer.spare_capacity_mut()[..*len].as_mut_ptr().cast();
            match fd.is_socket() {
                true => opcode::Recv::new(target(fd), space, *len as u32).build(),
                false => opcode::Read::new(target(fd), space, *len as u32)
                    .offset(offset.unwrap_or(u64::MAX))
                    .build(),
            }
        }
        Work::Write { fd, parts, offset, more } => {
            uring.write(fd, writable_parts(parts), *offset, *more)
        }
        Work::Open { path, flags } => opcode::OpenAt::new(types::Fd(libc::AT_FDCWD), path.as_ptr())
            .flags(flags.bits() as i32)
            .mode(NEW_FILE.bits())
            .build(),
        Work::Stat { fd, path } => {
            let from = fd.as_ref().map_or(types::Fd(libc::AT_FDCWD), target);
            uring.stat = vec![MaybeUninit::zeroed()];
            opcode::Statx::new(from, path.as_ptr(), uring.stat.as_mut_ptr().cast())
                .flags(stat_flags(fd.as_ref()).bits() as i32)
                .mask(StatxFlags::BASIC_STATS.bits())
                .build()
        }
        Work::Close { fd } => {
            // If the descriptor is shared, the direct call finds none, and reports `EBUSY`.
            let owned = fd.take()?.try_unwrap().ok()?;
            opcode::Close::new(types::Fd(owned.into_raw_fd())).build()
        }
        Work::Poll { fd, interest } => poll(fd, *interest),
        Work::Connect { .. } | Work::SendFile { .. } | Work::Timer { .. } => return None,
    })
}

impl UringState {
    fn write(&mut self, fd: &Fd, parts: &[Bytes], offset: Option<u64>, more: bool) -> Entry {
        let flags = send_flags(more).bits();
        if let ([only], true) = (parts, fd.is_socket()) {
            let len = only.len().min(i32::MAX as usize) as u32;
            return opcode::Send::new(target(fd), only.as_ptr(), len).flags(flags as i32).build();
        }
        let vector = |part: &Bytes| libc::iovec {
            iov_base: part.as_ptr().cast_mut().cast(),
            iov_len: part.len(),
        };
        self.vectors = parts.iter().map(vector).collect();
        if !fd.is_socket() {
            return opcode::Writev::new(target(fd), self.vectors.as_ptr(), parts.len() as u32)
                .offset(offset.unwrap_or(u64::MAX))
                .build();
        }
        // SAFETY: zeroes are a header with no address and no control data.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        header.msg_iov = self.vectors.as_mut_ptr();
        header.msg_iovlen = parts.len() as _;
        self.header = vec![header];
        opcode::SendMsg::new(target(fd), self.header.as_ptr()).flags(flags).build()
    }
}

/// # Safety
///
/// `result` is that of a successful completion of what [`build`] last made for this slot, and is
/// used once.
pub unsafe fn value(slot: &mut Slot, result: i32) -> Value {
    let count = result as usize;
    match &mut slot.work {
        Work::Accept { .. } | Work::Open { .. } => {
            // SAFETY: the result is a new descriptor.
            Value::Fd(unsafe { OwnedFd::from_raw_fd(result) })
        }
        Work::Stat { .. } => {
            // SAFETY: it was zeroed, which is valid, and the kernel has finished filling it.
            Value::Stat(Stat::of(unsafe { slot.uring.stat[0].assume_init_ref() }))
        }
        Work::Read { buffer, len, .. } => {
            // SAFETY: the kernel has filled that many bytes after the end.
            unsafe { buffer.set_len(buffer.len() + count.min(*len)) };
            Value::Count(count)
        }
        _ => Value::Count(count),
    }
}
