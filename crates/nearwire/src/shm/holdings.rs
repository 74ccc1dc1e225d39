//! The receiver's view of a sender's pool, and the messages that it holds there.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use super::control::Control;
use super::copies::HeldRanges;
use super::layout::{RETURN_COUNT, RETURNS, SEGMENTS, TICKETS};
use super::region::{Access, Region, Shared};
use crate::message::{Message, Slots};
use crate::options::Options;
use crate::sys::fork::{Origin, PerProcess};
use crate::sys::mapping::Mapping;
use crate::{Error, Result};

#[derive(Debug, Default)]
struct Tally {
    returned: u64,
    held: HeldRanges,
    bytes: usize,
}

#[derive(Debug)]
struct Returns {
    region: Region,
    // Messages are dropped on any thread, and the region's words have one writer at a time.
    tally: Mutex<Tally>,
    /// The connection of a subscriber that has closed. Its hang-up frees what is held.
    farewell: OnceLock<(Control, Origin)>,
}

impl Drop for Returns {
    fn drop(&mut self) {
        if let Some((control, origin)) = self.farewell.get()
            && origin.is_here()
        {
            control.hang_up();
        }
    }
}

impl Returns {
    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug)]
pub struct Holdings {
    segments: BTreeMap<usize, Arc<Mapping>>,
    returns: Arc<Returns>,
    most_bytes: usize,
    /// How many tickets were taken, ever.
    taken: usize,
    /// The process whose forks look after the held messages, from the first of them on.
    enrolled: Option<Origin>,
}

impl Holdings {
    /// Beyond `most_bytes` or half the tickets, further messages are copied out. So a receiver
    /// that keeps its messages never starves the sender, and dropping one never has to wake it.
    pub fn new(region: Region, most_bytes: usize) -> Self {
        let returns = Returns { region, tally: Mutex::default(), farewell: OnceLock::new() };
        Self {
            segments: BTreeMap::new(),
            returns: Arc::new(returns),
            most_bytes,
            taken: 0,
            enrolled: None,
        }
    }

    /// Adds a segment, or drops one.
    pub fn set_segment(&mut self, id: usize, mapping: Option<Mapping>) -> Result<()> {
        if mapping.is_some() && self.segments.len() > 2 * SEGMENTS {
            return Err(Error::corrupt("number of segments"));
        }
        let held = &mut self.returns.tally().held;
        if let Some(old) = self.segments.remove(&id) {
            // SAFETY: it is out of the table, through which alone new messages are read.
            unsafe { held.retire(&old) };
        }
        if let Some(mapping) = mapping.map(Arc::new) {
            held.add_segment(Arc::clone(&mapping));
            self.segments.insert(id, mapping);
        }
        Ok(())
    }

    /// Asks for the lines that dropping the next message will write, if the last was dropped.
    pub fn prefetch(&self) {
        for at in [RETURN_COUNT, RETURNS + self.taken % TICKETS * 8] {
            self.returns.region.view().prefetch(at);
        }
    }

    pub fn has_segment(&self, id: usize) -> bool {
        self.segments.contains_key(&id)
    }

    /// Hangs `control` up once no message is held.
    pub fn hang_up_last(self, control: Control) {
        let _ = self.returns.farewell.set((control, Origin::here()));
    }

    pub fn is_empty(&self) -> bool {
        Arc::strong_count(&self.returns) == 1
    }

    fn segment_of(&self, [segment, offset, len, _]: [usize; 4]) -> Result<&Arc<Mapping>> {
        let mapping = self.segments.get(&segment);
        mapping
            .filter(|mapping| offset <= mapping.len() && len <= mapping.len() - offset)
            .ok_or_else(|| Error::corrupt("description of a large message"))
    }

    /// Copies a message that has no ticket, so that the sender may be writing over it. The caller
    /// must check afterwards that it was not.
    pub fn copy_unclaimed(
        &self,
        tag: u8,
        place @ [_, offset, len, _]: [usize; 4],
        slots: &mut Slots,
    ) -> Result<Message> {
        static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
            libc::memcpy;
        let from = self.segment_of(place)?.at(offset, len);
        // SAFETY: both ranges are mapped, and no reference to the source is made. The volatile read
        // hides which function is called, so the compiler assumes nothing about the bytes. To the
        // processor, a racing write only makes some of them newer.
        slots.write(tag, len, |to| unsafe {
            std::ptr::read_volatile(&MEMCPY)(to.as_mut_ptr().cast(), from.cast(), len);
        })
    }

