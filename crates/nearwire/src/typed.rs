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

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::channel::{receiver, sender};
use crate::error::{Error, Result};
use crate::message::alloc::zeroed;
use crate::message::{Message, array};
use crate::service::request::Request;
use crate::service::{client, server};
use crate::topic::{publisher, subscriber};
use crate::wait::deadline::Deadline;

/// A type that can be read from any bytes of its size. Derive the three traits with `zerocopy`.
pub trait Readable: FromBytes + KnownLayout + Immutable {}
impl<T: FromBytes + KnownLayout + Immutable> Readable for T {}

/// A type that has no padding, and so can be sent as its bytes. Derive the two traits with `zerocopy`.
pub trait Writable: IntoBytes + Immutable {}
impl<T: IntoBytes + Immutable> Writable for T {}

/// A [`Sender`](crate::Sender) of `T`s.
pub type Sender<T> = Typed<sender::Sender, T>;
/// A [`Receiver`](crate::Receiver) of `T`s.
pub type Receiver<T> = Typed<receiver::Receiver, T>;
/// A [`Publisher`](crate::Publisher) of `T`s.
pub type Publisher<T> = Typed<publisher::Publisher, T>;
/// A [`Subscriber`](crate::Subscriber) of `T`s.
pub type Subscriber<T> = Typed<subscriber::Subscriber, T>;
/// A [`Client`](crate::Client) that sends a `Q` and gets an `R`.
pub type Client<Q, R> = Typed<client::Client, (Q, R)>;
/// A [`Server`](crate::Server) that gets a `Q` and answers with an `R`.
pub type Server<Q, R> = Typed<server::Server, (Q, R)>;

/// An end `E` whose messages are `T`s. `E` can also be an async end.
pub struct Typed<E, T>(E, PhantomData<fn(T) -> T>);

impl<E, T> Typed<E, T> {
    /// Gives an end a type.
    pub fn new(end: E) -> Self {
        Self(end, PhantomData)
    }

    /// The end itself.
    pub fn get_ref(&self) -> &E {
        &self.0
    }

    /// The end itself, for its other calls or for a [`WaitSet`](crate::WaitSet).
    pub fn get_mut(&mut self) -> &mut E {
        &mut self.0
    }

    /// The end itself, as for its `close`.
    pub fn into_inner(self) -> E {
        self.0
    }
}

impl<E: fmt::Debug, T> fmt::Debug for Typed<E, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Typed").field(&self.0).field(&type_name::<T>()).finish()
    }
}

/// A received message, or a request, that derefs to a `T`.
pub struct Received<T, M = Message> {
    message: M,
    /// Holds the value if the message is not aligned for it, which on `shm` it is up to 64 bytes.
    copy: Option<Vec<u8>>,
    /// Where the value lies in the copy, or else in the message.
    range: Range<usize>,
    value: PhantomData<fn() -> T>,
}

impl<T: Readable, M: Deref<Target = [u8]>> Received<T, M> {
    /// Reads a message as a `T`. One of another size comes back beside the error.
    pub fn new(message: M) -> Result<Self, (Error, M)> {
        match locate::<T>(&message) {
            Ok((copy, range)) => Ok(Self { message, copy, range, value: PhantomData }),
            Err(error) => Err((error, message)),
        }
    }

    /// The message itself, for its tag, its sender or its `ack`.
    pub fn message(&self) -> &M {
        &self.message
    }
}

/// Finds the `T` in a message, and copies it if it is not aligned there.
fn locate<T>(message: &[u8]) -> Result<(Option<Vec<u8>>, Range<usize>)> {
    let (size, len) = (size_of::<T>(), message.len());
    let is_one_item = |(layout, items): (array::Layout<'_>, &[u8])| {
        (layout.item_size(), items.len()) == (size, size)
    };
    if len != size && !array::Layout::read(message).is_ok_and(is_one_item) {
        let cause = format!("a {} has {size} bytes, and the message {len}", type_name::<T>());
        return Err(Error::invalid_data(cause).remedy("give both ends the same type and ?schema"));
    }
    let value = &message[len - size..];
    if value.as_ptr().cast::<T>().is_aligned() {
        return Ok((None, len - size..len));
    }
    let mut copy = zeroed(size + align_of::<T>())?;
    let start = copy.as_ptr().addr().wrapping_neg() % align_of::<T>();
    copy[start..][..size].copy_from_slice(value);
    Ok((Some(copy), start..start + size))
}

impl<T: Readable, M: Deref<Target = [u8]>> Deref for Received<T, M> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        let bytes = &self.copy.as_deref().unwrap_or(&self.message)[self.range.clone()];
        T::ref_from_bytes(bytes).unwrap_or_else(|_| unreachable!("new checked size and alignment"))
    }
}

impl<T: Readable + fmt::Debug, M: Deref<Target = [u8]>> fmt::Debug for Received<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

/// A job from a `file` queue that is no `T` stays there.
fn read<T: Readable>(message: Message) -> Result<Received<T>> {
    Received::new(message).map_err(|(error, message)| message.nack().err().unwrap_or(error))
}

/// A request that derefs to a `Q`, and is answered with an `R`.
pub struct TypedRequest<Q, R>(Received<Q, Request>, PhantomData<fn(R)>);

impl<Q: Readable, R: Writable> TypedRequest<Q, R> {
    /// `None` for a request of another size, whose call this rejects.
    fn accept(request: Request) -> Option<Self> {
        let read = Received::new(request);
        let read = read.map_err(|(error, request)| drop(request.reject(error.cause())));
        read.ok().map(|received| Self(received, PhantomData))
    }

