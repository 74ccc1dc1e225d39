//! A request, in whichever version it came.

use std::borrow::Cow;

use httparse::Header;

pub struct Request<'a> {
    pub method: &'a str,
    pub target: &'a str,
    /// Such as `HTTP/1.1`.
    pub version: &'static str,
    /// From `Host` or `:authority`.
    pub authority: &'a [u8],
    pub headers: &'a [Header<'a>],
}

/// A request that owns its texts, so that another thread can answer it.
pub struct SavedRequest {
    method: String,
    target: String,
    version: &'static str,
    authority: Vec<u8>,
    headers: Vec<(String, Vec<u8>)>,
}

impl SavedRequest {
    pub fn with<T>(&self, then: impl FnOnce(&Request<'_>) -> T) -> T {
        let Self { method, target, version, authority, headers } = self;
        let headers: Vec<_> = headers.iter().map(|(name, value)| Header { name, value }).collect();
        then(&Request { method, target, version, authority, headers: &headers })
    }
}

impl<'a> Request<'a> {
    pub fn save(&self) -> SavedRequest {
        SavedRequest {
            method: self.method.into(),
            target: self.target.into(),
            version: self.version,
            authority: self.authority.into(),
            headers: self.headers.iter().map(|it| (it.name.into(), it.value.into())).collect(),
        }
    }

    /// A header's lines, joined as one list.
    pub fn header(&self, name: &str) -> Option<Cow<'a, [u8]>> {
        let mut lines = self.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
        let first = Cow::Borrowed(lines.next()?.value);
        Some(lines.fold(first, |mut list, next| {
            list.to_mut().extend(b", ".iter().chain(next.value));
            list
        }))
    }

    /// Whether the list header `name` has `word` as a member.
    pub fn lists(&self, name: &str, word: &str) -> bool {
        let is_it = |member: &[u8]| member.eq_ignore_ascii_case(word.as_bytes());
        self.header(name).is_some_and(|list| super::header::members(&list).any(is_it))
    }
}

#[cfg(test)]
impl Request<'_> {
    /// Calls `then` with a GET that has these `Name: value` lines.
    pub fn with<T>(lines: &str, then: impl FnOnce(&Request<'_>) -> T) -> T {
        let pairs = lines.lines().map(|line| line.split_once(": ").unwrap());
        let headers: Vec<_> =
            pairs.map(|(name, value)| Header { name, value: value.as_bytes() }).collect();
        then(&Request {
            method: "GET",
            target: "/",
            version: "",
            authority: b"",
            headers: &headers,
        })
    }
}
