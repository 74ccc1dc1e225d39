//! A link to NATS that is slow, but moves.

use std::net::{Shutdown, TcpListener};
use std::sync::mpsc;
use std::thread::{self, sleep};

use nearwire::{Publisher, Subscriber};

use super::*;

/// Passes one connection on to `port`. It holds up to `buffered` reads of the client's, and passes
/// them on at `bytes_a_second`. Each read of the server's is late by `delay`.
fn proxy_to(port: u16, buffered: usize, bytes_a_second: u32, delay: Duration) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    rustix::net::sockopt::set_socket_recv_buffer_size(&listener, 4096).unwrap();
    let own_port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        let (client, _) = listener.accept().unwrap();
        let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let reads = |mut from: &TcpStream| {
            let mut bytes = vec![0; 4096];
            let len = from.read(&mut bytes).ok().filter(|&len| len > 0)?;
            bytes.truncate(len);
            Some(bytes)
        };
        let (hold, held) = mpsc::sync_channel(buffered);
        thread::scope(|scope| {
            scope.spawn(|| {
                std::iter::from_fn(|| reads(&server)).try_for_each(|bytes| {
                    sleep(delay);
                    (&client).write_all(&bytes)
                })
            });
            scope.spawn(|| {
                let hold = hold;
                std::iter::from_fn(|| reads(&client)).try_for_each(|bytes| hold.send(bytes))
            });
            for bytes in held {
                (&server).write_all(&bytes).unwrap();
                sleep(Duration::from_secs(bytes.len() as u64) / bytes_a_second);
            }
            server.shutdown(Shutdown::Both).unwrap();
        });
    });
    own_port
}

#[test]
fn a_close_waits_for_as_long_as_the_link_makes_progress() {
    let broker = broker(&Scratch::new(), "", "");
    let at = |port: u16, subject: usize| format!("nats://127.0.0.1:{port}/{subject}");
    // Behind the deep buffer, TCP says at once that all is delivered.
    let cases = [(0, 1, 900_000), (10_000, 30, 30_000), (10_000, 1, 900_000)];
    thread::scope(|scope| {
        for (subject, (buffered, count, len)) in cases.into_iter().enumerate() {
            let mut subscriber = Subscriber::open(at(broker.nats, subject)).unwrap();
            // It takes 11 s: longer than a close waits without progress, and than a server may be silent.
            let port = proxy_to(broker.nats, buffered, 80_000, Duration::ZERO);
            scope.spawn(move || {
                let mut publisher = Publisher::open(at(port, subject)).unwrap();
                (0..count).for_each(|_| publisher.send(&noise(len)).unwrap());
                publisher.close().unwrap();
                for _ in 0..count {
                    assert!(*subscriber.recv_timeout(TIMEOUT).unwrap() == noise(len));
                }
            });
        }
    });
}

#[test]
fn a_handshake_with_nats_server_may_take_long_while_it_moves() {
    let scratch = Scratch::new();
    scratch.certify("localhost");
    let (_server, port) = nats_server_with(
        &scratch,
        "tls {cert_file: localhost.pem, key_file: localhost.key, timeout: 60}",
    );
    // The INFO, TLS and the login each wait for the server, which makes more than 2 s.
    let port = proxy_to(port, 0, u32::MAX, Duration::from_millis(700));
    let ca = scratch.path("ca.pem");
    Subscriber::open(format!("nats://127.0.0.1:{port}/news?ca={}", ca.display())).unwrap();
}

#[test]
fn the_broker_keeps_a_subscriber_that_reads_what_the_kernel_holds_for_it() {
    let broker = broker(&Scratch::new(), "limits.ping_interval = '500ms'", "");
    let mut slow = Peer::nats(broker.nats, "SUB a 1\r\n");
    rustix::net::sockopt::set_socket_recv_buffer_size(slow.0.get_ref(), 100_000).unwrap();
    let message = format!("PUB a 100000\r\n{}\r\n", "x".repeat(100_000));
    Peer::nats(broker.nats, &message.repeat(30));
    // This takes 3 s, and a silent client has 1.5 s.
    for _ in 0..30 {
        while slow.line().len() != 100_000 {}
        sleep(Duration::from_millis(100));
    }
    slow.send("PING\r\n");
    while slow.line() != "PONG" {}
}
