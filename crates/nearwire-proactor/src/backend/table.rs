//! The operations that are under way, and the completions that wait to be delivered.

use std::cell::Cell;
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::task::{Poll, Waker};

use rustix::fs::Statx;
use slab::Slab;

use crate::op::completion::{Done, Outcome, Value};
use crate::op::submission::Work;

/// Identifies an operation, to cancel it. Cancelling one that has ended does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpId {
    pub(crate) key: usize,
    pub(crate) serial: u64,
}

/// Who gets an operation's completions.
#[derive(Clone)]
pub enum Owner {
    Handler {
        id: u64,
        tag: u64,
    },
    Future(Rc<Oneshot>),
    /// The proactor itself, which polls the eventfd of its wake queue.
    WakeQueue,
}

/// Where a future's one completion waits until the future is polled.
#[derive(Default)]
pub struct Oneshot {
    done: Cell<Option<Done>>,
    pub waker: Cell<Option<Waker>>,
}

impl Oneshot {
    pub fn deliver(&self, done: Done) {
        self.done.set(Some(done));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    pub fn poll(&self, waker: &Waker) -> Poll<Done> {
        if let Some(done) = self.done.take() {
            return Poll::Ready(done);
        }
        self.waker.set(Some(waker.clone()));
        Poll::Pending
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// It is in [`Table::queued`], and the kernel knows nothing of it.
    Queued,
    /// It waits for its descriptor or its time, and the kernel has none of its memory.
    Parked,
    /// The kernel may use its memory and its descriptors.
    InKernel,
}

pub struct Slot {
    pub work: Work,
    pub owner: Owner,
    /// Tells this operation from earlier ones that had the same slot.
    pub serial: u64,
    pub stage: Stage,
    pub cancelled: bool,
    pub uring: UringState,
}

/// What the io_uring back end keeps for an operation. The arguments that the kernel is given
/// pointers to are on the heap, so they stay in place when the table grows and the slot moves.
#[derive(Default)]
pub struct UringState {
    pub vectors: Vec<libc::iovec>,
    pub header: Vec<libc::msghdr>,
    pub stat: Vec<MaybeUninit<Statx>>,
    /// The kernel has refused the multishot form, so each completion needs a submission.
    pub single_shot: bool,
    /// The kernel gave `EAGAIN` instead of waiting. From then on the operation is a non-blocking
    /// system call, and the ring only polls its descriptor.
    pub direct: bool,
    /// How often it has paused, if it waits by a timer because a poll cannot tell it of room.
    pub pauses: Option<usize>,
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
        let serial = self.serial;
        let slot = Slot {
            work,
            owner,
            serial,
            stage: Stage::Parked,
            cancelled: false,
            uring: UringState::default(),
        };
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

    /// Records a completion, and says whether the operation repeats. If not, its slot is freed.
    pub fn complete(&mut self, key: usize, outcome: Outcome) -> bool {
        let slot = &mut self.slots[key];
        let goes_on = slot.work.repeats() && has_more(&outcome);
        let done = slot.work.complete(outcome);
        let owner = if goes_on { slot.owner.clone() } else { self.slots.remove(key).owner };
        self.done.push_back((owner, done));
        goes_on
    }
}

/// Whether a repeating operation goes on after this outcome.
pub fn has_more(outcome: &Outcome) -> bool {
    match outcome {
        Ok(Value::Fd(_)) => true,
        Ok(Value::Chunk(chunk)) => !chunk.is_empty(),
        _ => false,
    }
}
