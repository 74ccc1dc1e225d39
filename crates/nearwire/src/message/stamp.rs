//! The stamp that follows a message's bytes, for `?stamp`, and for `?schema` where the ends have no
//! other way to compare theirs. A bridge adds what it knows of the message's past. The manual's page
//! on formats has its bytes.
//!
//! On `shm` a flag in shared memory says which messages have one. Elsewhere a receiver knows a stamp
//! by its last bytes. So there, a message that happens to end like one always gets a real one too.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use nearwire_wire::frame::Framing;
use smallvec::SmallVec;

use super::alloc::reserve;
use super::limit::Limit;
use super::loan::Loan;
use super::peer::new_id;
use crate::address::Address;
use crate::address::options::LONGEST_SCHEMA;
use crate::address::scheme::Scheme;
use crate::error::Result;

/// What comes before a stamp's last two bytes. The first cannot occur in UTF-8 text.
const MAGIC: &[u8; 5] = b"\xc1NWST";
/// In the last byte of version 2. The other bits count the route.
const UNTRUSTED: u8 = 0x80;
/// The most ids in a route.
pub const LONGEST_ROUTE: usize = 0x7f;
/// The length of a stamp, less its route and its schema.
const FIXED: usize = 40;
/// A message up to this long is joined to its stamp without an allocation.
pub const LONGEST_JOINED: usize = 8 << 10;

/// Stands for a topic in a route.
pub type TopicId = [u8; 8];

type StampBytes = SmallVec<[u8; FIXED + LONGEST_SCHEMA]>;

/// What a stamp says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp<'a> {
    /// The sender's id, or 0 in a stamp that only keeps its message whole.
    pub sender: u64,
    /// How many messages it had stamped before.
    pub sequence: u64,
    /// Nanoseconds since 1970, or 0.
    pub time: u64,
    /// Empty if the sender has none.
    pub schema: &'a [u8],
    /// The topics from which bridges have taken the message.
    pub route: &'a [TopicId],
    /// Whether a bridge had the message from the network or from another user.
    pub is_untrusted: bool,
}

impl<'a> Stamp<'a> {
    /// A message's own bytes and its stamp, if it has one.
    #[inline]
    pub fn split(message: &'a [u8]) -> Option<(&'a [u8], Self)> {
        let (rest, &[version, last]) = message.split_last_chunk()?;
        let (&schema_len, rest) = rest.strip_suffix(MAGIC)?.split_last()?;
        let (rest, numbers) = rest.split_last_chunk::<32>()?;
        let numbers = numbers.as_chunks().0;
        let [sender, sequence, time, len] = std::array::from_fn(|n| u64::from_le_bytes(numbers[n]));
        let (rest, schema) = rest.split_at(rest.len().checked_sub(schema_len.into())?);
        let route_len = usize::from(last & !UNTRUSTED) * size_of::<TopicId>();
        let (payload, route) = rest.split_at(rest.len().checked_sub(route_len)?);
        let (route, is_untrusted) = (route.as_chunks().0, last & UNTRUSTED != 0);
        let stamp = Self { sender, sequence, time, schema, route, is_untrusted };
        let is_whole = len == payload.len() as u64 && schema.len() <= LONGEST_SCHEMA;
        (is_whole && version == stamp.version()).then_some((payload, stamp))
    }

    /// A stamp has the lowest version that can hold it.
    fn version(&self) -> u8 {
        if self.route.is_empty() && !self.is_untrusted { 1 } else { 2 }
    }

    /// The bytes that follow a message of `len` bytes. The schema and the route must be within their
    /// limits.
    pub fn encode(&self, len: usize) -> StampBytes {
        let numbers = [self.sender, self.sequence, self.time, len as u64].map(u64::to_le_bytes);
        let mut bytes = StampBytes::from_slice(self.route.as_flattened());
        bytes.extend_from_slice(self.schema);
        bytes.extend_from_slice(numbers.as_flattened());
        bytes.push(self.schema.len() as u8);
        bytes.extend_from_slice(MAGIC);
        bytes.push(self.version());
        bytes.push(self.route.len() as u8 | if self.is_untrusted { UNTRUSTED } else { 0 });
        bytes
    }
}

/// Whether the receivers at `address` know a stamp by its bytes.
pub fn is_in_band(address: &Address) -> bool {
    address.is_remote() && address.options.framing == Framing::Frames
}

/// Stamps the messages of one sending end.
#[derive(Debug)]
pub struct Stamper {
    id: u64,
    /// A server's replies are sent from any thread.
    next: AtomicU64,
    has_time: bool,
    /// Empty unless the stamps carry it.
    schema: Box<str>,
    /// The limit on a message together with its stamp.
    limit: Limit,
}

impl Stamper {
    /// `None` if no message of an end at `address` can need a stamp.
    pub fn new(address: &Address, limit: Limit) -> Option<Self> {
        let has_time = address.options.stamp;
        // Both ends of a channel without a name have one address, and a queue's file has its schema.
        let compares_in_band =
            is_in_band(address) && !address.name().is_empty() && address.scheme() != Scheme::File;
        let schema = address.schema().filter(|_| compares_in_band).unwrap_or_default().into();
        let stamper = || Self { id: new_id(), next: 0.into(), has_time, schema, limit };
        (has_time || is_in_band(address)).then(stamper)
    }

    #[inline]
    fn stamps_all(&self) -> bool {
        self.has_time || !self.schema.is_empty()
    }

