//! Telling systemd what a server is doing, as sd_notify(3) describes.

use std::ffi::OsStr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{env, io};

use crate::error::context;

/// How long to wait for room in systemd's socket.
const TIMEOUT: Duration = Duration::from_secs(5);

/// What a server is doing.
#[derive(Clone, Copy, Debug)]
pub enum State {
    /// It has started, or a reload has ended, whether well or not.
    Ready,
    /// It has begun to reload.
    Reloading,
    /// It has begun to stop.
    Stopping,
}

/// Tells the socket that `NOTIFY_SOCKET` names. Without that variable it does nothing.
pub fn notify(state: State) -> io::Result<()> {
    let Some(name) = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
        return Ok(());
    };
    let text = match state {
        State::Ready => "READY=1\n".into(),
        State::Reloading => {
            // With `Type=notify-reload`, the time shows that this reload began after the signal.
            let microseconds = nearwire_sys::clock::monotonic() / 1000;
            format!("RELOADING=1\nMONOTONIC_USEC={microseconds}\n")
        }
        State::Stopping => "STOPPING=1\n".into(),
    };
    send(&name, &text).map_err(context(format!("cannot notify systemd at NOTIFY_SOCKET={name:?}")))
}

fn send(name: &OsStr, text: &str) -> io::Result<()> {
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(name)?,
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.send_to_addr(text.as_bytes(), &address).map(drop)
}
