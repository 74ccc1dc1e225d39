//! Ends whose messages are plain structs, which are read in place. Needs the `zerocopy` feature.
//!
//! ```
//! use nearwire::typed;
//! use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};
//!
//! #[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
//! #[repr(C)]
//! struct Pose {
//!     frame: u64,
//!     position: [f32; 2],
//! }
//!
//! # let name = format!("shm://doc-typed-{}?schema=Pose", std::process::id());
//! let mut rx = typed::Receiver::<Pose>::open(&name)?; // such as "shm://poses?schema=Pose"
//! let mut tx = typed::Sender::<Pose>::open(&name)?;
//! tx.send(&Pose { frame: 7, position: [0.5, 1.5] })?;
//! assert_eq!(rx.recv()?.frame, 7);
//! # Ok::<(), nearwire::Error>(())
//! ```
//!
//! A message is the struct's bytes and nothing else. One that is an [array](mod@crate::array) of one
//! item of that size is accepted too, since that is how NumPy sends a record with `send_array`.

mod ends;
mod received;

pub use self::ends::{Client, Publisher, Receiver, Sender, Server, Subscriber, Typed};
pub use self::received::{Readable, Received, TypedRequest, Writable};
