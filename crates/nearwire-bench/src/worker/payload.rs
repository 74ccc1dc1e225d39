//! The bytes of a message: a word with its number, and seeded noise.

use anyhow::{Context, Result, ensure};

const PAGE: usize = 4096;
/// In a message's word: it is the last of its phase.
const LAST: u32 = 1 << 31;
/// In a message's word: its phase is an odd one.
const ODD: u32 = 1 << 30;
/// In a message's word: of a series of like phases, this is the final one.
const FINAL: u32 = 1 << 29;
const NUMBER: u32 = FINAL - 1;

/// Whether the sender of `message` waits for an answer next, so that a port must not hold it back.
pub fn is_last(message: &[u8]) -> bool {
    word(message) & LAST != 0
}

#[inline(always)]
fn word(message: &[u8]) -> u32 {
    message.first_chunk().map_or(0, |&word| u32::from_ne_bytes(word))
}

/// One side's buffer, and its place in a series of phases.
pub struct Payload {
    space: Vec<u8>,
    /// Where in `space` the message starts.
    start: usize,
    seeded: Vec<u8>,
    /// The word of the next message.
    next: u32,
    /// [`FINAL`], once that has been announced.
    ending: u32,
    /// The bytes at the start that are not noise.
    head: usize,
}

impl Payload {
    /// A receiver's buffer is `blank`, so that only a message can make it right.
    pub fn new(size: usize, blank: bool) -> Result<Self> {
        let zeroes = |len| {
            let mut space = Vec::new();
            space.try_reserve_exact(len).context("no memory for a message")?;
            space.resize(len, 0);
            anyhow::Ok(space)
        };
        let (mut space, mut seeded) = (zeroes(size + PAGE)?, zeroes(size)?);
        fastrand::Rng::with_seed(1).fill(&mut seeded);
        // Where the heap happens to put a buffer can change a small round trip by a third.
        let start = space.as_ptr().align_offset(PAGE);
        space.truncate(start + size);
        if !blank {
            space[start..].copy_from_slice(&seeded);
        }
        Ok(Self { space, start, seeded, next: 0, ending: 0, head: 4 })
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.space[self.start..]
    }

    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.space[self.start..]
    }

    /// Makes room for a time after the word. The size must be 12 or more.
    pub fn with_stamp(self) -> Self {
        Self { head: 12, ..self }
    }

    pub fn set_stamp(&mut self, ns: u64) {
        self.bytes_mut()[4..12].copy_from_slice(&ns.to_ne_bytes());
    }

    pub fn stamp(&self) -> u64 {
        self.bytes()[4..].first_chunk().map_or(0, |&ns| u64::from_ne_bytes(ns))
    }

    /// Numbers the message as the next one.
    #[inline(always)]
    pub fn mark(&mut self, last: bool) -> &[u8] {
        let word = self.next | if last { LAST | self.ending } else { 0 };
        self.bytes_mut()[..4].copy_from_slice(&word.to_ne_bytes());
        self.bytes()
    }

    /// Makes the next phase the final one of its series.
    pub fn announce_end(&mut self) {
        self.ending = FINAL;
    }

    /// Whether the phase that has just ended was announced as the final one.
    pub fn was_final(&self) -> bool {
        word(self.bytes()) & FINAL != 0
    }

    /// Moves on to the next message, or after a last one, to the next phase.
    #[inline(always)]
    pub fn advance(&mut self, last: bool) {
        self.next =
            if last { !self.next & ODD } else { self.next & ODD | (self.next + 1) & NUMBER };
    }

    /// Checks that the buffer holds the next message, and says whether that is a last one.
    #[inline(always)]
    pub fn expect(&self) -> Result<bool> {
        let word = word(self.bytes());
        ensure!(
            word & !(LAST | FINAL) == self.next,
            "message {} was lost or repeated",
            self.next & NUMBER
        );
        Ok(word & LAST != 0)
    }

    /// Skips to the message in the buffer. False if that is a repeat from the phase before.
    pub fn catch_up(&mut self) -> bool {
        let word = word(self.bytes()) & !(LAST | FINAL);
        let current = (word ^ self.next) & ODD == 0;
        if current {
            self.next = self.next.max(word);
        }
        current
    }

    /// Checks all of the noise.
    pub fn verify(&self) -> Result<()> {
        ensure!(self.bytes()[self.head..] == self.seeded[self.head..], "a payload arrived damaged");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_repeated_or_damaged_message_is_noticed() {
        let (mut sent, mut received) =
            (Payload::new(64, false).unwrap(), Payload::new(64, true).unwrap());
        assert!(received.verify().is_err());
        received.bytes_mut().copy_from_slice(sent.mark(false));
        assert!(!received.expect().unwrap() && received.verify().is_ok());
        received.advance(false);
        assert!(received.expect().is_err());
        (0..2).for_each(|_| sent.advance(false));
        received.bytes_mut().copy_from_slice(sent.mark(true));
        assert!(received.expect().is_err() && received.catch_up() && received.expect().unwrap());
        received.advance(true);
        assert!(!received.catch_up());
        received.bytes_mut()[63] ^= 1;
        assert!(received.verify().is_err());
    }
}
