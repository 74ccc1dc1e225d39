//! The schemes that the kernel carries: pipes, sockets and message queues.

pub mod access;
pub mod fan_in;
pub mod listener;
pub mod record;
pub mod room;
pub mod schemes;
pub mod socket;
pub mod socket_file;
pub mod source;
pub mod stream;
