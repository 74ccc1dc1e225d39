//! Whole HTTP/1 responses as snapshots, so that one `sendfile` sends both head and body.
//!
//! That costs less than to copy the body into the socket, and less than to write the head before a
//! `sendfile` of the body. A head has the date, so such a snapshot is of use for a second at most.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use crate::disk::helpers::lock;
use crate::disk::snapshot::Snapshot;
use crate::quota::Quota;

/// A smaller body is quicker to copy. A larger one would hold the thread up while it is prepared.
pub const SIZES: RangeInclusive<u64> = 4 << 10..=256 << 10;
/// A snapshot is made once the same head has come this often, and once more for each KiB of the
/// body. By then the copies have cost about what the snapshot does.
const REPEATS: usize = 16;
/// Responses with further heads are copied.
const MAX_HEADS: usize = 4;

/// The responses that carry one body.
pub struct Prepared {
    heads: Mutex<Vec<Head>>,
    memory: Arc<Quota>,
    descriptors: Arc<Quota>,
}

struct Head {
    bytes: Vec<u8>,
    count: usize,
    snapshot: Option<Arc<Snapshot>>,
}

impl Prepared {
    /// Its snapshots keep within these quotas.
    pub fn new(memory: &Arc<Quota>, descriptors: &Arc<Quota>) -> Arc<Self> {
        let (memory, descriptors) = (Arc::clone(memory), Arc::clone(descriptors));
        Arc::new(Self { heads: Mutex::default(), memory, descriptors })
    }

    /// Counts a response, and gives its snapshot if it is frequent. `body` is always the same.
    pub fn snapshot(&self, head: &[u8], body: &[u8]) -> Option<Arc<Snapshot>> {
        let mut heads = lock(&self.heads);
        let Some(known) = heads.iter_mut().rfind(|known| known.bytes == head) else {
            if heads.len() < MAX_HEADS {
                heads.push(Head { bytes: head.into(), count: 1, snapshot: None });
            }
            return None;
        };
        known.count += 1;
        if known.count == REPEATS + body.len() / 1024 {
            let len = head.len() + body.len();
            let shares = [self.memory.take(len)?, self.descriptors.take(1)?];
            let whole = std::iter::once(Ok([head, body].concat()));
            known.snapshot = Snapshot::new(len, whole, shares).ok().map(Arc::new);
        }
        known.snapshot.clone()
    }
}
