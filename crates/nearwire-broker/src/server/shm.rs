//! A peer on `shm://`.
//!
//! A peer that has had a message lately is *busy*: its ring is checked in every turn, and the
//! proactor does not sleep. Once it has been quiet for a moment, its descriptor is polled instead.

use std::time::{Duration, Instant};

use nearwire::ErrorKind;
use nearwire_proactor::{Interest, Io, Op};

use super::transport::{Connection, Shm};
use crate::engine::peer::State;
use crate::engine::state::Engine;
use crate::job::PeerId;

/// A peer's turn ends after this many messages.
const BURST: usize = 64;
/// The pause before a full ring is tried again doubles from the first of these to the second.
const MIN_PAUSE: Duration = Duration::from_micros(50);
const MAX_PAUSE: Duration = Duration::from_millis(20);

/// What a check of a busy peer's ring found.
pub enum Check {
    Messages,
    Nothing,
    /// It is no longer busy.
    Quiet,
}

fn find(engine: &mut Engine<Connection>, id: PeerId) -> Option<&mut Shm> {
    if let Connection::Shm(shm) = &mut engine.peer(id)?.transport { Some(shm) } else { None }
}

/// Sends what fits. `None` if the peer is to be removed.
pub fn flush(engine: &mut Engine<Connection>, id: PeerId, io: &Io) -> Option<()> {
    let is_closing = engine.peer(id)?.state == State::Closing;
    let shm = find(engine, id)?;
    let before = shm.backlog;
    while let Some(unsent) = shm.unsent.front() {
        let (tag, payload) = unsent.frame();
        match shm.tx.try_send_tagged(tag, payload) {
            Ok(()) => shm.backlog -= unsent.memory(),
            Err(error) if matches!(error.kind(), ErrorKind::Full | ErrorKind::Exhausted) => break,
            Err(_) => return engine.end_output(id),
        }
        shm.unsent.pop_front();
        shm.pause = Duration::ZERO;
    }
    if shm.unsent.is_empty() && is_closing {
        return None;
    }
    if !shm.unsent.is_empty() && shm.retrying.is_none() {
        shm.pause = (2 * shm.pause).clamp(MIN_PAUSE, MAX_PAUSE);
        shm.retrying = Some(io.submit(id, Op::sleep(shm.pause)));
    }
    if shm.backlog < before {
        engine.progress(id);
    }
    Some(())
}

/// Takes a busy peer's messages. If it has had none since `quiet_since`, it stops being busy.
/// `None` if it is to be removed.
pub fn check(
    engine: &mut Engine<Connection>,
    id: PeerId,
    io: &Io,
    quiet_since: Instant,
) -> Option<Check> {
    let (now, mut found) = (engine.now, Check::Nothing);
    for _ in 0..BURST {
        let is_open = engine.peer(id)?.state == State::Open;
        let shm = find(engine, id)?;
        if !is_open || shm.has_ended {
            shm.busy_at = None;
            return Some(Check::Quiet);
        }
        let is_quiet = shm.busy_at.is_none_or(|then| then <= quiet_since);
        if !is_quiet && shm.deferred.is_none() && !shm.rx.may_be_ready() {
            break;
        }
        match shm.deferred.take().map_or_else(|| shm.rx.try_recv(), |message| Ok(Some(message))) {
            Ok(Some(message)) => {
                shm.busy_at = Some(now);
                if !engine.may_send(id, message.tag()) {
                    let shm = find(engine, id)?;
                    shm.deferred = Some(message);
                    shm.busy_at = None;
                    return Some(Check::Quiet);
                }
                found = Check::Messages;
                engine.receive_frame(id, message.tag(), &message);
            }
            Ok(None) if is_quiet => {
                shm.busy_at = None;
                shm.polling
                    .get_or_insert_with(|| io.submit(id, Op::poll(&shm.ready, Interest::Readable)));
                return Some(Check::Quiet);
            }
            Ok(None) => break,
            // A client that has only closed its sender may still get its replies.
            Err(error) if error.kind() == ErrorKind::Closed => {
                shm.has_ended = true;
                engine.end_input(id);
            }
            Err(_) => return None,
        }
    }
    Some(found)
}
