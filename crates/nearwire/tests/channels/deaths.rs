//! Peers that are killed or stopped.

use std::time::Duration;

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender};
use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_killed_sender_is_reported_once_after_its_last_message() {
    let sender = program(|address| {
        let mut tx = Sender::open(address).unwrap();
        (0..10).for_each(|n| tx.send(&pattern(n, n * 3000)).unwrap());
        say("sent");
        wait_to_proceed();
    });
    for options in WAITS.into_iter().chain(["memory=posix"]) {
        let name = Name::shm();
        let mut rx = Receiver::open(name.with(options)).unwrap();
        // First the receiver is waiting when the sender dies; then it has not even accepted it.
        for waiting in [true, false] {
            let mut sender = sender.start(&name.with(options));
            assert_eq!(sender.hear(), "sent");
            let pid = sender.pid().as_raw_pid();
            (!waiting).then(|| sender.kill());
            (0..10).for_each(|n| assert!(next(&mut rx) == pattern(n, n * 3000)));
            let killer = std::thread::spawn(move || waiting.then(|| sender.kill()));
            let error = rx.recv().unwrap_err();
            assert_eq!(error.kind(), PeerLost);
            assert!(error.to_string().contains(&format!("process {pid}")), "{error}");
            assert!(rx.try_recv().unwrap().is_none());
            killer.join().unwrap();
        }
    }
}

#[test]
fn a_killed_receiver_frees_a_sender_that_waits_on_a_full_channel() {
    let receiver = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        say(rx.recv().unwrap().len());
        wait_to_proceed();
    });
    for wait in WAITS {
        for size in [10, 1 << 20] {
            let name = Name::shm();
            let mut receiver = receiver.start(&name);
            let mut tx = Sender::open(name.with(&format!("{wait}&connect_timeout=60s"))).unwrap();
            tx.send(b"").unwrap();
            assert_eq!(receiver.hear(), "0");
            while tx.try_send(&vec![0; size]).is_ok() {}
            let killer = std::thread::spawn(move || receiver.kill());
            assert_eq!(
                [kind(tx.send(&vec![0; size])), kind(tx.drain()), kind(tx.send(b""))],
                [PeerLost; 3]
            );
            killer.join().unwrap();
        }
    }
}

#[test]
fn a_sender_with_room_left_does_not_go_on_sending_to_the_dead() {
    let receiver = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        say(rx.recv().unwrap().len());
        wait_to_proceed();
    });
    let name = Name::shm();
    let mut receiver = receiver.start(&name);
    let mut tx = Sender::open(name.with("connect_timeout=60s")).unwrap();
    tx.send(b"").unwrap();
    assert_eq!(receiver.hear(), "0");
    receiver.kill();
    // The promise holds from the next timer tick, which is at most 10 ms away.
    std::thread::sleep(Duration::from_millis(50));
    assert_eq!(kind(tx.send(b"lost")), PeerLost);
}

#[test]
fn no_part_of_a_half_written_loan_is_delivered() {
    let sender = program(|address| {
        let mut tx = Sender::open(address).unwrap();
        let mut loan = tx.loan(1 << 20).unwrap();
        loan[..1 << 19].fill(1);
        tx.send(b"whole").unwrap();
        wait_to_proceed();
    });
    let name = Name::shm();
    let mut rx = Receiver::open(&name).unwrap();
    let mut sender = sender.start(&name);
    assert_eq!(next(&mut rx), b"whole");
    sender.kill();
    assert_eq!(failure(&mut rx), PeerLost);
}

#[test]
fn a_peer_that_is_stopped_for_five_seconds_loses_nothing() {
    const COUNT: usize = 5000;
    let size = |n: usize| if n.is_multiple_of(100) { 500_000 } else { 200 };
    let echo = program(|_| {
        let (mut tx, mut rx) = nearwire::parent().unwrap();
        (0..COUNT).for_each(|_| tx.send(&rx.recv().unwrap()).unwrap());
    });
    let (child, mut tx, mut rx) = nearwire::spawn(echo.command(""), "shm").unwrap();
    let mut echo = Process::new(child);
    let sender =
        std::thread::spawn(move || (0..COUNT).for_each(|n| tx.send(&pattern(n, size(n))).unwrap()));
    std::thread::scope(|scope| {
        for n in 0..COUNT {
            assert!(next(&mut rx) == pattern(n, size(n)));
            if n == 100 {
                let pid = echo.pid();
                echo.signal(Signal::STOP);
                scope.spawn(move || {
                    std::thread::sleep(Duration::from_secs(5));
                    rustix::process::kill_process(pid, Signal::CONT).unwrap();
                });
            }
        }
    });
    sender.join().unwrap();
    assert_eq!(failure(&mut rx), Closed);
    echo.succeeds();
}

#[test]
fn a_program_that_ends_without_taking_its_channel_is_lost() {
    let (mut child, mut tx, mut rx) =
        nearwire::spawn(std::process::Command::new("true"), "shm").unwrap();
    assert_eq!([failure(&mut rx), failure(&mut rx)], [PeerLost, Closed]);
    assert_eq!(kind(tx.send(b"").and_then(|()| tx.drain())), PeerLost);
    child.wait().unwrap();
}

#[test]
fn a_panic_is_not_a_clean_close() {
    let (mut tx, mut rx) = nearwire::channel("shm").unwrap();
    let sender = std::thread::spawn(move || {
        tx.send(b"before").unwrap();
        std::panic::resume_unwind(Box::new(()));
    });
    assert_eq!((next(&mut rx), failure(&mut rx)), (b"before".to_vec(), PeerLost));
    assert!(sender.join().is_err());
}
