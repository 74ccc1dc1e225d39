//! Moves held messages from the sender's pool into private memory, at the same addresses.
//!
//! That is needed twice. A forked child must not see its messages change when the parent lets go of
//! them. And once the sender has gone, a few small messages must not keep a large segment alive.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use nearwire_sys::mapping::Mapping;
use slab::Slab;

/// A retired segment is replaced by a private copy once less than one part in this many is held.
const SPARSE: usize = 4;

/// The bytes of one held message.
#[derive(Debug)]
struct Entry {
    /// The [`id`] of its segment.
    segment: usize,
    range: Range<usize>,
    is_copied: bool,
}

#[derive(Debug)]
enum Copy {
    None,
    /// The held messages, at their offsets in private memory at another address. The parent keeps
    /// it after a fork, so that a series of forked workers shares one copy.
    Beside(Mapping),
    /// The private memory is now mapped at the segment's address.
    Adopted,
}

#[derive(Debug)]
struct Segment {
    mapping: Arc<Mapping>,
    /// Its file, if that is kept for [private views](super::private_view).
    file: Option<OwnedFd>,
    /// Whether no further message will be read from it.
    is_retired: bool,
    copy: Copy,
}

fn id(mapping: &Arc<Mapping>) -> usize {
    Arc::as_ptr(mapping).addr()
}

/// The ranges of one sender's pool that messages point into. It keeps their segments mapped.
#[derive(Debug, Default)]
pub struct HeldRanges {
    entries: Slab<Entry>,
    /// The sum of the entries' lengths.
    bytes: usize,
    segments: Vec<Segment>,
    /// Whether any segment may be retired.
    has_retired: bool,
    /// The private mappings of held messages.
    views: Slab<Arc<Mapping>>,
}

impl HeldRanges {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes room for this many entries, while there is none.
    pub fn reserve(&mut self, count: usize) {
        self.entries =
            super::touch::slab(count, Entry { segment: 0, range: 0..0, is_copied: false });
    }

    pub fn add_segment(&mut self, mapping: Arc<Mapping>, file: Option<OwnedFd>) {
        self.segments.push(Segment { mapping, file, is_retired: false, copy: Copy::None });
    }

    /// Maps `bytes` of the entry `key` once more, privately. It gives a key for
    /// [`forget_view`](Self::forget_view), the mapping, and where the bytes start in it.
    pub fn map_privately(
        &mut self,
        key: usize,
        bytes: &[u8],
    ) -> Option<(usize, Arc<Mapping>, usize)> {
        let segment = &self.segments[self.index_of(self.entries.get(key)?.segment)?];
        let offset = bytes.as_ptr().addr() - segment.mapping.at(0, 0).addr();
        let range = offset..offset + bytes.len();
        let (view, start) = Mapping::copy_on_write(segment.file.as_ref()?.as_fd(), range).ok()?;
        let view = Arc::new(view);
        Some((self.views.insert(Arc::clone(&view)), view, start))
    }

    pub fn forget_view(&mut self, key: usize) {
        self.views.try_remove(key);
    }

    /// Unmaps a segment once no message is held in it.
    ///
    /// # Safety
    ///
    /// From now on, only the ranges that are held may be read from it.
    pub unsafe fn retire(&mut self, mapping: &Arc<Mapping>) {
        if let Some(index) = self.index_of(id(mapping)) {
            self.segments[index].is_retired = true;
            self.shrink(index);
        }
    }

    /// Holds a range of a segment that was added, until the key that this gives is removed.
    #[inline(always)]
    pub fn insert(&mut self, segment: &Arc<Mapping>, range: Range<usize>) -> usize {
        self.bytes = self.bytes.wrapping_add(range.len());
        self.entries.insert(Entry { segment: id(segment), range, is_copied: false })
    }

    /// # Safety
    ///
    /// Nothing may read the range any more.
    #[inline(always)]
    pub unsafe fn remove(&mut self, key: usize) {
        let Some(entry) = self.entries.try_remove(key) else { return };
        self.bytes = self.bytes.wrapping_sub(entry.range.len());
        if entry.is_copied || self.has_retired {
            // SAFETY: the caller's promise.
            unsafe { self.free(&entry) };
        }
    }

    /// Copies every held range. Call it just before a fork, while no lease can be released.
    pub fn copy_all(&mut self) {
        if !self.entries.is_empty() {
            (0..self.segments.len()).for_each(|index| self.copy(index));
        }
        self.views.iter().for_each(|(_, view)| view.copy_pages());
    }

