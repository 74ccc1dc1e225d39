//! Work that may block, and so runs on the runtime's blocking threads.

use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};

pub async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    ::tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(shutting_down()))
}

/// Opens an end, which may wait for a name or look a host up.
pub async fn open<T: Send + 'static>(
    address: impl AsRef<str>,
    open: fn(Address) -> Result<T>,
) -> Result<T> {
    let address = Address::parse(address.as_ref())?;
    unblock(move || open(address)).await
}

pub fn shutting_down() -> Error {
    Error::new(ErrorKind::Closed, "the runtime is shutting down").remedy("")
}
