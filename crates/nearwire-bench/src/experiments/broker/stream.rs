//! A blocking TCP connection that reads into one buffer and writes without copying.

use std::io::{IoSlice, Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};

/// Where reads start. See [`nearwire_wire::frame::lead`].
const LEAD: usize = 2048;

pub struct Stream {
    pub socket: TcpStream,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Stream {
    pub fn connect(port: u16, size: usize) -> Result<Self> {
        let socket = TcpStream::connect(("127.0.0.1", port))?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, buffer: vec![0; 2 * size + (128 << 10)], start: LEAD, end: LEAD })
    }

    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
    }

    /// Reads until `len` bytes are unread.
    pub fn fill(&mut self, len: usize) -> Result<()> {
        if self.start == self.end || self.start + len > self.buffer.len() {
            self.buffer.copy_within(self.start..self.end, LEAD);
            (self.start, self.end) = (LEAD, LEAD + self.end - self.start);
        }
        while self.end - self.start < len {
            let count = self.socket.read(&mut self.buffer[self.end..])?;
            ensure!(count > 0, "the broker closed the connection");
            self.end += count;
        }
        Ok(())
    }

    pub fn send(&self, parts: &[&[u8]]) -> Result<()> {
        let mut slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let count = (&self.socket).write_vectored(rest)?;
            IoSlice::advance_slices(&mut rest, count);
        }
        Ok(())
    }
}
