//! The calls of the typed ends, blocking and async.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use super::received::{Readable, Received, TypedRequest, Writable, read};
use crate::channel::{receiver, sender};
use crate::error::{Error, Result};
use crate::service::{client, server};
use crate::topic::{publisher, subscriber};
use crate::wait::deadline::Deadline;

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
