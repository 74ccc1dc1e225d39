//! What the kernel knows of a TCP connection, and options that rustix lacks.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::io::Errno;

use crate::socket::{get_option, set_option};

/// Some of `struct tcp_info`. The kernel only ever adds to its end.
#[derive(Clone, Copy, Debug)]
pub struct Info {
    /// How often in a row the oldest segment was sent again.
    pub retransmits: u8,
    /// Probes in a row that got no answer.
    pub probes: u8,
    /// Since anything last came from the peer.
    pub quiet: Duration,
    /// How far the peer's sequence has come, with urgent bytes and its FIN.
    pub received: Option<u64>,
    /// Whether the peer has no room for another segment. Linux 5.4 was the first to say.
    pub peer_is_full: Option<bool>,
}

pub fn info(socket: impl AsFd) -> Result<Info, Errno> {
    let mut bytes = [0; 232];
    let len = get_option(socket, libc::IPPROTO_TCP, libc::TCP_INFO, &mut bytes)?;
    let from = |offset: usize| bytes.get(offset..len).unwrap_or_default();
    let word = |offset| from(offset).first_chunk().copied().map(u32::from_ne_bytes);
    let (segment, last_data, last_ack, window) = (word(16), word(52), word(56), word(228));
    Ok(Info {
        retransmits: bytes[2],
        probes: bytes[3],
        quiet: Duration::from_millis(last_data.min(last_ack).unwrap_or(0).into()),
        received: from(128).first_chunk().copied().map(u64::from_ne_bytes),
        peer_is_full: window.zip(segment).map(|(window, segment)| window < segment),
    })
}

/// Refuses writes while `bytes` have yet to be transmitted.
pub fn limit_unsent(socket: impl AsFd, bytes: usize) -> Result<(), Errno> {
    let bytes = bytes.try_into().unwrap_or(libc::c_int::MAX);
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, bytes)
}

/// Makes a listener deaf to new callers. Unlike a shutdown, it keeps those that wait.
pub fn ignore_callers(listener: impl AsFd) -> Result<(), Errno> {
    let code = (libc::BPF_RET | libc::BPF_K) as u16;
    let mut drop_all = libc::sock_filter { code, jt: 0, jf: 0, k: 0 };
    let program = libc::sock_fprog { len: 1, filter: &raw mut drop_all };
    let (listener, len) = (listener.as_fd().as_raw_fd(), size_of_val(&program) as _);
    let program = (&raw const program).cast();
    // SAFETY: the call reads the program and its one instruction, which both outlive it.
    match unsafe {
        libc::setsockopt(listener, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, program, len)
    } {
        0 => Ok(()),
        _ => Err(crate::error::last_errno()),
    }
}
