//! `recv_into`, which on `shm` copies a large message out while its sender still copies it in.

use std::time::Duration;

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender, channel};

use crate::support::*;

#[test]
fn every_scheme_copies_into_a_buffer_and_keeps_what_does_not_fit() {
    for scheme in schemes(|can| can.name != "nats") {
        let (mut tx, mut rx) = channel(scheme).unwrap();
        let mut buffer = [0; 100];
        assert_eq!(kind(rx.recv_into_within(&mut buffer, Some(Duration::ZERO))), TimedOut);
        for len in [0, 1, 100] {
            tx.send(&pattern(len, len)).unwrap();
            assert_eq!(rx.recv_into(&mut buffer).unwrap(), len);
            assert_eq!(buffer[..len], pattern(len, len), "{scheme}");
        }
        tx.send_batch(&[&pattern(1, 101)[..], b"next"]).unwrap();
        for _ in 0..2 {
            let error = rx.recv_into(&mut buffer).unwrap_err();
            assert!(error.kind() == TooLarge && error.to_string().contains("101-byte"), "{error}");
        }
        assert_eq!((next(&mut rx), next(&mut rx)), (pattern(1, 101), b"next".into()), "{scheme}");
    }
}

#[test]
fn a_copy_that_overlaps_the_send_has_exactly_the_messages_bytes() {
    const LONGEST: usize = 2 << 20;
    let lens = || {
        let mut random = fastrand::Rng::with_seed(1);
        (0..600).map(move |number| {
            let most = random.choice([100, 40_000, 300_000, 300_000, LONGEST]).unwrap();
            (number, random.usize(most / 2..most))
        })
    };
    let noise = pattern(1, LONGEST + 600);
    for address in ["shm", "shm?copy&wait=spin"] {
        let (mut tx, mut rx) = channel(address).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for (number, len) in lens() {
                    // Each message takes the memory of the last, and has other bytes at each place.
                    tx.drain().unwrap();
                    tx.send(&noise[number..][..len]).unwrap();
                }
            });
            let mut buffer = vec![0; LONGEST];
            for (number, len) in lens() {
                if number % 7 == 0 {
                    assert_eq!(kind(rx.recv_into(&mut buffer[..len - 1])), TooLarge);
                }
                assert_eq!(rx.recv_into_within(&mut buffer, Some(TIMEOUT)).unwrap(), len);
                assert!(buffer[..len] == noise[number..][..len], "{address}: message {number}");
            }
        });
    }
}

#[test]
fn a_copied_job_stays_in_its_queue_until_the_next_receive() {
    let worker = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        (0..2).for_each(|_| assert_eq!(rx.recv_into(&mut [0; 8]).unwrap(), 3));
        say("working");
        wait_to_proceed();
    });
    let name = Name::new("file");
    Sender::open(&name).unwrap().send_batch(&[b"one", b"two"]).unwrap();
    let mut worker = worker.start(&name);
    worker.hear();
    worker.kill();
    assert_eq!(next(&mut Receiver::open(&name).unwrap()), b"two");
}
