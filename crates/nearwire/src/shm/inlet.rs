//! The receiving end of one sender's ring.

use std::os::fd::AsFd;

use super::backing;
use super::bell::{Bell, Fence};
use super::control::{Control, Watcher};
use super::holdings::Holdings;
use super::layout::{FIRST_LINE, Header, RECEIVER, SENDER, kind};
use super::link::{Link, share_cpu};
use super::region::Region;
use super::ring::{Reader, Record};
use crate::end::{Limit, Turn};
use crate::message::{Message, Slots};
use crate::options::Options;
use crate::spin::{Patience, slip};
use crate::sys::barrier;
use crate::{Error, ErrorKind, Result};

/// After this many records in a row without a wait, the sender is taken to be streaming.
const STREAMING: u32 = 3;

#[derive(Debug)]
pub struct Inlet {
    ring: Reader<Region>,
    bell: Bell<Region>,
    /// Records in a row that were there without waiting.
    backlog: u32,
    /// Whether there is more to do than take records: the sender is gone, or `fault` is set.
    stirred: bool,
    fault: Option<Error>,
    /// Whether the flag is up, so that only the bell brings this inlet another turn.
    pub parked: bool,
    /// The position at the last [`is_idle`](Self::is_idle).
    seen: u64,
    pub link: Link,
    holdings: Holdings,
}

impl Inlet {
    pub fn new(link: Link) -> Self {
        Self {
            ring: Reader::new(link.region.clone()),
            bell: link.bell(RECEIVER, SENDER),
            stirred: link.control.died_unseen(),
            backlog: 0,
            fault: None,
            parked: false,
            seen: u64::MAX,
            holdings: Holdings::new(link.region.clone()),
            link,
        }
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.ring.has_record() || self.stirred
    }

    /// Whether nothing was taken since the last call.
    pub fn is_idle(&mut self) -> bool {
        std::mem::replace(&mut self.seen, self.ring.position()) == self.ring.position()
    }

    #[inline]
    pub fn shares_cpu(&self) -> bool {
        share_cpu(&self.link.region, RECEIVER, SENDER)
    }

    pub fn holds_messages(&self) -> bool {
        !self.holdings.is_empty()
    }

    pub fn raise_flag(&mut self) -> Fence {
        self.bell.raise(self.ring.position() + 1)
    }

    pub fn lower_flag(&mut self) {
        self.bell.lower();
    }

    pub fn arrive(&mut self, watcher: Watcher<'_>) -> Result<()> {
        self.bell.moved(barrier::enrol());
        self.link.control.find_process(watcher)?;
        self.stirred |= self.link.control.died_unseen();
        self.link.control.announce_move(true)
    }

    /// Looks for damage that would keep the ring empty for ever.
    pub fn audit(&mut self) {
        if self.ring.audit().is_err() {
            self.stir(Error::corrupt("record header"));
        }
    }

    /// Handles an event on the socket, or if `of_process`, on the pidfd.
    pub fn hear(&mut self, of_process: bool, watcher: Watcher<'_>) {
        match self.link.control.hear(of_process, watcher) {
            // A sender publishes one parcel's record before it sends the next parcel.
            Ok(false) if !self.ring.has_record() => self.stir(Error::corrupt("order of packets")),
            Ok(_) => self.stirred |= self.link.control.is_gone(),
            Err(error) => self.stir(error),
        }
    }

    fn stir(&mut self, fault: Error) {
        self.fault = Some(fault);
        self.stirred = true;
    }

    /// The hot path: takes a message of up to `limit` bytes that fits one line. With `patience`, it
    /// waits a few microseconds for one.
    #[inline(always)]
    pub fn take_short<T>(
        &mut self,
        limit: usize,
        patience: Option<&mut Patience>,
        read: impl FnOnce(Header, &[u8; FIRST_LINE]) -> T,
    ) -> Option<T> {
        let limit = limit.min(FIRST_LINE) as u16;
        let cursor = self.ring.cursor();
        let header = match cursor.look() {
            Some(header) => {
                self.backlog = self.backlog.saturating_add(1);
                header
            }
            None => {
                let patience = patience.filter(|patience| patience.is_keen())?;
                if share_cpu(&self.link.region, RECEIVER, SENDER) {
                    return None;
                }
                if std::mem::take(&mut self.backlog) >= STREAMING {
                    slip();
                }
                patience.spin_briefly(|| cursor.look())?
            }
        };
        if !header.is_plain(limit) {
            return None;
        }
        let (value, position) = cursor.take_line(|line| read(header, line));
        if self.bell.must_ring(position) {
            self.link.control.ring();
        }
        Some(value)
    }

