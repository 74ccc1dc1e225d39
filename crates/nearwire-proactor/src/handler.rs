//! Completions by tag.

use std::cell::Cell;
use std::rc::Rc;
use std::task::Waker;

use crate::done::Done;
use crate::future::Handle;
use crate::op::Op;
use crate::table::{OpId, Owner};
use crate::wake::Sleeper;

/// Submits operations, each with a tag of its choice, and gets their completions with those tags.
/// Any number of handlers share a proactor, and each sees only its own.
pub trait Handler {
    /// Runs once, before anything else.
    fn start(&mut self, io: &Io);

    /// Takes one completion.
    fn complete(&mut self, io: &Io, tag: u64, done: Done);

    /// Runs after each batch of completions, which is the time to write what they produced. All
    /// of a batch was read from the kernel before its first completion was delivered.
    fn flush(&mut self, _io: &Io) {}
}

/// A handler's way to its proactor.
#[derive(Clone)]
pub struct Io {
    pub(crate) handle: Handle,
    pub(crate) id: u64,
    pub(crate) is_retired: Rc<Cell<bool>>,
}

impl Io {
    /// Queues an operation, which starts with the rest of its batch. It ends in exactly one
    /// completion, after any number of others if it repeats.
    pub fn submit(&self, tag: u64, op: Op) -> OpId {
        let id = self.handle.start(op, Owner::Handler { id: self.id, tag });
        if self.is_retired.get() {
            self.cancel(id);
        }
        id
    }

    /// Ends an operation early. Its last completion still comes, with its buffers: either a result
    /// that got there first, or one that [`is_cancelled`](Done::is_cancelled).
    pub fn cancel(&self, id: OpId) {
        self.handle.0.engine.borrow_mut().cancel(id);
    }

    /// Gives a waker that any thread can use to have this handler get [`Done::Woken`] with `tag`.
    pub fn waker(&self, tag: u64) -> Waker {
        self.handle.0.bell.waker(Sleeper::Handler { id: self.id, tag })
    }

    /// Has this handler get nothing more. After this turn it is dropped, and its operations are
    /// cancelled.
    pub fn retire(&self) {
        if !self.is_retired.replace(true) {
            self.handle.0.retired.borrow_mut().push(self.id);
        }
    }

    /// The proactor, for futures, further handlers, and stopping.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }
}
