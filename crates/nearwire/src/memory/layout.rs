//! Every byte that two processes agree on. Changing any of it needs a new [`VERSION`].
//!
//! One direction of a connection is one socket and one region of shared memory. Each word of the
//! region is a native `u64` with a single writer. Words that change often have 128 bytes to
//! themselves, because processors fetch cache lines in pairs.
//!
//! ```text
//! offset   written by  holds
//!      0   sender      position: bytes put into the ring, ever; when its next message is due
//!    128   sender      wake-up flag, closed mark, CPU, whether subscribers share a CPU
//!    256   receiver    position: bytes taken from the ring, ever; messages taken and missed
//!    384   receiver    wake-up flag, closed mark, CPU, and what it wants of the sender
//!    512   receiver    how many leases it has released, ever
//!    640   its maker   a label that says whose region this is
//!    768   sender      what a publisher tells a subscriber about itself
//!    896   sender      how far it has come in copying a large message
//!  4,096   receiver    the numbers of the last 1,024 leases that it released
//! 12,288   sender      the ring: `capacity` bytes of records
//! ```
//!
//! A record starts on a cache line and never wraps. Its payload follows an 8-byte [`Header`]:
//!
//! ```text
//! bits  63..32    31..24  23..16  15..0
//!       sequence  kind    tag     payload length
//! ```
//!
//! The sequence is the number of the record's first line, counted from 1 since the ring was made,
//! so it tells a new header from one of an earlier lap. Storing the header publishes the record.
//!
//! # Topics
//!
//! From a publisher to a subscriber the ring is a broadcast ring: each message takes one slot of
//! one cache line, positions count messages, and the publisher may overwrite what was not read. A
//! slot is a [`SlotHeader`] and seven words:
//!
//! ```text
//! bits  63..20  19..16  15..8  7..0
//!       lap     kind    tag    payload length, if the payload is in the slot
//! ```
//!
//! Laps count from 1. The header of a large message is the one word with two writers: the
//! subscriber claims the message, or the publisher revokes it, by compare-and-swap.
//!
//! # Services
//!
//! A client has a two-way connection. Requests are numbered from 0 by their order, and the tag of
//! each message on the way back is an [`answer`].
//!
//! # Shared services
//!
//! A client has such a connection to each server, but sends no request on it. Its requests go to one
//! further region, which all its servers map, and whose ring is a [`queue`] of slots. A request's
//! number is its position there. A slot is a state word, a [`Header`] and the payload:
//!
//! ```text
//! bits  63..24  23..0
//!       lap     taker
//! ```
//!
//! Laps count from 1. The client stores the state last, and whoever takes the request replaces the
//! taker by compare-and-swap. A `POOLED` payload is the segment's serial, offset, length and lease.

pub use crate::address::options::{CAPACITIES, LARGEST_MESSAGE};

pub const VERSION: u32 = 5;

/// The bytes of a cache line.
pub const LINE: usize = 64;

/// The offsets of one side's words.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    pub position: usize,
    /// [`AWAKE`], [`BUSY`], or the peer's position at which this side wants to be woken.
    pub flag: usize,
    /// 0 or [`CLOSED`].
    pub closed: usize,
    /// 1 + the CPU that this side last ran on. Only a hint.
    pub cpu: usize,
}

pub const SENDER: Side = Side { position: 0, flag: 128, closed: 136, cpu: 144 };
pub const RECEIVER: Side = Side { position: 256, flag: 384, closed: 392, cpu: 400 };
/// When the sender expects to send next, in monotonic nanoseconds, or 0. Only a hint.
pub const DUE: usize = 8;
/// 1 once the receiver watches the descriptor of the sender's `EVENT` packet.
pub const WATCHES_EVENT: usize = 408;
/// 1 once the receiver has use for the sender's [`progress`]. Only a hint.
pub const WANTS_PROGRESS: usize = 416;
/// 1 while the receiver takes the sender to be streaming. Only a hint.
pub const STREAMING: usize = 424;
/// From a publisher: 1 while this subscriber shares its CPU with another. Only a hint.
pub const CPU_SHARED: usize = 152;
/// The messages that were taken, and those that were missed. The owner of a name counts them for
/// all its peers together in its counters, a region whose ring is not used.
pub const MESSAGES: usize = 264;
pub const DROPS: usize = 272;
/// In counters: how many peers there are.
pub const PEERS: usize = 280;
/// In a subscriber's counters: how many messages of publishers that have gone wait for it.
pub const BACKLOG: usize = 288;
/// Five words: [`LABEL_MAGIC`], a [`region_kind`], the key of the name's owner, and for a broadcast
/// ring, the key of its publisher and its depth.
pub const LABEL: usize = 640;
pub const LABEL_MAGIC: u64 = u64::from_be_bytes(*b"nearwire") + VERSION as u64;
pub const RELEASE_COUNT: usize = 512;
const RELEASED: usize = 4096;
pub const RING: usize = RELEASED + LEASES * 8;

