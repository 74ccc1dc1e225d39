//! Gives senders the room of finished jobs that lie behind unfinished ones.
//!
//! The unfinished jobs slide towards the tail, the youngest first, and so keep their order:
//!
//! ```text
//!   head                 tail
//!   | A | gap | gap | gap | … |
//!   | A | gap             | … |   one store joins the gaps
//!   | A | gap        (A)  | … |   the copy is hidden inside the gap
//!   | gap           | A   | … |   one store hides the original and shows the copy
//!                   head
//! ```
//!
//! At every step the file holds each job once. So a job moves only into a gap that is larger than
//! it is, and never over itself.

use nearwire_wire::queue::Header;

use super::jobs::Job;
use super::store::Store;
use crate::error::Result;

/// The bytes of a header.
const WORD: u64 = size_of::<Header>() as u64;

/// Moves `jobs`, which are all the unfinished ones before `end`, as near to `end` as they can go.
pub fn compact(store: &Store, mut jobs: &mut [Job], mut end: u64) -> Result<()> {
    if jobs.is_empty() {
        return Ok(());
    }
    let flushes = store.needs_ordered_writes()?;
    if flushes {
        // A job that must survive a power loss may move as far as `end`.
        store.raise_durable_until(end);
        store.flush_header()?;
    }
    while let Some(last) = jobs.last() {
        let fitting = count_fitting(jobs, end - last.end());
        // A job that does not fit stays where it is, and the older ones move up to it.
        let (rest, batch) = jobs.split_at_mut(jobs.len() - fitting.max(1));
        if fitting > 0 {
            slide(store, batch, end, flushes)?;
        }
        (end, jobs) = (batch[0].position, rest);
    }
    Ok(())
}

/// How many of the last `jobs` fit into a gap of `span` bytes, behind its header.
fn count_fitting(jobs: &[Job], span: u64) -> usize {
    let mut needed = WORD;
    let fits = |job: &&Job| {
        needed += job.header.footprint();
        needed <= span
    };
    jobs.iter().rev().take_while(fits).count()
}

/// Moves some jobs into the gap that follows them, so that they finish at `end`.
fn slide(store: &Store, jobs: &mut [Job], end: u64, flushes: bool) -> Result<()> {
    let flush = |position, len| if flushes { store.flush(position, len) } else { Ok(()) };
    let (start, gap) = (jobs[0].position, jobs[jobs.len() - 1].end());
    let size: u64 = jobs.iter().map(|job| job.header.footprint()).sum();

    store.set_header(gap, Header::gap(gap, end));
    flush(gap, WORD)?;

    let mut copies = Vec::with_capacity(jobs.len());
    let mut position = end - size;
    for job in &*jobs {
        let copy = Job { position, header: job.header.moved(job.position, position), ..*job };
        let write = |offset, bytes: &[u8]| store.write(position + WORD + offset, bytes);
        store.scan(job.position + WORD, job.header.footprint() - WORD, write)?;
        store.set_header(position, copy.counted_header());
        position = copy.end();
        copies.push(copy);
    }
    flush(end - size, size)?;

    store.set_header(start, Header::gap(start, end - size));
    jobs.swap_with_slice(&mut copies);
    flush(start, WORD)?;

    // The originals, which the swap left in `copies`, still have valid checksums. Their headers are
    // erased so that a search for the record after a damaged one cannot deliver them again.
    for original in &copies[1..] {
        store.set_header(original.position, Header::from_bytes([0; 8]));
    }
    Ok(())
}
