//! Conditional requests, in the order of RFC 9110, section 13.2.2.

use std::time::SystemTime;

use http::StatusCode;

use super::header::members;
use super::request::Request;

/// What tells one version of a file from another.
#[derive(Clone, Copy)]
pub struct Validators<'a> {
    /// A strong tag with its quotes. It has no comma, so lists can be split at those.
    pub tag: Option<&'a [u8]>,
    /// In whole seconds.
    pub modified: Option<SystemTime>,
    /// Another version has had the same date.
    pub is_date_shared: bool,
}

impl Validators<'_> {
    /// Gives 412 or 304 if the request's conditions say that the file is not to be sent.
    pub fn evaluate(self, request: &Request<'_>) -> Option<StatusCode> {
        let is_unmodified = || {
            let since = date(&request.header("if-unmodified-since")?)?;
            Some(self.modified? < since || self.is_dated(since))
        };
        let is_same = match request.header("if-match") {
            Some(list) => members(&list).any(|tag| tag == b"*" || Some(tag) == self.tag),
            None => is_unmodified().unwrap_or(true),
        };
        if !is_same {
            return Some(StatusCode::PRECONDITION_FAILED);
        }
        let weakly = |tag: &[u8]| tag == b"*" || tag.strip_prefix(b"W/").or(Some(tag)) == self.tag;
        let is_known = match request.header("if-none-match") {
            Some(list) => members(&list).any(weakly),
            // A later date may be that of a newer version, from which the site was rolled back.
            None => request.header("if-modified-since").is_some_and(|it| self.is_its_date(&it)),
        };
        is_known.then_some(StatusCode::NOT_MODIFIED)
    }

    pub fn allows_range(self, request: &Request<'_>) -> bool {
        let is_same = |value: &[u8]| Some(value) == self.tag || self.is_its_date(value);
        request.header("if-range").is_none_or(|value| is_same(&value))
    }

    fn is_its_date(self, text: &[u8]) -> bool {
        date(text).is_some_and(|date| self.is_dated(date))
    }

    /// Whether `date` is that of this version and no other.
    fn is_dated(self, date: SystemTime) -> bool {
        self.modified == Some(date) && !self.is_date_shared
    }
}

/// What a request's conditions compare the file by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    None,
    /// Dates or `*`, and no entity tag.
    Date,
    Tag,
}

impl Condition {
    pub fn of(request: &Request<'_>) -> Self {
        const NAMES: [&str; 5] =
            ["if-none-match", "if-match", "if-range", "if-modified-since", "if-unmodified-since"];
        let is_condition = |name: &str| NAMES.iter().any(|it| it.eq_ignore_ascii_case(name));
        let conditions = request.headers.iter().filter(|header| is_condition(header.name));
        let kind = |value: &[u8]| if value.contains(&b'"') { Self::Tag } else { Self::Date };
        conditions.map(|header| kind(header.value)).max().unwrap_or(Self::None)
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
        let modified = date(then.as_bytes());
        let file = Validators { tag: Some(b"\"a\""), modified, is_date_shared: false };
        for (headers, status) in [
            ("If-None-Match: \"b\"\nif-none-match: W/\"a\"".into(), 304),
            (format!("If-None-Match: \"b\"\nIf-Modified-Since: {then}"), 200),
            ("If-Modified-Since: Sunday, 06-Nov-94 08:49:37 GMT".into(), 304),
            ("If-Modified-Since: Sun Nov  6 08:49:37 1994".into(), 304),
            ("If-Modified-Since: Sun Nov  6 08:49:38 1994".into(), 200),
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