    /// Puts what [`copy_all`](Self::copy_all) made in the place of the segments.
    ///
    /// # Safety
    ///
    /// Only a forked child may call this. From then on, it may read only the held ranges of a
    /// segment that has any.
    pub unsafe fn adopt_copies(&mut self) {
        for index in 0..self.segments.len() {
            // SAFETY: only the held ranges are read, by the caller's promise.
            if self.held_in(index).next().is_some() && !unsafe { self.adopt(index) } {
                // SAFETY: there was no memory for a copy, and a fault is better than the bytes of
                // another message.
                unsafe { self.segments[index].mapping.forbid() };
            }
        }
    }

    fn index_of(&self, segment: usize) -> Option<usize> {
        self.segments.iter().position(|other| id(&other.mapping) == segment)
    }

    fn held_in(&self, index: usize) -> impl Iterator<Item = &Entry> {
        let segment = id(&self.segments[index].mapping);
        self.entries.iter().map(|(_, entry)| entry).filter(move |entry| entry.segment == segment)
    }

    /// Unmaps a retired segment that is not held, and replaces one that is mostly unused.
    fn shrink(&mut self, index: usize) {
        let held = self.held_in(index).map(|entry| entry.range.len()).reduce(usize::saturating_add);
        match held {
            None => drop(self.segments.swap_remove(index)),
            Some(bytes) if bytes < self.segments[index].mapping.len() / SPARSE => {
                self.copy(index);
                // SAFETY: the segment is retired, so only the held ranges are read.
                unsafe { self.adopt(index) };
            }
            Some(_) => {}
        }
        self.has_retired = self.segments.iter().any(|segment| segment.is_retired);
    }

    /// Copies a segment's held ranges that are not copied yet. Without memory it does nothing.
    fn copy(&mut self, index: usize) {
        let Segment { mapping, copy, .. } = &mut self.segments[index];
        let entries = self.entries.iter_mut().map(|(_, entry)| entry);
        for entry in entries.filter(|entry| entry.segment == id(mapping) && !entry.is_copied) {
            if let Copy::None = copy {
                *copy = Mapping::private(mapping.len()).map_or(Copy::None, Copy::Beside);
            }
            let Copy::Beside(memory) = copy else { return };
            let (start, len) = (entry.range.start, entry.range.len());
            // SAFETY: both ranges are mapped, and nothing else points into the copy. The sender
            // leaves the range alone, because its lease is released only after `remove`.
            unsafe { memory.at(start, len).copy_from_nonoverlapping(mapping.at(start, len), len) };
            entry.is_copied = true;
        }
    }

    /// Puts a segment's copy in its place. False if it has none, or the kernel refuses.
    ///
    /// # Safety
    ///
    /// The copy must be up to date, and only the held ranges may be read from the segment.
    unsafe fn adopt(&mut self, index: usize) -> bool {
        let Segment { mapping, file, copy, .. } = &mut self.segments[index];
        // The file would keep the shared memory alive.
        *file = None;
        *copy = match std::mem::replace(copy, Copy::None) {
            Copy::Beside(memory) => {
                // SAFETY: the bytes that are read are the same in both, by the caller's promise.
                unsafe { mapping.replace(memory) }.map_or_else(Copy::Beside, |()| Copy::Adopted)
            }
            other => other,
        };
        matches!(copy, Copy::Adopted)
    }

    /// Frees the memory that an entry was the last to need, once that entry has been removed.
    ///
    /// # Safety
    ///
    /// Nothing may read the entry's range any more.
    #[cold]
    unsafe fn free(&mut self, entry: &Entry) {
        let Some(index) = self.index_of(entry.segment) else { return };
        // Only a sender that breaks the protocol makes two messages overlap.
        let overlaps = |other: &Entry| {
            other.range.start < entry.range.end && entry.range.start < other.range.end
        };
        let is_shared = self.held_in(index).any(overlaps);
        let is_last_copied = !self.held_in(index).any(|other| other.is_copied);
        let segment = &mut self.segments[index];
        let private = match &segment.copy {
            Copy::Beside(_) if is_last_copied => {
                segment.copy = Copy::None;
                None
            }
            Copy::Beside(memory) => Some(memory),
            Copy::Adopted => Some(&*segment.mapping),
            Copy::None => None,
        };
        if let Some(private) = private.filter(|_| !is_shared) {
            // SAFETY: the caller's promise, and no other message lies in the range.
            unsafe { private.free_private(entry.range.clone()) };
        }
        if segment.is_retired {
            self.shrink(index);
        }
    }
}
