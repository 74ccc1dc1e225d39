//! The jobs that a receiver has delivered and that are not done, in the order of the ring.

use std::collections::VecDeque;

use nearwire_wire::queue::Header;

#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// The position at which this receiver found it. Compaction changes `position`, but not this.
    pub id: u64,
    pub position: u64,
    /// Its header at that position, without the count of repeated deliveries.
    pub header: Header,
    pub deliveries: u32,
    pub is_done: bool,
}

impl Job {
    #[inline]
    pub fn end(&self) -> u64 {
        self.position + self.header.footprint()
    }

    /// Its header as it is stored. The first delivery is not counted there.
    pub fn counted_header(&self) -> Header {
        let repeats = self.deliveries.saturating_sub(1);
        self.header.with_repeats(repeats.try_into().unwrap_or(u8::MAX))
    }
}

#[derive(Debug, Default)]
pub struct Jobs {
    /// A job that is done stays here until it is first or last, since removal from the middle is slow.
    list: VecDeque<Job>,
    /// The bytes of ring that the unfinished ones take.
    pub unfinished_bytes: u64,
    /// The position up to which the ring has been read.
    pub end: u64,
}

impl Jobs {
    pub fn starting_at(head: u64) -> Self {
        Self { end: head, ..Self::default() }
    }

    /// The position of the oldest byte that is still needed.
    #[inline]
    pub fn head(&self) -> u64 {
        self.oldest().map_or(self.end, |job| job.position)
    }

    #[inline]
    pub fn oldest(&self) -> Option<&Job> {
        self.list.front()
    }

    /// The last unfinished job whose id is below `id`.
    pub fn youngest_before(&self, id: u64) -> Option<&Job> {
        let count = self.list.partition_point(|job| job.id < id);
        self.list.range(..count).rfind(|job| !job.is_done)
    }

    /// The bytes of ring that are kept only because an older job is not done.
    pub fn gap_bytes(&self) -> u64 {
        self.end - self.head() - self.unfinished_bytes
    }

    #[inline]
    pub fn push(&mut self, job: Job) {
        self.unfinished_bytes += job.header.footprint();
        self.end = job.end();
        self.list.push_back(job);
    }

    #[inline]
    pub fn get_mut(&mut self, id: u64) -> Option<&mut Job> {
        let is_oldest = self.oldest()?.id == id;
        let index = if is_oldest { 0 } else { self.list.partition_point(|job| job.id < id) };
        self.list.get_mut(index).filter(|job| job.id == id && !job.is_done)
    }

    #[inline]
    pub fn remove(&mut self, id: u64) -> Option<Job> {
        let entry = self.get_mut(id)?;
        let job = *entry;
        entry.is_done = true;
        self.unfinished_bytes -= job.header.footprint();
        while self.list.front().is_some_and(|job| job.is_done) {
            self.list.pop_front();
        }
        while self.list.back().is_some_and(|job| job.is_done) {
            self.list.pop_back();
        }
        Some(job)
    }

    /// Forgets the jobs for which `is_done` says so, and those that are known to be done.
    pub fn remove_done(&mut self, is_done: impl Fn(&Job) -> bool) {
        self.list.retain(|job| !job.is_done && !is_done(job));
        self.unfinished_bytes = self.list.iter().map(|job| job.header.footprint()).sum();
    }

    /// Some of these may be done, except straight after [`remove_done`](Self::remove_done).
    pub fn as_mut_slice(&mut self) -> &mut [Job] {
        self.list.make_contiguous()
    }
}
