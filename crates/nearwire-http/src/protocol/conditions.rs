//! Conditional requests, in the order of RFC 9110, section 13.2.2.

use std::time::SystemTime;

use http::StatusCode;

use super::header::members;
use super::request::Request;

/// What tells one version of a file from another.
#[derive(Clone, Copy)]
pub struct Validators<'a> {
    /// A strong tag with its quotes. It has no comma, so lists can be split at those.
    pub tag: &'a [u8],
    /// In whole seconds.
    pub modified: SystemTime,
}

impl Validators<'_> {
    /// Gives 412 or 304 if the request's conditions say that the file is not to be sent.
    pub fn evaluate(self, request: &Request<'_>) -> Option<StatusCode> {
        let since = |name| date(&request.header(name)?);
        let is_same = match request.header("if-match") {
            Some(list) => members(&list).any(|tag| tag == b"*" || tag == self.tag),
            None => since("if-unmodified-since").is_none_or(|since| self.modified <= since),
        };
        if !is_same {
            return Some(StatusCode::PRECONDITION_FAILED);
        }
        let weakly = |tag: &[u8]| tag == b"*" || tag.strip_prefix(b"W/").unwrap_or(tag) == self.tag;
        let is_known = match request.header("if-none-match") {
            Some(list) => members(&list).any(weakly),
            None => since("if-modified-since").is_some_and(|since| self.modified <= since),
        };
        is_known.then_some(StatusCode::NOT_MODIFIED)
    }

    pub fn allows_range(self, request: &Request<'_>) -> bool {
        let is_same = |value: &[u8]| value == self.tag || date(value) == Some(self.modified);
        request.header("if-range").is_none_or(|value| is_same(&value))
    }
}

fn date(text: &[u8]) -> Option<SystemTime> {
    httpdate::parse_http_date(str::from_utf8(text).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_counts_before_a_date_and_a_bad_date_is_ignored() {
        let (then, before) = ("Sun, 06 Nov 1994 08:49:37 GMT", "Sun, 06 Nov 1994 08:49:36 GMT");
        let file = Validators { tag: b"\"a\"", modified: date(then.as_bytes()).unwrap() };
        for (headers, status) in [
            ("If-None-Match: \"b\"\nif-none-match: W/\"a\"".into(), 304),
            (format!("If-None-Match: \"b\"\nIf-Modified-Since: {then}"), 200),
            ("If-Modified-Since: Sunday, 06-Nov-94 08:49:37 GMT".into(), 304),
            ("If-Modified-Since: Sun Nov  6 08:49:38 1994".into(), 304),
            (format!("If-Modified-Since: {before}"), 200),
            ("If-Modified-Since: soon\nIf-Unmodified-Since: never".into(), 200),
            ("If-Match: W/\"a\"\nIf-None-Match: *".into(), 412),
            (format!("If-Match: \"b\", \"a\"\nIf-Unmodified-Since: {before}"), 200),
            (format!("If-Unmodified-Since: {before}"), 412),
        ] {
            let headers: String = headers;
            let judged = Request::with(&headers, |request| file.evaluate(request));
            assert_eq!(judged.unwrap_or(StatusCode::OK), status, "{headers}");
        }
    }
}
