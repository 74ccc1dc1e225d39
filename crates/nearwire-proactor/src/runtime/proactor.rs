//! The loop, which delivers completions to handlers and futures.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use slab::Slab;

use crate::backend::engine::Engine;
use crate::backend::table::Owner;
use crate::op::completion::Done;
use crate::op::fd::Fd;
use crate::op::submission::{Interest, Op};
use crate::options::{Backend, Options};
use crate::runtime::handle::{Handle, Handler, Io, Spawned};
use crate::runtime::wake::{WakeQueue, WakeTarget};

/// One thread's ring, with the handlers and tasks that share it.
///
/// Dropping it drops those, cancels every operation, and waits until the kernel has let go of
/// them. If a stuck disk makes that last 10 s, their memory is left allocated instead.
pub struct Proactor {
    handle: Handle,
    eventfd: Fd,
    handlers: BTreeMap<u64, HandlerEntry>,
    next_handler: u64,
    /// The handlers that have run since their last flush.
    unflushed: Vec<u64>,
    tasks: Slab<(LocalBoxFuture<'static, ()>, Waker)>,
    /// What is left to deliver. Between turns, these hold anything only after a panic.
    batch: VecDeque<(Owner, Done)>,
    woken: BTreeSet<WakeTarget>,
    /// Whether the future of `block_on` is to be polled again.
    main_woken: bool,
}

/// A handler that has started.
struct HandlerEntry {
    handler: Box<dyn Handler>,
    io: Io,
    /// Whether it is in [`Proactor::unflushed`].
    unflushed: bool,
}

impl Proactor {
    /// Sets one up with the default [`Options`].
    pub fn new() -> io::Result<Self> {
        Self::with(&Options::default())
    }

    /// Sets one up, and finds out what this kernel has.
    pub fn with(options: &Options) -> io::Result<Self> {
        let engine = Engine::new(options)?;
        let (wake_queue, eventfd) = WakeQueue::new()?;
        let handle = Handle::new(engine, wake_queue);
        handle.start(Op::poll(&eventfd, Interest::Readable), Owner::WakeQueue);
        Ok(Self {
            handle,
            eventfd,
            handlers: BTreeMap::new(),
            next_handler: 0,
            unflushed: Vec::new(),
            tasks: Slab::new(),
            batch: VecDeque::new(),
            woken: BTreeSet::new(),
            main_woken: false,
        })
    }

    /// The back end in use, which is never `Auto`.
    pub fn backend(&self) -> Backend {
        self.handle.0.engine.borrow().backend
    }

    /// The back end in words for a log: its features, or why it is not io_uring.
    pub fn description(&self) -> String {
        self.handle.0.engine.borrow().description.clone()
    }

    /// Gives a handle, to start operations and to add tasks and handlers.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Runs until [`Handle::stop`].
    pub fn run(&mut self) -> io::Result<()> {
        while !self.handle.0.stopped.take() {
            self.turn(None)?;
        }
        Ok(())
    }

    /// Runs until `future` ends. An error is the proactor's own.
    pub fn block_on<F: Future>(&mut self, future: F) -> io::Result<F::Output> {
        let mut future = pin!(future);
        let waker = self.handle.0.wake_queue.waker(WakeTarget::Main);
        loop {
            self.main_woken = false;
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Ok(output);
            }
            while !self.main_woken {
                self.turn(None)?;
            }
        }
    }

    /// Starts what was submitted, waits up to `timeout` for completions, and delivers them. It may
    /// return early with none.
    pub fn turn(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        if self.batch.is_empty() {
            self.drop_retired();
            self.wait(timeout)?;
        }
        self.deliver_batch();
        self.run_woken();
        self.start_spawned();
        self.flush_handlers();
        self.drop_retired();
        Ok(())
    }

