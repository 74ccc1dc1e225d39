//! Reading a message as a struct, after a check of its size and its alignment.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::error::{Error, Result};
use crate::message::alloc::zeroed;
use crate::message::{Message, array};
use crate::service::request::Request;

/// A type that can be read from any bytes of its size. Derive the three traits with `zerocopy`.
pub trait Readable: FromBytes + KnownLayout + Immutable {}
impl<T: FromBytes + KnownLayout + Immutable> Readable for T {}

/// A type that has no padding, and so can be sent as its bytes. Derive the two traits with `zerocopy`.
pub trait Writable: IntoBytes + Immutable {}
impl<T: IntoBytes + Immutable> Writable for T {}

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
pub fn read<T: Readable>(message: Message) -> Result<Received<T>> {
    Received::new(message).map_err(|(error, message)| message.nack().err().unwrap_or(error))
}

/// A request that derefs to a `Q`, and is answered with an `R`.
pub struct TypedRequest<Q, R>(Received<Q, Request>, PhantomData<fn(R)>);

impl<Q: Readable, R: Writable> TypedRequest<Q, R> {
    /// `None` for a request of another size, whose call this rejects.
    pub(super) fn accept(request: Request) -> Option<Self> {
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
