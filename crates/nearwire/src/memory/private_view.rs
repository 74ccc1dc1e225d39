//! Writable views of received bytes, for libraries that write to whatever they are given.
//!
//! A view of a large held message is a private mapping of the sender's file. The kernel copies a
//! page when it is first written, so reading costs no copy, and nobody else sees a write.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nearwire_sys::fork::Origin;
use nearwire_sys::mapping::Mapping;

use super::held::{Held, HeldMessages};
use super::layout::LINE;
use crate::error::{Error, ErrorKind, Result};

static KEEPS_FILES: AtomicBool = AtomicBool::new(false);

/// Makes this process's receivers keep a descriptor for each segment of a sender's pool. Without it,
/// every [`PrivateView`] is a copy.
pub fn keep_pool_files() {
    KEEPS_FILES.store(true, Relaxed);
}

/// A segment's file, if it is to be kept. Views must never cost the program a connection.
pub(crate) fn file_to_keep(file: OwnedFd) -> Option<OwnedFd> {
    (KEEPS_FILES.load(Relaxed) && !nearwire_sys::fd::is_scarce(&file)).then_some(file)
}

/// Bytes of a message that can be written without any effect on the message.
///
/// Keep the message for as long as the view. Once it is dropped, its sender reuses the memory, and
/// the pages of the view that were not written change with it.
#[derive(Debug)]
pub struct PrivateView {
    bytes: NonNull<[u8]>,
    owner: Owner,
}

#[derive(Debug)]
enum Owner {
    Copy {
        _buffer: Vec<u8>,
    },
    /// The mapping has this key in the held ranges, where a fork finds it.
    Mapped {
        all: Arc<HeldMessages>,
        key: usize,
        origin: Origin,
        _mapping: Arc<Mapping>,
    },
}

// SAFETY: `bytes` points into what `owner` keeps, and is only handed out as a raw pointer.
unsafe impl Send for PrivateView {}
// SAFETY: as for `Send`.
unsafe impl Sync for PrivateView {}

impl PrivateView {
    /// Fewer bytes are quicker to copy than to map.
    pub const SHORTEST_MAPPED: usize = 128 << 10;

    /// A view of `bytes`, which lie in `held` if there is one.
    pub(crate) fn new(bytes: &[u8], held: Option<&Held>) -> Result<Self> {
        let held = held.filter(|_| bytes.len() >= Self::SHORTEST_MAPPED);
        held.and_then(|held| Self::mapped(bytes, held)).map_or_else(|| Self::copied(bytes), Ok)
    }

    fn mapped(bytes: &[u8], held: &Held) -> Option<Self> {
        let (all, key) = held.entry()?;
        let (key, mapping, start) = all.lock().ranges.map_privately(key, bytes)?;
        let start = NonNull::new(mapping.at(start, bytes.len()))?;
        let (all, origin) = (Arc::clone(all), Origin::here());
        let owner = Owner::Mapped { all, key, origin, _mapping: mapping };
        Some(Self { bytes: NonNull::slice_from_raw_parts(start, bytes.len()), owner })
    }

    /// A copy of any bytes.
    pub fn copied(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Vec::<u8>::new();
        buffer
            .try_reserve_exact(bytes.len() + LINE)
            .map_err(|_| Error::of(ErrorKind::Exhausted))?;
        let start = buffer.as_ptr().addr().wrapping_neg() % LINE;
        buffer.resize(start, 0);
        buffer.extend_from_slice(bytes);
        let bytes = NonNull::from(&mut buffer[start..]);
        Ok(Self { bytes, owner: Owner::Copy { _buffer: buffer } })
    }

    /// The bytes, which may be read and written for as long as the view lives.
    pub fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }
}

impl Drop for PrivateView {
    fn drop(&mut self) {
        if let Owner::Mapped { all, key, origin, .. } = &self.owner
            && origin.is_here()
        {
            all.lock().ranges.forget_view(*key);
        }
    }
}
