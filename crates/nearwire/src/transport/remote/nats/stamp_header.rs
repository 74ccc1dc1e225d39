//! On NATS a [`Stamp`] travels as headers, so that other programs get only the message's own bytes:
//!
//! ```text
//! Nearwire-Stamp: SENDER SEQUENCE TIME [SCHEMA]
//! Nearwire-Route: ID ID…
//! ```

use std::borrow::Cow;
use std::io::Write;

use nearwire_wire::nats;

use crate::address::options::LONGEST_SCHEMA;
use crate::message::stamp::{LONGEST_ROUTE, Stamp, TopicId};

const STAMP_HEADER: &str = "Nearwire-Stamp";
const ROUTE_HEADER: &str = "Nearwire-Route";

/// The headers and the payload to publish for `message`. `headers` are its others, if it has any.
pub fn split<'a>(headers: &'a [u8], message: &'a [u8]) -> (Cow<'a, [u8]>, &'a [u8]) {
    let Some((payload, stamp)) = Stamp::split(message) else { return (headers.into(), message) };
    // Whatever comes through NATS is untrusted, so that needs no header.
    let Stamp { sender, sequence, time, schema, route, is_untrusted: _ } = stamp;
    let mut headers = headers.strip_suffix(b"\r\n").unwrap_or(b"NATS/1.0\r\n").to_vec();
    let _ = write!(headers, "{STAMP_HEADER}: {sender} {sequence} {time} ");
    headers.extend_from_slice(schema);
    if !route.is_empty() {
        let _ = write!(headers, "\r\n{ROUTE_HEADER}:");
        route.iter().for_each(|&id| _ = write!(headers, " {:016x}", u64::from_be_bytes(id)));
    }
    headers.extend_from_slice(b"\r\n\r\n");
    (headers.into(), payload)
}

/// The bytes of a message that has arrived, with the stamp from its header after them.
pub fn join(message: &nats::Message<'_>) -> Vec<u8> {
    let stamp = message.header(STAMP_HEADER).and_then(parse);
    // A payload of another program that ends like a stamp gets an empty one, which keeps it whole.
    let stamp = stamp.or_else(|| Stamp::split(message.payload).map(|_| Stamp::default()));
    match stamp {
        Some(stamp) => {
            let route = &message.header(ROUTE_HEADER).and_then(parse_route).unwrap_or_default();
            [message.payload, &Stamp { route, ..stamp }.encode(message.payload.len())].concat()
        }
        None => message.payload.into(),
    }
}

fn parse(value: &[u8]) -> Option<Stamp<'_>> {
    let mut words = str::from_utf8(value).ok()?.split(' ');
    let mut number = || words.next()?.parse().ok();
    let (sender, sequence, time) = (number()?, number()?, number()?);
    let schema = words.next().unwrap_or_default().as_bytes();
    let stamp = Stamp { sender, sequence, time, schema, ..Stamp::default() };
    (schema.len() <= LONGEST_SCHEMA).then_some(stamp)
}

fn parse_route(value: &[u8]) -> Option<Vec<TopicId>> {
    let words = str::from_utf8(value).ok()?.split(' ').take(LONGEST_ROUTE);
    words.map(|word| u64::from_str_radix(word, 16).ok().map(u64::to_be_bytes)).collect()
}
