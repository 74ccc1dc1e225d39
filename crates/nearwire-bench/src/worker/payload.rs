//! The bytes of a message: a 4-byte header with its number and flags, and then seeded noise.

use anyhow::{Context, Result, ensure};

const PAGE: usize = 4096;
/// The flag of the last message of a phase.
const LAST: u32 = 1 << 31;
/// The flag of every other phase. It tells a late repeat from a message of the current phase.
const ODD: u32 = 1 << 30;
/// The flag of the last message of the last burst.
const FINAL: u32 = 1 << 29;
/// The header's bits that count the messages of a phase.
const NUMBER: u32 = FINAL - 1;
/// The bytes of a header and a time after it.
pub(crate) const STAMPED_LEN: usize = 12;

/// Whether the sender of `message` waits for an answer next, so that it must not be held back.
pub fn is_last(message: &[u8]) -> bool {
    header(message) & LAST != 0
}

#[inline(always)]
fn header(message: &[u8]) -> u32 {
    message.first_chunk().map_or(0, |&header| u32::from_ne_bytes(header))
}

/// Copies a message that has arrived, and fails if it has the wrong size.
#[inline(always)]
pub(crate) fn copy_out(message: &[u8], into: &mut [u8]) -> Result<()> {
    ensure!(message.len() == into.len(), "a message of {} bytes arrived", message.len());
    into.copy_from_slice(message);
    Ok(())
}

/// A buffer whose size the user chose, so that a lack of memory must be an error.
pub(crate) fn zeroes(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).with_context(|| format!("no memory for {len} bytes"))?;
    bytes.resize(len, 0);
    Ok(bytes)
}

/// One side's buffer, and its place in a series of phases.
pub(crate) struct Payload {
    space: Vec<u8>,
    /// Where in `space` the message starts.
    start: usize,
    seeded: Vec<u8>,
    /// The header of the next message.
    next: u32,
    /// [`FINAL`], once that has been announced.
    ending: u32,
    /// The bytes at the start that are not noise.
    head: usize,
}

impl Payload {
    /// A receiver's buffer, which only a message can make right.
    pub fn blank(size: usize) -> Result<Self> {
        let (mut space, mut seeded) = (zeroes(size + PAGE)?, zeroes(size)?);
        fastrand::Rng::with_seed(1).fill(&mut seeded);
        // The message starts on a page. Where the heap happens to put a buffer can change a small
        // round trip by a third.
        let start = space.as_ptr().align_offset(PAGE);
        space.truncate(start + size);
        Ok(Self { space, start, seeded, next: 0, ending: 0, head: 4 })
    }

    /// A sender's buffer, which holds the noise.
    pub fn seeded(size: usize) -> Result<Self> {
        let mut payload = Self::blank(size)?;
        payload.space[payload.start..].copy_from_slice(&payload.seeded);
        Ok(payload)
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.space[self.start..]
    }

    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.space[self.start..]
    }

    /// Makes room for a time after the header. The size must be [`STAMPED_LEN`] or more.
    pub fn with_stamp(self) -> Self {
        Self { head: STAMPED_LEN, ..self }
    }

    pub fn set_stamp(&mut self, ns: u64) {
        self.bytes_mut()[4..STAMPED_LEN].copy_from_slice(&ns.to_ne_bytes());
    }

    pub fn stamp(&self) -> u64 {
        self.bytes()[4..].first_chunk().map_or(0, |&ns| u64::from_ne_bytes(ns))
    }

    /// Numbers the message as the next one.
    #[inline(always)]
    pub fn mark(&mut self, last: bool) -> &[u8] {
        let header = self.next | if last { LAST | self.ending } else { 0 };
        self.bytes_mut()[..4].copy_from_slice(&header.to_ne_bytes());
        self.bytes()
    }

    /// Marks the next burst as the last one.
    pub fn announce_end(&mut self) {
        self.ending = FINAL;
    }

    /// Whether the burst that has just ended was the last one.
    pub fn was_final(&self) -> bool {
        header(self.bytes()) & FINAL != 0
    }

    /// Moves on to the next message, or after a last one, to the next phase.
    #[inline(always)]
    pub fn advance(&mut self, last: bool) {
        let phase = self.next & ODD;
        self.next = if last { phase ^ ODD } else { phase | (self.next + 1) & NUMBER };
    }

    /// Checks that the buffer holds the next message, and says whether that is a last one.
    #[inline(always)]
    pub fn expect(&self) -> Result<bool> {
        let header = header(self.bytes());
        let is_next = header & !(LAST | FINAL) == self.next;
        ensure!(is_next, "message {} was lost or repeated", self.next & NUMBER);
        Ok(header & LAST != 0)
    }

    /// Skips to the message in the buffer. False if that is a repeat from the phase before.
    pub fn catch_up(&mut self) -> bool {
        let header = header(self.bytes()) & !(LAST | FINAL);
        let current = (header ^ self.next) & ODD == 0;
        if current {
            self.next = self.next.max(header);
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
        let (mut sent, mut received) = (Payload::seeded(64).unwrap(), Payload::blank(64).unwrap());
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
