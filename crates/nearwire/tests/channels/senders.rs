//! Many senders on one name.

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

#[test]
fn senders_with_a_backlog_are_served_in_turn() {
    for scheme in schemes(|can| can.many_senders && can.tells_close && !can.network) {
        let name = Name::new(scheme);
        let mut rx = Receiver::open(&name).unwrap();
        let mut senders = [(); 12].map(|()| Sender::open(&name).unwrap());
        until(|| (rx.try_recv().unwrap().is_none() && rx.senders() == 12).then_some(()));
        for (tx, id) in senders.iter_mut().zip(0..) {
            (0..50).for_each(|_| tx.send(&[id]).unwrap());
        }
        for _ in 0..50 {
            let mut round = [(); 12].map(|()| next(&mut rx)[0]);
            round.sort();
            assert_eq!(round, std::array::from_fn(|id| id as u8), "{scheme}");
        }
    }
}

#[test]
fn a_sender_that_never_pauses_keeps_nobody_out() {
    for scheme in schemes(|can| can.many_senders && can.tells_close && !can.network) {
        let name = Name::new(scheme);
        let mut rx = Receiver::open(&name).unwrap();
        let mut quiet = [(); 20].map(|()| Sender::open(&name).unwrap());
        let mut busy = Sender::open(&name).unwrap();
        let mut serve_until = |wanted: &[u8]| {
            until(|| {
                while busy.try_send(b"busy").is_ok() {}
                (next(&mut rx) == wanted).then_some(())
            });
        };
        (0..50).for_each(|_| serve_until(b"busy"));
        quiet[7].send(b"quiet").unwrap();
        serve_until(b"quiet");
        Sender::open(&name).unwrap().send(b"new").unwrap();
        serve_until(b"new");
    }
}

#[test]
fn closed_comes_once_when_every_sender_has_left() {
    for scheme in schemes(|can| can.many_senders && can.tells_close && !can.network) {
        let name = Name::new(scheme);
        let mut rx = Receiver::open(&name).unwrap();
        for _ in 0..3 {
            assert!(rx.try_recv().unwrap().is_none());
            Sender::open(&name).unwrap().send(b"first").unwrap();
            assert_eq!(&*rx.try_recv().unwrap().unwrap(), b"first");
            // This one is not accepted yet when the first one's close is seen.
            let mut waiting = Sender::open(&name).unwrap();
            assert!(rx.try_recv().unwrap().is_none());
            waiting.send(b"second").unwrap();
            drop(waiting);
            assert_eq!((next(&mut rx), failure(&mut rx)), (b"second".to_vec(), Closed));
        }
    }
}

#[test]
fn a_sender_that_was_never_accepted_learns_of_a_clean_close() {
    let name = Name::shm();
    let rx = Receiver::open(&name).unwrap();
    let mut tx = Sender::open(&name).unwrap();
    tx.send(b"unread").unwrap();
    drop(rx);
    let error = tx.drain().unwrap_err();
    assert_eq!(error.kind(), Closed);
    assert!(error.to_string().contains("before it took every message"), "{error}");
}

#[test]
fn a_message_over_the_receivers_own_limit_is_reported_and_skipped() {
    let name = Name::shm();
    let mut rx = Receiver::open(name.with("max_message=10")).unwrap();
    let mut tx = Sender::open(&name).unwrap();
    for size in [11, 1000, 100_000] {
        tx.send(&vec![0; size]).unwrap();
        tx.send(&[1; 10]).unwrap();
        assert_eq!((failure(&mut rx), next(&mut rx)), (TooLarge, vec![1; 10]));
    }
}

#[test]
fn a_thousand_senders_take_two_descriptors_and_under_256_kib_each() {
    fn allow_fds(count: usize) {
        setrlimit(
            Resource::Nofile,
            Rlimit { current: Some(count as u64), ..getrlimit(Resource::Nofile) },
        )
        .unwrap();
    }
    let senders = program(|address| {
        allow_fds(open_fds() + 2 * 1000 + 4);
        let mut senders: Vec<_> = (0..1000).map(|_| Sender::open(address).unwrap()).collect();
        for round in 0..20 {
            for (tx, id) in senders.iter_mut().zip(0u16..) {
                tx.send_tagged(round, &id.to_le_bytes()).unwrap();
            }
        }
        wait_to_proceed();
    });
    in_own_process(|| {
        let name = Name::shm();
        let mut rx = Receiver::open(&name).unwrap();
        let (mut senders, board) = (senders.start(&name), shared_mappings());
        allow_fds(open_fds() + 2 * 1000 + 4);
        let mut rounds = [0; 1000];
        for _ in 0..20 * 1000 {
            let message = rx.recv_timeout(TIMEOUT).unwrap();
            let round = &mut rounds[usize::from(u16::from_le_bytes([message[0], message[1]]))];
            assert_eq!(message.tag(), std::mem::replace(round, message.tag() + 1));
        }
        let mappings = shared_mappings();
        assert_eq!((mappings.len(), rx.senders()), (1000 + board.len(), 1000));
        assert!(mappings.iter().all(|mapping| mapping.len() <= 256 << 10));
        senders.proceed();
        assert_eq!(failure(&mut rx), Closed);
        assert_eq!(shared_mappings(), board);
    });
}

#[test]
fn the_messages_of_several_processes_never_mix() {
    const COUNT: usize = 300;
    let message = |id: u8, n: usize, most: usize| {
        [&[id][..], &pattern(n, n * 7919 % most.min(50_000))].concat()
    };
    let sender = program(|argument| {
        let (id, address) = argument.split_once(' ').unwrap();
        let mut tx = Sender::open(address).unwrap();
        say(tx.max_message());
        wait_to_proceed();
        (0..COUNT)
            .for_each(|n| tx.send(&message(id.parse().unwrap(), n, tx.max_message())).unwrap());
    });
    let plain =
        schemes(|can| can.many_senders && can.reliable).into_iter().map(|scheme| (scheme, ""));
    let chunked =
        schemes(|can| can.options.contains(&"chunk")).into_iter().map(|scheme| (scheme, "chunk"));
    for (scheme, options) in
        plain.chain(chunked).chain([("fifo", "shared"), ("file", "capacity=64KiB")])
    {
        let name = Name::new(scheme);
        let mut rx = Receiver::open(name.with(options)).unwrap();
        let mut senders =
            [0, 1, 2, 3].map(|id| sender.start(&format!("{id} {}", name.with(options))));
        let most = senders.each_ref().map(Process::hear)[0].parse().unwrap();
        senders.iter_mut().for_each(Process::proceed);
        let mut counts = [0; 4];
        for _ in 0..4 * COUNT {
            let bytes = next(&mut rx);
            let count = &mut counts[usize::from(bytes[0])];
            assert!(bytes == message(bytes[0], *count, most), "{scheme}?{options}");
            *count += 1;
        }
        senders.iter_mut().for_each(Process::succeeds);
        assert_ended(&mut rx);
    }
}
