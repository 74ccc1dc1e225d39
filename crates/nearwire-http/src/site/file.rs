//! One version of a file, ready to be sent.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::HeaderValue;
use nearwire_proactor::Fd;

use crate::protocol::conditions::Validators;
use crate::protocol::response::Piece;

/// How often a small file is read at most, if it keeps changing during the read.
const READS: usize = 4;

/// The metadata that tells versions of a file apart. Every write, rename and `chmod` changes it.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    /// The device and the inode.
    pub identity: (u64, u64),
    len: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(found: &Metadata) -> Self {
        Self {
            identity: (found.dev(), found.ino()),
            len: found.len(),
            modified: (found.mtime(), found.mtime_nsec()),
            changed: (found.ctime(), found.ctime_nsec()),
        }
    }

    /// Whether the next change is sure to give another stamp. Two changes within one tick of the
    /// file system's clock may not, and that tick is 10 ms at most, or else 1 or 2 s.
    pub fn is_settled(&self, now: SystemTime) -> bool {
        let (seconds, nanoseconds) = self.changed;
        let tick = Duration::from_millis(if nanoseconds == 0 { 2050 } else { 50 });
        let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32).saturating_add(tick);
        now.duration_since(UNIX_EPOCH).is_ok_and(|now| now > changed)
    }

    /// Whether it was written over 2 s before `other`. Copying a tree shifts times by less than
    /// that.
    pub fn is_older_than(&self, other: &Self) -> bool {
        (self.modified.0.saturating_add(2), self.modified.1) < other.modified
    }

    /// The ETag. It includes the inode and the change time, so that it differs after a rename even
    /// if a build gives every file the same modification time and size.
    fn tag(&self) -> HeaderValue {
        let (modified, changed) = (self.modified, self.changed);
        let words = [self.identity.1 as i64, modified.0, modified.1, changed.0, changed.1];
        let mix = |sum: u64, word: i64| {
            (sum ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
        };
        text(format!("\"{:x}-{:x}\"", words.into_iter().fold(0, mix), self.len))
    }
}

pub struct File {
    pub stamp: Stamp,
    pub whole: Piece,
    /// Its media type.
    pub kind: HeaderValue,
    pub tag: HeaderValue,
    pub last_modified: HeaderValue,
    modified: SystemTime,
}

impl File {
    /// Reads a regular file of up to `small` bytes, and keeps a larger one open.
    pub fn load(
        mut file: std::fs::File,
        mut stamp: Stamp,
        small: usize,
        kind: HeaderValue,
        now: SystemTime,
    ) -> io::Result<Self> {
        let mut reads = 0;
        let whole = loop {
            if stamp.len > small as u64 {
                break Piece::File(Fd::new(file)?, 0..stamp.len);
            }
            let mut bytes = Vec::with_capacity(stamp.len as usize);
            (&file).take(stamp.len).read_to_end(&mut bytes)?;
            let after = Stamp::of(&file.metadata()?);
            reads += 1;
            if after == stamp || reads == READS {
                break Piece::Bytes(bytes.into());
            }
            stamp = after;
            file.rewind()?;
        };
        // HTTP has no dates before 1970, and forbids one that is yet to come.
        let latest = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let modified = UNIX_EPOCH + Duration::from_secs(latest.min(stamp.modified.0.max(0) as u64));
        let last_modified = text(httpdate::fmt_http_date(modified));
        Ok(Self { stamp, whole, kind, tag: stamp.tag(), last_modified, modified })
    }

    pub fn validators(&self) -> Validators<'_> {
        Validators { tag: self.tag.as_bytes(), modified: self.modified }
    }
}

/// Makes a header value of text that is known to have no control character.
pub fn text(value: String) -> HeaderValue {
    value.try_into().unwrap_or(HeaderValue::from_static(""))
}

pub fn extension(path: &[u8]) -> Option<&str> {
    let name = path.rsplit(|&byte| byte == b'/').next()?;
    str::from_utf8(&name[name.iter().rposition(|&byte| byte == b'.')? + 1..]).ok()
}

pub fn media_type(path: &[u8], given: &BTreeMap<String, HeaderValue>) -> HeaderValue {
    let extension = extension(path).unwrap_or_default().to_ascii_lowercase();
    // RFC 9239 has replaced the type that the table has for modules.
    let listed = if ["mjs", "cjs"].contains(&&*extension) { "js" } else { &extension };
    match (given.get(&extension), mime_guess::from_ext(listed).first_raw()) {
        (Some(given), _) => given.clone(),
        // XML names its own encoding.
        (_, Some(known)) if known.starts_with("text/") && known != "text/xml" => {
            text(format!("{known}; charset=utf-8"))
        }
        (_, known) => HeaderValue::from_static(known.unwrap_or("application/octet-stream")),
    }
}
