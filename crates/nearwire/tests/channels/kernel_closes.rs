//! A close that loses a message fails, on the kernel's schemes.

use std::time::{Duration, Instant};

use nearwire::ErrorKind::*;
use nearwire::embed::without_waiting;
use nearwire::{Receiver, Sender, WaitSet, channel};

use crate::support::*;

const CONNECTED: [&str; 3] = ["unix", "tcp", "seqpacket"];

#[test]
fn a_close_that_cannot_finish_a_message_fails_and_leaves_the_receiver_an_error() {
    let addresses =
        ["pipe", "unix", "tcp", "tcp?framing=lines", "pipe?framing=lines", "seqpacket?chunk"];
    for address in addresses {
        let (mut tx, mut rx) = channel(address).unwrap();
        tx.try_send(&vec![b'x'; 32 << 20]).unwrap();
        assert_eq!(kind(without_waiting(|| tx.close())), TimedOut, "{address}");
        assert_eq!(failure(&mut rx), PeerLost, "{address}");
    }
}

#[test]
fn a_close_does_not_wait_for_a_receiver_that_is_behind() {
    for address in ["pipe", "unix", "tcp", "seqpacket", "mq"] {
        let (mut tx, mut rx) = channel(address).unwrap();
        let count = (0..).take_while(|_| tx.try_send(&[1; 5000]).is_ok()).count();
        tx.close().unwrap();
        (0..count).for_each(|_| assert!(next(&mut rx) == [1; 5000]));
        assert_ended(&mut rx);
        rx.close().unwrap();
    }
}

#[test]
fn a_sender_whose_receiver_left_messages_fails_to_close_unless_it_was_told() {
    for scheme in ["pipe", "fifo", "unix", "tcp", "seqpacket"] {
        for was_told in [false, true] {
            let (mut tx, rx) = channel(scheme).unwrap();
            tx.send(b"untaken").unwrap();
            // This sender is still there, and so the one to be told.
            assert_eq!(rx.close().is_ok(), scheme != "tcp", "{scheme}");
            was_told.then(|| assert_eq!(until(|| tx.drain().err()).kind(), Closed));
            assert_eq!(tx.close().is_ok(), was_told, "{scheme}");
        }
    }
}

#[test]
fn a_receiver_that_leaves_the_messages_of_a_closed_sender_fails_to_close() {
    for scheme in schemes(|can| !matches!(can.name, "shm" | "file")) {
        for taken in 0..=2 {
            let name = (can(scheme).named && !can(scheme).persistent).then(|| Name::new(scheme));
            let named = name.iter().map(|name| {
                let rx = Receiver::open(name).unwrap();
                (Sender::open(name).unwrap(), rx)
            });
            for (mut tx, mut rx) in named.chain([channel(scheme).unwrap()]) {
                tx.send_batch(&["one", ""]).and_then(|()| tx.close()).unwrap();
                (0..taken).for_each(|_| drop(next(&mut rx)));
                assert_eq!(rx.close().is_ok(), taken == 2, "{scheme}: {taken} taken");
            }
        }
    }
}

#[test]
fn a_receiver_that_has_read_ahead_fails_to_close_though_the_sender_has_drained() {
    for scheme in ["pipe", "unix", "tcp"] {
        let (mut tx, mut rx) = channel(scheme).unwrap();
        tx.send_batch(&["taken", "read ahead"]).unwrap();
        next(&mut rx);
        tx.drain().unwrap();
        assert_eq!(kind(rx.close()), Closed, "{scheme}");
    }
}

#[test]
fn ends_that_close_at_once_never_both_succeed_with_a_message_untaken() {
    for scheme in ["unix", "tcp", "seqpacket", "fifo"] {
        for round in 0..200 {
            let name = Name::new(scheme);
            let mut rx = Receiver::open(&name).unwrap();
            let mut tx = Sender::open(&name).unwrap();
            (round % 2 == 0).then(|| rx.try_recv());
            let start = std::sync::Barrier::new(2);
            let (sent, closed) = std::thread::scope(|scope| {
                let sender = scope.spawn(|| {
                    start.wait();
                    tx.send(b"untaken").and_then(|()| tx.close())
                });
                start.wait();
                let closed = rx.close();
                (sender.join().unwrap(), closed)
            });
            assert!(sent.is_err() || closed.is_err(), "{scheme}");
        }
    }
}

