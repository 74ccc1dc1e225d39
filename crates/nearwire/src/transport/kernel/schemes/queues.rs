//! What `mq` and `sysv` share: who creates a named queue, and who removes it.

use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::kernel::name::await_owner;

/// What a receiver may do to a named queue.
#[derive(Clone, Copy)]
pub struct Ownership {
    /// Whether it creates the queue again after another program has removed it.
    pub recreates: bool,
    /// Whether it removes the queue when it closes, if that is empty.
    pub removes: bool,
}

/// Opens a queue as its receiver does. `open` gives `None` if there is no such queue, and `create`
/// if there is one. Both can happen in a row while other processes create and remove it.
pub fn open_or_create<Queue>(
    options: &Options,
    open: impl Fn() -> Result<Option<Queue>>,
    create: impl Fn() -> Result<Option<Queue>>,
) -> Result<(Queue, Ownership)> {
    loop {
        if let Some(queue) = open()? {
            return Ok((queue, Ownership { recreates: options.keep, removes: false }));
        }
        if let Some(queue) = create()? {
            return Ok((queue, Ownership { recreates: true, removes: !options.keep }));
        }
    }
}

/// Opens a queue as a sender does. Only with `?keep` may it create one; otherwise it waits.
pub fn open_for_sender<Queue>(
    options: &Options,
    open: impl Fn() -> Result<Option<Queue>>,
    create: impl Fn() -> Result<Option<Queue>>,
) -> Result<Queue> {
    if options.keep {
        return open_or_create(options, open, create).map(|(queue, _)| queue);
    }
    await_owner(options, open)
}

pub fn second_chunk_receiver() -> Error {
    let cause = "this queue has a receiver of chunks, and two would split messages";
    Error::new(ErrorKind::InUse, cause)
        .remedy("stop that receiver, or drop ?chunk to share the queue")
}
