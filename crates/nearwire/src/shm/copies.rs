//! Moves held messages from the sender's pool into private memory, at the same addresses.
//!
//! That is needed twice. A forked child must not see its messages change when the parent lets go of
//! them. And once the sender has gone, a few small messages must not keep a large segment alive.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use slab::Slab;

use crate::sys::mapping::Mapping;

/// A segment is left behind once less than one part in this many is held.
const SPARSE: usize = 4;

#[derive(Debug)]
struct Entry {
    segment: Arc<Mapping>,
    range: Range<usize>,
    is_copied: bool,
}

/// The held messages of one segment, at their offsets in private memory.
#[derive(Debug)]
struct Copy {
    segment: Arc<Mapping>,
    /// `None` once the copy has taken the segment's place.
    memory: Option<Mapping>,
}

/// The ranges of one sender's pool that messages point into.
#[derive(Debug, Default)]
pub struct HeldRanges {
    entries: Slab<Entry>,
    /// One that was made for a fork is kept, so that a pool of workers shares it.
    copies: Vec<Copy>,
    /// Whether no further message will be read from any segment.
    is_finished: bool,
}

impl HeldRanges {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Keeps the segment mapped until the key that this gives is removed.
    #[inline(always)]
    pub fn insert(&mut self, segment: Arc<Mapping>, range: Range<usize>) -> usize {
        self.entries.insert(Entry { segment, range, is_copied: false })
    }

    /// # Safety
    ///
    /// Nothing may read the range any more.
    #[inline(always)]
    pub unsafe fn remove(&mut self, key: usize) {
        let entry = self.entries.remove(key);
        if entry.is_copied {
            // SAFETY: the caller's promise.
            unsafe { self.free_copy_of(&entry) };
        }
        if self.is_finished {
            self.compact(&entry.segment);
        }
    }

    /// Says that no further message will come, and gives up the segments that are mostly unused.
    ///
    /// # Safety
    ///
    /// From now on, only the ranges that are held may be read from the segments.
    pub unsafe fn finish(&mut self) {
        self.is_finished = true;
        for segment in self.segments() {
            self.compact(&segment);
        }
    }

    /// Call just before a fork, while the sender still leaves every held range alone.
    pub fn copy_all(&mut self) {
        for segment in self.segments() {
            self.copy(&segment);
        }
    }

    /// Puts what [`copy_all`](Self::copy_all) made in the place of the segments.
    ///
    /// # Safety
    ///
    /// Only a forked child may call this, in which no message can be received from these segments.
    pub unsafe fn adopt_copies(&mut self) {
        for segment in self.segments() {
            // SAFETY: only the held ranges are read, by the caller's promise.
            if !unsafe { self.adopt(&segment) } {
                // There was no memory for a copy. A fault is better than another message's bytes.
                // SAFETY: the call changes no byte.
                unsafe { segment.forbid() };
            }
        }
    }

    fn segments(&self) -> Vec<Arc<Mapping>> {
        let mut segments: Vec<_> =
            self.entries.iter().map(|(_, entry)| Arc::clone(&entry.segment)).collect();
        segments.sort_unstable_by_key(Arc::as_ptr);
        segments.dedup_by(|one, other| Arc::ptr_eq(one, other));
        segments
    }

    fn entries_in(&self, segment: &Arc<Mapping>) -> impl Iterator<Item = &Entry> {
        let entries = self.entries.iter().map(|(_, entry)| entry);
        entries.filter(move |entry| Arc::ptr_eq(&entry.segment, segment))
    }

    fn copy_index(&self, segment: &Arc<Mapping>) -> Option<usize> {
        self.copies.iter().position(|copy| Arc::ptr_eq(&copy.segment, segment))
    }

    #[cold]
    fn compact(&mut self, segment: &Arc<Mapping>) {
        let held: usize = self.entries_in(segment).map(|entry| entry.range.len()).sum();
        if held > 0 && held < segment.len() / SPARSE {
            self.copy(segment);
            // SAFETY: this is called only after `finish`, so only the held ranges are read.
            unsafe { self.adopt(segment) };
        }
    }

    /// Copies the segment's held ranges that are not copied yet. Without memory it does nothing.
    fn copy(&mut self, segment: &Arc<Mapping>) {
        if self.copy_index(segment).is_none()
            && let Ok(memory) = Mapping::private(segment.len())
        {
            self.copies.push(Copy { segment: Arc::clone(segment), memory: Some(memory) });
        }
        let copy = self.copy_index(segment).map(|index| &self.copies[index]);
        let Some(memory) = copy.and_then(|copy| copy.memory.as_ref()) else { return };
        for (_, entry) in &mut self.entries {
            if Arc::ptr_eq(&entry.segment, segment) && !entry.is_copied {
                let (start, len) = (entry.range.start, entry.range.len());
                // SAFETY: both ranges are mapped, and nothing else points into the copy. The sender
                // leaves the range alone, because its ticket is returned only after `remove`.
                unsafe {
                    memory.at(start, len).copy_from_nonoverlapping(segment.at(start, len), len)
                };
                entry.is_copied = true;
            }
        }
    }

    /// Puts the segment's copy in its place. False if it has none.
    ///
    /// # Safety
    ///
    /// The copy must be up to date, and only the held ranges may be read from the segment.
    unsafe fn adopt(&mut self, segment: &Arc<Mapping>) -> bool {
        let Some(index) = self.copy_index(segment) else { return false };
        let Some(memory) = self.copies[index].memory.take() else { return true };
        // SAFETY: the bytes that are read are the same in both, by the caller's promise.
        let refused = unsafe { segment.replace(memory) }.err();
        self.copies[index].memory = refused;
        self.copies[index].memory.is_none()
    }

    /// # Safety
    ///
    /// Nothing may read the entry's range any more.
    #[cold]
    unsafe fn free_copy_of(&mut self, entry: &Entry) {
        let Some(index) = self.copy_index(&entry.segment) else { return };
        if !self.entries_in(&entry.segment).any(|other| other.is_copied) {
            self.copies.swap_remove(index);
            return;
        }
        // Only a sender that breaks the protocol makes two messages overlap.
        let overlaps = |other: &Entry| {
            other.range.start < entry.range.end && entry.range.start < other.range.end
        };
        if !self.entries_in(&entry.segment).any(overlaps) {
            let memory = self.copies[index].memory.as_ref().unwrap_or(&entry.segment);
            // SAFETY: the caller's promise, and no other message lies in the range.
            unsafe { memory.free_private(entry.range.clone()) };
        }
    }
}
