//! Senders and streams of bytes that fail, on the kernel's schemes.

use std::io::{Read, Write};
use std::time::Duration;

use nearwire::ErrorKind::*;
use nearwire::embed::without_waiting;
use nearwire::{Receiver, Sender, channel, io};

use crate::support::*;

const SHOW_AN_ABORT: [&str; 11] = [
    "pipe",
    "fifo",
    "unix",
    "tcp",
    "seqpacket",
    "seqpacket?chunk",
    "pipe?framing=lines",
    "fifo?framing=lines",
    "unix?framing=lines",
    "tcp?framing=lines",
    "fifo?shared",
];

/// Each way to get a sender and its receiver, with the name that they need.
fn pairs(address: &str) -> Vec<(Sender, Receiver, Option<Name>)> {
    let (scheme, options) = address.split_once('?').unwrap_or((address, ""));
    let mut pairs = Vec::new();
    if options != "shared" {
        let (tx, rx) = channel(address).unwrap();
        pairs.push((tx, rx, None));
    }
    if can(scheme).named {
        let name = Name::new(scheme);
        let rx = Receiver::open(name.with(options)).unwrap();
        pairs.push((Sender::open(name.with(options)).unwrap(), rx, Some(name)));
    }
    if can(scheme).duplex {
        let name = Name::new(scheme);
        let mut listener = nearwire::listen(name.with(options)).unwrap();
        let (their_tx, rx) = nearwire::connect(name.with(options)).unwrap();
        let (tx, their_rx) = listener.accept().unwrap();
        pairs.extend([(tx, rx, None), (their_tx, their_rx, None)]);
    }
    pairs
}

/// Sends until there is no room, and says how many messages counted as sent.
fn fill(tx: &mut Sender, message: &[u8]) -> usize {
    (0..).take_while(|_| tx.send_timeout(message, Duration::from_millis(20)).is_ok()).count()
}

fn assert_lost_after(rx: &mut Receiver, count: usize, message: &[u8]) {
    (0..count).for_each(|_| assert!(next(rx) == message, "{rx:?}"));
    assert_eq!(failure(rx), PeerLost, "{rx:?}");
}

#[test]
fn an_abort_or_a_panic_is_reported_after_the_last_message() {
    for address in SHOW_AN_ABORT.into_iter().chain(["dgram?chunk", "mq?chunk", "sysv?chunk"]) {
        for panics in [false, true] {
            for (mut tx, mut rx, _name) in pairs(address) {
                tx.send_batch(&["sent", "sent"]).unwrap();
                let failing = std::thread::spawn(move || match panics {
                    true => std::panic::resume_unwind(Box::new(tx.max_message())),
                    false => tx.abort(),
                });
                assert_eq!(failing.join().is_err(), panics);
                assert_lost_after(&mut rx, 2, b"sent");
            }
        }
    }
}

#[test]
fn an_abort_on_a_full_channel_needs_no_receiver_and_loses_nothing() {
    for address in SHOW_AN_ABORT {
        // The first leaves a pipe full between frames, and the second leaves a tail unsent.
        for len in [1020, if address == "fifo?shared" { 4092 } else { 100_000 }] {
            for (mut tx, mut rx, _name) in pairs(address) {
                let count = fill(&mut tx, &vec![b'x'; len]);
                without_waiting(|| tx.abort());
                assert_lost_after(&mut rx, count, &vec![b'x'; len]);
            }
        }
    }
}

#[test]
fn tcp_has_room_for_an_abort_when_its_buffer_has_grown_past_what_may_be_asked_for() {
    let contained = program(|_| {
        let (mut tx, mut rx) = channel("tcp").unwrap();
        let count = fill(&mut tx, &[7; 100_000]);
        without_waiting(|| tx.abort());
        assert_lost_after(&mut rx, count, &[7; 100_000]);
    });
    let setup = r#"ip link set lo up &&
        echo 4096 33554432 33554432 >/proc/sys/net/ipv4/tcp_wmem && exec "$0" "$@""#;
    let wrapper = ["unshare", "--map-root-user", "--net", "sh", "-c", setup];
    Process::start(&mut contained.wrapped(&wrapper, "")).succeeds();
}

#[test]
fn an_abort_finishes_a_long_message_for_a_receiver_that_reads() {
    for address in ["pipe", "unix", "tcp", "seqpacket?chunk", "mq?chunk"] {
        let (mut tx, mut rx) = channel(address).unwrap();
        let message = pattern(1, 20 << 20);
        tx.try_send(&message).unwrap();
        let failing = std::thread::spawn(move || tx.abort());
        assert_lost_after(&mut rx, 1, &message);
        failing.join().unwrap();
    }
}

