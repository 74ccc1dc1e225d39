//! The free ranges of one segment.

use std::ops::Range;

/// The ranges are sorted, and no two touch. The lowest that fits is used first, so the memory that
/// is reused is the most likely to be in the cache.
#[derive(Debug)]
pub struct FreeList {
    free: Vec<Range<usize>>,
    len: usize,
}

impl FreeList {
    pub fn new(len: usize) -> Self {
        Self { free: std::iter::once(0..len).collect(), len }
    }

    /// Makes room for this many free ranges.
    pub fn reserve(&mut self, ranges: usize) {
        let mut free = super::touch::vec(ranges);
        free.append(&mut self.free);
        self.free = free;
    }

    pub fn is_unused(&self) -> bool {
        self.free.first().is_some_and(|range| range.len() == self.len)
    }

    /// The free ranges from `offset` on.
    pub fn free_from(&self, offset: usize) -> impl Iterator<Item = Range<usize>> {
        let ranges = self.free.iter().map(move |range| range.start.max(offset)..range.end);
        ranges.filter(|range| !range.is_empty())
    }

    pub fn take(&mut self, size: usize) -> Option<Range<usize>> {
        let index = self.free.iter().position(|range| range.len() >= size)?;
        let start = self.free[index].start;
        self.free[index].start += size;
        if self.free[index].is_empty() {
            self.free.remove(index);
        }
        Some(start..start + size)
    }

    pub fn give_back(&mut self, mut range: Range<usize>) {
        let index = self.free.partition_point(|free| free.start < range.start);
        if self.free.get(index).is_some_and(|next| next.start == range.end) {
            range.end = self.free.remove(index).end;
        }
        match self.free[..index].last_mut() {
            Some(before) if before.end == range.start => before.end = range.end,
            _ => self.free.insert(index, range),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_all_come_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut free_list = FreeList::new(1000);
        let mut used = [false; 1000];
        let mut taken = Vec::new();
        for _ in 0..20_000 {
            let size = random.usize(1..100);
            if random.bool() || taken.is_empty() {
                let lowest = used.windows(size).position(|bytes| !bytes.contains(&true));
                let range = free_list.take(size);
                assert_eq!(range, lowest.map(|start| start..start + size));
                if let Some(range) = range {
                    used[range.clone()].fill(true);
                    taken.push(range);
                }
            } else {
                let range = taken.swap_remove(random.usize(..taken.len()));
                used[range.clone()].fill(false);
                free_list.give_back(range);
            }
            assert_eq!(free_list.is_unused(), taken.is_empty());
        }
    }
}
