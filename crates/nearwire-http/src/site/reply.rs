//! The response for a file that was found: whole, in part, or not at all.

use std::ops::Range;

use http::header::{
    ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_RANGE, CONTENT_TYPE, ETAG, LAST_MODIFIED,
};
use http::{HeaderValue, StatusCode};

use super::file::File;
use crate::protocol::range;
use crate::protocol::request::Request;
use crate::protocol::response::{Piece, Response, text};

/// `kind` is the media type of the uncompressed file, also when `file` has a `coding`. A file
/// that `stands_in` for another has no date, since the two may well have the same.
pub fn reply(
    request: &Request<'_>,
    file: &File,
    kind: &HeaderValue,
    coding: Option<&'static str>,
    stands_in: bool,
) -> Response {
    let (mut validators, len) = (file.validators(), file.len());
    validators.modified.take_if(|_| stands_in);
    let about = |status| {
        let mut response = Response::new(status);
        response.headers.extend(file.tag.clone().map(|tag| (ETAG, tag)));
        let date = file.last_modified.as_ref().filter(|_| !stands_in);
        response.headers.extend(date.cloned().map(|date| (LAST_MODIFIED, date)));
        response
    };
    match validators.evaluate(request) {
        Some(status @ StatusCode::NOT_MODIFIED) => return about(status),
        Some(status) => return Response::plain(status),
        None => {}
    }
    // Ranges are defined for GET alone (RFC 9110, section 14.2).
    let is_allowed = || request.method == "GET" && validators.allows_range(request);
    let ranges = request.header("range").filter(|_| is_allowed());
    let response = match ranges.and_then(|header| range::parse(&header, len)).as_deref() {
        Some([]) => {
            let whole = text(format!("bytes */{len}"));
            return Response::plain(StatusCode::RANGE_NOT_SATISFIABLE).with(CONTENT_RANGE, whole);
        }
        Some([part]) => about(StatusCode::PARTIAL_CONTENT)
            .with(CONTENT_TYPE, kind.clone())
            .with(CONTENT_RANGE, text(content_range(part, len)))
            .and(file.piece(part.clone())),
        // A compressed file is sent whole instead, because `Content-Encoding` would claim that the
        // headers of the parts are compressed too.
        Some(parts) if coding.is_none() && file.has_matching_pieces() => {
            multipart(about(StatusCode::PARTIAL_CONTENT), file, kind, parts)
        }
        _ => Response { prepared: file.prepared.clone(), ..about(StatusCode::OK) }
            .with(CONTENT_TYPE, kind.clone())
            .with(ACCEPT_RANGES, const { HeaderValue::from_static("bytes") })
            .and(file.piece(0..len)),
    };
    match coding {
        Some(coding) => response.with(CONTENT_ENCODING, HeaderValue::from_static(coding)),
        None => response,
    }
}

/// Adds several ranges of a file to a response, as `multipart/byteranges`.
fn multipart(
    response: Response,
    file: &File,
    kind: &HeaderValue,
    parts: &[Range<u64>],
) -> Response {
    // The file cannot contain this boundary, because it was not known when the file was written.
    let boundary = format!("part-{:016x}", nearwire_sys::random());
    let kind = String::from_utf8_lossy(kind.as_bytes());
    let mut response =
        response.with(CONTENT_TYPE, text(format!("multipart/byteranges; boundary={boundary}")));
    for part in parts {
        let range = content_range(part, file.len());
        let head =
            format!("\r\n--{boundary}\r\nContent-Type: {kind}\r\nContent-Range: {range}\r\n\r\n");
        response = response.and(Piece::Bytes(head.into())).and(file.piece(part.clone()));
    }
    response.and(Piece::Bytes(format!("\r\n--{boundary}--\r\n").into()))
}

fn content_range(part: &Range<u64>, len: u64) -> String {
    format!("bytes {}-{}/{len}", part.start, part.end - 1)
}
