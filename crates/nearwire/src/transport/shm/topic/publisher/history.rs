//! The messages that a publisher with `?retain` keeps for late joiners.

use std::collections::VecDeque;

use super::item::Item;
use super::store::{Kept, Store};
use crate::memory::touch;
use crate::transport::shm::pool::large_queue::LargeQueue;
use crate::transport::shm::topic::queue_policy::QueuePolicy;

pub struct History {
    items: VecDeque<Kept>,
    retain: usize,
    /// The large ones among the items. They keep to the limits of a subscriber's queue, so that a
    /// new subscriber has leases for them all.
    large: LargeQueue<()>,
}

impl History {
    pub fn new(retain: usize) -> Self {
        let large = LargeQueue::new(QueuePolicy::MOST_LARGE, QueuePolicy::MOST_BYTES);
        Self { items: VecDeque::new(), retain, large }
    }

    /// Makes room for all that an empty history may come to hold.
    pub fn reserve(&mut self) {
        self.items = touch::vec(self.retain + 1).into();
        self.large.reserve();
    }

    pub fn is_kept(&self) -> bool {
        self.retain > 0
    }

    /// How many a new subscriber gets: all if it blocks, and otherwise as many as it would keep.
    pub fn count_for(&self, policy: QueuePolicy) -> usize {
        if policy.blocks() { self.items.len() } else { self.items.len().min(policy.depth) }
    }

    pub fn last(&self, count: usize) -> impl Iterator<Item = &Item> {
        self.items.range(self.items.len() - count..).map(|kept| &kept.item)
    }

    #[inline]
    pub fn push(&mut self, kept: Kept, store: &mut Store) {
        if !self.is_kept() {
            return store.discard(kept);
        }
        if kept.item.is_large() {
            self.large.push(0, kept.item.len, ());
        }
        self.items.push_back(kept);
        while (self.items.len() > self.retain || self.large.is_over_limit())
            && let Some(oldest) = self.items.pop_front()
        {
            if oldest.item.is_large() {
                self.large.pop_front();
            }
            store.discard(oldest);
        }
    }
}
