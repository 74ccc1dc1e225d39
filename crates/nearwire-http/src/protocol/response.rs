//! A response, before it is written in any version.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use http::header::CONTENT_TYPE;
use http::{HeaderName, HeaderValue, StatusCode};
use nearwire_proactor::{Bytes, Fd};

use crate::access_log::Entry;

pub struct Response {
    pub status: StatusCode,
    /// All but `Connection` and `Content-Length`, which the protocol adds.
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// The `Content-Length`. The answer to a HEAD has it too, with an empty body.
    pub len: Option<u64>,
    pub body: VecDeque<Piece>,
    pub entry: Option<Entry>,
}

/// A part of a body.
#[derive(Clone)]
pub enum Piece {
    Bytes(Bytes),
    File(Fd, Range<u64>),
}

impl Response {
    /// With no body and no length.
    pub fn new(status: StatusCode) -> Self {
        Self {
            status,
            headers: Vec::with_capacity(8),
            len: None,
            body: VecDeque::new(),
            entry: None,
        }
    }

    /// With a line of text that names the status.
    pub fn plain(status: StatusCode) -> Self {
        Self::new(status)
            .with(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"))
            .and(Piece::Bytes(format!("{status}\n").into()))
    }

    pub fn with(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.headers.push((name, value));
        self
    }

    /// Adds to the body.
    pub fn and(mut self, piece: Piece) -> Self {
        self.len = Some(self.len.unwrap_or(0) + piece.len());
        self.body.extend((piece.len() > 0).then_some(piece));
        self
    }
}

impl Piece {
    pub fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(_, range) => range.end - range.start,
        }
    }

    pub fn slice(&self, part: Range<u64>) -> Self {
        match self {
            Self::Bytes(bytes) => Self::Bytes(bytes.slice(part.start as usize..part.end as usize)),
            Self::File(fd, whole) => {
                Self::File(fd.clone(), whole.start + part.start..whole.start + part.end)
            }
        }
    }

    /// Takes up to `limit` bytes from its start. It is an error if the file has shrunk.
    pub fn take(&mut self, limit: usize) -> io::Result<Bytes> {
        let len = self.len().min(limit as u64) as usize;
        match self {
            Self::Bytes(bytes) => Ok(bytes.split_to(len)),
            Self::File(fd, range) => {
                let mut bytes = Vec::with_capacity(len);
                let space = rustix::buffer::spare_capacity(&mut bytes);
                if rustix::io::pread(fd, space, range.start)? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                bytes.truncate(len);
                range.start += bytes.len() as u64;
                Ok(bytes.into())
            }
        }
    }
}
