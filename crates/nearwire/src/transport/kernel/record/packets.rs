//! Record sockets: `seqpacket`, `dgram` and `udp`.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use nearwire_sys::socket::Received;
use rustix::io::Errno;
use rustix::net::{AddressFamily, MMsgHdr, SendAncillaryBuffer, SendFlags, sockopt};

use super::Medium;
use crate::address::options::Options;
use crate::address::scheme::Scheme;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::access::Access;
use crate::transport::kernel::room::Room;
use crate::transport::kernel::schemes::datagram_source;
use crate::transport::kernel::socket::Socket;
use crate::transport::kernel::socket_file::SocketFile;
use crate::transport::kernel::source::Source;

/// A Unix record is at most the send buffer less this.
const UNIX_OVERHEAD: usize = 32;
/// The kernel needs contiguous memory for a record, and never has more than this in one piece.
const LARGEST_UNIX: usize = 4 << 20;

/// How many datagrams of strangers one read passes over, so that they cannot outlast a timeout.
const MOST_REFUSED: usize = 1024;

pub struct Packets {
    // Removed before the socket closes, so that it never looks stale.
    pub file: Option<SocketFile>,
    /// Whose datagrams count, if not everybody's.
    pub access: Option<Access>,
    /// For a sender of datagrams, its receiver's file.
    pub peer_path: Option<PathBuf>,
    socket: Socket,
    limit: Limit,
    buffer: Vec<u8>,
}

impl Packets {
    pub fn new(socket: Socket, options: &Options) -> Result<Self> {
        let limit = if socket.scheme() == Scheme::Udp {
            let v6 = sockopt::socket_domain(&socket) == Ok(AddressFamily::INET6);
            Limit { bytes: if v6 { 65_527 } else { 65_507 }, remedy: "split it, or use tcp://" }
        } else {
            let size =
                || sockopt::socket_send_buffer_size(&socket).doing("read a socket's buffer size");
            if let Some(wanted) =
                options.record_size().map(|bytes| bytes.min(LARGEST_UNIX) + UNIX_OVERHEAD)
                && wanted > size()?
            {
                sockopt::set_socket_send_buffer_size(&socket, wanted)
                    .doing("set a socket's buffer size")?;
            }
            let remedy = "give both ends ?chunk, or a ?max_message of up to 4MiB and twice net.core.wmem_max";
            Limit { bytes: (size()? - UNIX_OVERHEAD).min(LARGEST_UNIX), remedy }
        };
        Ok(Self { file: None, access: None, peer_path: None, socket, limit, buffer: Vec::new() })
    }

    fn admits(&self, read: &Received) -> bool {
        self.access.is_none_or(|access| read.sender.is_some_and(|sender| access.admits(sender)))
    }

    fn is_end(&self, read: &Received) -> bool {
        read.len == 0
            && self.socket.scheme() == Scheme::Seqpacket
            && (!read.stamped || self.socket.note_abort_sign(&read.fds))
    }
}

impl Medium for Packets {
    fn limit(&self) -> Limit {
        self.limit
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn put(
        &mut self,
        _: u8,
        parts: &[IoSlice<'_>],
        fds: &[BorrowedFd<'_>],
        block: bool,
    ) -> Result<(), Errno> {
        self.socket.write(parts, fds, block).map(drop)
    }

    fn put_many(&mut self, records: &[&[u8]], block: bool) -> Result<usize, Errno> {
        let parts: Vec<_> = records.iter().map(|record| [IoSlice::new(record)]).collect();
        let mut controls: Vec<_> = records.iter().map(|_| SendAncillaryBuffer::default()).collect();
        let header = |(part, control)| MMsgHdr::new(<[_; 1]>::as_slice(part), control);
        let mut headers: Vec<_> = parts.iter().zip(&mut controls).map(header).collect();
        let flags =
            if block { SendFlags::NOSIGNAL } else { SendFlags::NOSIGNAL | SendFlags::DONTWAIT };
        self.socket.note(rustix::net::sendmmsg(&self.socket, &mut headers, flags))
    }

    fn get(&mut self, block: bool) -> Result<Option<(u8, Received)>, Errno> {
        if self.buffer.is_empty() {
            // Zeroed memory costs nothing until it is written.
            self.buffer = vec![0; self.limit.bytes];
        }
        // The kernel looks at the queue first and at the hang-up second, so a last record can slip
        // in between. Only a second end is the real one.
        let (mut ends, mut refused) = (0, 0);
        while ends < 2 {
            match self.socket.read(&mut self.buffer, block) {
                // These are about what this side sent, and come ahead of records still to be read.
                Err(Errno::CONNRESET | Errno::CONNREFUSED) => {}
                Ok(read) if self.is_end(&read) => ends += 1,
                Ok(read) if !self.admits(&read) && refused < MOST_REFUSED => refused += 1,
                Ok(read) if !self.admits(&read) => return Err(Errno::AGAIN),
                read => return read.map(|read| Some((0, read))),
            }
        }
        Ok(None)
    }

    fn bytes(&self) -> &[u8] {
        &self.buffer
    }

    fn is_drained(&self) -> Result<bool> {
        self.socket.is_drained()
    }

    fn explain(&self, errno: Errno) -> Option<Error> {
        match errno {
            Errno::CONNREFUSED if self.socket.scheme() == Scheme::Udp => Some(
                Error::new(
                    ErrorKind::Closed,
                    "nobody took an earlier message, and this one was not sent",
                )
                .remedy("start the receiver; this sender can go on"),
            ),
            Errno::PIPE | Errno::CONNRESET | Errno::CONNREFUSED | Errno::NOTCONN => {
                Some(Error::receiver_gone())
            }
            _ => None,
        }
    }

    fn widen(&self, room: Room) {
        self.socket.widen(room);
    }

    fn signal_abort(&self) -> bool {
        self.socket.rename_as_aborted() || self.socket.send_abort_sign()
    }

    fn sender_aborted(&self) -> bool {
        self.socket.peer_aborted()
    }

    fn close_output(&mut self) -> Result<()> {
        self.socket.close_output()
    }

    fn close_input(&mut self) -> Result<()> {
        // Only a read shows an empty record. It comes second, since a sender would take it for a receive.
        let is_lost = self.socket.close_input()
            && (self.socket.has_input() || matches!(self.get(false), Ok(Some(_))));
        if is_lost { Err(Error::untaken()) } else { Ok(()) }
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        let own_path = self.file.as_ref().map(|file| file.path().to_owned());
        own_path.or_else(|| self.peer_path.clone()).map(AbortFlag::File)
    }

    fn successor(&mut self) -> Result<Option<Box<dyn Source>>> {
        let Some(file) = &self.file else { return Ok(None) };
        if !file.is_missing()? {
            return Ok(None);
        }
        let successor = datagram_source(file.address())?;
        self.file = None;
        Ok(Some(successor))
    }
}
