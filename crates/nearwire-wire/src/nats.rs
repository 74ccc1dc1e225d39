//! The core NATS protocol, in both directions.
//!
//! ```
//! use nearwire_wire::Parsed;
//! use nearwire_wire::nats::{Command, parse_command};
//!
//! let bytes = b"PUB greet 5\r\nhello\r\nPI";
//! let Ok(Parsed::Whole(Command::Publish(message), len)) = parse_command(bytes, 1024) else { panic!() };
//! assert_eq!((message.subject, message.payload), (&b"greet"[..], &b"hello"[..]));
//! assert_eq!(parse_command(&bytes[len..], 1024), Ok(Parsed::Partial));
//! ```

use crate::Parsed;

/// The longest arguments of a client's line, as in nats-server.
pub const LONGEST_LINE: usize = 4096;
/// The longest arguments of a server's line, which can list a whole cluster.
const LONGEST_NOTICE: usize = 1 << 20;
/// The headers that say that a request has reached nobody.
pub const NO_RESPONDERS: &[u8] = b"NATS/1.0 503\r\n\r\n";
/// The header with the reason for a failed request, as NATS services have it.
pub const ERROR_HEADER: &str = "Nats-Service-Error";

/// What a PUB, HPUB, MSG or HMSG carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message<'a> {
    /// Where it goes.
    pub subject: &'a [u8],
    /// Where a reply goes, or empty.
    pub reply: &'a [u8],
    /// From `NATS/1.0` through the empty line, or empty.
    pub headers: &'a [u8],
    /// What follows those.
    pub payload: &'a [u8],
}

/// What a client sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Command<'a> {
    /// With its options, as JSON.
    Connect(&'a [u8]),
    Publish(Message<'a>),
    /// An HPUB, even one with no headers.
    PublishWithHeaders(Message<'a>),
    /// The group is empty if there is none.
    Subscribe {
        subject: &'a [u8],
        group: &'a [u8],
        sid: &'a [u8],
    },
    /// The subscription ends once it has had `after` messages in all, and so with 0 at once.
    Unsubscribe {
        sid: &'a [u8],
        after: u64,
    },
    Ping,
    Pong,
    /// `+OK` or `INFO`, which mean nothing from a client.
    Ignored,
}

/// What a server sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Notice<'a> {
    /// With what the server says of itself, as JSON.
    Info(&'a [u8]),
    Message {
        sid: &'a [u8],
        message: Message<'a>,
    },
    Ping,
    Pong,
    Ok,
    /// Its text, without quotes.
    Error(&'a [u8]),
}

/// Why a connection cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It is not an operation, or a payload does not end where it should.
    Unknown,
    /// A line is over its limit.
    LongLine,
    /// A message is over its limit.
    LongPayload,
    /// An operation has the wrong arguments.
    Arguments,
}

impl Fault {
    /// What nats-server says in its `-ERR`. It closes without one if the arguments are wrong.
    pub fn text(self) -> Option<&'static str> {
        match self {
            Self::Unknown => Some("Unknown Protocol Operation"),
            Self::LongLine => Some("maximum control line exceeded"),
            Self::LongPayload => Some("Maximum Payload Violation"),
            Self::Arguments => None,
        }
    }
}

/// Reads the command that `input` starts with. Headers count towards `max_payload`.
#[inline]
pub fn parse_command(input: &[u8], max_payload: usize) -> Result<Parsed<Command<'_>>, Fault> {
    const VERBS: [&str; 10] =
        ["PUB ", "HPUB ", "SUB ", "UNSUB ", "PING", "PONG", "CONNECT", "+OK", "INFO", "-ERR "];
    let Some((verb, rest, len)) = line(input, &VERBS, LONGEST_LINE)? else {
        return Ok(Parsed::Partial);
    };
    let command = match (verb, words(rest)) {
        ("PUB " | "HPUB ", (words, count)) => {
            let found = message(input, len, &words[..count], verb == "HPUB ", max_payload)?;
            return Ok(found.map(if verb == "PUB " {
                Command::Publish
            } else {
                Command::PublishWithHeaders
            }));
        }
        ("SUB ", ([subject, sid, ..], 2)) => Command::Subscribe { subject, group: &[], sid },
        ("SUB ", ([subject, group, sid, ..], 3)) => Command::Subscribe { subject, group, sid },
        ("UNSUB ", ([sid, after, ..], 1 | 2)) => {
            Command::Unsubscribe { sid, after: number(after).unwrap_or(0) as u64 }
        }
        ("PING", _) => Command::Ping,
        ("PONG", _) => Command::Pong,
        ("CONNECT", _) => Command::Connect(rest),
        ("+OK" | "INFO", _) => Command::Ignored,
        _ => return Err(Fault::Arguments),
    };
    Ok(Parsed::Whole(command, len))
}

