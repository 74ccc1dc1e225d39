//! A range of a file for a serving thread, which hands a read that would wait to a helper.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use nearwire_proactor::Bytes;

use super::buffers;
use super::helpers::Job;
use super::reader::{OpenFile, Reader, Wait};

/// No read is shorter, however little the client has room for.
const MIN_READ: usize = 32 << 10;

pub struct Download {
    /// `None` while `job` has it.
    reader: Option<Box<Reader>>,
    job: Option<Job<Read>>,
    /// Read, and not taken yet.
    ready: Bytes,
    left: u64,
}

type Read = (Box<Reader>, io::Result<Vec<u8>>);

impl Download {
    pub fn new(open: &Arc<OpenFile>, range: Range<u64>) -> Self {
        let left = range.end - range.start;
        let reader = Some(Box::new(Reader::new(Arc::clone(open), range)));
        Self { reader, job: None, ready: Bytes::new(), left }
    }

    /// How many bytes are still to be taken.
    pub fn len(&self) -> u64 {
        self.left
    }

    /// Takes up to `limit` bytes. After `None`, the waker says when to call again.
    pub fn take(
        &mut self,
        limit: usize,
        waker: impl FnOnce() -> Option<Waker>,
    ) -> io::Result<Option<Bytes>> {
        if self.ready.is_empty() {
            let Some(bytes) = self.read(limit.max(MIN_READ), waker) else { return Ok(None) };
            self.ready = buffers::lend(bytes?);
        }
        let bytes = self.ready.split_to(limit.min(self.ready.len()));
        self.left -= bytes.len() as u64;
        Ok(Some(bytes))
    }

    fn read(
        &mut self,
        len: usize,
        waker: impl FnOnce() -> Option<Waker>,
    ) -> Option<io::Result<Vec<u8>>> {
        if let Some(reader) = &mut self.reader {
            match reader.read(len, Wait::Never) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return Some(read),
            }
        }
        if let Some(mut reader) = self.reader.take() {
            self.job = Some(Job::start(waker(), move || {
                let read = reader.read(len, Wait::Allowed);
                (reader, read)
            }));
        }
        let (reader, read) = self.job.as_ref()?.take()?;
        (self.reader, self.job) = (Some(reader), None);
        Some(read)
    }
}
