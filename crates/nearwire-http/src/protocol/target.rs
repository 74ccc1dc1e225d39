//! A request's target and host, and paths in URLs.

use http::StatusCode;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_decode, percent_encode};

/// A longer target gets 414.
pub const MAX_TARGET: usize = 16 << 10;

const IN_PATH: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_QUERY: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>');

#[derive(Debug, PartialEq)]
pub struct Target<'a> {
    /// Without a port or a last dot. It is empty if none was given.
    pub host: &'a [u8],
    /// Decoded. It starts with a slash, and has no NUL and no empty, `.` or `..` segment.
    pub path: Vec<u8>,
    query: Option<&'a str>,
}

impl<'a> Target<'a> {
    pub fn parse(target: &'a str, authority: &'a [u8]) -> Result<Self, StatusCode> {
        if target.len() > MAX_TARGET {
            return Err(StatusCode::URI_TOO_LONG);
        }
        Self::read(target, authority).ok_or(StatusCode::BAD_REQUEST)
    }

    fn read(target: &'a str, authority: &'a [u8]) -> Option<Self> {
        let target = target.split_once('#').map_or(target, |(before, _)| before);
        let (path, query) = target.split_once('?').map_or((target, None), |(a, b)| (a, Some(b)));
        let mut name = host(authority)?;
        let path = if path.starts_with('/') {
            path
        } else {
            let (scheme, rest) = path.split_once("://")?;
            ["http", "https"].iter().find(|known| known.eq_ignore_ascii_case(scheme))?;
            let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            name = host(authority.as_bytes())?;
            path
        };
        Some(Self { host: name, path: normalise(path.as_bytes())?, query })
    }

    /// The same target with `suffix` after its path, for a `Location`. It cannot start with two
    /// slashes, or with a slash and a backslash, which would lead to another host.
    pub fn encode(&self, suffix: &str) -> String {
        let query =
            self.query.map(|query| format!("?{}", percent_encode(query.as_bytes(), IN_QUERY)));
        format!("{}{suffix}{}", encode(&self.path), query.unwrap_or_default())
    }

    pub fn is_hidden(&self) -> bool {
        self.path.split(|&byte| byte == b'/').any(is_hidden)
    }
}

pub fn is_hidden(name: &[u8]) -> bool {
    name.starts_with(b".") && name != b".well-known"
}

pub fn encode(path: &[u8]) -> impl std::fmt::Display {
    percent_encode(path, IN_PATH)
}

/// Checks an authority, and gives its host without the port or a last dot.
fn host(authority: &[u8]) -> Option<&[u8]> {
    let find = |wanted| authority.iter().position(|&byte| byte == wanted);
    let (len, punctuation): (_, &[u8]) = match authority {
        [b'[', ..] => (find(b']')? + 1, b"[]:.%"),
        _ => (find(b':').unwrap_or(authority.len()), b"-._~%!$&'()*+,;="),
    };
    let (name, port) = authority.split_at(len);
    let is_name =
        name.iter().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(byte));
    let is_port = matches!(port, [b':', digits @ ..] if digits.iter().all(u8::is_ascii_digit));
    (is_name && (port.is_empty() || is_port)).then(|| name.strip_suffix(b".").unwrap_or(name))
}

/// Decodes a path and resolves its `.` and `..`. `None` if it is malformed or leaves the root.
fn normalise(raw: &[u8]) -> Option<Vec<u8>> {
    let is_escape =
        |rest: &[u8]| rest.get(..2).is_some_and(|two| two.iter().all(u8::is_ascii_hexdigit));
    if !raw.split(|&byte| byte == b'%').skip(1).all(is_escape) {
        return None;
    }
    let decoded = std::borrow::Cow::from(percent_decode(raw));
    let (mut path, mut is_directory) = (Vec::with_capacity(decoded.len() + 1), true);
    for segment in decoded.split(|&byte| byte == b'/') {
        is_directory = matches!(segment, b"" | b"." | b"..");
        match segment {
            b"" | b"." => {}
            b".." => path.truncate(path.iter().rposition(|&byte| byte == b'/')?),
            _ if segment.contains(&0) => return None,
            _ => {
                path.push(b'/');
                path.extend_from_slice(segment);
            }
        }
    }
    path.extend(is_directory.then_some(b'/'));
    Some(path)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_path_is_decoded_once_and_cannot_climb_out() {
        let path = |target| {
            Target::parse(target, b"").ok().map(|found| String::from_utf8(found.path).unwrap())
        };
        for (target, wanted) in [
            ("/", "/"),
            ("//a/./b//../c?x=/..#y", "/a/c"),
            ("/a/b/..", "/a/"),
            ("/a+b%20%2541", "/a+b %41"),
            ("/%252e%252e/é", "/%2e%2e/é"),
            ("HTTP://example.com?x", "/"),
        ] {
            assert_eq!(path(target).as_deref(), Some(wanted));
        }
        for target in ["/..", "/a/%2e%2E%2f../b", "/%00", "/%4", "/%zz", "a", "*", "ftp://a/", ""] {
            assert_eq!(path(target), None, "{target}");
        }
    }

    #[test]
    fn a_host_loses_its_port_and_must_be_one() {
        assert_eq!(host(b"Example.com.:80"), Some(&b"Example.com"[..]));
        assert_eq!(host(b"[::1]:80"), Some(&b"[::1]"[..]));
        for authority in ["a b", "a/b", "a@b", "a:x", "[::1", "[::1]x", "a\\b"] {
            assert_eq!(host(authority.as_bytes()), None, "{authority}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn a_location_stays_on_this_host_and_means_the_same(target in r"/([/.a\\é?]|%2[ef5]|%0[ad]|%5c){0,12}") {
            if let Ok(parsed) = Target::parse(&target, b"") {
                let location = parsed.encode("");
                prop_assert!(!location.starts_with("//") && !location.starts_with("/\\"));
                prop_assert!(location.bytes().all(|byte| byte.is_ascii_graphic()));
                prop_assert_eq!(Target::parse(&location, b"").unwrap().path, parsed.path);
            }
        }
    }
}