    /// Answers the call.
    pub fn reply(&self, reply: &R) -> Result<()> {
        self.request().reply(reply.as_bytes())
    }

    /// The request itself, as for its `reject`.
    pub fn request(&self) -> &Request {
        self.0.message()
    }
}

impl<Q: Readable, R> Deref for TypedRequest<Q, R> {
    type Target = Q;

    fn deref(&self) -> &Q {
        &self.0
    }
}

macro_rules! opens {
    ($($end:ty),*) => {$(
        impl<T> Typed<$end, T> {
            /// Opens an address, as the plain end does.
            pub fn open(address: impl AsRef<str>) -> Result<Self> {
                <$end>::open(address).map(Self::new)
            }
        }
    )*};
}

opens!(sender::Sender, receiver::Receiver, publisher::Publisher, subscriber::Subscriber);
opens!(client::Client, server::Server);

macro_rules! sends {
    ($end:ty, $async_end:ident) => {
        impl<T: Writable> Typed<$end, T> {
            /// Queues a value, and waits while there is no room for it.
            #[inline]
            pub fn send(&mut self, value: &T) -> Result<()> {
                self.0.send(value.as_bytes())
            }

            /// Queues a value if there is room, and otherwise fails with [`Full`](crate::ErrorKind::Full).
            #[inline]
            pub fn try_send(&mut self, value: &T) -> Result<()> {
                self.0.try_send(value.as_bytes())
            }

            /// Like [`send`](Self::send), but fails with [`TimedOut`](crate::ErrorKind::TimedOut).
            pub fn send_timeout(&mut self, value: &T, timeout: Duration) -> Result<()> {
                self.0.send_timeout(value.as_bytes(), timeout)
            }

            /// Sends a large value without a copy: `fill` writes it in a loan, and must set every field.
            pub fn send_with(&mut self, fill: impl FnOnce(&mut T)) -> Result<()>
            where
                T: Readable,
            {
                let mut loan = self.0.loan(size_of::<T>())?;
                let unaligned = |_| Error::invalid_data("a loan is not aligned for this type");
                fill(T::mut_from_bytes(&mut loan).map_err(unaligned)?);
                self.0.send_loan(loan)
            }
        }

        #[cfg(feature = "tokio")]
        impl<T: Writable> Typed<crate::tokio::$async_end, T> {
            /// Queues a value, and waits while there is no room for it.
            pub async fn send(&mut self, value: &T) -> Result<()> {
                self.0.send(value.as_bytes()).await
            }
        }
    };
}

sends!(sender::Sender, Sender);
sends!(publisher::Publisher, Publisher);

macro_rules! receives {
    ($end:ty, $async_end:ident) => {
        impl<T: Readable> Typed<$end, T> {
            /// Waits for the next value. A message of another size gives
            /// [`InvalidData`](crate::ErrorKind::InvalidData), and the end goes on.
            #[inline]
            pub fn recv(&mut self) -> Result<Received<T>> {
                read(self.0.recv()?)
            }

            /// Takes the next value if there is one.
            #[inline]
            pub fn try_recv(&mut self) -> Result<Option<Received<T>>> {
                self.0.try_recv()?.map(read).transpose()
            }

            /// Like [`recv`](Self::recv), but fails with [`TimedOut`](crate::ErrorKind::TimedOut).
            pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Received<T>> {
                read(self.0.recv_timeout(timeout)?)
            }
        }

        #[cfg(feature = "tokio")]
        impl<T: Readable> Typed<crate::tokio::$async_end, T> {
            /// Waits for the next value.
            pub async fn recv(&mut self) -> Result<Received<T>> {
                read(self.0.recv().await?)
            }
        }
    };
}

receives!(receiver::Receiver, Receiver);
receives!(subscriber::Subscriber, Subscriber);

impl<Q: Writable, R: Readable> Client<Q, R> {
    /// Sends a request, and waits for its reply.
    pub fn call(&mut self, request: &Q) -> Result<Received<R>> {
        read(self.0.call(request.as_bytes())?)
    }

    /// Like [`call`](Self::call), but fails with [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn call_timeout(&mut self, request: &Q, timeout: Duration) -> Result<Received<R>> {
        read(self.0.call_timeout(request.as_bytes(), timeout)?)
    }
}

#[cfg(feature = "tokio")]
impl<Q: Writable, R: Readable> Typed<crate::tokio::Client, (Q, R)> {
    /// Sends a request, and waits for its reply.
    pub async fn call(&self, request: &Q) -> Result<Received<R>> {
        read(self.0.call(request.as_bytes()).await?)
    }
}

impl<Q: Readable, R: Writable> Server<Q, R> {
    /// Waits for the next request. Those of another size are rejected meanwhile.
    pub fn recv(&mut self) -> Result<TypedRequest<Q, R>> {
        self.recv_by(Deadline::Never)
    }

    /// Like [`recv`](Self::recv), but fails with [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<TypedRequest<Q, R>> {
        self.recv_by(Deadline::In(timeout).started())
    }

    fn recv_by(&mut self, deadline: Deadline) -> Result<TypedRequest<Q, R>> {
        loop {
            if let Some(request) = TypedRequest::accept(self.0.receive("recv", deadline)?) {
                return Ok(request);
            }
        }
    }
}

#[cfg(feature = "tokio")]
impl<Q: Readable, R: Writable> Typed<crate::tokio::Server, (Q, R)> {
    /// Waits for the next request. Those of another size are rejected meanwhile.
    pub async fn recv(&mut self) -> Result<TypedRequest<Q, R>> {
        loop {
            if let Some(request) = TypedRequest::accept(self.0.recv().await?) {
                return Ok(request);
            }
        }
    }
}
