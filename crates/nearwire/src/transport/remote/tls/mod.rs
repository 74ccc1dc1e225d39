//! The client's side of TLS, without any I/O on the socket.

#[cfg(not(feature = "tls"))]
mod absent;
#[cfg(feature = "tls")]
mod client;
#[cfg(feature = "tls")]
mod verifier;

#[cfg(not(feature = "tls"))]
pub use self::absent::{Session, Trust};
#[cfg(feature = "tls")]
pub use self::client::{Session, Trust};