pub const AWAKE: u64 = 0;
/// Awake, and promising a `membarrier` before the next sleep.
pub const BUSY: u64 = u64::MAX;
pub const CLOSED: u64 = u64::from_be_bytes(*b"finished");

/// How many pooled messages can be leased to one receiver at a time. Half of the leases are for
/// messages that wait in the ring, and half for those that the receiver holds.
pub const LEASES: usize = 1024;
/// The most segments in one pool.
pub const SEGMENTS: usize = 1024;
pub const HEADER: usize = 8;
/// The payload bytes that share a cache line with the header.
pub const FIRST_LINE: usize = LINE - HEADER;

/// Where the receiver writes the number of the lease that it releases after `count` others.
#[inline]
pub fn released_at(count: u64) -> usize {
    RELEASED + count as usize % LEASES * 8
}

/// The longest payload that goes into a ring of `capacity` bytes. Longer ones go into the pool.
pub fn longest_in_ring(capacity: usize) -> usize {
    (capacity / 4).min(8 << 10)
}

/// The kinds of record. A list after a colon is the payload, as native `u64`s.
pub mod kind {
    /// The payload is the message.
    pub const PLAIN: u8 = 1;
    /// The message is in the pool: segment, offset, length, lease, and the number of its copy if
    /// that showed in the [`progress`](super::progress), or else 0.
    pub const POOLED: u8 = 2;
    /// The next `FDS` packet on the socket has the file of a new segment of the pool: segment.
    pub const ADD_SEGMENT: u8 = 3;
    /// The sender has freed a segment: segment.
    pub const DROP_SEGMENT: u8 = 4;
    /// Fills the ring to its end.
    pub const SKIP: u8 = 5;
    /// Added to `PLAIN` or `POOLED`: the next `FDS` packet on the socket goes with this message.
    pub const WITH_FDS: u8 = 0x80;
    /// Added to those: the sender has moved to another process, and its `MOVED` packets have been sent.
    pub const AFTER_MOVE: u8 = 0x40;
    /// Added to those: the sender has `?stamp`, so the message may end in a stamp.
    pub const STAMPED: u8 = 0x20;
    /// All the bits that can be added.
    pub const FLAGS: u8 = WITH_FDS | AFTER_MOVE | STAMPED;
}

/// The offsets of what a sender tells of the large message that it is copying into its pool.
pub mod progress {
    /// 0, or the number of the copy above [`UNIT_BITS`] bits that count the [`UNIT`]s written.
    pub const STATE: usize = 896;
    pub const SEGMENT: usize = 904;
    pub const OFFSET: usize = 912;

    pub const UNIT: usize = 4096;
    /// Enough for the largest message.
    pub const UNIT_BITS: u32 = 24;
}

/// What a labelled region is.
pub mod region_kind {
    pub const RING: u64 = 1;
    pub const BROADCAST: u64 = 2;
    pub const COUNTERS: u64 = 3;
}

/// The offsets of what a publisher tells a subscriber. Times are monotonic nanoseconds.
pub mod publisher_info {
    /// The subscriber's queue policy, or the publisher's if the subscriber chose none.
    pub const POLICY: usize = 768;
    /// When the publisher opened, and when it made this ring.
    pub const OPENED: usize = 776;
    pub const CONNECTED: usize = 784;
    /// How many of its messages came before the first that this subscriber gets. A publisher with
    /// `?reserve` may raise this once, before that message.
    pub const SKIPPED: usize = 792;
    /// When it last sent, to within a timer tick.
    pub const ACTIVE: usize = 800;
    /// The sequence of the first slot's message. It is written before that slot.
    pub const FIRST_SEQUENCE: usize = 808;
    /// 1 if each message ends in a stamp.
    pub const STAMPS: usize = 816;
}

/// What a slot of a broadcast ring holds.
pub mod slot_kind {
    /// The message itself.
    pub const INLINE: u8 = 1;
    /// A message that is copied out of the pool, and valid until the slot is overwritten: the
    /// segment's serial, offset, length.
    pub const SMALL: u8 = 2;
    /// A message that must be claimed: the segment's serial, offset, length, lease.
    pub const LARGE: u8 = 3;
    /// A large message that the subscriber has taken.
    pub const CLAIMED: u8 = 4;
    /// A message that the subscriber has missed.
    pub const GONE: u8 = 5;
}

