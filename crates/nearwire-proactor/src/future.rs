//! Completions as futures.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, LocalBoxFuture, select};

use crate::done::{Done, Stat};
use crate::engine::Engine;
use crate::fd::Fd;
use crate::handler::Handler;
use crate::op::{Access, Interest, Op};
use crate::pool::Chunk;
use crate::table::{OpId, Owner};
use crate::wake::Bell;

/// What a proactor shares with its handles. It holds no handler or task for longer than a turn,
/// since those hold handles.
pub(crate) struct Shared {
    pub engine: RefCell<Engine>,
    pub bell: Arc<Bell>,
    pub arrivals: RefCell<VecDeque<Arrival>>,
    pub retired: RefCell<Vec<u64>>,
    pub stopped: Cell<bool>,
}

pub(crate) enum Arrival {
    Task(LocalBoxFuture<'static, ()>),
    Handler(Box<dyn Handler>),
}

/// Starts operations as futures, and adds tasks and handlers. Once its proactor is gone, every
/// operation is cancelled.
///
/// The `async` methods are short for [`submit`](Self::submit), and start when first polled.
#[derive(Clone)]
pub struct Handle(pub(crate) Rc<Shared>);

/// Gives the parts of the one kind of completion that an operation has.
macro_rules! parts {
    ($done:expr, $kind:ident($($part:ident),+)) => {
        match $done {
            Done::$kind($($part),+) => ($($part),+),
            other => unreachable!("{other:?} is not {}", stringify!($kind)),
        }
    };
}

#[allow(unused_parens)]
impl Handle {
    /// Queues an operation, which starts with the rest of its batch. One that repeats runs once.
    pub fn submit(&self, mut op: Op) -> Pending {
        op.work.only_once();
        let mailbox = Rc::new(Mailbox::default());
        Pending {
            id: self.start(op, Owner::Future(mailbox.clone())),
            mailbox,
            handle: self.clone(),
        }
    }

    pub(crate) fn start(&self, op: Op, owner: Owner) -> OpId {
        let mut engine = self.0.engine.borrow_mut();
        let id = engine.submit(op, owner);
        if engine.is_shut_down() {
            drop(engine);
            self.deliver_last();
        }
        id
    }

    /// Tells futures how they ended, when there is no turn left to do so.
    pub(crate) fn deliver_last(&self) {
        let mut last = Default::default();
        self.0.engine.borrow_mut().swap_done(&mut last);
        for (owner, done) in last {
            if let Owner::Future(mailbox) = owner {
                mailbox.deliver(done);
            }
        }
    }

    /// Runs a future beside the others, until it ends or the proactor is dropped.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.admit(Arrival::Task(Box::pin(task)));
    }

    /// Adds a handler, which stays until it retires or the proactor is dropped.
    pub fn add(&self, handler: impl Handler + 'static) {
        self.admit(Arrival::Handler(Box::new(handler)));
    }

