//! The loop, which delivers completions to handlers and futures.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use slab::Slab;

use crate::done::Done;
use crate::engine::Engine;
use crate::fd::Fd;
use crate::future::{Arrival, Handle, Shared};
use crate::handler::{Handler, Io};
use crate::op::{Interest, Op};
use crate::options::{Backend, Options};
use crate::table::Owner;
use crate::wake::{Bell, Sleeper};

/// One thread's ring, with the handlers and tasks that share it.
///
/// Dropping it drops those, cancels every operation, and waits until the kernel has let go of
/// them. If a stuck disk makes that last 10 s, their memory is left allocated instead.
pub struct Proactor {
    handle: Handle,
    eventfd: Fd,
    handlers: BTreeMap<u64, Seat>,
    next_handler: u64,
    /// The handlers that have run since their last flush.
    unflushed: Vec<u64>,
    tasks: Slab<(LocalBoxFuture<'static, ()>, Waker)>,
    /// What is left to deliver. Between turns, these hold anything only after a panic.
    batch: VecDeque<(Owner, Done)>,
    woken: BTreeSet<Sleeper>,
    main_woken: bool,
}

struct Seat {
    handler: Box<dyn Handler>,
    io: Io,
    unflushed: bool,
}

impl Proactor {
    /// Sets one up with the default [`Options`].
    pub fn new() -> io::Result<Self> {
        Self::with(&Options::default())
    }

    /// Sets one up, and finds out what this kernel has.
    pub fn with(options: &Options) -> io::Result<Self> {
        let (engine, (bell, eventfd)) = (Engine::new(options)?.into(), Bell::new()?);
        let (arrivals, retired, stopped) = Default::default();
        let handle = Handle(Rc::new(Shared { engine, bell, arrivals, retired, stopped }));
        handle.start(Op::poll(&eventfd, Interest::Readable), Owner::Bell);
        let (handlers, unflushed, tasks, batch, woken) = Default::default();
        Ok(Self {
            handle,
            eventfd,
            handlers,
            next_handler: 0,
            unflushed,
            tasks,
            batch,
            woken,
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
        let (mut future, waker) = (pin!(future), self.handle.0.bell.waker(Sleeper::Main));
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
        let shared = Rc::clone(&self.handle.0);
        if self.batch.is_empty() {
            self.dismiss();
            let is_idle = shared.arrivals.borrow().is_empty()
                && shared.retired.borrow().is_empty()
                && self.woken.is_empty()
                && self.unflushed.is_empty()
                && shared.bell.fall_asleep();
            let turned = shared.engine.borrow_mut().turn(if is_idle {
                timeout
            } else {
                Some(Duration::ZERO)
            });
            shared.bell.get_up();
            turned?;
            shared.engine.borrow_mut().swap_done(&mut self.batch);
        }
        while let Some((owner, done)) = self.batch.pop_front() {
            match owner {
                Owner::Handler { id, tag } => self.call(id, |it, io| it.complete(io, tag, done)),
                Owner::Future(mailbox) => mailbox.deliver(done),
                Owner::Bell => {
                    let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
                    self.handle.start(Op::poll(&self.eventfd, Interest::Readable), Owner::Bell);
                }
            }
        }
        self.woken.append(&mut shared.bell.take());
        while let Some(sleeper) = self.woken.pop_first() {
            match sleeper {
                Sleeper::Main => self.main_woken = true,
                Sleeper::Task(key) => self.poll(key),
                Sleeper::Handler { id, tag } => {
                    self.call(id, |it, io| it.complete(io, tag, Done::Woken));
                }
            }
        }
        let count = shared.arrivals.borrow().len();
        let arrivals = std::iter::from_fn(|| shared.arrivals.borrow_mut().pop_front());
        arrivals.take(count).for_each(|arrival| self.admit(arrival));
        while let Some(id) = self.unflushed.pop() {
            if let Some(seat) = self.handlers.get_mut(&id).filter(|seat| !seat.io.is_retired.get())
            {
                seat.unflushed = false;
                seat.handler.flush(&seat.io);
            }
        }
        self.dismiss();
        Ok(())
    }

    fn admit(&mut self, arrival: Arrival) {
        match arrival {
            Arrival::Task(task) => {
                let waker = self.handle.0.bell.waker(Sleeper::Task(self.tasks.vacant_key()));
                let key = self.tasks.insert((task, waker));
                self.poll(key);
            }
            Arrival::Handler(handler) => {
                let (id, handle) = (self.next_handler, self.handle.clone());
                self.next_handler += 1;
                let io = Io { handle, id, is_retired: Rc::default() };
                self.handlers.insert(id, Seat { handler, io, unflushed: false });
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

    fn call(&mut self, id: u64, call: impl FnOnce(&mut dyn Handler, &Io)) {
        let seat = self.handlers.get_mut(&id).filter(|seat| !seat.io.is_retired.get());
        let Some(seat) = seat else { return };
        if !std::mem::replace(&mut seat.unflushed, true) {
            self.unflushed.push(id);
        }
        call(&mut *seat.handler, &seat.io);
    }

    fn dismiss(&mut self) {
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
        self.handle.0.bell.close();
        self.handle.deliver_last();
        drop(self.handle.0.arrivals.take());
    }
}