    /// Collects the next batch of completions. It sleeps only if nothing else is ready to run.
    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let shared = &self.handle.0;
        let is_idle = shared.spawned.borrow().is_empty()
            && shared.retired.borrow().is_empty()
            && self.woken.is_empty()
            && self.unflushed.is_empty()
            && shared.wake_queue.begin_sleep();
        let timeout = if is_idle { timeout } else { Some(Duration::ZERO) };
        let turned = shared.engine.borrow_mut().turn(timeout);
        shared.wake_queue.end_sleep();
        turned?;
        shared.engine.borrow_mut().swap_done(&mut self.batch);
        Ok(())
    }

    fn deliver_batch(&mut self) {
        while let Some((owner, done)) = self.batch.pop_front() {
            match owner {
                Owner::Handler { id, tag } => self.call(id, |it, io| it.complete(io, tag, done)),
                Owner::Future(oneshot) => oneshot.deliver(done),
                Owner::WakeQueue => {
                    let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
                    self.handle
                        .start(Op::poll(&self.eventfd, Interest::Readable), Owner::WakeQueue);
                }
            }
        }
    }

    fn run_woken(&mut self) {
        self.woken.append(&mut self.handle.0.wake_queue.take());
        while let Some(target) = self.woken.pop_first() {
            match target {
                WakeTarget::Main => self.main_woken = true,
                WakeTarget::Task(key) => self.poll(key),
                WakeTarget::Handler { id, tag } => {
                    self.call(id, |it, io| it.complete(io, tag, Done::Woken));
                }
            }
        }
    }

    /// Starts new tasks and handlers. Those that they add in turn wait for the next turn.
    fn start_spawned(&mut self) {
        let count = self.handle.0.spawned.borrow().len();
        for _ in 0..count {
            let Some(new) = self.handle.0.spawned.borrow_mut().pop_front() else { break };
            self.start(new);
        }
    }

    fn flush_handlers(&mut self) {
        while let Some(id) = self.unflushed.pop() {
            if let Some(entry) = self.handlers.get_mut(&id)
                && !entry.io.is_retired.get()
            {
                entry.unflushed = false;
                entry.handler.flush(&entry.io);
            }
        }
    }

    fn start(&mut self, new: Spawned) {
        match new {
            Spawned::Task(task) => {
                let waker =
                    self.handle.0.wake_queue.waker(WakeTarget::Task(self.tasks.vacant_key()));
                let key = self.tasks.insert((task, waker));
                self.poll(key);
            }
            Spawned::Handler(handler) => {
                let id = self.next_handler;
                self.next_handler += 1;
                let io = Io { handle: self.handle(), id, is_retired: Rc::default() };
                self.handlers.insert(id, HandlerEntry { handler, io, unflushed: false });
                self.call(id, |it, io| it.start(io));
            }
        }
    }

    fn poll(&mut self, key: usize) {
        let Some((task, waker)) = self.tasks.get_mut(key) else { return };
        if task.as_mut().poll(&mut Context::from_waker(waker)).is_ready() {
            drop(self.tasks.remove(key));
        }
    }

    /// Calls a handler unless it has retired, and notes that it needs a flush.
    fn call(&mut self, id: u64, call: impl FnOnce(&mut dyn Handler, &Io)) {
        let entry = self.handlers.get_mut(&id).filter(|entry| !entry.io.is_retired.get());
        let Some(entry) = entry else { return };
        if !std::mem::replace(&mut entry.unflushed, true) {
            self.unflushed.push(id);
        }
        call(&mut *entry.handler, &entry.io);
    }

    /// Drops the handlers that have retired, and cancels their operations.
    fn drop_retired(&mut self) {
        if self.handle.0.retired.borrow().is_empty() {
            return;
        }
        let mut retired = self.handle.0.retired.take();
        retired.sort_unstable();
        retired.iter().for_each(|id| drop(self.handlers.remove(id)));
        self.handle.0.engine.borrow_mut().cancel_all(
            |owner| matches!(owner, Owner::Handler { id, .. } if retired.binary_search(id).is_ok()),
        );
    }
}

impl Drop for Proactor {
    fn drop(&mut self) {
        self.handle.0.engine.borrow_mut().shut_down();
        self.handle.0.wake_queue.close();
        self.handle.deliver_after_shutdown();
        drop(self.handle.0.spawned.take());
    }
}
