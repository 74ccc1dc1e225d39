//! Completions as futures.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, select};

use crate::backend::table::{Oneshot, OpId, Owner};
use crate::op::completion::{Done, Stat};
use crate::op::fd::Fd;
use crate::op::pool::Chunk;
use crate::op::submission::{Access, Interest, Op};
use crate::runtime::handle::Handle;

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
        let oneshot = Rc::new(Oneshot::default());
        let id = self.start(op, Owner::Future(oneshot.clone()));
        Pending { id, oneshot, handle: self.clone() }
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
            let count = count?;
            if rest.is_empty() {
                return Ok(());
            }
            if count == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            parts = rest;
            offset = offset.map(|offset| offset + count as u64);
        }
    }
}

/// An operation that is under way. Dropping it cancels it and discards what it had done, which may
/// be bytes that were read; to keep those, [`cancel`](Self::cancel) it and await it.
#[must_use = "dropping it cancels the operation"]
pub struct Pending {
    handle: Handle,
    id: OpId,
    oneshot: Rc<Oneshot>,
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
        self.oneshot.poll(context.waker())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.oneshot.waker.take();
        self.cancel();
    }
}
