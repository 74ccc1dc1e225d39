//! Turns the records of a channel's ring into messages.

use std::os::fd::AsFd;

use super::progress::Source;
use crate::address::options::Options;
use crate::error::{Error, Result};
use crate::memory::backing;
use crate::memory::layout::{FIRST_LINE, SEGMENTS, kind};
use crate::memory::region::Region;
use crate::message::slots::Slots;
use crate::message::{Message, peer};
use crate::transport::Event;
use crate::transport::shm::connection::peer_process::Watcher;
use crate::transport::shm::fan_in::ring_receiver::{RingReader, RingReceiver, poll_briefly};
use crate::transport::shm::pool::mapped::Location;
use crate::transport::shm::ring::buffer::{Reader, Record};
use crate::wait::spin::WaitPolicy;

pub type RecordReader = Reader<Region>;

impl RingReader for RecordReader {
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

    /// Takes a message that fits one line.
    #[inline(always)]
    fn take_short(
        receiver: &mut RingReceiver<Self>,
        options: &Options,
        slots: &mut Slots,
        wait_policy: Option<&mut WaitPolicy>,
    ) -> Option<Message> {
        // All that does not depend on the message is done before the wait for it.
        let free_slot = slots.free_slot()?;
        let limit = options.max_message.min(FIRST_LINE) as u16;
        let cursor = receiver.ring.cursor();
        let header = poll_briefly(
            &receiver.link.region,
            &mut receiver.streak,
            wait_policy,
            #[inline(always)]
            || cursor.header(),
        )?;
        if !header.is_plain(limit) {
            return None;
        }
        let (mut message, position) =
            cursor.take_line(|line| free_slot.copy_line(header.tag(), line, header.len()));
        message.set_source(receiver.numbering.count());
        receiver.wake_sender(position);
        Some(message)
    }

    fn take(
        receiver: &mut RingReceiver<Self>,
        options: &Options,
        slots: &mut Slots,
        watcher: Watcher<'_>,
    ) -> Result<Option<Event>> {
        let RingReceiver { ring, link, pool, numbering, .. } = receiver;
        let start = ring.position();
        let Some(record) = ring.peek()? else {
            return Ok(None);
        };
        let header = record.header();
        // Whatever can fail for lack of resources comes before the record is taken, so that a later
        // receive can try it again.
        let has_fds = header.kind() & kind::WITH_FDS != 0;
        if has_fds {
            link.control.read_fds(watcher)?;
        }
        if header.kind() & kind::AFTER_MOVE != 0 {
            link.control.read_packets(true, watcher)?;
            let identity = link.control.identity_at(start);
            numbering.source = peer::Source::on_shm(numbering.source.id, identity, options);
        }
        let mut message = match header.kind() & !kind::FLAGS {
            kind::PLAIN => Some(slots.copy(header.tag(), record.payload())?),
            kind::POOLED => {
                let location = Location::from_words(&record.words::<5>()?);
                Some(pool.message(header.tag(), location, options, slots)?)
            }
            kind::ADD_SEGMENT => {
                let id = segment_id(&record)?;
                let file = link.control.read_fds(watcher)?.first();
                let file = file.ok_or_else(|| Error::corrupt("segment"))?;
                let mapping = backing::map_segment(file.as_fd(), options)?;
                let file = link.control.pending_fds.take().and_then(|fds| fds.into_iter().next());
                pool.set_segment(id, Some(mapping), file)?;
                None
            }
            kind::DROP_SEGMENT => {
                pool.set_segment(segment_id(&record)?, None, None)?;
                None
            }
            kind::SKIP => None,
            _ => return Err(Error::corrupt("record header")),
        };
        let fds = link.control.pending_fds.take_if(|_| has_fds);
        if let Some(message) = &mut message {
            message.set_source(numbering.count());
            if header.kind() & kind::STAMPED != 0 {
                message.take_stamp();
            }
            if let Some(fds) = fds {
                message.set_fds(fds);
            }
        }
        let position = record.take();
        receiver.wake_sender(position);
        Ok(Some(message.map_or(Event::Nothing, Event::Message)))
    }

    fn close(mut receiver: RingReceiver<Self>) -> Result<()> {
        receiver.link.close_receiving(&receiver.ring)
    }

    fn abandon(mut receiver: RingReceiver<Self>) {
        receiver.link.control.hang_up();
        receiver.link.close_reverse();
    }
}

impl RingReceiver<RecordReader> {
    /// Copies the next record out, if it is a message in the ring with no descriptors.
    #[inline(always)]
    pub fn take_plain(&mut self, options: &Options, slots: &mut Slots) -> Option<Message> {
        let record = self.ring.peek_plain(options.max_message)?;
        let mut message = slots.copy_small(record.header().tag(), record.payload());
        message.set_source(self.numbering.count());
        let position = record.take();
        self.wake_sender(position);
        Some(message)
    }

    /// Where the next record says that its message was copied to, if that is a large one.
    pub fn next_source(&mut self) -> Option<Source> {
        let record = self.ring.peek().ok()??;
        let is_pooled = record.header().kind() & !kind::FLAGS == kind::POOLED;
        let words = record.words::<5>().ok().filter(|_| is_pooled)?;
        let Location { segment, offset, .. } = Location::from_words(&words);
        Some(Source { number: words[4], segment, offset })
    }
}

fn segment_id(record: &Record<'_, Region>) -> Result<usize> {
    let [id] = record.words()?;
    if id < SEGMENTS as u64 { Ok(id as usize) } else { Err(Error::corrupt("segment number")) }
}
