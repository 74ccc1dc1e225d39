//! What differs between file systems.

use std::fs::File;

use nearwire_sys::page_cache;
use rustix::fs::{SeekFrom, StatFs};

#[derive(Clone, Copy, PartialEq)]
pub enum FileSystem {
    /// On a disk of this machine. What was looked up a moment ago is found again in memory.
    Local,
    /// A container's layers. The pages belong to the file underneath.
    Overlay,
    /// No read waits, and a write through a mapping may leave no trace.
    Memory,
    /// NFS, FUSE and any other that is not known. Every call may wait, even a close.
    Remote,
}

impl FileSystem {
    pub fn of(found: rustix::io::Result<StatFs>) -> Self {
        const EXT4: u32 = 0xef53;
        const XFS: u32 = 0x5846_5342;
        const BTRFS: u32 = 0x9123_683e;
        const F2FS: u32 = 0xf2f5_2010;
        const ZFS: u32 = 0x2fc1_2fc1;
        const SQUASHFS: u32 = 0x7371_7368;
        const EROFS: u32 = 0xe0f5_e1e2;
        const OVERLAYFS: u32 = 0x794c_7630;
        const TMPFS: u32 = 0x0102_1994;
        const RAMFS: u32 = 0x8584_58f6;
        match found.map(|found| found.f_type as u32) {
            Ok(EXT4 | XFS | BTRFS | F2FS | ZFS | SQUASHFS | EROFS) => Self::Local,
            Ok(OVERLAYFS) => Self::Overlay,
            Ok(TMPFS | RAMFS) => Self::Memory,
            _ => Self::Remote,
        }
    }

    /// Tries to make the next write through a mapping set the file's times, and says if it will.
    /// Otherwise only the first write to each page does, until the page has gone to the disk.
    pub fn expose_mapped_writes(self, file: &File, is_small: bool) -> bool {
        match self {
            Self::Local | Self::Remote => page_cache::start_writeback(file).is_ok(),
            // Only a full sync reaches the file underneath. To read a small file again costs less.
            Self::Overlay => !is_small && file.sync_data().is_ok(),
            Self::Memory => false,
        }
    }
}

/// Waits for the end of any `write` to the file that has begun.
///
/// A write sets the times first and copies afterwards, so no stamp shows that it is still going on.
/// It holds the inode's lock, which a search for data takes too, although a read may not.
pub fn await_writes(file: &File) {
    let _ = rustix::fs::seek(file, SeekFrom::Data(0));
}
