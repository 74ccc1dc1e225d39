//! A peer on `shm://`.
//!
//! While a peer is busy its ring is looked at in every turn, and the proactor does not sleep. When
//! it has been quiet for a moment, its descriptor is polled instead.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nearwire::{ErrorKind, Receiver, Sender};
use nearwire_net::Outbox;
use nearwire_proactor::{Bytes, Fd, Interest, Io, Op, OpId};

use super::Way;
use crate::hub::{Hub, State};
use crate::router::PeerId;

/// A peer's turn ends after this many messages.
const BURST: usize = 64;
/// The first and the longest pause before a full ring is tried again.
const RETRY: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(20)];
/// About what an unsent message takes beside its bytes.
const OVERHEAD: usize = 48;

pub struct Memory {
    tx: Sender,
    rx: Receiver,
    bell: Fd,
    unsent: VecDeque<(u8, Bytes)>,
    pub backlog: usize,
    /// Only frames come this way, so it stays empty.
    pub outbox: Outbox,
    pub polling: Option<OpId>,
    pub retrying: Option<OpId>,
    pause: Duration,
    /// When it last sent or was sent a message, if it is among the busy.
    pub busy_at: Option<Instant>,
    has_ended: bool,
}

/// What a look at a peer's ring brought.
pub enum Look {
    Messages,
    Nothing,
    /// It has left the busy.
    Quiet,
}

pub fn watch(fd: BorrowedFd<'_>) -> io::Result<Fd> {
    Fd::new(fd.try_clone_to_owned()?)
}

impl Memory {
    pub fn new((tx, mut rx): (Sender, Receiver)) -> io::Result<Self> {
        let (bell, (unsent, outbox, polling, retrying, busy_at)) =
            (watch(rx.descriptor()?)?, Default::default());
        Ok(Self {
            tx,
            rx,
            bell,
            unsent,
            backlog: 0,
            outbox,
            polling,
            retrying,
            pause: RETRY[0],
            busy_at,
            has_ended: false,
        })
    }

    pub fn push(&mut self, tag: u8, payload: Bytes) {
        self.backlog += OVERHEAD + payload.len();
        self.unsent.push_back((tag, payload));
    }

    pub fn discard(&mut self) {
        (self.unsent, self.backlog) = Default::default();
    }

    pub fn abandon(&self, io: &Io) {
        [self.polling, self.retrying].into_iter().flatten().for_each(|op| io.cancel(op));
    }
}

pub fn find(hub: &mut Hub<Way>, id: PeerId) -> Option<&mut Memory> {
    if let Way::Memory(memory) = &mut hub.peer(id)?.port { Some(memory) } else { None }
}

/// Sends what fits. `None` if the peer is to be removed.
pub fn flush(hub: &mut Hub<Way>, id: PeerId, io: &Io) -> Option<()> {
    let is_closing = hub.peer(id)?.state == State::Closing;
    let memory = find(hub, id)?;
    let before = memory.backlog;
    while let Some((tag, payload)) = memory.unsent.front() {
        match memory.tx.try_send_tagged(*tag, payload) {
            Ok(()) => memory.backlog -= OVERHEAD + payload.len(),
            Err(error) if matches!(error.kind(), ErrorKind::Full | ErrorKind::Exhausted) => break,
            Err(_) => return None,
        }
        memory.unsent.pop_front();
        memory.pause = RETRY[0];
    }
    if memory.unsent.is_empty() && is_closing {
        return None;
    }
    if !memory.unsent.is_empty() && memory.retrying.is_none() {
        memory.retrying = Some(io.submit(id, Op::sleep(memory.pause)));
        memory.pause = RETRY[1].min(2 * memory.pause);
    }
    if memory.backlog < before {
        hub.progress(id);
    }
    Some(())
}

/// Takes a busy peer's messages. One that has had none since `quiet_since` leaves the busy. `None`
/// if it is to be removed.
pub fn look(hub: &mut Hub<Way>, id: PeerId, io: &Io, quiet_since: Instant) -> Option<Look> {
    let (now, mut found) = (hub.now, Look::Nothing);
    for _ in 0..BURST {
        let is_wanted = hub.peer(id)?.state == State::Open && hub.admits(id);
        let memory = find(hub, id)?;
        if !is_wanted || memory.has_ended {
            memory.busy_at = None;
            return Some(Look::Quiet);
        }
        let is_quiet = memory.busy_at.is_none_or(|then| then <= quiet_since);
        if !is_quiet && !memory.rx.may_be_ready() {
            break;
        }
        match memory.rx.try_recv() {
            Ok(Some(message)) => {
                (memory.busy_at, found) = (Some(now), Look::Messages);
                hub.receive_frame(id, message.tag(), &message);
            }
            Ok(None) if is_quiet => {
                memory.busy_at = None;
                memory.polling.get_or_insert_with(|| {
                    io.submit(id, Op::poll(&memory.bell, Interest::Readable))
                });
                return Some(Look::Quiet);
            }
            Ok(None) => break,
            // It may have dropped its sender and kept its receiver.
            Err(error) if error.kind() == ErrorKind::Closed => {
                memory.has_ended = true;
                hub.end_input(id);
            }
            Err(_) => return None,
        }
    }
    Some(found)
}