    /// How much longer every message becomes.
    pub fn overhead(&self) -> usize {
        if self.stamps_all() { FIXED + self.schema.len() } else { 0 }
    }

    /// The limit on a message before it is stamped.
    pub fn limit(&self) -> Limit {
        Limit { bytes: self.limit.bytes.saturating_sub(self.overhead()), ..self.limit }
    }

    #[inline]
    pub fn applies_to(&self, message: &[u8]) -> bool {
        self.stamps_all() || Stamp::split(message).is_some()
    }

    /// Gives `send` a copy of `message` with its stamp.
    #[inline(never)]
    pub fn send<T>(&self, message: &[u8], send: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        self.with_stamp(message.len(), |stamp| {
            if message.len() > LONGEST_JOINED {
                let mut joined = Vec::new();
                reserve(&mut joined, message.len() + stamp.len())?;
                joined.extend_from_slice(message);
                joined.extend_from_slice(stamp);
                return send(&joined);
            }
            let mut joined = SmallVec::<[u8; LONGEST_JOINED + FIXED + LONGEST_SCHEMA]>::new();
            joined.extend_from_slice(message);
            joined.extend_from_slice(stamp);
            send(&joined)
        })
    }

    /// Gives `send` the loan with its stamp, or a copy if the loan has no room for that. After a
    /// failure the loan is as it was.
    #[inline(never)]
    pub fn send_loan<T>(
        &self,
        loan: &mut Loan,
        send: impl FnOnce(&mut Loan) -> Result<T>,
    ) -> Result<T> {
        let len = loan.len();
        self.with_stamp(len, |stamp| {
            if loan.append(stamp) {
                return send(loan).inspect_err(|_| loan.truncate(len));
            }
            let mut copy = Loan::private(len + stamp.len())?;
            copy.set_tag(loan.tag);
            copy[..len].copy_from_slice(loan);
            copy[len..].copy_from_slice(stamp);
            send(&mut copy)
        })
    }

    /// Calls `send` with the stamp for a message of `len` bytes.
    fn with_stamp<T>(&self, len: usize, send: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let time = if self.has_time { nanoseconds(SystemTime::now()) } else { 0 };
        self.complete(Stamp { time, ..Stamp::default() }, len, send)
    }

    /// Calls `send` with `stamp`, to which it adds what this end says of every message.
    pub fn complete<T>(
        &self,
        stamp: Stamp<'_>,
        len: usize,
        send: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        self.limit.check(len + FIXED + self.schema.len() + size_of_val(stamp.route))?;
        if !self.stamps_all() {
            return send(&stamp.encode(len));
        }
        let sequence = self.next.fetch_add(1, Relaxed);
        let stamp = Stamp { sender: self.id, sequence, schema: self.schema.as_bytes(), ..stamp };
        // A message that was not sent must leave no gap in the sequence.
        let give_back = || self.next.compare_exchange(sequence + 1, sequence, Relaxed, Relaxed);
        send(&stamp.encode(len)).inspect_err(|_| _ = give_back())
    }
}

/// A time as a stamp holds it.
pub fn nanoseconds(time: SystemTime) -> u64 {
    let since_1970 = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    (since_1970.as_nanos() as u64).max(1)
}

/// A loan of `len` bytes from `lend`, with room for a stamp after them.
#[inline]
pub fn lend(
    stamper: Option<&Stamper>,
    len: usize,
    lend: impl FnOnce(usize) -> Result<Loan>,
) -> Result<Loan> {
    let mut loan = lend(len + stamper.map_or(0, Stamper::overhead))?;
    loan.truncate(len);
    Ok(loan)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stamp_has_the_documented_bytes() {
        let stamp = Stamp { sender: 1, sequence: 2, time: 3, schema: b"Pose", ..Stamp::default() };
        let numbers = [1u64, 2, 3, 5].map(u64::to_le_bytes);
        let expected = [b"Pose", numbers.as_flattened(), b"\x04\xc1NWST\x01\0"].concat();
        assert_eq!(stamp.encode(5)[..], expected);

        let bridged = Stamp { route: &[*b"12345678"], is_untrusted: true, ..stamp };
        let expected = [b"12345678Pose", numbers.as_flattened(), b"\x04\xc1NWST\x02\x81"].concat();
        assert_eq!(bridged.encode(5)[..], expected);
    }

    #[test]
    fn any_stamp_comes_back_and_a_damaged_one_is_none_or_fits_its_message() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let payload = vec![random.u8(..); random.usize(..50)];
            let schema = &vec![b's'; random.usize(..=LONGEST_SCHEMA)];
            let [sender, sequence, time] = [(); 3].map(|()| random.u64(..));
            let hops = if random.bool() { 0 } else { random.usize(..=LONGEST_ROUTE) };
            let route = &vec![random.u64(..).to_le_bytes(); hops];
            let stamp =
                Stamp { sender, sequence, time, schema, route, is_untrusted: random.bool() };
            let mut message = [&payload[..], &stamp.encode(payload.len())].concat();
            assert_eq!(Stamp::split(&message), Some((&payload[..], stamp)));

            let at = message.len() - random.usize(1..=FIXED);
            message[at] = random.u8(..);
            let message = &message[random.usize(..2)..];
            if let Some((payload, stamp)) = Stamp::split(message) {
                assert_eq!([payload, &stamp.encode(payload.len())].concat(), message);
            }
        }
    }
}