/// Reads the notice that `input` starts with.
#[inline]
pub fn parse_notice(input: &[u8], max_payload: usize) -> Result<Parsed<Notice<'_>>, Fault> {
    const VERBS: [&str; 7] = ["MSG ", "HMSG ", "PING", "PONG", "INFO", "+OK", "-ERR"];
    let Some((verb, rest, len)) = line(input, &VERBS, LONGEST_NOTICE)? else {
        return Ok(Parsed::Partial);
    };
    let notice = match verb {
        "MSG " | "HMSG " => {
            // Taking the sid out from after the subject leaves the arguments of a PUB or HPUB.
            let (mut words, count) = words(rest);
            let sid = words[1];
            words[1] = words[0];
            let found = message(input, len, &words[1..count.max(1)], verb == "HMSG ", max_payload)?;
            return Ok(found.map(|message| Notice::Message { sid, message }));
        }
        "PING" => Notice::Ping,
        "PONG" => Notice::Pong,
        "INFO" => Notice::Info(rest),
        "+OK" => Notice::Ok,
        _ => Notice::Error(match rest {
            [b'\'', text @ .., b'\''] | text => text,
        }),
    };
    Ok(Parsed::Whole(notice, len))
}

type Line<'a> = (&'static str, &'a [u8], usize);

/// Reads the line that `input` starts with: its verb, its arguments and its whole length. `None` if
/// it is incomplete. Verbs match in either case, and a space in one matches a tab too.
#[inline]
fn line<'a>(
    input: &'a [u8],
    verbs: &[&'static str],
    limit: usize,
) -> Result<Option<Line<'a>>, Fault> {
    let fits = |(&byte, wanted): (&u8, u8)| {
        byte.to_ascii_uppercase() == wanted || (byte, wanted) == (b'\t', b' ')
    };
    let verb = verbs.iter().find(|verb| input.iter().zip(verb.bytes()).all(fits));
    let verb = verb.ok_or(Fault::Unknown)?;
    let Some(rest) = input.get(verb.len()..) else { return Ok(None) };
    // A line within the limit has its CRLF within two more bytes, so the search stops there.
    let rest = &rest[..rest.len().min(limit + 2)];
    let end = rest.iter().position(|&byte| byte == b'\n');
    let arguments = &rest[..end.unwrap_or(rest.len())];
    if arguments.strip_suffix(b"\r").unwrap_or(arguments).len() > limit {
        return Err(Fault::LongLine);
    }
    Ok(end.map(|end| (*verb, arguments.trim_ascii(), verb.len() + end + 1)))
}

/// The first six words and their count. No operation has six, so that count stands for too many.
#[inline]
fn words(line: &[u8]) -> ([&[u8]; 6], usize) {
    let mut words = [&line[..0]; 6];
    let all = line.split(|byte| b" \t\r".contains(byte)).filter(|word| !word.is_empty());
    let count = words.iter_mut().zip(all).map(|(slot, word)| *slot = word).count();
    (words, count)
}

/// Reads up to nine digits, which cannot overflow.
#[inline]
fn number(digits: &[u8]) -> Option<usize> {
    let add =
        |sum, digit: &u8| digit.is_ascii_digit().then(|| sum * 10 + usize::from(digit - b'0'));
    (1..=9).contains(&digits.len()).then(|| digits.iter().try_fold(0, add)).flatten()
}

/// Reads a message whose line has the arguments `words`, and whose bytes follow it at `start`.
#[inline]
fn message<'a>(
    input: &'a [u8],
    start: usize,
    words: &[&'a [u8]],
    has_headers: bool,
    limit: usize,
) -> Result<Parsed<Message<'a>>, Fault> {
    let (subject, reply, headers, total): (_, &[u8], &[u8], _) = match (has_headers, words) {
        (false, &[subject, total]) => (subject, &[], b"0", total),
        (false, &[subject, reply, total]) => (subject, reply, b"0", total),
        (true, &[subject, headers, total]) => (subject, &[], headers, total),
        (true, &[subject, reply, headers, total]) => (subject, reply, headers, total),
        _ => return Err(Fault::Arguments),
    };
    let sizes = number(headers).zip(number(total)).filter(|(headers, total)| headers <= total);
    let (headers, total) = sizes.ok_or(Fault::Arguments)?;
    if total > limit {
        return Err(Fault::LongPayload);
    }
    let end = start + total;
    match input.get(end..).unwrap_or_default() {
        [b'\r', b'\n', ..] => {
            let (headers, payload) = input[start..end].split_at(headers);
            Ok(Parsed::Whole(Message { subject, reply, headers, payload }, end + 2))
        }
        [] | [b'\r'] => Ok(Parsed::Needs(end + 2)),
        _ => Err(Fault::Unknown),
    }
}

