//! One version of a file, ready to be sent.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use http::HeaderValue;
use nearwire_proactor::Bytes;

use crate::disk::download::Download;
use crate::disk::reader::{OpenFile, Reader, Wait};
use crate::disk::snapshot::Snapshot;
use crate::disk::version::Version;
use crate::protocol::conditions::Validators;
use crate::protocol::prepared::Prepared;
use crate::protocol::response::{Piece, text};
use crate::quota::Share;

pub struct File {
    pub version: Arc<Version>,
    pub contents: Contents,
    /// Its media type.
    pub kind: HeaderValue,
    /// `None` for a huge file that nobody has read to its end yet.
    pub tag: Option<HeaderValue>,
    pub last_modified: Option<HeaderValue>,
    pub prepared: Option<Arc<Prepared>>,
    snapshot: OnceLock<Arc<Snapshot>>,
}

pub enum Contents {
    Read(Bytes),
    Open(Arc<OpenFile>),
}

impl File {
    /// Reads a small file, and keeps any other open.
    pub fn load(
        open: Arc<OpenFile>,
        is_small: bool,
        kind: HeaderValue,
        wait: Wait,
    ) -> io::Result<Self> {
        let version = Arc::clone(&open.version);
        let contents = match is_small {
            true => Reader::new(open, 0..version.stamp.len).read(usize::MAX, wait)?.into(),
            false => Contents::Open(open),
        };
        let snapshot = version.snapshot.try_lock().ok().and_then(|shared| shared.upgrade());
        Ok(Self {
            contents,
            kind,
            prepared: None,
            tag: version.digest.get().map(|digest| text(format!("\"{digest:032x}\""))),
            last_modified: version.date.map(|date| text(httpdate::fmt_http_date(date))),
            snapshot: snapshot.map_or_else(OnceLock::new, OnceLock::from),
            version,
        })
    }

    pub fn len(&self) -> u64 {
        self.version.stamp.len
    }

    pub fn validators(&self) -> Validators<'_> {
        Validators {
            tag: self.tag.as_ref().map(HeaderValue::as_bytes),
            modified: self.version.date,
            is_date_shared: self.version.is_date_shared.load(Relaxed),
        }
    }

    pub fn piece(&self, range: Range<u64>) -> Piece {
        match (&self.contents, self.snapshot.get()) {
            (Contents::Read(bytes), _) => {
                Piece::Bytes(bytes.slice(range.start as usize..range.end as usize))
            }
            (_, Some(snapshot)) => Piece::Snapshot(Arc::clone(snapshot), range),
            (Contents::Open(open), None) => Piece::File(Download::new(open, range)),
        }
    }

    /// Whether several pieces are sure to be of one version. Each piece of an open file is checked
    /// alone, by the stamp and then against the whole file's digest.
    pub fn has_matching_pieces(&self) -> bool {
        !self.wants_snapshot() || (self.tag.is_some() && self.version.shows_all_writes)
    }

    /// False if it must be loaded again for its ETag, which is needed or has become known.
    pub fn has_tag_for(&self, needs_tag: bool) -> bool {
        self.tag.is_some() || !(needs_tag || self.version.digest.get().is_some())
    }

    pub fn has_snapshot(&self) -> bool {
        self.snapshot.get().is_some()
    }

    /// Whether it is read anew for each response.
    pub fn wants_snapshot(&self) -> bool {
        matches!(self.contents, Contents::Open(_)) && !self.has_snapshot()
    }

    /// Makes a snapshot within `shares`, unless another thread has. This waits for the disk.
    pub fn take_snapshot(&self, shares: [Share; 2]) {
        let Contents::Open(open) = &self.contents else { return };
        let Ok(mut shared) = self.version.snapshot.try_lock() else { return };
        let make = || Snapshot::new(self.len() as usize, open.parts(), shares).ok().map(Arc::new);
        if let Some(snapshot) = shared.upgrade().or_else(make) {
            *shared = Arc::downgrade(&snapshot);
            let _ = self.snapshot.set(snapshot);
        }
    }
}

impl From<Vec<u8>> for Contents {
    fn from(mut bytes: Vec<u8>) -> Self {
        bytes.shrink_to_fit();
        Self::Read(bytes.into())
    }
}
