//! The metadata that tells versions of a file apart.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Reproducible builds and images give files a date in 1970, or the first of 1980.
const FIRST_REAL_DATE: i64 = 315_619_200;
/// How many seconds a copy of a tree may take between a compressed file and its source.
const COPY_TIME: i64 = 2;

/// Every write, rename and `chmod` changes it.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    /// The device and the inode.
    pub identity: (u64, u64),
    pub len: u64,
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

    /// Whether the file has been cut or written to since `earlier`, and has not grown.
    pub fn is_overwritten_since(&self, earlier: &Self) -> bool {
        self.len < earlier.len || (self.len == earlier.len && self.modified != earlier.modified)
    }

    /// Whether this compressed file is older than its `source`.
    pub fn is_older_than(&self, source: &Self) -> bool {
        // Some compressors give their output the source's time without its fraction of a second.
        let is_rounded = self.modified == (source.modified.0, 0) && self.changed >= source.changed;
        // A source that was replaced by one with a fixed or an earlier time shows it only so.
        let is_left_behind =
            source.changed > (self.changed.0.saturating_add(COPY_TIME), self.changed.1);
        (self.modified < source.modified && !is_rounded) || is_left_behind
    }

    /// The second of the file's last change on this machine, unless that cannot be true. The
    /// modification time alone would not do, since a program can set it to anything.
    pub fn date(&self, now: SystemTime) -> Option<SystemTime> {
        let now = now.duration_since(UNIX_EPOCH).ok()?.as_secs() as i64;
        let modified = if self.modified.0 <= now { self.modified.0 } else { 0 };
        let date = self.changed.0.max(modified);
        let is_real = (FIRST_REAL_DATE..=now).contains(&date);
        is_real.then(|| UNIX_EPOCH + Duration::from_secs(date as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compressed_file_is_old_once_its_source_is_replaced_whatever_that_ones_time() {
        let stamp = |modified, changed| Stamp {
            identity: (0, 0),
            len: 0,
            modified: (modified, 0),
            changed: (changed, 0),
        };
        let sources = [stamp(9, 99), stamp(9, 101), stamp(9, 103), stamp(1, 103)];
        assert_eq!(
            sources.map(|source| stamp(9, 100).is_older_than(&source)),
            [false, false, true, true]
        );
    }

    #[test]
    fn a_date_that_an_image_has_fixed_or_that_is_yet_to_come_is_left_out() {
        let now = 1_800_000_000;
        let time = |second: i64| UNIX_EPOCH + Duration::from_secs(second as u64);
        for (modified, changed, date) in [
            (1, 1, None),
            (315_532_800, 315_532_800, None),
            (1, now + 1, None),
            (1, now, Some(now)),
            (now + 1, now - 1, Some(now - 1)),
            (now, 0, Some(now)),
        ] {
            let (modified, changed) = ((modified, 0), (changed, 0));
            let stamp = Stamp { identity: (0, 0), len: 0, modified, changed };
            assert_eq!(stamp.date(time(now)), date.map(time), "{modified:?} {changed:?}");
        }
    }
}
