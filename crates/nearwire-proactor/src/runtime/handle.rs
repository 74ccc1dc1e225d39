//! What tasks and handlers use to reach their proactor.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;

use crate::backend::engine::Engine;
use crate::backend::table::{OpId, Owner};
use crate::op::completion::Done;
use crate::op::submission::Op;
use crate::runtime::wake::{WakeQueue, WakeTarget};

/// What a proactor shares with its handles. Tasks and handlers hold handles, so keeping them here
/// for longer than a turn would make a reference cycle.
pub(crate) struct Shared {
    pub engine: RefCell<Engine>,
    pub wake_queue: Arc<WakeQueue>,
    /// Tasks and handlers that were added, and have not started yet.
    pub spawned: RefCell<VecDeque<Spawned>>,
    /// The ids of the handlers to drop after this turn.
    pub retired: RefCell<Vec<u64>>,
    pub stopped: Cell<bool>,
}

pub(crate) enum Spawned {
    Task(LocalBoxFuture<'static, ()>),
    Handler(Box<dyn Handler>),
}

/// Starts operations as futures, and adds tasks and handlers. Once its proactor is gone, every
/// operation is cancelled.
///
/// The `async` methods are short for [`submit`](Self::submit), and start when first polled.
#[derive(Clone)]
pub struct Handle(pub(crate) Rc<Shared>);

impl Handle {
    pub(crate) fn new(engine: Engine, wake_queue: Arc<WakeQueue>) -> Self {
        Self(Rc::new(Shared {
            engine: engine.into(),
            wake_queue,
            spawned: RefCell::default(),
            retired: RefCell::default(),
            stopped: Cell::new(false),
        }))
    }

    pub(crate) fn start(&self, op: Op, owner: Owner) -> OpId {
        let mut engine = self.0.engine.borrow_mut();
        let id = engine.submit(op, owner);
        if engine.is_shut_down() {
            drop(engine);
            self.deliver_after_shutdown();
        }
        id
    }

    /// Gives futures their completions after a shutdown, when no turn will come to do so.
    pub(crate) fn deliver_after_shutdown(&self) {
        let mut last = Default::default();
        self.0.engine.borrow_mut().swap_done(&mut last);
        for (owner, done) in last {
            if let Owner::Future(oneshot) = owner {
                oneshot.deliver(done);
            }
        }
    }

    /// Runs a future beside the others, until it ends or the proactor is dropped.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.enqueue(Spawned::Task(Box::pin(task)));
    }

    /// Adds a handler, which stays until it retires or the proactor is dropped.
    pub fn add(&self, handler: impl Handler + 'static) {
        self.enqueue(Spawned::Handler(Box::new(handler)));
    }

    fn enqueue(&self, new: Spawned) {
        if !self.0.engine.borrow().is_shut_down() {
            self.0.spawned.borrow_mut().push_back(new);
        }
    }

    /// From now on, has a sleep go on until `count` completions have come, but hold none back for
    /// longer than `within`. Fewer wake-ups save CPU time, also for the peers that cause them. It
    /// needs io_uring and Linux 6.12, and otherwise does nothing.
    pub fn gather(&self, count: usize, within: Duration) {
        self.0.engine.borrow_mut().gather(count, within);
    }

    /// Has [`Proactor::run`](crate::Proactor::run) return after this turn.
    pub fn stop(&self) {
        self.0.stopped.set(true);
    }
}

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

/// A handler's access to its proactor.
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
        self.handle.0.wake_queue.waker(WakeTarget::Handler { id: self.id, tag })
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
