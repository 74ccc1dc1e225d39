//! The operations that are under way, and the completions that wait to be delivered.

use std::collections::VecDeque;
use std::rc::Rc;

use slab::Slab;

use crate::done::{Done, Outcome, Value};
use crate::future::Mailbox;
use crate::op::Work;
use crate::uring::Pinned;

/// Names an operation, to cancel it. Once that has ended, the name means nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpId {
    pub(crate) key: usize,
    pub(crate) serial: u64,
}

#[derive(Clone)]
pub enum Owner {
    Handler {
        id: u64,
        tag: u64,
    },
    Future(Rc<Mailbox>),
    /// The proactor's own poll for wake-ups.
    Bell,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// It is in [`Table::queued`], and the kernel knows nothing of it.
    Queued,
    /// It waits for its descriptor or its time, and the kernel has none of its memory.
    Parked,
    /// The kernel may use its memory and its descriptors.
    Lent,
}

pub struct Slot {
    pub work: Work,
    pub owner: Owner,
    pub serial: u64,
    pub stage: Stage,
    pub cancelled: bool,
    pub pinned: Pinned,
}

#[derive(Default)]
pub struct Table {
    pub slots: Slab<Slot>,
    /// Operations to start, or to start again.
    pub queued: VecDeque<usize>,
    pub done: VecDeque<(Owner, Done)>,
    serial: u64,
}

impl Table {
    pub fn insert(&mut self, work: Work, owner: Owner) -> OpId {
        self.serial += 1;
        let (serial, pinned) = (self.serial, Pinned::default());
        let slot = Slot { work, owner, serial, stage: Stage::Parked, cancelled: false, pinned };
        OpId { key: self.slots.insert(slot), serial }
    }

    pub fn get(&mut self, id: OpId) -> Option<&mut Slot> {
        self.slots.get_mut(id.key).filter(|slot| slot.serial == id.serial)
    }

    pub fn id(&self, key: usize) -> OpId {
        OpId { key, serial: self.slots[key].serial }
    }

    pub fn queue(&mut self, key: usize) {
        self.slots[key].stage = Stage::Queued;
        self.queued.push_back(key);
    }

    /// Makes a completion, and says whether the operation goes on. If not, its slot is gone.
    pub fn settle(&mut self, key: usize, outcome: Outcome) -> bool {
        let slot = &mut self.slots[key];
        let goes_on = slot.work.repeats() && is_fruitful(&outcome);
        let done = slot.work.complete(outcome);
        let owner = if goes_on { slot.owner.clone() } else { self.slots.remove(key).owner };
        self.done.push_back((owner, done));
        goes_on
    }
}

/// Whether an operation that repeats has more to give after this.
pub fn is_fruitful(outcome: &Outcome) -> bool {
    match outcome {
        Ok(Value::Fd(_)) => true,
        Ok(Value::Chunk(chunk)) => !chunk.is_empty(),
        _ => false,
    }
}
