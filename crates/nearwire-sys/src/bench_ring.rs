//! The benchmark's bare ring: fixed slots, a writer and a reader that busy-wait, and no care for a
//! peer that dies.
//!
//! A ring's first page holds the count of messages that its reader has taken, and a futex for a
//! reader that chooses to sleep. The slots follow, and each starts with the number of the message
//! in it.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::sync::{Mutex, PoisonError};

use rustix::io::Errno;
use rustix::thread::futex;

const HEADER: usize = 4096;
/// Where in the header the futex is, on a cache line of its own.
const ASLEEP: usize = 128;

/// The devices and inodes of the files that hold this process's rings. With a second mapping of
/// one, two threads could write the same slot at once, or the file be cut short under the first.
static MAPPED: Mutex<Vec<(u64, u64)>> = Mutex::new(Vec::new());

/// One process's end of a ring, which it either writes or reads.
#[derive(Debug)]
pub struct SpinRing {
    base: *mut u8,
    /// The bytes of a slot.
    stride: usize,
    /// A power of two.
    slots: u64,
    /// The messages that this end has written or read.
    count: u64,
    /// The reader's count, as the writer last saw it.
    taken: u64,
}

impl SpinRing {
    /// Maps two rings in `file`, for messages of up to `size` bytes. Each has about 1 MiB of slots,
    /// and at least `fewest_slots`. It refuses a file that this process has already given it.
    pub fn pair(file: &File, size: u32, fewest_slots: u8) -> io::Result<[Self; 2]> {
        let inode = file.metadata().map(|found| (found.dev(), found.ino()))?;
        let mut mapped = MAPPED.lock().unwrap_or_else(PoisonError::into_inner);
        if mapped.contains(&inode) {
            return Err(io::Error::other("this process has already mapped rings in this file"));
        }
        // These are 64 bits wide, so that they cannot overflow where `usize` has 32.
        let stride = (u64::from(size) + 8).next_multiple_of(64);
        let slots = ((1 << 20) / stride).max(fewest_slots.into()).next_power_of_two();
        let file_len = 2 * (HEADER as u64 + slots * stride);
        let len = usize::try_from(file_len).map_err(io::Error::other)? / 2;
        file.set_len(file_len)?;
        let memory = crate::child_closure::shared_memory(Some(file.as_fd()), 2 * len)?;
        mapped.push(inode);
        let bases = [memory.at(0, len), memory.at(len, len)];
        Ok(bases.map(|base| Self { base, stride: stride as usize, slots, count: 0, taken: 0 }))
    }

    fn readers_count(&self) -> &AtomicU64 {
        // SAFETY: the ring starts on a multiple of 64 bytes, and is never unmapped.
        unsafe { AtomicU64::from_ptr(self.base.cast()) }
    }

    /// It holds 1 while the reader sleeps, or is about to.
    fn asleep(&self) -> &AtomicU32 {
        // SAFETY: the word is aligned and inside the header, which is never unmapped.
        unsafe { AtomicU32::from_ptr(self.base.wrapping_add(ASLEEP).cast()) }
    }

    /// Moves on to the next slot, and gives its number and its payload.
    #[inline(always)]
    fn advance(&mut self) -> (&'static AtomicU64, *mut u8) {
        let slot = self.next_slot();
        self.count += 1;
        slot
    }

    #[inline(always)]
    fn next_slot(&self) -> (&'static AtomicU64, *mut u8) {
        let index = (self.count & (self.slots - 1)) as usize;
        let slot = self.base.wrapping_add(HEADER + index * self.stride);
        // SAFETY: the slot is aligned and inside the ring, which is never unmapped.
        (unsafe { AtomicU64::from_ptr(slot.cast()) }, slot.wrapping_add(8))
    }

    /// Waits for a free slot and copies `message` in. It fails if that is longer than a slot.
    #[inline(always)]
    pub fn write(&mut self, message: &[u8]) -> Result<(), Errno> {
        if message.len() + 8 > self.stride {
            return Err(Errno::MSGSIZE);
        }
        while self.count - self.taken >= self.slots {
            self.taken = self.readers_count().load(Acquire);
            std::hint::spin_loop();
        }
        let (number, payload) = self.advance();
        // SAFETY: the reader has left this slot, and the message fits it.
        unsafe { payload.copy_from_nonoverlapping(message.as_ptr(), message.len()) };
        number.store(self.count, Release);
        Ok(())
    }

    /// After a `write`, wakes a reader that is in [`sleep_until_message`](Self::sleep_until_message).
    #[inline]
    pub fn wake_reader(&self) -> Result<(), Errno> {
        fence(SeqCst);
        if self.asleep().load(Relaxed) == 1 {
            self.asleep().store(0, Relaxed);
            futex::wake(self.asleep(), futex::Flags::empty(), 1)?;
        }
        Ok(())
    }

    /// Sleeps on the futex until `read` would not have to wait.
    #[inline]
    pub fn sleep_until_message(&self) {
        let has_message = || self.next_slot().0.load(Relaxed) == self.count + 1;
        while !has_message() {
            // Set this before the last look. Otherwise a message written in between wakes nobody.
            self.asleep().store(1, Relaxed);
            fence(SeqCst);
            if !has_message() {
                // After a signal, or if the word has changed, the loop looks again.
                let _ = futex::wait(self.asleep(), futex::Flags::empty(), 1, None);
            }
            self.asleep().store(0, Relaxed);
        }
    }

    /// Waits for a message and fills `into` from it. It fails if that is longer than a slot.
    #[inline(always)]
    pub fn read(&mut self, into: &mut [u8]) -> Result<(), Errno> {
        if into.len() + 8 > self.stride {
            return Err(Errno::MSGSIZE);
        }
        let ((number, payload), count) = (self.advance(), self.count);
        while number.load(Acquire) != count {
            std::hint::spin_loop();
        }
        // SAFETY: the writer has left this slot, and `into` is no longer than it.
        unsafe { payload.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        // Publishing the count only four times a lap keeps its cache line from bouncing.
        if count & (self.slots.div_ceil(4) - 1) == 0 {
            self.readers_count().store(count, Release);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn a_process_cannot_get_two_writers_of_one_ring() {
        let new_file = || File::from(memfd_create("rings", MemfdFlags::CLOEXEC).unwrap());
        let file = new_file();
        assert!(SpinRing::pair(&file, 64, 1).is_ok());
        assert!(SpinRing::pair(&file.try_clone().unwrap(), 64, 1).is_err());
        assert!(SpinRing::pair(&new_file(), 64, 1).is_ok());
    }
}
