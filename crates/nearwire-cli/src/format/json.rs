//! `--format json`.

use std::borrow::Cow;
use std::fmt::Write;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use nearwire::Message;
use serde::Serialize;

use super::escape::is_special;

#[derive(Serialize)]
struct Line<'a> {
    tag: u8,
    origin: Origin<'a>,
    missed: u64,
    size: usize,
    encoding: &'static str,
    payload: Cow<'a, str>,
}

#[derive(Serialize)]
struct Origin<'a> {
    /// In hexadecimal, because many readers of JSON round a number of 64 bits.
    sender: Option<String>,
    pid: Option<u32>,
    sequence: Option<u64>,
    /// Seconds since 1970.
    time: Option<f64>,
    subject: Option<&'a str>,
}

pub fn line(message: &Message) -> String {
    let (encoding, payload) = match str::from_utf8(message) {
        Ok(text) => ("utf-8", text.into()),
        Err(_) => ("base64", BASE64_STANDARD.encode(message).into()),
    };
    let since_1970 = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).ok();
    let origin = Origin {
        sender: message.sender().map(|sender| format!("{:016x}", sender.id())),
        pid: message.sender().and_then(|sender| sender.pid()),
        sequence: message.sequence(),
        time: message.time().and_then(since_1970).map(|time| time.as_secs_f64()),
        subject: message.subject(),
    };
    let (tag, missed, size) = (message.tag(), message.missed(), message.len());
    let line = Line { tag, origin, missed, size, encoding, payload };
    escape_the_rest(&serde_json::to_string(&line).expect("every field has a form in JSON"))
}

/// JSON only demands that the first 32 characters be escaped. Terminals act on others too.
fn escape_the_rest(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if is_special(character) {
            let _ = write!(escaped, "\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}
