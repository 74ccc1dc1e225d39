//! The sending end of a record mechanism.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;

use nearwire_wire::chunk::{self, Piece};
use rustix::io::Errno;

use super::Medium;
use crate::address::options::{Options, Wait};
use crate::error::{Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::room::Room;
use crate::transport::{Batch, Outgoing, Tx, send_each};
use crate::wait::deadline::Deadline;
use crate::wait::linger::{left_after, linger};
use crate::wait::retry::until_drained;
use crate::wait::write_retry::WriteRetry;

/// Larger pieces are no faster, and this size fits a peer whose socket has the default buffer.
const LARGEST_PIECE: usize = 64 << 10;
/// Records offered to one system call.
const BATCH: usize = 64;

pub struct Writer<M> {
    medium: M,
    wait: Wait,
    tags: bool,
    /// With `?chunk`: the id of the last message.
    id: Option<u64>,
    /// A message that a timeout cut short: its next piece, and all its bytes.
    pending: Option<(Piece, Vec<u8>)>,
}

impl<M: Medium> Writer<M> {
    pub fn boxed(medium: M, options: &Options) -> Result<Tx> {
        if options.chunk && medium.limit().bytes <= chunk::HEADER {
            let cause = format!("?chunk needs records of more than {} bytes", chunk::HEADER);
            return Err(Error::new(ErrorKind::Unsupported, cause)
                .remedy("make the queue again with larger messages"));
        }
        let tags = options.chunk || options.scheme.capabilities().tags;
        let id = options.chunk.then(nearwire_sys::random);
        Ok(Box::new(Self { medium, wait: options.wait, tags, id, pending: None }))
    }

    /// Repeats a write until the kernel takes it.
    fn persist<T>(
        &mut self,
        deadline: &mut Deadline,
        mut write: impl FnMut(&mut M, bool) -> Result<T, Errno>,
    ) -> Result<T> {
        let mut retry = WriteRetry::new(self.wait, deadline);
        loop {
            match write(&mut self.medium, retry.blocks()) {
                Ok(value) => return Ok(value),
                Err(errno) => match self.medium.explain(errno) {
                    Some(error) => return Err(error),
                    None => retry.wait(errno, self.medium.fd())?,
                },
            }
        }
    }

    /// Sends the rest of a message that a timeout cut short.
    fn finish_message(&mut self) -> Result<()> {
        if self.pending.is_none() {
            return Ok(());
        }
        self.medium.widen(Room::ForTail);
        linger(|deadline| {
            let flushed = self.flush(deadline);
            let left = |(piece, _): &(Piece, _)| (piece.len - piece.offset) as usize;
            left_after(flushed, self.pending.as_ref().map_or(0, left))
        })
    }

    /// Sends `whole` from `piece` on. The descriptors go with the last piece.
    fn send_pieces(
        &mut self,
        piece: &mut Piece,
        whole: &[u8],
        fds: &[BorrowedFd<'_>],
        deadline: &mut Deadline,
    ) -> Result<()> {
        let most = self.medium.limit().bytes.min(LARGEST_PIECE) - chunk::HEADER;
        loop {
            let rest = &whole[piece.offset as usize..];
            let (header, bytes, last) =
                (piece.encode(), &rest[..rest.len().min(most)], rest.len() <= most);
            let (parts, fds) = ([&header, bytes].map(IoSlice::new), if last { fds } else { &[] });
            self.persist(deadline, |medium, block| medium.put(piece.tag, &parts, fds, block))?;
            piece.offset += bytes.len() as u64;
            if last {
                return Ok(());
            }
        }
    }
}

impl<M: Medium> Outgoing for Writer<M> {
    fn limit(&self) -> Option<Limit> {
        self.id.is_none().then(|| self.medium.limit())
    }

    /// Once any of a message is written it counts as queued, and the rest follows later.
    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        fds: &[BorrowedFd<'_>],
        mut deadline: Deadline,
    ) -> Result<()> {
        if tag != 0 && !self.tags {
            let error = Error::new(ErrorKind::Unsupported, "a plain record has no place for a tag");
            return Err(
                error.remedy("put it in the message, or on a Unix socket give both ends ?chunk")
            );
        }
        let Some(id) = &mut self.id else {
            return self.persist(&mut deadline, |medium, block| {
                medium.put(tag, &[IoSlice::new(payload)], fds, block)
            });
        };
        *id = id.wrapping_add(1);
        let mut piece = Piece { id: *id, len: payload.len() as u64, offset: 0, tag };
        self.flush(&mut deadline)?;
        let mut kept = Vec::new();
        if !deadline.is_endless() {
            // After the first piece it would be too late to refuse the message.
            crate::message::alloc::reserve(&mut kept, payload.len())?;
        }
        match self.send_pieces(&mut piece, payload, fds, &mut deadline) {
            // The descriptors could not be kept for the last piece.
            Err(error) if error.is_wait() && piece.offset > 0 && fds.is_empty() => {
                kept.extend_from_slice(payload);
                self.pending = Some((piece, kept));
                Ok(())
            }
            sent => sent,
        }
    }

    fn send_batch(&mut self, batch: Batch<'_, '_>) -> Result<()> {
        if self.id.is_some() {
            return send_each(self, batch);
        }
        let mut records = Vec::with_capacity(BATCH);
        loop {
            records.extend((&mut *batch).take(BATCH - records.len()));
            if records.is_empty() {
                return Ok(());
            }
            let sent = self
                .persist(&mut Deadline::Never, |medium, block| medium.put_many(&records, block))?;
            records.drain(..sent);
        }
    }

    fn flush(&mut self, deadline: &mut Deadline) -> Result<()> {
        let Some((mut piece, whole)) = self.pending.take() else { return Ok(()) };
        let sent = self.send_pieces(&mut piece, &whole, &[], deadline);
        self.pending = sent.is_err().then_some((piece, whole));
        sent
    }

    fn drain(&mut self, mut deadline: Deadline) -> Result<()> {
        self.flush(&mut deadline)?;
        until_drained(&mut deadline, || self.medium.is_drained())
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.medium.fd()
    }

    fn abort(&mut self) {
        let is_whole = self.finish_message().is_ok();
        self.medium.widen(Room::ForSign);
        // Only a receiver of chunks is sure to be Nearwire's, and to know the record for what it is.
        if let (false, true, Some(id)) = (self.medium.signal_abort(), is_whole, self.id) {
            let record = Piece::abort_record(id.wrapping_add(1));
            let put = |medium: &mut M, _| medium.put(0, &[IoSlice::new(&record)], &[], false);
            let _ = linger(|deadline| left_after(self.persist(deadline, put), 1));
        }
        let _ = self.medium.close_output();
    }

    fn close(&mut self) -> Result<()> {
        let finished = self.finish_message();
        finished.and(self.medium.close_output())
    }

    fn use_reserve(&self) {
        self.medium.widen(Room::ForSign);
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        self.medium.abort_flag()
    }
}