#[test]
fn a_listener_fails_to_close_over_the_messages_of_a_peer_it_never_accepted() {
    for scheme in CONNECTED {
        for sends in [false, true] {
            let name = Name::new(scheme);
            let listener = nearwire::listen(&name).unwrap();
            let (mut tx, rx) = nearwire::connect(&name).unwrap();
            sends.then(|| tx.send(b"untaken").unwrap());
            tx.close().and_then(|()| rx.close()).unwrap();
            assert_eq!(listener.close().is_err(), sends, "{scheme}");
        }
    }
}

#[test]
fn bytes_that_reach_tcp_after_its_receiver_closed_fail_the_close_of_its_sender() {
    let name = Name::new("tcp");
    let mut listener = nearwire::listen(&name).unwrap();
    let (mut their_tx, _their_rx) = nearwire::connect(&name).unwrap();
    let (tx, rx) = listener.accept().unwrap();
    rx.close().unwrap();
    their_tx.send(b"late").and_then(|()| their_tx.drain()).unwrap();
    assert_eq!(kind(tx.close()), Closed);
}

#[test]
fn bytes_that_tcp_throws_away_while_a_close_lingers_fail_that_close() {
    let name = Name::new("tcp");
    let mut listener = nearwire::listen(&name).unwrap();
    let (mut their_tx, mut their_rx) = nearwire::connect(&name).unwrap();
    let (mut tx, rx) = listener.accept().unwrap();
    let count = (0..).take_while(|_| tx.try_send(&[1; 5000]).is_ok()).count();
    rx.close().unwrap();
    let closing = std::thread::spawn(move || tx.close());
    // Mostly the close has begun by now. It must fail either way.
    next(&mut their_rx);
    std::thread::sleep(Duration::from_millis(50));
    their_tx.send(b"late").and_then(|()| their_tx.drain()).unwrap();
    (1..count).for_each(|_| drop(next(&mut their_rx)));
    assert_eq!(kind(closing.join().unwrap()), Closed);
}

#[test]
fn a_two_way_receiver_that_leaves_messages_fails_to_close_beside_a_live_sender() {
    for scheme in CONNECTED {
        let name = Name::new(scheme);
        let mut listener = nearwire::listen(&name).unwrap();
        let (mut their_tx, _their_rx) = nearwire::connect(&name).unwrap();
        let (_tx, mut rx) = listener.accept().unwrap();
        their_tx.send(b"untaken").unwrap();
        WaitSet::new().wait(&mut [&mut rx.descriptor().unwrap()]).unwrap();
        assert_eq!(kind(rx.close()), Closed, "{scheme}");
    }
}

#[test]
fn a_sender_to_an_unnamed_queue_whose_receiver_has_closed_does_not_succeed() {
    for scheme in ["mq", "sysv"] {
        let (mut tx, rx) = channel(scheme).unwrap();
        rx.close().unwrap();
        assert_eq!(kind(tx.send(b"late").and_then(|()| tx.close())), Closed, "{scheme}");
    }
}

#[test]
fn half_of_a_chunked_message_fails_the_close() {
    let name = Name::new("mq");
    let mut rx = Receiver::open(name.with("chunk")).unwrap();
    let mut tx = Sender::open(name.with("chunk")).unwrap();
    tx.try_send(&[0; 200_000]).unwrap();
    assert!(rx.try_recv().unwrap().is_none());
    assert_eq!(kind(rx.close()), Closed);
}

#[test]
fn closed_comes_after_the_expected_number_of_senders_however_the_receiver_waits() {
    for scheme in CONNECTED {
        let name = Name::new(scheme);
        let mut rx = Receiver::open(name.with("senders=3")).unwrap();
        let mut set = WaitSet::new();
        rx.descriptor().unwrap();
        for number in 0..3 {
            assert_eq!(set.try_wait(&mut [&mut rx]).unwrap(), None, "{scheme}");
            let mut tx = Sender::open(name.with("senders=3")).unwrap();
            tx.send(&[number]).unwrap();
            if number == 1 {
                tx.abort()
            } else {
                tx.close().unwrap()
            }
            set.wait_timeout(&mut [&mut rx.descriptor().unwrap()], TIMEOUT).unwrap();
            assert_eq!(next(&mut rx), [number]);
            (number == 1).then(|| assert_eq!(failure(&mut rx), PeerLost));
        }
        set.wait_timeout(&mut [&mut rx], TIMEOUT).unwrap();
        assert_eq!(failure(&mut rx), Closed);
        assert!(rx.try_recv().unwrap().is_none());
    }
}

