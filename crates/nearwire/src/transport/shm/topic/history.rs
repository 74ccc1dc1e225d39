//! The messages that a publisher keeps for late joiners.

use std::collections::VecDeque;

use super::feed::{Item, MOST_LARGE};
use super::terms::Terms;

/// It never holds more than a new subscriber's wheel and tickets can take.
#[derive(Default)]
pub struct History {
    items: VecDeque<Item>,
    /// The count and the bytes of the large ones.
    large: (usize, usize),
}

impl History {
    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn last(&self, count: usize) -> impl Iterator<Item = &Item> {
        self.items.range(self.items.len() - count..)
    }

    pub fn push(&mut self, item: Item, most: usize) {
        let (count, bytes) = &mut self.large;
        if item.is_large() {
            (*count, *bytes) = (*count + 1, *bytes + item.len);
        }
        self.items.push_back(item);
        while self.items.len() > most
            || *count > MOST_LARGE
            || (*count > 1 && *bytes > Terms::MOST_BYTES)
        {
            if let Some(oldest) = self.items.pop_front().filter(Item::is_large) {
                (*count, *bytes) = (*count - 1, *bytes - oldest.len);
            }
        }
    }
}
