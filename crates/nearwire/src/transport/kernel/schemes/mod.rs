//! How each kernel scheme makes, names and opens its objects.
//!
//! A new scheme on sockets is a file here with one [`SocketKind`](super::socket::kind::SocketKind).

pub mod inet;
pub mod mq;
pub mod pipes;
mod queues;
mod sockets;
pub mod sysv;
pub mod unix;
