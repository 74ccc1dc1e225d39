//! A sender's wait for its receiver to take messages, in a call or in another event loop.

use std::time::Duration;

use nearwire_sys::clock::Tick;

use super::record_writer::RecordWriter;
use crate::address::options::Wait;
use crate::error::Result;
use crate::transport::shm::ring::room_wait::{RingWriter, RoomWait};
use crate::wait::deadline::Deadline;
use crate::wait::spin::BATCH_WAIT;
use crate::wait::wakeup::Wakeup;

#[derive(Debug)]
pub struct SenderWait {
    steps: RoomWait,
    /// The receiver's position that the last wait was for.
    wanted: u64,
    /// Whether [`arm`](Self::arm) has left the wake-up flag raised.
    is_armed: bool,
}

impl SenderWait {
    pub fn new(wait: Wait) -> Self {
        Self { steps: RoomWait::new(wait), wanted: 0, is_armed: false }
    }

    /// Waits until the receiver reaches `room`. If it has to wait at all, it first waits a moment
    /// for the further position `batch`. `last_len` is as for [`RoomWait::spin`].
    pub fn for_room(
        &mut self,
        writer: &mut RecordWriter,
        room: u64,
        batch: u64,
        last_len: usize,
        deadline: &mut Deadline,
    ) -> Result<()> {
        if room <= writer.ring.taken() {
            return Ok(());
        }
        let moment = deadline.within(BATCH_WAIT);
        if batch > room && !moment.is_zero() && writer.refresh()? < room {
            self.until(writer, batch, last_len, &mut Deadline::In(moment))?;
        }
        if !self.until(writer, room, last_len, deadline)? {
            return Err(deadline.no_room());
        }
        // The receiver may have made room and then gone.
        writer.fail_if_gone()
    }

    /// Waits until the receiver reaches `position`. False if the deadline passes first.
    pub fn until(
        &mut self,
        writer: &mut RecordWriter,
        position: u64,
        last_len: usize,
        deadline: &mut Deadline,
    ) -> Result<bool> {
        self.wanted = position;
        loop {
            // The position is read second. Otherwise a receiver that took its last message and
            // closed between the two reads would seem to have left that message.
            let is_there = writer.fail_if_gone();
            if writer.has_taken(position)? {
                return Ok(true);
            }
            is_there?;
            if self.steps.spin(writer, position, last_len, deadline) {
                continue;
            }
            let left = deadline.left();
            if left == Some(Duration::ZERO) {
                // A dead receiver is a better error than a timeout.
                if writer.receiver.checked != Tick::now() {
                    writer.receiver.poll()?;
                }
                if !writer.receiver.link.control.is_gone() {
                    return Ok(false);
                }
            } else if self.steps.sleeps() {
                let must_sleep = self.steps.request_wake(writer, position);
                let timeout = self.steps.cap(left);
                let slept = if must_sleep { writer.receiver.sleep(timeout) } else { Ok(()) };
                writer.wake_flag().lower();
                slept?;
            } else {
                writer.receiver.poll()?;
            }
        }
    }

    /// What to sleep on after a wait ran out of time. `None` if another is worth trying at once.
    pub fn arm<'a>(&mut self, writer: &'a mut RecordWriter) -> Option<Wakeup<'a>> {
        let was_reported = writer.receiver.has_reported_failure();
        if writer.receiver.poll().and_then(|()| writer.fail_if_gone()).is_err() {
            if !was_reported {
                writer.receiver.mark_failure_unreported();
            }
            return None;
        }
        // If the ring had room, it was the socket that had none, and no wake-up comes for that.
        if self.wanted <= writer.ring.taken() {
            return Some(Wakeup::timed(Wakeup::RETRY));
        }
        // The next send must take the slow path, which calls `disarm`.
        self.is_armed = true;
        writer.receiver.checked = Tick::STALE;
        let must_sleep = self.steps.request_wake(writer, self.wanted);
        must_sleep
            .then(|| Wakeup::on(writer.receiver.link.control.fds()).within(self.steps.cap(None)))
    }

    pub fn disarm(&mut self, writer: &mut RecordWriter) {
        if std::mem::take(&mut self.is_armed) {
            writer.wake_flag().lower();
        }
    }
}
