//! TCP: finding a host, dialling it, and what the kernel knows of a connection.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::fd;
use crate::sockopt::{Query, get_option, set_option};

/// The addresses of `HOST:PORT`, with those of IPv4 first. A program that knows only one family
/// mostly knows that one, so a name such as `localhost` should lead to it at both ends.
pub fn resolve(host_and_port: &str) -> io::Result<Vec<SocketAddr>> {
    let mut found: Vec<_> = host_and_port.to_socket_addrs()?.collect();
    found.sort_by_key(SocketAddr::is_ipv6);
    Ok(found)
}

/// A new TCP socket of the family of `address`. No new program inherits it.
pub fn socket(address: SocketAddr, flags: SocketFlags) -> Result<OwnedFd, Errno> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    fd::create(|| net::socket_with(family, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None))
}

/// Starts to connect, and gives a socket that does not block. It turns writable when the attempt
/// has ended, and `SO_ERROR` or the first call on it then tells of a failure.
pub fn dial(address: SocketAddr) -> Result<OwnedFd, Errno> {
    let socket = socket(address, SocketFlags::NONBLOCK)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => {}
        Err(errno) => return Err(errno),
    }
    // If nobody listens on a port of this machine, the kernel can give the socket that very port
    // as its own, and the socket then connects to itself.
    let reached_itself = net::getsockname(&socket)?.try_into() == Ok(address);
    if reached_itself { Err(Errno::CONNREFUSED) } else { Ok(socket) }
}

/// Makes the kernel probe the peer after `idle` without traffic, and again at every `interval`.
pub fn keep_alive(socket: impl AsFd, idle: Duration, interval: Duration) -> Result<(), Errno> {
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, idle)?;
    sockopt::set_tcp_keepintvl(&socket, interval)
}

/// Makes the kernel end the connection when the peer has acknowledged nothing for two minutes,
/// because its machine has vanished or because it reads nothing. A broker and its clients both ask
/// for this. On a listener, it holds for the connections that it accepts.
pub fn drop_unresponsive_peer(socket: impl AsFd) -> Result<(), Errno> {
    keep_alive(&socket, Duration::from_secs(15), Duration::from_secs(5))?;
    sockopt::set_tcp_user_timeout(&socket, 120_000)
}

/// Some of `struct tcp_info`. A field is `None` if the kernel is too old to report it.
#[derive(Clone, Copy, Debug)]
pub struct Info {
    /// Whether the peer has acknowledged the end of this side's output, or the connection is over.
    pub is_output_over: bool,
    /// How often in a row the oldest segment was sent again.
    pub retransmits: u8,
    /// Probes in a row that got no answer.
    pub probes: u8,
    /// The time since anything last came from the peer.
    pub quiet: Duration,
    /// How many bytes have come from the peer. An urgent byte and the FIN each count as one.
    pub received: Option<u64>,
    /// Whether the peer has no room for another segment. Linux 5.4 was the first to say.
    pub peer_is_full: Option<bool>,
}

/// Asks the kernel about a connection.
pub fn info(socket: impl AsFd) -> Result<Info, Errno> {
    // The kernel only ever adds to the structure's end, so these offsets hold on every version.
    let mut buffer = [0; 232];
    let bytes = get_option(socket, Query::TcpInfo, &mut buffer)?;
    let from = |offset: usize| bytes.get(offset..).unwrap_or_default();
    let byte = |offset| from(offset).first().copied().unwrap_or(0);
    let word = |offset| from(offset).first_chunk().copied().map(u32::from_ne_bytes);
    let segment_size = word(16);
    let (ms_since_data, ms_since_ack) = (word(52), word(56));
    let peer_window = word(228);
    let (fin_wait_2, time_wait, closed) = (5, 6, 7);
    Ok(Info {
        is_output_over: [fin_wait_2, time_wait, closed].contains(&byte(0)),
        retransmits: byte(2),
        probes: byte(3),
        quiet: Duration::from_millis(ms_since_data.min(ms_since_ack).unwrap_or(0).into()),
        received: from(128).first_chunk().copied().map(u64::from_ne_bytes),
        peer_is_full: peer_window.zip(segment_size).map(|(window, segment)| window < segment),
    })
}

/// Makes the socket refuse writes while it holds `bytes` that it has yet to transmit.
pub fn limit_unsent(socket: impl AsFd, bytes: usize) -> Result<(), Errno> {
    let bytes = bytes.try_into().unwrap_or(libc::c_int::MAX);
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, &bytes)
}

/// Makes a listener drop every packet, so that no new connection is made. Unlike a shutdown, it
/// keeps the connections that wait to be accepted.
pub fn ignore_new_connections(listener: impl AsFd) -> Result<(), Errno> {
    let code = (libc::BPF_RET | libc::BPF_K) as u16;
    let mut drop_all = libc::sock_filter { code, jt: 0, jf: 0, k: 0 };
    let program = libc::sock_fprog { len: 1, filter: &raw mut drop_all };
    set_option(listener, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
}