#[test]
fn an_abort_adds_nothing_to_what_another_program_reads_without_frames() {
    let (unix, tcp) = (Name::new("unix"), Name::new("tcp"));
    let unix_listener = std::os::unix::net::UnixListener::bind(unix.place()).unwrap();
    let tcp_listener = std::net::TcpListener::bind(tcp.place()).unwrap();
    for name in [&unix, &tcp] {
        let mut tx = Sender::open(name.with("framing=lines")).unwrap();
        tx.send(b"one").unwrap();
        tx.abort();
    }
    assert_eq!(std::io::read_to_string(unix_listener.accept().unwrap().0).unwrap(), "one\n");
    assert_eq!(std::io::read_to_string(tcp_listener.accept().unwrap().0).unwrap(), "one\n");
    for scheme in ["dgram", "udp", "mq", "sysv", "file"] {
        let (tx, mut rx) = channel(scheme).unwrap();
        tx.abort();
        assert!(rx.try_recv().unwrap().is_none(), "{scheme}");
    }
}

#[test]
fn a_fifo_goes_on_after_an_abort() {
    for options in ["", "framing=lines", "shared"] {
        let name = Name::new("fifo");
        let mut rx = Receiver::open(name.with(options)).unwrap();
        let other = (options == "shared").then(|| Sender::open(name.with(options)).unwrap());
        Sender::open(name.with(options)).unwrap().abort();
        assert_eq!(failure(&mut rx), PeerLost, "{options}");
        other.unwrap_or_else(|| Sender::open(name.with(options)).unwrap()).send(b"next").unwrap();
        assert_eq!((next(&mut rx), failure(&mut rx)), (b"next".to_vec(), Closed), "{options}");
    }
}

/// The bytes of a stream, and whether it was complete.
fn read_stream(rx: Receiver) -> (Vec<u8>, bool, Receiver) {
    let (mut reader, mut bytes) = (io::Reader::new(rx).unwrap(), Vec::new());
    reader.set_timeout(Some(TIMEOUT));
    let read = reader.read_to_end(&mut bytes);
    if let Err(error) = &read {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "{error}");
        assert!(reader.read(&mut [0]).is_err(), "a second read took the part for the whole");
    }
    (bytes, read.is_ok(), reader.into_inner())
}

fn streams() -> impl Iterator<Item = &'static str> {
    let others = ["pipe?framing=none", "unix?framing=none", "tcp?framing=none", "mq?chunk"];
    schemes(|can| can.reliable).into_iter().chain(others)
}

#[test]
fn a_stream_that_is_dropped_unfinished_is_never_taken_for_whole() {
    for (tx, rx, _name) in streams().flat_map(pairs) {
        let mut writer = io::Writer::new(tx).unwrap();
        writer.write_all(b"part").and_then(|()| writer.flush()).unwrap();
        drop(writer);
        let (bytes, is_whole, rx) = read_stream(rx);
        assert_eq!((&*bytes, is_whole), (&b"part"[..], false), "{rx:?}");
    }
}

fn abort_when_full(tx: Sender) {
    let mut writer = io::Writer::new(tx).unwrap();
    writer.set_timeout(Some(Duration::from_millis(20)));
    while writer.write_all(&[1; 2000]).and_then(|()| writer.flush()).is_ok() {}
    without_waiting(|| writer.abort());
}

#[test]
fn a_stream_that_fails_on_a_full_channel_is_never_taken_for_whole() {
    for (tx, rx, _name) in streams().flat_map(pairs) {
        abort_when_full(tx);
        let (bytes, is_whole, rx) = read_stream(rx);
        assert!(!is_whole && !bytes.is_empty() && bytes.iter().all(|&byte| byte == 1), "{rx:?}");
    }
}

#[test]
fn a_stream_that_failed_on_a_full_queue_does_not_join_the_next() {
    for (scheme, options) in [("dgram", ""), ("mq", ""), ("sysv", ""), ("file", "capacity=16KiB")] {
        let name = Name::new(scheme);
        let rx = Receiver::open(name.with(options)).unwrap();
        let mut tx = Sender::open(&name).unwrap();
        while tx.try_send(&[1]).is_ok() {}
        without_waiting(|| io::Writer::new(tx).unwrap().abort());
        let mut next = io::Writer::new(Sender::open(&name).unwrap()).unwrap();
        let next = std::thread::spawn(move || next.write_all(b"next").and_then(|()| next.finish()));
        let (first, is_whole, rx) = read_stream(rx);
        assert!(!is_whole && first.iter().all(|&byte| byte == 1), "{scheme}");
        let (second, is_whole, _rx) = read_stream(rx);
        assert_eq!((&*second, is_whole), (&b"next"[..], true), "{scheme}");
        next.join().unwrap().unwrap();
    }
}

#[test]
fn a_stream_can_hold_the_bytes_of_the_abort_mark() {
    let (tx, mut rx) = channel("mq").unwrap();
    io::Writer::new(tx).unwrap().abort();
    let mark = next(&mut rx);
    for address in ["mq".into(), format!("mq?max_message={}", mark.len())] {
        let (tx, rx) = channel(address).unwrap();
        let mut writer = io::Writer::new(tx).unwrap();
        writer.write_all(&mark).and_then(|()| writer.finish()).unwrap();
        let (bytes, is_whole, _) = read_stream(rx);
        assert!(bytes == mark && is_whole);
    }
}
