//! Every byte that two processes agree on. Changing any of it needs a new [`VERSION`].
//!
//! One direction of a connection is one socket and one region of shared memory. Each word of the
//! region is a native `u64` with a single writer, and words that change often have 128 bytes to
//! themselves, because processors fetch cache lines in pairs.
//!
//! ```text
//! offset   written by  holds
//!      0   sender      position: bytes put into the ring, ever
//!    128   sender      flag, closed mark, CPU, crowding
//!    256   receiver    position: bytes taken from the ring, ever; messages taken and missed
//!    384   receiver    flag, closed mark, CPU
//!    512   receiver    how many tickets it has returned, ever
//!    640   its maker   a label, which only onlookers read
//!    768   sender      a publisher's greeting
//!  4,096   receiver    the last 1,024 tickets that it returned
//! 12,288   sender      the ring: `capacity` bytes of records
//! ```
//!
//! A record starts on a cache line and never wraps. Its payload follows an 8-byte header:
//!
//! ```text
//! bits  63..32  31..24  23..16  15..0
//!       mark    kind    tag     payload length
//! ```
//!
//! The mark is the record's line number, counted from 1 since the ring was made. Storing the
//! header publishes the record.
//!
//! # Topics
//!
//! From a publisher to a subscriber the ring is a wheel: each message takes one line, positions
//! count messages, and the publisher may overwrite what was not read. A line is a [`Stamp`] and
//! seven words:
//!
//! ```text
//! bits  63..20  19..16  15..8  7..0
//!       lap     form    tag    payload length, if it is in the line
//! ```
//!
//! Laps count from 1. The stamp of a large message is the one word with two writers: the
//! subscriber claims the message, or the publisher revokes it, by compare-and-swap.
//!
//! # Services
//!
//! A client has a two-way connection. Requests are numbered from 0 by their order, and the tag of
//! each message on the way back is an [`answer`].

pub use crate::address::options::{CAPACITIES, LARGEST_MESSAGE};

pub const VERSION: u32 = 3;

pub const LINE: usize = 64;

/// Where one side keeps its words.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    pub position: usize,
    /// [`AWAKE`], [`BUSY`], or the position of the peer at which this side wants the bell rung.
    pub flag: usize,
    /// 0 or [`CLOSED`].
    pub closed: usize,
    /// 1 + the CPU that this side last ran on. Only a hint.
    pub cpu: usize,
}

pub const SENDER: Side = Side { position: 0, flag: 128, closed: 136, cpu: 144 };
pub const RECEIVER: Side = Side { position: 256, flag: 384, closed: 392, cpu: 400 };
/// From a publisher: 1 while this subscriber shares its CPU with another. Only a hint.
pub const CROWDED: usize = 152;
/// The messages that were taken, and those that were missed. An owner of a name counts them for
/// all its peers together on its board, a region whose ring is not used.
pub const MESSAGES: usize = 264;
pub const DROPS: usize = 272;
/// On a board: how many peers there are.
pub const PEERS: usize = 280;
/// On a subscriber's board: how many messages of publishers that have gone wait for it.
pub const BACKLOG: usize = 288;
/// Five words: [`LABELLED`], a [`shape`], the key of the name's owner, and for a wheel, the key of
/// its publisher and its depth.
pub const LABEL: usize = 640;
pub const LABELLED: u64 = u64::from_be_bytes(*b"nearwire") + VERSION as u64;
pub const RETURN_COUNT: usize = 512;
pub const RETURNS: usize = 4096;
pub const RING: usize = RETURNS + TICKETS * 8;

pub const AWAKE: u64 = 0;
/// Awake, and promising a `membarrier` before the next sleep.
pub const BUSY: u64 = u64::MAX;
pub const CLOSED: u64 = u64::from_be_bytes(*b"finished");

/// Each pooled message has a ticket, which the receiver returns when it is done with the memory.
/// Half are for messages that wait in the ring, and half for those that the receiver holds.
pub const TICKETS: usize = 1024;
pub const SEGMENTS: usize = 1024;
pub const HEADER: usize = 8;
/// The payload bytes that share a cache line with the header.
pub const FIRST_LINE: usize = LINE - HEADER;

/// The longest payload that goes into a ring of `capacity` bytes. Longer ones go into the pool.
pub fn longest_in_ring(capacity: usize) -> usize {
    (capacity / 4).min(8 << 10)
}

/// The kinds of record. A payload of numbers is a run of native `u64`s.
pub mod kind {
    /// The payload is the message.
    pub const PLAIN: u8 = 1;
    /// The message is in the pool: segment, offset, length, ticket.
    pub const POOLED: u8 = 2;
    /// The next parcel on the socket is a new segment of the pool: segment.
    pub const ADD_SEGMENT: u8 = 3;
    /// The sender gave a segment up: segment.
    pub const DROP_SEGMENT: u8 = 4;
    /// Fills the ring to its end.
    pub const SKIP: u8 = 5;
    /// Added to `PLAIN` or `POOLED`: the next parcel on the socket goes with this message.
    pub const WITH_FDS: u8 = 0x80;
}

/// What a labelled region is.
pub mod shape {
    pub const RING: u64 = 1;
    pub const WHEEL: u64 = 2;
    pub const BOARD: u64 = 3;
}

