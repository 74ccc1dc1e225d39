//! What happens when a subscriber falls behind.

use crate::address::options::{DEEPEST, Options};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    /// Nobody chose to lose messages, so each gap is an error.
    Report,
    /// The program chose to lose the oldest messages, so a gap is no error.
    Drop,
    /// Publishers wait for room.
    Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuePolicy {
    /// The messages that may wait for the subscriber.
    pub depth: usize,
    /// The bytes of large messages that may wait for it.
    pub bytes: usize,
    pub overflow: Overflow,
}

impl QueuePolicy {
    pub const DEFAULT: Self = Self { depth: 1024, bytes: 128 << 20, overflow: Overflow::Report };
    /// The ceiling of `bytes`.
    pub const MOST_BYTES: usize = 1 << 30;

    /// The large messages that may wait for a subscriber. With those that it may hold, and the few
    /// that are changing hands, they stay within the leases.
    pub const MOST_LARGE: usize = 500;

    /// The policy that an address asks for, if it has `depth` or `overflow`.
    pub fn chosen(options: &Options) -> Option<Self> {
        let overflow = if options.block == Some(true) { Overflow::Block } else { Overflow::Drop };
        match (options.depth, options.block) {
            (None, None) => None,
            (None, Some(_)) => Some(Self { overflow, ..Self::DEFAULT }),
            (Some(depth), _) => Some(Self { depth, bytes: Self::MOST_BYTES, overflow }),
        }
    }

    /// Brings a peer's numbers within the limits.
    pub fn clamped(depth: usize, bytes: usize, overflow: Overflow) -> Self {
        Self { depth: depth.clamp(1, DEEPEST), bytes: bytes.min(Self::MOST_BYTES), overflow }
    }

    #[inline(always)]
    pub fn blocks(self) -> bool {
        self.overflow == Overflow::Block
    }

    /// Whether a gap gives `Lagged`.
    pub fn reports_gaps(self) -> bool {
        self.overflow != Overflow::Drop
    }

    /// The policy in one word: `bytes` from bit 32, `depth` from bit 8, and the overflow below.
    pub fn encode(self) -> u64 {
        (self.bytes as u64) << 32 | (self.depth as u64) << 8 | self.overflow as u64
    }

    pub fn decode(word: u64) -> Self {
        let known = [Overflow::Report, Overflow::Drop, Overflow::Block];
        let overflow = known.get(usize::from(word as u8)).copied().unwrap_or(Overflow::Report);
        Self::clamped((word as u32 >> 8) as usize, (word >> 32) as usize, overflow)
    }
}
