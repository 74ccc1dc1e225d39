//! The response for a file that was found: whole, in part, or not at all.

use std::ops::Range;

use http::header::{
    ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_RANGE, CONTENT_TYPE, ETAG, LAST_MODIFIED,
};
use http::{HeaderValue, StatusCode};

use super::file::{File, text};
use crate::protocol::{Piece, Request, Response, range};

/// `kind` is that of the plain file, if `file` has a `coding`.
pub fn reply(
    request: &Request<'_>,
    file: &File,
    kind: &HeaderValue,
    coding: Option<&'static str>,
) -> Response {
    let (validators, len) = (file.validators(), file.whole.len());
    let about = |status| {
        Response::new(status)
            .with(ETAG, file.tag.clone())
            .with(LAST_MODIFIED, file.last_modified.clone())
    };
    match validators.judge(request) {
        Some(status @ StatusCode::NOT_MODIFIED) => return about(status),
        Some(status) => return Response::plain(status),
        None => {}
    }
    let ranges = request.header("range").filter(|_| validators.allows_range(request));
    let place = |part: &Range<u64>| format!("bytes {}-{}/{len}", part.start, part.end - 1);
    let response = match ranges.and_then(|header| range::parse(&header, len)).as_deref() {
        Some([]) => {
            let whole = text(format!("bytes */{len}"));
            return Response::plain(StatusCode::RANGE_NOT_SATISFIABLE).with(CONTENT_RANGE, whole);
        }
        Some([part]) => about(StatusCode::PARTIAL_CONTENT)
            .with(CONTENT_TYPE, kind.clone())
            .with(CONTENT_RANGE, text(place(part)))
            .and(file.whole.slice(part.clone())),
        // A coding would apply to the parts' own headers too.
        Some(parts) if coding.is_none() => {
            // Whoever wrote the file could not know its tag.
            let boundary =
                format!("part-{}", String::from_utf8_lossy(file.tag.as_bytes()).trim_matches('"'));
            let (kind, bytes) = (String::from_utf8_lossy(kind.as_bytes()), |line: String| {
                Piece::Bytes(line.into())
            });
            let start = about(StatusCode::PARTIAL_CONTENT)
                .with(CONTENT_TYPE, text(format!("multipart/byteranges; boundary={boundary}")));
            let add = |response: Response, part: &Range<u64>| {
                let place = place(part);
                let head = format!(
                    "\r\n--{boundary}\r\nContent-Type: {kind}\r\nContent-Range: {place}\r\n\r\n"
                );
                response.and(bytes(head)).and(file.whole.slice(part.clone()))
            };
            parts.iter().fold(start, add).and(bytes(format!("\r\n--{boundary}--\r\n")))
        }
        _ => about(StatusCode::OK)
            .with(CONTENT_TYPE, kind.clone())
            .with(ACCEPT_RANGES, const { HeaderValue::from_static("bytes") })
            .and(file.whole.clone()),
    };
    match coding {
        Some(coding) => response.with(CONTENT_ENCODING, HeaderValue::from_static(coding)),
        None => response,
    }
}
