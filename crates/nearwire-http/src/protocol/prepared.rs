//! Whole HTTP/1 responses as snapshots, so that one `sendfile` sends both head and body.
//!
//! That costs less than to copy the body into the socket, and less than to write the head before a
//! `sendfile` of the body. A head has the date, so such a snapshot is of use for a second at most.

use std::ops::RangeInclusive;
use std::sync::Mutex;

use crate::disk::arena::Placed;
use crate::disk::helpers::lock;

/// A smaller body is quicker to copy. A larger one would hold the thread up while it is prepared.
pub const SIZES: RangeInclusive<u64> = 8 << 10..=256 << 10;
/// A snapshot is made once the same head has come this often. By then the copies have cost about
/// what the snapshot does.
const REPEATS: usize = 32;
/// Responses with further heads are copied.
const MAX_HEADS: usize = 4;

/// The responses that carry one body.
#[derive(Default)]
pub struct Prepared(Mutex<Vec<Head>>);

struct Head {
    bytes: Vec<u8>,
    count: usize,
    whole: Option<Placed>,
}

impl Prepared {
    /// Counts a response, and gives its snapshot if it is frequent. `place` makes that.
    pub fn snapshot(&self, head: &[u8], place: impl FnOnce() -> Option<Placed>) -> Option<Placed> {
        let mut heads = lock(&self.0);
        let Some(known) = heads.iter_mut().rfind(|known| known.bytes == head) else {
            if heads.len() < MAX_HEADS {
                heads.push(Head { bytes: head.into(), count: 1, whole: None });
            }
            return None;
        };
        known.count += 1;
        if known.count >= REPEATS && known.whole.is_none() {
            known.whole = place();
        }
        known.whole.clone()
    }
}
