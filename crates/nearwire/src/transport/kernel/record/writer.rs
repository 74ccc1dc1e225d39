//! The sending end of a record mechanism.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;

use nearwire_wire::chunk::{self, Piece};
use rustix::io::Errno;

use super::io::{Record, RecordIo};
use crate::address::options::{Options, Wait};
use crate::address::scheme::Scheme;
use crate::error::{Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::receiver_gone;
use crate::transport::kernel::reserve::Reserve;
use crate::transport::kernel::socket::io::Socket;
use crate::transport::{Batch, Outgoing, Tx, send_each};
use crate::wait::deadline::Deadline;
use crate::wait::linger::{left_after, linger};
use crate::wait::retry::until_drained;
use crate::wait::write_retry::WriteRetry;

/// Larger pieces are no faster, and this size fits a peer whose socket has the default buffer.
const LARGEST_PIECE: usize = 64 << 10;
/// Records offered to one system call.
const BATCH: usize = 64;

pub struct RecordWriter<Io> {
    io: Io,
    scheme: Scheme,
    wait: Wait,
    /// With `?chunk`: the id of the last message.
    id: Option<u64>,
    /// A message that a timeout cut short: its next piece, and all its bytes.
    pending: Option<(Piece, Vec<u8>)>,
}

impl<Io: RecordIo> RecordWriter<Io> {
    pub fn boxed(io: Io, options: &Options) -> Result<Tx> {
        if options.chunk && io.limit().bytes <= chunk::HEADER {
            let cause = format!("?chunk needs records of more than {} bytes", chunk::HEADER);
            return Err(Error::new(ErrorKind::Unsupported, cause)
                .remedy("make the queue again with larger messages"));
        }
        let id = options.chunk.then(nearwire_sys::random);
        let (scheme, wait) = (options.scheme, options.wait);
        Ok(Box::new(Self { io, scheme, wait, id, pending: None }))
    }

    /// Repeats a write until the kernel takes it.
    fn retrying<T>(
        &mut self,
        deadline: &mut Deadline,
        mut write: impl FnMut(&mut Io, bool) -> Result<T, Errno>,
    ) -> Result<T> {
        let mut retry = WriteRetry::new(self.wait, deadline);
        loop {
            match write(&mut self.io, retry.blocks()) {
                Ok(value) => return Ok(value),
                Err(errno) => match receiver_gone::explain(errno, self.scheme) {
                    Some(error) => return Err(error),
                    None => retry.wait(errno, self.io.fd())?,
                },
            }
        }
    }

    fn grow_buffer(&self, reserve: Reserve) {
        if let Some(socket) = self.io.socket() {
            reserve.grow_socket(socket, false);
        }
    }

    /// Sends the rest of a message that a timeout cut short.
    fn finish_message(&mut self) -> Result<()> {
        if self.pending.is_none() {
            return Ok(());
        }
        self.grow_buffer(Reserve::Part);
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
        let most = self.io.limit().bytes.min(LARGEST_PIECE) - chunk::HEADER;
        loop {
            let rest = &whole[piece.offset as usize..];
            let is_last = rest.len() <= most;
            let (bytes, fds) = if is_last { (rest, fds) } else { (&rest[..most], &[][..]) };
            let header = piece.encode();
            let record = Record { tag: piece.tag, parts: &[&header, bytes].map(IoSlice::new), fds };
            self.retrying(deadline, |io, block| io.send(record, block))?;
            piece.offset += bytes.len() as u64;
            if is_last {
                return Ok(());
            }
        }
    }
}

impl<Io: RecordIo> Outgoing for RecordWriter<Io> {
    fn limit(&self) -> Option<Limit> {
        self.id.is_none().then(|| self.io.limit())
    }

    /// Once any of a message is written it counts as queued, and the rest follows later.
    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        fds: &[BorrowedFd<'_>],
        mut deadline: Deadline,
    ) -> Result<()> {
        if tag != 0 && self.id.is_none() && !self.scheme.capabilities().tags {
            let error = Error::new(ErrorKind::Unsupported, "a plain record has no place for a tag");
            return Err(
                error.remedy("put it in the message, or on a Unix socket give both ends ?chunk")
            );
        }
        let Some(id) = &mut self.id else {
            let record = Record { tag, parts: &[IoSlice::new(payload)], fds };
            return self.retrying(&mut deadline, |io, block| io.send(record, block));
        };
        *id = id.wrapping_add(1);
        let mut piece = Piece { id: *id, len: payload.len() as u64, offset: 0, tag };
        self.flush(&mut deadline)?;
        let mut kept = Vec::new();
        if !deadline.is_endless() {
            // Get the memory for a rest now. After the first piece, it is too late to fail.
            crate::message::alloc::reserve(&mut kept, payload.len())?;
        }
        match self.send_pieces(&mut piece, payload, fds, &mut deadline) {
            // A message with descriptors fails instead: they are only borrowed, and so cannot wait
            // for the last piece.
            Err(error) if error.is_wait() && piece.offset > 0 && fds.is_empty() => {
                kept.extend_from_slice(payload);
                self.pending = Some((piece, kept));
                Ok(())
            }
            sent => sent,
        }
    }

    fn send_batch(&mut self, batch: Batch<'_, '_>) -> Result<()> {
        if self.id.is_some() || self.io.socket().is_none() {
            return send_each(self, batch);
        }
        let mut records = Vec::with_capacity(BATCH);
        loop {
            records.extend((&mut *batch).take(BATCH - records.len()));
            if records.is_empty() {
                return Ok(());
            }
            let sent = self.retrying(&mut Deadline::Never, |io, block| {
                io.socket().ok_or(Errno::NOTSOCK)?.write_many(&records, block)
            })?;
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
        until_drained(&mut deadline, || self.io.is_drained())
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.io.fd()
    }

    fn abort(&mut self) {
        let is_whole = self.finish_message().is_ok();
        self.grow_buffer(Reserve::All);
        let signal = |socket: &Socket| socket.rename_as_aborted() || socket.send_abort_marker();
        let is_shown = self.io.socket().is_some_and(signal);
        // Otherwise it takes a record. Only a receiver of chunks is sure to be Nearwire's, and so
        // not to take that for a message. A message that was cut shows the failure by itself.
        if !is_shown
            && is_whole
            && let Some(id) = self.id
        {
            let bytes = Piece::abort_record(id.wrapping_add(1));
            let record = Record { tag: 0, parts: &[IoSlice::new(&bytes)], fds: &[] };
            let send = |io: &mut Io, _| io.send(record, false);
            let _ = linger(|deadline| left_after(self.retrying(deadline, send), 1));
        }
        let _ = self.io.close_output();
    }

    fn close(&mut self) -> Result<()> {
        let finished = self.finish_message();
        finished.and(self.io.close_output())
    }

    fn use_reserve(&self) {
        self.grow_buffer(Reserve::All);
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        self.io.abort_flag()
    }
}
