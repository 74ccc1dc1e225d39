//! The pool of buffers that receives read into.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::ptr::NonNull;
use std::rc::Rc;
use std::{fmt, io, slice};

use nearwire_sys::page;
use rustix::io::Errno;

/// Equal buffers in one allocation. Each id is in one place: the free list, the kernel's ring, or
/// a [`Chunk`].
pub(crate) struct Pool {
    memory: NonNull<u8>,
    layout: Layout,
    pub size: usize,
    pub count: u16,
    free: RefCell<Vec<u16>>,
}

impl Pool {
    pub fn new(count: u16, size: usize) -> io::Result<Rc<Self>> {
        let total =
            size.checked_mul(count.into()).and_then(|total| total.checked_add(page::MAX_PADDING));
        let layout = total.and_then(|total| Layout::array::<u8>(total).ok());
        let layout = layout.ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: the layout is not empty.
        let memory = NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
        let memory = memory.ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Rc::new(Self { memory, layout, size, count, free: RefCell::new((0..count).collect()) }))
    }

    pub fn take(&self) -> Option<u16> {
        self.free.borrow_mut().pop()
    }

    pub fn address(&self, id: u16) -> *mut u8 {
        assert!(id < self.count);
        let start = self.memory.as_ptr();
        start.wrapping_add(page::padding(start) + usize::from(id) * self.size)
    }

    /// # Safety
    ///
    /// `id` came from [`take`](Self::take), and neither the kernel nor a chunk has it now.
    pub unsafe fn chunk(self: &Rc<Self>, id: u16, len: usize) -> Chunk {
        Chunk(Held::Pooled { pool: Rc::clone(self), id, len: len.min(self.size) })
    }

    /// Has `read` fill a free buffer, or a newly allocated one if none is free.
    pub fn fill(
        self: &Rc<Self>,
        read: impl FnOnce(&mut [u8]) -> Result<usize, Errno>,
    ) -> Result<Chunk, Errno> {
        let Some(id) = self.take() else {
            let mut bytes = vec![0; self.size];
            let len = read(&mut bytes)?;
            bytes.truncate(len);
            bytes.shrink_to_fit();
            return Ok(Chunk(Held::Own(bytes)));
        };
        // SAFETY: the buffer was free, so nothing else refers to it, and it was zeroed at first.
        let read = read(unsafe { slice::from_raw_parts_mut(self.address(id), self.size) });
        // SAFETY: it has just been taken. After an error, dropping the chunk gives it back.
        let chunk = unsafe { self.chunk(id, read.unwrap_or(0)) };
        read.map(|_| chunk)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: this is how it was allocated. Each chunk, and the ring, keeps the pool alive.
        unsafe { alloc::dealloc(self.memory.as_ptr(), self.layout) };
    }
}

/// Received bytes. Dropping them gives their buffer back; while all are held, receives allocate.
pub struct Chunk(Held);

enum Held {
    Pooled { pool: Rc<Pool>, id: u16, len: usize },
    Own(Vec<u8>),
}

impl Default for Chunk {
    fn default() -> Self {
        Self(Held::Own(Vec::new()))
    }
}

impl std::ops::Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            // SAFETY: this chunk alone has the buffer, which is initialised and at least this long.
            Held::Pooled { pool, id, len } => unsafe {
                slice::from_raw_parts(pool.address(*id), *len)
            },
            Held::Own(bytes) => bytes,
        }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let Held::Pooled { pool, id, .. } = &self.0 {
            pool.free.borrow_mut().push(*id);
        }
    }
}

impl fmt::Debug for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Chunk({} bytes)", self.len())
    }
}
