//! A client follows what a server says after the handshake.

use std::net::TcpListener;
use std::thread;

use nearwire::{Publisher, Subscriber};
use serde_json::json;

use super::*;

/// A server that says only what a test tells it to.
struct StandIn {
    listener: TcpListener,
    url: String,
}

impl StandIn {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        Self { url: listener.local_addr().unwrap().to_string(), listener }
    }

    fn accept(&self, info: serde_json::Value) -> Peer {
        let (socket, _) = self.listener.accept().unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut peer = Peer(BufReader::new(socket));
        peer.send(info_line(info));
        for _ in 0..2 {
            while peer.line() != "PING" {}
            peer.send("PONG\r\n");
        }
        peer
    }

    fn with_publisher(&self, info: serde_json::Value) -> (Peer, Publisher) {
        let address = format!("nats://{}/news", self.url);
        let opening = thread::spawn(|| Publisher::open(address).unwrap());
        (self.accept(info), opening.join().unwrap())
    }
}

fn info_line(mut info: serde_json::Value) -> String {
    info["headers"] = true.into();
    format!("INFO {info}\r\n")
}

/// Returns once the client has read it.
fn announce(peer: &mut Peer, info: serde_json::Value) {
    peer.send(info_line(info) + "PING\r\n");
    while peer.line() != "PONG" {}
}

#[test]
fn max_payload_can_fall_and_rise() {
    let (mut peer, mut publisher) = StandIn::new().with_publisher(json!({"max_payload": 9000}));
    announce(&mut peer, json!({"max_payload": 1000}));
    announce(&mut peer, json!({}));
    assert_eq!(publisher.send(&[b'x'; 5000]).unwrap_err().kind(), ErrorKind::TooLarge);
    announce(&mut peer, json!({"max_payload": 20_000}));
    publisher.send(&[b'x'; 15_000]).unwrap();
    while peer.line().len() != 15_000 {}
    drop(peer);
}

#[test]
fn a_server_that_has_left_the_cluster_is_not_tried() {
    let [first, departed, remaining] = [(); 3].map(|()| StandIn::new());
    let all = json!({"connect_urls": [first.url, departed.url, remaining.url]});
    let (mut peer, _publisher) = first.with_publisher(all);
    announce(&mut peer, json!({"connect_urls": [first.url, remaining.url]}));
    announce(&mut peer, json!({}));
    drop((first, peer));
    remaining.accept(json!({}));
    departed.listener.set_nonblocking(true).unwrap();
    assert!(departed.listener.accept().is_err());
}

/// The messages with these numbers, as a server delivers a Nearwire publisher's.
fn messages(numbers: std::ops::Range<u8>) -> String {
    let message = |number| {
        let headers = format!("NATS/1.0\r\nNearwire: p {number} 0\r\n\r\n");
        format!("HMSG news 1 {} {}\r\n{headers}{number}\r\n", headers.len(), headers.len() + 1)
    };
    numbers.map(message).collect()
}

/// Answers pings until the client has gone.
fn answer_pings(peer: Peer) {
    let mut socket = peer.0.get_ref().try_clone().unwrap();
    let pings = peer.0.lines().map_while(Result::ok).filter(|line| line == "PING");
    thread::spawn(move || pings.map(|_| socket.write_all(b"PONG\r\n")).count());
}

#[test]
fn nothing_comes_twice_if_the_old_server_dies_in_a_move_or_the_new_one_leaves_too() {
    for dies in [true, false] {
        let servers = [(); 3].map(|()| StandIn::new());
        let hosts = servers.each_ref().map(|server| server.url.as_str()).join(",");
        let opening =
            thread::spawn(move || Subscriber::open(format!("nats://{hosts}/news?depth=99")));
        let mut first = servers[0].accept(json!({"server_id": "first"}));
        let mut subscriber = opening.join().unwrap().unwrap();
        let mut expect = |numbers: std::ops::Range<u8>| {
            numbers
                .for_each(|it| assert_eq!(*subscriber.recv_timeout(TIMEOUT).unwrap(), [b'0' + it]));
        };
        first.send(info_line(json!({"ldm": true})));
        let mut second = servers[1].accept(json!({"server_id": "second"}));
        first.send(messages(0..4));
        expect(0..4);
        if dies {
            drop(first);
            second.send(messages(1..5));
        } else {
            second.send(info_line(json!({"ldm": true})));
            answer_pings(first);
            let [_, _, third] = servers;
            thread::spawn(move || answer_pings(third.accept(json!({"server_id": "third"}))));
            while second.line() != "PING" {}
            // Time enough to begin the next move too soon.
            thread::sleep(Duration::from_millis(100));
            second.send(messages(1..5) + "PONG\r\n");
        }
        expect(4..5);
    }
}