    /// The next record, if it is a message in the ring, alone and of up to `limit` bytes.
    #[inline]
    pub fn plain(&mut self, limit: usize) -> Option<Plain<'_>> {
        let record = self.ring.peek().ok()??;
        let plain = record.header().is_plain(limit.try_into().unwrap_or(u16::MAX));
        plain.then_some(Plain { record, bell: &mut self.bell, control: &self.link.control })
    }

    /// Takes a record of any kind, or reports the sender's end. After an `Err` the inlet goes on.
    pub fn turn(
        &mut self,
        options: &Options,
        slots: &mut Slots,
        watcher: Watcher<'_>,
    ) -> Result<Turn> {
        match self.try_turn(options, slots, watcher) {
            Err(error) if !matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::TooLarge) => {
                Ok(Turn::Failed(error))
            }
            turn => turn,
        }
    }

    fn try_turn(
        &mut self,
        options: &Options,
        slots: &mut Slots,
        watcher: Watcher<'_>,
    ) -> Result<Turn> {
        let Some(record) = self.ring.peek().map_err(|_| Error::corrupt("record header"))? else {
            return self.after_last_record(watcher);
        };
        let header = record.header();
        let control = &mut self.link.control;
        // Whatever can fail for lack of resources comes before the record is taken.
        let with_fds = header.kind() & kind::WITH_FDS != 0;
        if with_fds {
            control.parcel(watcher)?;
        }
        let message = match header.kind() & !kind::WITH_FDS {
            kind::PLAIN => Some(slots.copy(header.tag(), record.payload())?),
            kind::POOLED => {
                let place @ [_, _, len, _] = numbers(&record)?;
                let copied =
                    len <= options.max_message && (options.copy || self.holdings.is_full());
                let copy = copied
                    .then(|| slots.copy(header.tag(), self.holdings.view(place)?))
                    .transpose()?;
                // Once it is copied, holding it is only the way to return its ticket.
                let held = self.holdings.hold(place)?;
                Some(copy.unwrap_or_else(|| slots.hold(header.tag(), held)))
            }
            kind::ADD_SEGMENT => {
                let [id] = numbers(&record)?;
                let parcel = control.parcel(watcher)?;
                let file =
                    parcel.iter().flatten().next().ok_or_else(|| Error::corrupt("segment"))?;
                let mapping = backing::map_segment(file.as_fd(), options)?;
                *parcel = None;
                self.holdings.set_segment(id, Some(mapping)).map(|()| None)?
            }
            kind::DROP_SEGMENT => {
                let [id] = numbers(&record)?;
                self.holdings.set_segment(id, None).map(|()| None)?
            }
            kind::SKIP => None,
            _ => return Err(Error::corrupt("record header")),
        };
        let fds = if with_fds { control.parcel(watcher)?.take() } else { None };
        Plain { record, bell: &mut self.bell, control }.finish();
        let Some(mut message) = message else { return Ok(Turn::Nothing) };
        if let Some(fds) = fds {
            message.set_fds(fds);
        }
        if message.len() > options.max_message {
            let remedy =
                "it was skipped; raise ?max_message here, or give the sender the same limit";
            return Err(Limit { bytes: options.max_message, remedy }.error(message.len() as u64));
        }
        Ok(Turn::Message(message))
    }

    fn after_last_record(&mut self, watcher: Watcher<'_>) -> Result<Turn> {
        // A lack of descriptors may have passed since it was noted.
        let starved = self.fault.take_if(|fault| fault.kind() == ErrorKind::Exhausted).is_some();
        if starved || self.link.control.died_unseen() {
            self.hear(true, watcher);
        }
        self.stirred = self.link.control.is_gone() || self.link.control.died_unseen();
        if let Some(fault) = self.fault.take() {
            return Err(fault);
        }
        if !self.link.control.is_gone() {
            return Ok(Turn::Nothing);
        }
        // The mark is read first: it makes the records before it visible.
        let closed = self.link.has_closed(SENDER)?;
        if self.ring.has_record() {
            return Ok(Turn::Nothing);
        }
        if self.ring.audit().is_err() || (closed && !self.ring.is_at_end()) {
            return Err(Error::corrupt("record header"));
        }
        if closed {
            return Ok(Turn::Closed);
        }
        let cause = format!("{} died", self.link.control.describe("sender"));
        Err(Error::new(ErrorKind::PeerLost, cause)
            .remedy("all that it sent has been received; restart it to go on"))
    }
}

/// A small message that is still in the ring.
pub struct Plain<'a> {
    record: Record<'a, Region>,
    bell: &'a mut Bell<Region>,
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
        if self.bell.must_ring(self.record.take()) {
            self.control.ring();
        }
    }
}

fn numbers<const N: usize>(record: &Record<'_, Region>) -> Result<[usize; N]> {
    let words = record.words().map_err(|_| Error::corrupt("record length"))?;
    Ok(words.map(|word| usize::try_from(word).unwrap_or(usize::MAX)))
}