/// The longest message in a slot of the kind `SMALL`.
pub const LONGEST_SMALL: usize = 8 << 10;

/// What a server sends. The first three answer the request after the one answered last.
pub mod answer {
    pub const REPLY: u8 = 0;
    /// The payload is the reason.
    pub const ERROR: u8 = 1;
    pub const DROPPED: u8 = 2;
    /// The payload is the number of the request that the next answer is for.
    pub const SEEK: u8 = 3;
    /// The server has closed. The payload is how many requests it took; those may still be
    /// answered.
    pub const CLOSING: u8 = 4;
}

/// The most requests that a client may have unanswered. Their answers always fit the ring, so
/// that a server never waits for a client.
pub const MOST_CALLS: usize = 512;
/// The lines that those answers can need: for each a `SEEK`, a new segment and a pooled reply, and
/// then one `CLOSING`.
pub const ANSWER_LINES: usize = 3 * MOST_CALLS + 1;

/// A client's queue to servers that share a name.
pub mod queue {
    pub const SLOTS: u64 = super::MOST_CALLS as u64;
    /// The bytes of a slot, and those of them that are for the payload.
    pub const SLOT: usize = 256;
    pub const PAYLOAD: usize = SLOT - 16;

    pub const TAKER_BITS: u32 = 24;
    /// The two takers that are no server: nobody yet, and the client itself.
    pub const WAITING: u32 = 0;
    pub const WITHDRAWN: u32 = (1 << TAKER_BITS) - 1;
}

/// The first byte of each packet on the socket.
pub mod packet {
    /// From the side that connects: its version as a big-endian `u32`, and the region's file. A
    /// two-way connection adds the region and the socket of the other direction. The first five
    /// bytes of this packet and of `REFUSAL` are the same in every version.
    pub const HELLO: u8 = b'H';
    /// The answer to a hello that is refused: the owner's version. If the versions agree, the
    /// reason is that the memory is not sealed.
    pub const REFUSAL: u8 = b'V';
    /// Ends the peer's sleep, so that it checks the ring again.
    pub const WAKE: u8 = b'B';
    /// Like `WAKE`, with an eventfd that the sender offers to use in place of further `WAKE`s.
    pub const EVENT: u8 = b'E';
    /// Carries the descriptors for the next record that needs some.
    pub const FDS: u8 = b'P';
    /// This end is now in the process whose credentials and pidfd are attached, or with neither, on
    /// its way there. A sender adds the number of its ring's next line, as a big-endian `u32`.
    pub const MOVED: u8 = b'M';
    /// To a shared server: its number as a taker, as a big-endian `u32`; the queue's file; and if the
    /// client has one, an eventfd that wakes one of its servers.
    pub const QUEUE: u8 = b'Q';
    /// To a subscriber or a shared server: the serial of a segment as a big-endian `u32`, and its file.
    pub const ADD_SEGMENT: u8 = b'S';
    /// To those: the serial of a segment that was freed.
    pub const DROP_SEGMENT: u8 = b'U';
}

/// The first word of a slot of a broadcast ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotHeader(pub u64);

impl SlotHeader {
    #[inline]
    pub fn new(lap: u64, kind: u8, tag: u8, len: u8) -> Self {
        Self(lap << 20 | u64::from(kind) << 16 | u64::from(tag) << 8 | u64::from(len))
    }

    #[inline]
    pub fn is_from_lap(self, lap: u64) -> bool {
        (self.0 ^ lap << 20) >> 20 == 0
    }

    #[inline]
    pub fn kind(self) -> u8 {
        (self.0 >> 16) as u8 & 0xf
    }

    pub fn with_kind(self, kind: u8) -> Self {
        Self(self.0 & !(0xf << 16) | u64::from(kind) << 16)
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

/// The first word of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(pub u64);

impl Header {
    #[inline]
    pub fn new(position: u64, kind: u8, tag: u8, len: usize) -> Self {
        Self(sequence(position) << 32 | u64::from(kind) << 24 | u64::from(tag) << 16 | len as u64)
    }

    /// Whether this word is the header of a record that was published at `position`.
    #[inline]
    pub fn is_for(self, position: u64) -> bool {
        self.0 >> 32 == sequence(position)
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
fn sequence(position: u64) -> u64 {
    (position / LINE as u64 + 1) & 0xffff_ffff
}

/// The bytes of ring that a payload of `len` bytes takes.
#[inline]
pub fn footprint(len: usize) -> usize {
    if len <= FIRST_LINE { LINE } else { (HEADER + len + LINE - 1) & !(LINE - 1) }
}