    /// Makes a message of what a record describes. After `Exhausted` nothing has changed.
    #[inline(always)]
    pub fn message(
        &mut self,
        tag: u8,
        place @ [_, offset, len, ticket]: [usize; 4],
        options: &Options,
        slots: &mut Slots,
    ) -> Result<Message> {
        if !self.enrolled.is_some_and(Origin::is_here) {
            self.enrolled = Some(enrol(&self.returns));
        }
        let segment = self.segment_of(place)?;
        let start =
            NonNull::new(segment.at(offset, len)).ok_or_else(|| Error::corrupt("segment"))?;
        let bytes = NonNull::slice_from_raw_parts(start, len);
        let (mut tally, mut copy) = (self.returns.tally(), None);
        let full = tally.held.len() >= TICKETS / 2 || tally.bytes >= self.most_bytes;
        if len <= options.max_message && (options.copy || full) {
            drop(tally);
            // SAFETY: the range is mapped, and the sender leaves it alone while its ticket is out.
            copy = Some(slots.copy(tag, unsafe { bytes.as_ref() })?);
            tally = self.returns.tally();
        }
        tally.bytes = tally.bytes.wrapping_add(len);
        let key = tally.held.insert(segment, offset..offset + len);
        drop(tally);
        // Once it is copied, holding it is only the way to return its ticket.
        let returns = Arc::clone(&self.returns);
        let held = Held { bytes, key, returns, ticket: ticket as u32, origin: Origin::here() };
        self.taken = self.taken.wrapping_add(1);
        Ok(copy.unwrap_or_else(|| slots.hold(tag, held)))
    }
}

impl Drop for Holdings {
    fn drop(&mut self) {
        if self.enrolled.is_some_and(Origin::is_here) {
            let held = &mut self.returns.tally().held;
            // SAFETY: only `self` reads the segments other than through a held message.
            self.segments.values().for_each(|segment| unsafe { held.retire(segment) });
        }
    }
}

/// A message in the sender's pool. Dropping it returns its ticket.
#[derive(Debug)]
pub struct Held {
    bytes: NonNull<[u8]>,
    /// Its entry in the tally, which keeps the bytes mapped.
    key: usize,
    returns: Arc<Returns>,
    ticket: u32,
    origin: Origin,
}

// SAFETY: the bytes are only read, and belong to no thread.
unsafe impl Send for Held {}
// SAFETY: as above.
unsafe impl Sync for Held {}

impl Deref for Held {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped for as long as `self` lives, and the sender does not reuse
        // it before the ticket is back. Trusting the sender in that is what `?copy` turns off.
        unsafe { self.bytes.as_ref() }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // A forked child's copy must not free what the parent still reads.
        if self.origin.is_here() {
            let (region, mut tally) = (&self.returns.region, self.returns.tally());
            // SAFETY: this was the only reader of the range.
            unsafe { tally.held.remove(self.key) };
            let at = RETURNS + tally.returned as usize % TICKETS * 8;
            region.view().store(at, self.ticket.into(), Relaxed);
            tally.returned += 1;
            region.view().store(RETURN_COUNT, tally.returned, Release);
            tally.bytes = tally.bytes.wrapping_sub(self.bytes.len());
        }
    }
}

/// Every connection of this process from which a message may be held.
static ENROLLED: PerProcess<Mutex<Vec<Weak<Returns>>>> = PerProcess::new();

/// The locks that keep the held messages as they are while this thread forks. The guards come
/// first, so that they are dropped before what they borrow.
struct Forking {
    tallies: Vec<MutexGuard<'static, Tally>>,
    _connections: Vec<Arc<Returns>>,
    _enrolled: MutexGuard<'static, Vec<Weak<Returns>>>,
}

thread_local! {
// A pointer has no destructor, so this is there even for a thread that forks as it ends.
static FORKING: Cell<Option<NonNull<Forking>>> = const { Cell::new(None) };
}

/// Makes each later fork give the child its own copy of the connection's held messages.
#[cold]
fn enrol(returns: &Arc<Returns>) -> Origin {
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    // First, so that in a child its handler has run before the one below.
    let origin = Origin::here();
    // Not a `Once`, which a fork could leave locked. A second set of handlers finds nothing to do.
    if !HAS_HANDLERS.load(Relaxed) {
        // SAFETY: the handlers do not unwind, and the C library lets them allocate.
        let added =
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        HAS_HANDLERS.fetch_or(added == 0, Relaxed);
    }
    let mut enrolled = ENROLLED.get().lock().unwrap_or_else(PoisonError::into_inner);
    if enrolled.len() == enrolled.capacity() {
        enrolled.retain(|returns| returns.strong_count() > 0);
    }
    enrolled.push(Arc::downgrade(returns));
    origin
}

extern "C" fn before_fork() {
    if FORKING.get().is_some() {
        return;
    }
    let enrolled = ENROLLED.get().lock().unwrap_or_else(PoisonError::into_inner);
    let connections: Vec<_> = enrolled.iter().filter_map(Weak::upgrade).collect();
    let mut tallies = Vec::new();
    for returns in &connections {
        // SAFETY: `Forking` keeps the `Arc` until it has dropped the guard.
        let mut tally = unsafe { &*Arc::as_ptr(returns) }.tally();
        tally.held.copy_all();
        tallies.push(tally);
    }
    let forking = Forking { tallies, _connections: connections, _enrolled: enrolled };
    FORKING.set(Some(NonNull::from(Box::leak(Box::new(forking)))));
}

fn take_forking() -> Option<Box<Forking>> {
    // SAFETY: the pointer comes from a box in `before_fork`, and is taken once.
    FORKING.take().map(|forking| unsafe { Box::from_raw(forking.as_ptr()) })
}

extern "C" fn in_parent() {
    drop(take_forking());
}

extern "C" fn in_child() {
    for tally in take_forking().iter_mut().flat_map(|forking| &mut forking.tallies) {
        // SAFETY: a child can receive only on an end that was a token, and that holds no message.
        unsafe { tally.held.adopt_copies() };
    }
}
