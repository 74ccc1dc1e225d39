//! Turns the records of a ring into messages.

use std::os::fd::AsFd;

use crate::address::options::Options;
use crate::error::{Error, Result};
use crate::memory::backing;
use crate::memory::layout::{FIRST_LINE, Header, RECEIVER, SEGMENTS, SENDER, kind};
use crate::memory::region::Region;
use crate::message::Message;
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::transport::shm::connection::control::{Control, Watcher};
use crate::transport::shm::connection::link::share_cpu;
use crate::transport::shm::fan_in::ring_receiver::{RingReceiver, Track};
use crate::transport::shm::ring::buffer::{Corrupt, Reader, Record};
use crate::transport::shm::ring::wake_flag::WakeFlag;
use crate::wait::spin::WaitPolicy;

pub type Records = Reader<Region>;

impl Track for Records {
    const PEER: &str = "sender";
    const MOST_HELD: usize = 1 << 30;

    fn new(region: Region, _: &Options) -> Self {
        Self::new(region)
    }

    #[inline(always)]
    fn has_record(&self) -> bool {
        self.has_record()
    }

    fn position(&self) -> u64 {
        self.position()
    }

    fn audit(&self) -> Result<(), Corrupt> {
        self.audit()
    }

    fn is_at_end(&self) -> bool {
        self.is_at_end()
    }

    fn close(receiver: RingReceiver<Self>) -> Result<()> {
        receiver.link.close_receiving(&receiver.ring)
    }

    fn take(
        receiver: &mut RingReceiver<Self>,
        options: &Options,
        slots: &mut Slots,
        watcher: Watcher<'_>,
    ) -> Result<Option<Event>> {
        let Some(record) = receiver.ring.peek().map_err(|_| Error::corrupt("record header"))?
        else {
            return Ok(None);
        };
        let header = record.header();
        let control = &mut receiver.link.control;
        // Whatever can fail for lack of resources comes before the record is taken.
        let with_fds = header.kind() & kind::WITH_FDS != 0;
        if with_fds {
            control.parcel(watcher)?;
        }
        let message = match header.kind() & !kind::WITH_FDS {
            kind::PLAIN => Some(slots.copy(header.tag(), record.payload())?),
            kind::POOLED => {
                Some(receiver.pool.message(header.tag(), numbers(&record)?, options, slots)?)
            }
            kind::ADD_SEGMENT => {
                let [id] = numbers(&record)?;
                if id >= SEGMENTS {
                    return Err(Error::corrupt("segment number"));
                }
                let parcel = control.parcel(watcher)?;
                let file =
                    parcel.iter().flatten().next().ok_or_else(|| Error::corrupt("segment"))?;
                let mapping = backing::map_segment(file.as_fd(), options)?;
                *parcel = None;
                receiver.pool.set_segment(id, Some(mapping)).map(|()| None)?
            }
            kind::DROP_SEGMENT => {
                let [id] = numbers(&record)?;
                receiver.pool.set_segment(id, None).map(|()| None)?
            }
            kind::SKIP => None,
            _ => return Err(Error::corrupt("record header")),
        };
        let fds = if with_fds { control.parcel(watcher)?.take() } else { None };
        Plain { record, wake_flag: &mut receiver.wake_flag, control }.finish();
        let Some(mut message) = message else { return Ok(Some(Event::Nothing)) };
        if let Some(fds) = fds {
            message.set_fds(fds);
        }
        Ok(Some(Event::Message(message)))
    }
}

impl RingReceiver<Records> {
    /// The hot path: takes a message of up to `limit` bytes that fits one line. With `wait_policy`, it
    /// waits a few microseconds for one.
    #[inline(always)]
    pub fn take_short<T>(
        &mut self,
        limit: usize,
        wait_policy: Option<&mut WaitPolicy>,
        read: impl FnOnce(Header, &[u8; FIRST_LINE]) -> T,
    ) -> Option<T> {
        let limit = limit.min(FIRST_LINE) as u16;
        let cursor = self.ring.cursor();
        let header = match cursor.look() {
            Some(header) => {
                self.streak.found();
                header
            }
            None => {
                let wait_policy = wait_policy.filter(|wait_policy| wait_policy.would_spin())?;
                if share_cpu(&self.link.region, RECEIVER, SENDER) {
                    return None;
                }
                self.streak.caught_up();
                wait_policy.spin_briefly(|| cursor.look())?
            }
        };
        if !header.is_plain(limit) {
            return None;
        }
        let (value, position) = cursor.take_line(|line| read(header, line));
        if self.wake_flag.must_wake(position) {
            self.link.control.wake();
        }
        Some(value)
    }

    /// The next record, if it is a message in the ring, alone and of up to `limit` bytes.
    #[inline]
    pub fn plain(&mut self, limit: usize) -> Option<Plain<'_>> {
        let record = self.ring.peek().ok()??;
        let plain = record.header().is_plain(limit.try_into().unwrap_or(u16::MAX));
        plain.then_some(Plain {
            record,
            wake_flag: &mut self.wake_flag,
            control: &self.link.control,
        })
    }
}

/// A small message that is still in the ring.
pub struct Plain<'a> {
    record: Record<'a, Region>,
    wake_flag: &'a mut WakeFlag<Region>,
    control: &'a Control,
}

impl Plain<'_> {
    #[inline(always)]
    pub fn copy_out(self, slots: &mut Slots) -> Message {
        let tag = self.record.header().tag();
        self.lend(|bytes| slots.copy_small(tag, bytes))
    }

    #[inline(always)]
    pub fn lend<T>(self, read: impl FnOnce(&[u8]) -> T) -> T {
        let value = read(self.record.payload());
        self.finish();
        value
    }

    #[inline(always)]
    fn finish(self) {
        if self.wake_flag.must_wake(self.record.take()) {
            self.control.wake();
        }
    }
}

fn numbers<const N: usize>(record: &Record<'_, Region>) -> Result<[usize; N]> {
    let words = record.words().map_err(|_| Error::corrupt("record length"))?;
    Ok(words.map(|word| usize::try_from(word).unwrap_or(usize::MAX)))
}
