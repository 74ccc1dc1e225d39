//! A client follows what a server says after the handshake.

use std::net::TcpListener;
use std::thread;

use nearwire::Publisher;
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
