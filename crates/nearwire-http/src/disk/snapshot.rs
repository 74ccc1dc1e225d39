//! A private copy in memory, which `sendfile` can lend to sockets since no lent byte ever changes.

use std::fs::File;
use std::io::{self, Write};

use nearwire_proactor::Fd;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::quota::Share;

pub struct Snapshot {
    pub fd: Fd,
    /// Its memory and its descriptor count until the last response has let go of it.
    _shares: [Share; 2],
}

impl Snapshot {
    /// `parts` add up to `len` bytes.
    pub fn new(
        len: usize,
        parts: impl Iterator<Item = io::Result<Vec<u8>>>,
        shares: [Share; 2],
    ) -> io::Result<Self> {
        let mut copy = File::from(memfd_create("snapshot", MemfdFlags::CLOEXEC)?);
        nearwire_sys::file::reserve(&copy, len)?;
        for part in parts {
            copy.write_all(&part?)?;
        }
        // `sendfile` pays for each page. Where the kernel has no huge ones, the small ones stay.
        let _ = nearwire_sys::page_cache::use_huge_pages(&copy, len);
        Ok(Self { fd: Fd::new(copy)?, _shares: shares })
    }
}
