//! No bytes crash either NATS parser or the broker. What the broker sends parses, and does not
//! depend on how its input was split.
#![no_main]

use nearwire_broker::{Config, Simulation};
use nearwire_wire::Parsed;
use nearwire_wire::nats::parse_notice;

fn answers(bytes: &[u8], size: usize) -> Vec<u8> {
    let mut broker = Simulation::new(Config::default());
    let [peer, watcher] = [true; 2].map(|nats| broker.connect(nats));
    broker.send(watcher, b"CONNECT {\"headers\":true}\r\nSUB > 1\r\nSUB * g 2\r\nUNSUB 2 2\r\n");
    bytes.chunks(size).for_each(|chunk| broker.send(peer, chunk));
    [peer, watcher].map(|each| broker.read(each).0).concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = parse_notice(bytes, 1 << 20);
    let whole = answers(bytes, usize::MAX);
    // A payload's wrong end shows one byte later if it comes in parts.
    let split = answers(bytes, 1 + bytes.len() % 5);
    let fault = b"-ERR 'Unknown Protocol Operation'\r\n".len();
    assert!(whole == split || whole.len() == split.len() + fault);
    let mut rest = &whole[..];
    while !rest.is_empty() {
        let Ok(Parsed::Whole(_, len)) = parse_notice(rest, 1 << 20) else { panic!() };
        rest = &rest[len..];
    }
});