/// What a publisher tells a subscriber. Times are nanoseconds of the monotonic clock.
pub mod greeting {
    /// The subscriber's terms, or the publisher's if the subscriber chose none.
    pub const TERMS: usize = 768;
    /// When the publisher opened, and when it made this wheel.
    pub const OPENED: usize = 776;
    pub const CONNECTED: usize = 784;
    /// How many of its messages came before the first that this subscriber gets.
    pub const SKIPPED: usize = 792;
    /// When it last sent, to within a timer tick. The only one of these that changes.
    pub const ACTIVE: usize = 800;
}

/// What a line of a wheel holds.
pub mod form {
    /// The message itself.
    pub const INLINE: u8 = 1;
    /// A message that is copied out of the pool, and valid until the line is overwritten: the
    /// segment's serial, offset, length.
    pub const SMALL: u8 = 2;
    /// A message that must be claimed: the segment's serial, offset, length, ticket.
    pub const LARGE: u8 = 3;
    /// A large message that the subscriber has taken.
    pub const CLAIMED: u8 = 4;
    /// A message that the subscriber has missed.
    pub const GONE: u8 = 5;
}

/// The longest message of the form `SMALL`.
pub const LONGEST_SMALL: usize = 8 << 10;

/// What a server sends. The first three answer the request after the one answered last.
pub mod answer {
    pub const REPLY: u8 = 0;
    /// The payload is the reason.
    pub const ERROR: u8 = 1;
    pub const DROPPED: u8 = 2;
    /// The next answer is for the request with this number.
    pub const SEEK: u8 = 3;
    /// The server has closed after taking this many requests. Those may still be answered.
    pub const FAREWELL: u8 = 4;
}

/// The most requests that a client may have unanswered. Their answers always fit the ring, so
/// that a server never waits for a client.
pub const MOST_CALLS: usize = 512;
/// A seek, a new segment and a pooled reply for each, and a farewell.
pub const ANSWER_LINES: usize = 3 * MOST_CALLS + 1;

/// The first byte of each packet on the socket.
pub mod packet {
    /// From the side that connects: its version as a big-endian `u32`, and the region's file. A
    /// two-way connection adds the region and the socket of the other direction. The first five
    /// bytes of this packet and of `REFUSAL` are the same in every version.
    pub const HELLO: u8 = b'H';
    /// The answer to a hello that cannot be taken: the owner's version. If the versions agree, it
    /// was the unsealed memory that was refused.
    pub const REFUSAL: u8 = b'V';
    /// Look at the region again.
    pub const WAKE: u8 = b'B';
    /// Descriptors for the next record that asks for a parcel.
    pub const PARCEL: u8 = b'P';
    /// This end is now in the process whose pidfd is attached, or with none, on its way there.
    pub const MOVED: u8 = b'M';
    /// To a subscriber: the serial of a segment as a big-endian `u32`, and its file.
    pub const SEGMENT: u8 = b'S';
    /// To a subscriber: the serial of a segment that was given back.
    pub const UNSEGMENT: u8 = b'U';
}

/// The first word of a line of a wheel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp(pub u64);

impl Stamp {
    #[inline]
    pub fn new(lap: u64, form: u8, tag: u8, len: u8) -> Self {
        Self(lap << 20 | u64::from(form) << 16 | u64::from(tag) << 8 | u64::from(len))
    }

    #[inline]
    pub fn is_of(self, lap: u64) -> bool {
        (self.0 ^ lap << 20) >> 20 == 0
    }

    #[inline]
    pub fn form(self) -> u8 {
        (self.0 >> 16) as u8 & 0xf
    }

    pub fn with_form(self, form: u8) -> Self {
        Self(self.0 & !(0xf << 16) | u64::from(form) << 16)
    }

    #[inline]
    pub fn tag(self) -> u8 {
        (self.0 >> 8) as u8
    }

    #[inline]
    pub fn len(self) -> usize {
        usize::from(self.0 as u8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(pub u64);

impl Header {
    #[inline]
    pub fn new(position: u64, kind: u8, tag: u8, len: usize) -> Self {
        Self(mark(position) << 32 | u64::from(kind) << 24 | u64::from(tag) << 16 | len as u64)
    }

    #[inline]
    pub fn is_for(self, position: u64) -> bool {
        self.0 >> 32 == mark(position)
    }

    /// Whether this is a `PLAIN` record of at most `limit` bytes, in one comparison.
    #[inline]
    pub fn is_plain(self, limit: u16) -> bool {
        (self.0 as u32 ^ u32::from(kind::PLAIN) << 24) & 0xff00_ffff <= limit.into()
    }

    #[inline]
    pub fn kind(self) -> u8 {
        (self.0 >> 24) as u8
    }

    #[inline]
    pub fn tag(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline]
    pub fn len(self) -> usize {
        usize::from(self.0 as u16)
    }
}

#[inline]
fn mark(position: u64) -> u64 {
    (position / LINE as u64 + 1) & 0xffff_ffff
}

/// The bytes of ring that a payload of `len` bytes takes.
#[inline]
pub fn footprint(len: usize) -> usize {
    if len <= FIRST_LINE { LINE } else { (HEADER + len + LINE - 1) & !(LINE - 1) }
}
