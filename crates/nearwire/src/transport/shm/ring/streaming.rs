//! Keeps a fast reader from slowing its writer down.
//!
//! A reader that is right behind the writer takes each cache line away while it is still being written,
//! and its processor also fetches the free lines after that. The writer has to get each back in turn,
//! and between distant cores it is then too slow to ever leave the reader behind again. So a reader that
//! catches up with a stream pauses, and the writer asks for the next lines back before it needs them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::buffer::written;
use crate::memory::layout::{LINE, RING, STREAMING};
use crate::memory::region::{Access, Region, SharedMemory};
use crate::wait::spin::pause;

/// A reader that has found this many messages in a row takes the writer to be streaming, and pauses
/// for [`HEAD_START`] when it catches up.
const STREAM: u32 = 3;
const HEAD_START: Duration = Duration::from_micros(1);
/// After this many, the writer is near its full speed. While it goes on writing, the reader adds up to
/// three longer pauses, so that catching up is rare.
const FULL_SPEED: u32 = 24;
const LONGER_PAUSES: [Duration; 3] = [Duration::from_micros(4); 3];
/// A stream is over after this many shorter streaks in a row.
const STREAM_ENDS: u32 = 64;
/// How far ahead a streaming writer prefetches for a second time.
const AHEAD: usize = 4 * LINE;

/// The reader's side.
#[derive(Debug, Default)]
pub struct Streak {
    /// How many messages in a row it has found without waiting.
    found: u32,
    /// How many more short streaks end the stream. 0 if there is none.
    until_end: u32,
}

impl Streak {
    #[inline(always)]
    pub fn found(&mut self) {
        self.found = self.found.saturating_add(1);
    }

    /// Ends the streak, because the ring is empty.
    #[inline(always)]
    pub fn caught_up(&mut self, region: &Region) {
        if self.found >= STREAM || self.until_end > 0 {
            self.follow_stream(region);
        }
        self.found = 0;
    }

    #[cold]
    fn follow_stream(&mut self, region: &Region) {
        self.until_end = if self.found >= STREAM { STREAM_ENDS } else { self.until_end - 1 };
        region.update_hint(STREAMING, (self.until_end > 0).into());
        if self.found >= FULL_SPEED {
            let_writer_get_far_ahead(region);
        } else if self.found >= STREAM {
            pause(HEAD_START);
        }
    }
}

fn let_writer_get_far_ahead(region: &Region) {
    let mut position = written(&region.view());
    pause(HEAD_START);
    for length in LONGER_PAUSES {
        let before = std::mem::replace(&mut position, written(&region.view()));
        if position == before {
            break;
        }
        pause(length);
    }
}

/// The writer's side, after a record of one line. `bytes` is all that it has put into the ring. In a
/// round trip the prefetch would only get in the way, so it waits for the reader's word.
#[inline(always)]
pub fn prefetch_again(region: &Region, bytes: usize) {
    let memory = region.view();
    if memory.load(STREAMING, Relaxed) != 0 {
        memory.prefetch(RING + (bytes.wrapping_add(AHEAD) & (memory.capacity() - 1)));
    }
}
