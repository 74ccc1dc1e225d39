//! The addresses that a broker listens on.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use nearwire::{Address, Scheme};
use nearwire_net::context;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use crate::Config;

/// A machine that has been silent for the first of these is asked again and again, the second apart.
const KEEP_ALIVE: [Duration; 2] = [Duration::from_secs(15), Duration::from_secs(5)];

impl Config {
    /// Says why an address cannot be one of [`frames`](Self::frames), if it cannot.
    pub fn check_frames(text: &str) -> Result<String, String> {
        let address =
            Address::parse(text).map_err(|error| error.to_string().replace("\n  ", "; "))?;
        let query = text.trim().split_once('?').map(|(_, query)| query);
        match address.scheme() {
            Scheme::Shm | Scheme::Unix if address.name().is_empty() => {
                Err("the address has no name".into())
            }
            Scheme::Tcp if query.is_none() => {
                nearwire_net::host_and_port(address.name()).map(|_| text.into()).map_err(Into::into)
            }
            Scheme::Unix if query.is_none() || mode(text).is_some() => Ok(text.into()),
            Scheme::Shm if address.message_limit() < 1 << 30 => {
                Err("set limits.max_message instead".into())
            }
            Scheme::Shm => Ok(text.into()),
            Scheme::Tcp | Scheme::Unix => Err("the only option here is mode, on unix://".into()),
            _ => Err("write tcp://HOST:PORT, unix:///PATH or shm://NAME".into()),
        }
    }
}

fn mode(address: &str) -> Option<u32> {
    let option = address.trim().split_once('?')?.1.to_ascii_lowercase();
    u32::from_str_radix(option.strip_prefix("mode=")?.trim_start_matches("0o"), 8).ok()
}

/// Its connections end when their machine has vanished or taken nothing for 2 minutes, and the
/// requests that they had go on.
pub fn tcp(place: &str) -> io::Result<std::net::TcpListener> {
    let listener = nearwire_net::bind(place, 1)?.remove(0);
    sockopt::set_socket_keepalive(&listener, true)?;
    sockopt::set_tcp_keepidle(&listener, KEEP_ALIVE[0])?;
    sockopt::set_tcp_keepintvl(&listener, KEEP_ALIVE[1])?;
    sockopt::set_tcp_user_timeout(&listener, 120_000)?;
    Ok(listener)
}

/// Removes a socket's file when it is dropped, unless another has taken its place.
pub struct SocketFile(PathBuf, u64);

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.0.symlink_metadata().is_ok_and(|found| found.ino() == self.1) {
            let _ = std::fs::remove_file(&self.0);
        }
    }
}

/// A file that a dead broker left is replaced.
pub fn unix(address: &Address) -> io::Result<(OwnedFd, Option<SocketFile>)> {
    let listen = || {
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let (path, mut file) = (&address.path(), None);
        if let Some(name) = address.name().strip_prefix('@') {
            net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        } else {
            let is_stale = || {
                path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket())
                    && UnixStream::connect(path)
                        .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
            };
            let place = SocketAddrUnix::new(path)?;
            match net::bind(&socket, &place) {
                Err(Errno::ADDRINUSE) if is_stale() => {
                    std::fs::remove_file(path)?;
                    net::bind(&socket, &place)?;
                }
                bound => bound?,
            }
            file = Some(SocketFile(std::path::absolute(path)?, path.symlink_metadata()?.ino()));
            let mode = mode(address.as_ref()).unwrap_or(0o600);
            std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode))?;
        }
        net::listen(&socket, i32::MAX)?;
        Ok((socket, file))
    };
    nearwire_net::when_free(listen).map_err(context(format!("cannot listen on {address}")))
}