impl Message<'_> {
    /// Appends the line and the headers of a PUB or HPUB, or with a `sid`, of a MSG or HMSG. The
    /// payload and a CRLF must follow.
    #[inline]
    pub fn write_head(&self, sid: Option<&[u8]>, out: &mut Vec<u8>) {
        self.write_head_for(self.payload.len(), sid, out);
    }

    /// Like [`write_head`](Self::write_head), for another payload that has `len` bytes.
    #[inline]
    pub fn write_head_for(&self, len: usize, sid: Option<&[u8]>, out: &mut Vec<u8>) {
        out.extend((!self.headers.is_empty()).then_some(b'H'));
        out.extend_from_slice(if sid.is_some() { b"MSG " } else { b"PUB " });
        for word in [self.subject, sid.unwrap_or_default(), self.reply] {
            if !word.is_empty() {
                out.extend_from_slice(word);
                out.push(b' ');
            }
        }
        let mut digits = itoa::Buffer::new();
        if !self.headers.is_empty() {
            out.extend_from_slice(digits.format(self.headers.len()).as_bytes());
            out.push(b' ');
        }
        out.extend_from_slice(digits.format(self.headers.len() + len).as_bytes());
        out.extend_from_slice(b"\r\n");
        out.extend_from_slice(self.headers);
    }

    /// Like [`write_head`](Self::write_head), with all the rest.
    #[inline]
    pub fn write(&self, sid: Option<&[u8]>, out: &mut Vec<u8>) {
        self.write_head(sid, out);
        out.extend_from_slice(self.payload);
        out.extend_from_slice(b"\r\n");
    }

    /// The first value of a header.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers.split(|&byte| byte == b'\n').skip(1).find_map(|line| {
            let (key, rest) = line.split_at_checked(name.len())?;
            let value =
                rest.strip_prefix(b":").filter(|_| key.eq_ignore_ascii_case(name.as_bytes()));
            value.map(<[u8]>::trim_ascii)
        })
    }

    /// Whether it says that a request has reached nobody.
    pub fn is_no_responders(&self) -> bool {
        self.headers.starts_with(b"NATS/1.0 503") && self.payload.is_empty()
    }
}

/// The headers of a failed request. They have the first 200 characters of `reason`, on one line.
pub fn error_headers(reason: &str) -> Vec<u8> {
    let line: String =
        reason.chars().take(200).map(|c| if c.is_control() { ' ' } else { c }).collect();
    let line = Some(line.trim()).filter(|line| !line.is_empty()).unwrap_or("error");
    format!("NATS/1.0\r\n{ERROR_HEADER}: {line}\r\n{ERROR_HEADER}-Code: 500\r\n\r\n").into()
}

/// The tokens of a subject.
#[inline]
pub fn tokens(subject: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    subject.split(|&byte| byte == b'.')
}

/// Whether it can be subscribed to: no token is empty or has a space, and `>` is only the last.
pub fn is_pattern(subject: &[u8]) -> bool {
    let is_token = |token: &[u8]| !token.is_empty() && !token.iter().any(u8::is_ascii_whitespace);
    tokens(subject).all(is_token) && tokens(subject).skip_while(|&token| token != b">").count() <= 1
}

/// Whether it is a pattern with no wildcard.
pub fn is_literal(subject: &[u8]) -> bool {
    is_pattern(subject) && tokens(subject).all(|token| token != b"*" && token != b">")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_fault_shows_as_soon_as_it_is_certain() {
        let long = format!("SUB {}", "x".repeat(LONGEST_LINE + 1));
        for (input, fault) in [
            ("PUX", Fault::Unknown),
            ("\r", Fault::Unknown),
            ("PUB a 1\r\nxy", Fault::Unknown),
            ("PUB a 11\r\n", Fault::LongPayload),
            ("PUB a -1\r\n", Fault::Arguments),
            ("PUB a b c d e f g 1\r\n", Fault::Arguments),
            ("HPUB a 3 2\r\n", Fault::Arguments),
            (&long, Fault::LongLine),
        ] {
            assert_eq!(parse_command(input.as_bytes(), 10), Err(fault), "{input}");
        }
        assert_eq!(parse_notice(b"MSG \r\n", 10), Err(Fault::Arguments));
    }

    #[test]
    fn a_reason_cannot_add_a_header() {
        let headers = error_headers("bad\r\nX: y");
        let message = Message { headers: &headers, ..Message::default() };
        assert_eq!(
            (message.header("nats-service-error"), message.header("X")),
            (Some(&b"bad  X: y"[..]), None)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn what_is_written_is_read_back_and_no_start_of_it_is_a_fault(
            subject in "[a-z.*>]{1,9}", reply in "[a-z0-9]{0,3}", headers: Vec<u8>, payload: Vec<u8>,
        ) {
            let (subject, reply) = (subject.as_bytes(), reply.as_bytes());
            let message = Message { subject, reply, headers: &headers, payload: &payload };
            let [mut sent, mut delivered] = [Vec::new(), Vec::new()];
            message.write(None, &mut sent);
            message.write(Some(b"7"), &mut delivered);
            let form = if headers.is_empty() { Command::Publish } else { Command::PublishWithHeaders };
            prop_assert_eq!(parse_command(&sent, 999), Ok(Parsed::Whole(form(message), sent.len())));
            let notice = Notice::Message { sid: b"7", message };
            prop_assert_eq!(parse_notice(&delivered, 999), Ok(Parsed::Whole(notice, delivered.len())));
            for len in 0..sent.len() {
                let parsed = parse_command(&sent[..len], 999);
                prop_assert!([Ok(Parsed::Partial), Ok(Parsed::Needs(sent.len()))].contains(&parsed));
            }
        }
    }
}