#[test]
fn a_queue_that_is_not_empty_stays_with_the_message_that_a_wait_set_fetched() {
    for scheme in ["mq", "sysv"] {
        for (options, fetches) in [("", false), ("", true), ("chunk", true)] {
            let name = Name::new(scheme);
            let mut rx = Receiver::open(name.with(options)).unwrap();
            Sender::open(name.with(options)).unwrap().send_tagged(9, b"left").unwrap();
            fetches.then(|| WaitSet::new().wait(&mut [&mut rx]).unwrap());
            rx.close().unwrap();
            let left = Receiver::open(name.with(options)).unwrap().try_recv().unwrap().unwrap();
            assert_eq!((left.tag(), &*left), (9, &b"left"[..]));
        }
    }
}

#[test]
fn a_message_that_races_with_the_removal_of_its_queue_is_kept_or_reported() {
    for scheme in ["mq", "sysv"] {
        for _ in 0..200 {
            let name = Name::new(scheme);
            let rx = Receiver::open(&name).unwrap();
            let mut tx = Sender::open(&name).unwrap();
            let sender = std::thread::spawn(move || tx.send(b"raced").and_then(|()| tx.close()));
            std::thread::yield_now();
            if rx.close().and(sender.join().unwrap()).is_ok() {
                assert!(Receiver::open(&name).unwrap().try_recv().unwrap().is_some(), "{scheme}");
            }
        }
    }
}

/// It takes 25 s, all of which it sleeps.
#[test]
fn tcp_notices_a_silent_machine_but_waits_for_a_slow_receiver() {
    let slow = program(|_| {
        let (mut tx, mut rx) = channel("tcp").unwrap();
        let sender = std::thread::spawn(move || tx.send(&pattern(1, 30 << 20)).and(tx.close()));
        say("sending");
        wait_to_proceed();
        assert!(next(&mut rx) == pattern(1, 30 << 20));
        sender.join().unwrap().unwrap();
    });
    let cut_off = program(|_| {
        let mut listener = nearwire::listen("tcp://127.0.0.1:0").unwrap();
        let address = listener.address().clone();
        let calls: [fn(Sender, Receiver) -> nearwire::Result<()>; 4] = [
            |mut tx, _rx| tx.send(&vec![0; 30 << 20]),
            |mut tx, _rx| tx.send(b"small").and_then(|()| tx.drain()),
            |mut tx, mut rx| tx.send(b"question").and_then(|()| rx.recv().map(drop)),
            |mut tx, _rx| loop {
                tx.send(b"now and then")?;
                std::thread::sleep(Duration::from_millis(200));
            },
        ];
        let ends =
            calls.map(|_| (nearwire::connect(&address).unwrap(), listener.accept().unwrap()));
        let (mut closing, _rx) = channel("tcp").unwrap();
        let down = std::process::Command::new("ip").args(["link", "set", "lo", "down"]).status();
        assert!(down.unwrap().success());
        let start = Instant::now();
        std::thread::scope(|scope| {
            for (call, ((tx, rx), peer)) in calls.into_iter().zip(ends) {
                scope.spawn(move || {
                    assert_eq!(kind(call(tx, rx)), PeerLost);
                    assert!(start.elapsed() > Duration::from_secs(15));
                    std::mem::forget(peer);
                });
            }
            closing.send(b"never acknowledged").unwrap();
            assert_eq!(kind(closing.close()), TimedOut);
        });
    });
    let mut slow = slow.start("");
    slow.hear();
    let setup = r#"ip link set lo up && exec "$0" "$@""#;
    let wrapper = ["unshare", "--map-root-user", "--net", "sh", "-c", setup];
    Process::start(&mut cut_off.wrapped(&wrapper, "")).succeeds();
    slow.proceed();
    slow.succeeds();
}
