//! Listening on TCP.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use nearwire_sys::tcp;
use rustix::net::{self, SocketFlags, sockopt};

use crate::error::context;

/// Checks that an address has the form that [`bind`] takes.
pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(text.into())
        }
        _ => Err("write HOST:PORT, such as 127.0.0.1:8080, or 0.0.0.0:8080 for every interface"),
    }
}

/// Gives `copies` listeners on `HOST:PORT`, among which the kernel spreads connections.
pub fn bind(address: &str, copies: usize) -> io::Result<Vec<TcpListener>> {
    let bind = || {
        let wanted = *tcp::resolve(address)?.first().ok_or(io::ErrorKind::NotFound)?;
        // The first is bound without `SO_REUSEPORT`, so that it fails if another server has the
        // port. With that option, the two would share the port unnoticed.
        let first = when_free(|| listen(wanted, false))?;
        sockopt::set_socket_reuseport(&first, copies > 1)?;
        let address = first.local_addr()?;
        let others = (1..copies).map(|_| listen(address, true));
        [Ok(first)].into_iter().chain(others).collect::<io::Result<_>>()
    };
    bind().map_err(context(format!("cannot listen on {address}")))
}

/// Retries `listen` for half a second while its address is in use. A server that was killed keeps
/// its listeners for a moment, until the kernel has torn its io_uring down.
pub fn when_free<T>(mut listen: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let give_up = Instant::now() + Duration::from_millis(500);
    loop {
        match listen() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < give_up => {
                std::thread::sleep(Duration::from_millis(10))
            }
            listened => return listened,
        }
    }
}

fn listen(address: SocketAddr, shared: bool) -> io::Result<TcpListener> {
    let socket = tcp::socket(address, SocketFlags::empty())?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_reuseport(&socket, shared)?;
    if address.is_ipv6() {
        // So that `[::]:80` and `0.0.0.0:80` can both be given.
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    // Accepted sockets inherit this.
    sockopt::set_tcp_nodelay(&socket, true)?;
    net::bind(&socket, &address)?;
    // The kernel lowers the backlog to `net.core.somaxconn`.
    net::listen(&socket, i32::MAX)?;
    Ok(socket.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_attempts_do_not_prolong_the_wait_for_an_address() {
        let mut attempts = 0;
        let listened = when_free(|| -> io::Result<()> {
            attempts += 1;
            std::thread::sleep(Duration::from_millis(250));
            Err(io::ErrorKind::AddrInUse.into())
        });
        assert_eq!(listened.unwrap_err().kind(), io::ErrorKind::AddrInUse);
        assert!(attempts <= 2, "{attempts} attempts");
    }
}
