//! A response, before it is written in any version.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use http::header::CONTENT_TYPE;
use http::{HeaderName, HeaderValue, StatusCode};
use nearwire_proactor::Bytes;

use super::prepared::Prepared;
use crate::access_log::Entry;
use crate::disk::buffers;
use crate::disk::download::Download;
use crate::disk::snapshot::Snapshot;

pub struct Response {
    pub status: StatusCode,
    /// All but `Connection` and `Content-Length`, which the protocol adds.
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// The `Content-Length`. The answer to a HEAD has it too, with an empty body.
    pub len: Option<u64>,
    pub body: VecDeque<Piece>,
    /// Set if the body is all of a cached file.
    pub prepared: Option<Arc<Prepared>>,
    pub entry: Option<Entry>,
}

/// A part of a body.
pub enum Piece {
    Bytes(Bytes),
    Snapshot(Arc<Snapshot>, Range<u64>),
    File(Download),
}

impl Response {
    /// With no body and no length.
    pub fn new(status: StatusCode) -> Self {
        Self {
            status,
            headers: Vec::with_capacity(8),
            len: None,
            body: VecDeque::new(),
            prepared: None,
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
            Self::Snapshot(_, range) => range.end - range.start,
            Self::File(download) => download.len(),
        }
    }

    /// Takes up to `limit` bytes from its start. After `None`, the waker says when to call again.
    /// It is an error if the file has changed.
    pub fn take(
        &mut self,
        limit: usize,
        waker: impl FnOnce() -> Option<Waker>,
    ) -> io::Result<Option<Bytes>> {
        let len = self.len().min(limit as u64) as usize;
        match self {
            Self::Bytes(bytes) => Ok(Some(bytes.split_to(len))),
            Self::Snapshot(snapshot, range) => {
                let mut bytes = buffers::take(len);
                let space = rustix::buffer::spare_capacity(&mut bytes);
                rustix::io::pread(&snapshot.fd, space, range.start)?;
                bytes.truncate(len);
                range.start += bytes.len() as u64;
                Ok(Some(buffers::lend(bytes)))
            }
            Self::File(download) => download.take(len, waker),
        }
    }
}

/// Makes a header value of text that is known to have no control character.
pub fn text(value: String) -> HeaderValue {
    value.try_into().unwrap_or(HeaderValue::from_static(""))
}
