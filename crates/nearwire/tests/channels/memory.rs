//! Where the bytes lie, and when memory is taken and given back.

use std::collections::VecDeque;

use nearwire::ErrorKind::*;
use nearwire::{Client, Publisher, Receiver, Sender, Server, Subscriber, WaitSet, channel};

use crate::allocations::allocations;
use crate::support::*;

fn is_shared(bytes: &[u8]) -> bool {
    shared_mappings().iter().any(|mapping| mapping.contains(&bytes.as_ptr().addr()))
}

#[test]
fn a_busy_channel_allocates_nothing() {
    for size in [0, 32, 1032, 8192, 65_536] {
        for kept in [0, 1, 100] {
            let name = Name::shm();
            let mut rx = Receiver::open(&name).unwrap();
            let mut tx = Sender::open(&name).unwrap();
            let (payload, mut window) = (vec![1; size], VecDeque::with_capacity(kept + 1));
            let mut run = || {
                let before = allocations();
                for _ in 0..5000 {
                    tx.send(&payload).unwrap();
                    window.push_front(rx.recv().unwrap());
                    window.truncate(kept);
                    assert!(rx.try_recv().unwrap().is_none());
                }
                allocations() - before
            };
            assert!(run() > 0, "warming up allocates, which shows that the count works");
            assert_eq!(run(), 0, "{size} bytes, {kept} kept");
        }
    }
}

/// The allocations of `step`, once it has warmed up.
fn allocations_when_warm(mut step: impl FnMut()) -> usize {
    (0..3000).for_each(|_| step());
    let before = allocations();
    (0..3000).for_each(|_| step());
    allocations() - before
}

#[test]
fn a_busy_topic_service_or_wait_set_allocates_nothing() {
    for size in [32, 57, 1032, 8192, 20_000] {
        let (name, payload) = (Name::shm(), vec![1; size]);
        let mut subscribers = [(); 2].map(|()| Subscriber::open(&name).unwrap());
        let mut publisher = Publisher::open(&name).unwrap();
        let published = allocations_when_warm(|| {
            publisher.send(&payload).unwrap();
            let loan = publisher.loan(size).unwrap();
            publisher.send_loan(loan).unwrap();
            for subscriber in &mut subscribers {
                (0..2).for_each(|_| assert_eq!(subscriber.recv().unwrap().len(), size));
            }
        });
        let (mut server, mut set) = (Server::open(&name).unwrap(), WaitSet::new());
        let mut client = Client::open(&name).unwrap();
        let called = allocations_when_warm(|| {
            let call = client.start(&payload).unwrap();
            set.wait(&mut [&mut server]).unwrap();
            server.recv().unwrap().reply(&payload).unwrap();
            assert_eq!(client.wait(call).unwrap().len(), size);
        });
        assert_eq!((published, called), (0, 0), "{size} bytes");
    }
}

#[test]
fn a_large_message_is_the_shared_memory_unless_copy_is_asked_for() {
    for (address, shared) in [("shm", true), ("shm?copy", false)] {
        let (mut tx, mut rx) = channel(address).unwrap();
        let _odd = tx.loan(1).unwrap();
        let loan = tx.loan(100_000).unwrap();
        assert!(is_shared(&loan) && loan.as_ptr().addr().is_multiple_of(64));
        tx.send_loan(loan).unwrap();
        assert_eq!(is_shared(&rx.recv().unwrap()), shared);
        tx.send(&[0; 1000]).unwrap();
        assert_eq!(rx.recv_with(is_shared).unwrap(), shared);
    }
}

#[test]
fn a_receiver_that_trusts_nobody_refuses_memory_that_is_not_sealed() {
    let name = Name::shm();
    let mut rx = Receiver::open(name.with("copy")).unwrap();
    let (mut tx, mut replies) = nearwire::connect(name.with("memory=posix")).unwrap();
    tx.send(b"").unwrap();
    assert_eq!([failure(&mut rx), kind(tx.drain()), failure(&mut replies)], [Incompatible; 3]);
}

#[test]
fn the_warm_chunk_is_used_again() {
    let (mut tx, mut rx) = channel("shm").unwrap();
    let places = [(); 20].map(|()| {
        tx.send(&[0; 70_000]).unwrap();
        rx.recv().unwrap().as_ptr()
    });
    assert_eq!(places, [places[0]; 20]);
}

#[test]
fn the_pool_stays_flat_under_growing_messages_and_is_given_back_when_idle() {
    in_own_process(|| {
        let (mut tx, mut rx) = channel("shm").unwrap();
        let (rings, fds) = (mapped(), open_fds());
        for megabytes in 1..=40 {
            let loan = tx.loan(megabytes << 20).unwrap();
            tx.send_loan(loan).unwrap();
            rx.recv().unwrap();
            // Both ends map the segment, and the receiver may have yet to hear of the last ones.
            assert!(mapped() - rings <= 3 * (megabytes << 20), "at {megabytes} MiB");
        }
        until(|| {
            tx.send(b"small").unwrap();
            rx.recv().unwrap();
            (mapped() == rings).then_some(())
        });
        assert_eq!(open_fds(), fds);
    });
}

#[test]
fn a_receiver_that_keeps_every_message_never_starves_its_sender() {
    let (mut tx, mut rx) = channel("shm").unwrap();
    let kept: Vec<_> = (0..3000)
        .map(|n| {
            tx.try_send(&pattern(n, 9000)).unwrap();
            rx.recv().unwrap()
        })
        .collect();
    assert!(kept.iter().enumerate().all(|(n, message)| **message == pattern(n, 9000)));
}