    fn admit(&self, arrival: Arrival) {
        if !self.0.engine.borrow().is_shut_down() {
            self.0.arrivals.borrow_mut().push_back(arrival);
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

    /// Gives `None`, and drops `future`, if that takes longer than `limit`.
    pub async fn timeout<F: Future>(&self, limit: Duration, future: F) -> Option<F::Output> {
        match select(pin!(future), self.submit(Op::sleep(limit))).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        }
    }

    /// See [`Op::sleep`].
    pub async fn sleep(&self, time: Duration) {
        self.submit(Op::sleep(time)).await;
    }

    /// See [`Op::accept`].
    pub async fn accept(&self, listener: &Fd) -> io::Result<Fd> {
        parts!(self.submit(Op::accept(listener)).await, Opened(fd))
    }

    /// See [`Op::connect`].
    pub async fn connect(&self, address: SocketAddr) -> io::Result<Fd> {
        parts!(self.submit(Op::connect(address)).await, Opened(fd))
    }

    /// See [`Op::open`].
    pub async fn open(&self, path: impl AsRef<Path>, access: Access) -> io::Result<Fd> {
        parts!(self.submit(Op::open(path, access)).await, Opened(fd))
    }

    /// See [`Op::stat`].
    pub async fn stat(&self, path: impl AsRef<Path>) -> io::Result<Stat> {
        parts!(self.submit(Op::stat(path)).await, Stat(stat))
    }

    /// See [`Op::close`].
    pub async fn close(&self, fd: Fd) -> io::Result<()> {
        parts!(self.submit(Op::close(fd)).await, Closed(result))
    }

    /// See [`Op::poll`].
    pub async fn poll(&self, fd: &Fd, interest: Interest) -> io::Result<()> {
        parts!(self.submit(Op::poll(fd, interest)).await, Ready(result))
    }

    /// See [`Op::receive`].
    pub async fn receive(&self, socket: &Fd) -> io::Result<Chunk> {
        parts!(self.submit(Op::receive(socket)).await, Received(chunk))
    }

    /// Reads up to `len` bytes, and none at the end of the input.
    pub async fn read(&self, fd: &Fd, len: usize) -> io::Result<Vec<u8>> {
        self.read_with(Op::read(fd, Vec::new(), len)).await
    }

    /// Reads up to `len` bytes of a file from `offset`.
    pub async fn read_at(&self, file: &Fd, len: usize, offset: u64) -> io::Result<Vec<u8>> {
        self.read_with(Op::read(file, Vec::new(), len).at(offset)).await
    }

    async fn read_with(&self, op: Op) -> io::Result<Vec<u8>> {
        let (count, buffer) = parts!(self.submit(op).await, Read(count, buffer));
        count.map(|_| buffer)
    }

    /// Writes until all is written.
    pub async fn write_all(&self, fd: &Fd, bytes: impl Into<Bytes>) -> io::Result<()> {
        self.write_from(fd, bytes.into(), None).await
    }

    /// Writes to a file from `offset`, until all is written.
    pub async fn write_all_at(
        &self,
        file: &Fd,
        bytes: impl Into<Bytes>,
        offset: u64,
    ) -> io::Result<()> {
        self.write_from(file, bytes.into(), Some(offset)).await
    }

    async fn write_from(&self, fd: &Fd, bytes: Bytes, mut offset: Option<u64>) -> io::Result<()> {
        let mut parts = vec![bytes];
        loop {
            let op = Op::write_vectored(fd, parts);
            let op = if let Some(offset) = offset { op.at(offset) } else { op };
            let (count, rest) = parts!(self.submit(op).await, Written(count, rest));
            match count? {
                _ if rest.is_empty() => return Ok(()),
                0 => return Err(io::ErrorKind::WriteZero.into()),
                count => (parts, offset) = (rest, offset.map(|offset| offset + count as u64)),
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Mailbox {
    done: Cell<Option<Done>>,
    waker: Cell<Option<Waker>>,
}

impl Mailbox {
    pub fn deliver(&self, done: Done) {
        self.done.set(Some(done));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// An operation that is under way. Dropping it cancels it and discards what it had done, which may
/// be bytes that were read; to keep those, [`cancel`](Self::cancel) it and await it.
#[must_use = "dropping it cancels the operation"]
pub struct Pending {
    handle: Handle,
    id: OpId,
    mailbox: Rc<Mailbox>,
}

impl Pending {
    /// Ends it early. It then gives a result that got there first, or one that
    /// [`is_cancelled`](Done::is_cancelled).
    pub fn cancel(&self) {
        self.handle.0.engine.borrow_mut().cancel(self.id);
    }
}

impl Future for Pending {
    type Output = Done;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Done> {
        if let Some(done) = self.mailbox.done.take() {
            return Poll::Ready(done);
        }
        self.mailbox.waker.set(Some(context.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.mailbox.waker.take();
        self.cancel();
    }
}
