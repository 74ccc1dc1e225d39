//! Completion I/O for one thread, on io_uring, or on epoll where that is denied or too old.
//!
//! An [`Op`] owns its buffers and descriptors until the kernel is done with them, and ends in a
//! [`Done`]. That goes to a [`Handler`] with the tag that it chose, or to a future. Handlers and
//! futures share one [`Proactor`], and anything may be dropped at any time.
//!
//! ```
//! use std::os::unix::net::UnixStream;
//!
//! use nearwire_proactor::{Fd, Proactor, join};
//!
//! let (left, right) = UnixStream::pair()?;
//! let (left, right) = (Fd::new(left)?, Fd::new(right)?);
//! let mut proactor = Proactor::new()?;
//! let io = proactor.handle();
//! let both = join(io.write_all(&left, "hello"), io.receive(&right));
//! let (written, received) = proactor.block_on(both)?;
//! written?;
//! assert_eq!(&*received?, b"hello");
//! # Ok::<(), std::io::Error>(())
//! ```

// Imports point one way: `runtime`, then `backend`, then `op` and `options`.
mod backend;
mod op;
mod options;
mod runtime;

pub use bytes::Bytes;
pub use futures_util::future::{Either, join, join_all, select, select_all};

pub use backend::table::OpId;
pub use op::completion::{Done, Stat};
pub use op::fd::Fd;
pub use op::pool::Chunk;
pub use op::submission::{Access, Interest, Op};
pub use options::{Backend, Options};
pub use runtime::future::Pending;
pub use runtime::handle::{Handle, Handler, Io};
pub use runtime::proactor::Proactor;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/proactor.md")]
struct Manual;
