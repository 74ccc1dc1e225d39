//! `file://`: what is stored, and what survives.

use nearwire::ErrorKind::{self, *};
use nearwire::{Receiver, Sender};

use crate::stage::*;

/// Written by format version 1. It has wrapped, and its first two messages are released.
const VERSION_1: &[u8] = include_bytes!("../fixtures/version-1.queue");

fn stored_in_version_1() -> Vec<(u8, Vec<u8>)> {
    let across_the_end = (0..1500).map(|n| (n % 251) as u8).collect();
    vec![(0, b"hello".to_vec()), (7, vec![]), (255, across_the_end), (1, "größe".into())]
}

/// Every message in the queue, none of them released, and the error that ended the reading.
fn contents(name: &Name) -> (Vec<(u8, Vec<u8>)>, Option<ErrorKind>) {
    let mut found = Vec::new();
    let read = Receiver::open(name).and_then(|mut rx| {
        while let Some(message) = rx.try_recv()? {
            found.push((message.tag(), message.to_vec()));
            std::mem::forget(message);
        }
        Ok(())
    });
    (found, read.err().map(|error| error.kind()))
}

#[test]
fn a_version_1_queue_opens_whole_and_takes_more() {
    let name = Name::new("file");
    std::fs::write(name.place(), VERSION_1).unwrap();
    assert_eq!(contents(&name), (stored_in_version_1(), None));
    Sender::open(&name).unwrap().send(b"more").unwrap();
    assert_eq!(contents(&name).0[4..], [(0, b"more".to_vec())]);
}

#[test]
fn a_truncated_foreign_or_newer_file_is_named_as_such_and_left_as_it_is() {
    let changed = |at: usize, byte| [&VERSION_1[..at], &[byte], &VERSION_1[at + 1..]].concat();
    for (bytes, expected, reason) in [
        (VERSION_1[..5000].to_vec(), Corrupt, "truncated: it has 5000 bytes in place of 8192"),
        (VERSION_1[..20].to_vec(), Corrupt, "truncated"),
        ([VERSION_1, b"x"].concat(), Corrupt, "too long"),
        (vec![], InUse, "not a Nearwire queue"),
        (vec![0; 8192], InUse, "not a Nearwire queue"),
        (changed(16, 2), Incompatible, "format version 2, and this release reads version 1"),
        (changed(21, 1), Corrupt, "header is damaged"),
        (changed(256, 1), Corrupt, "header is damaged"),
    ] {
        let name = Name::new("file");
        std::fs::write(name.place(), &bytes).unwrap();
        for error in [Receiver::open(&name).unwrap_err(), Sender::open(&name).unwrap_err()] {
            assert!(error.kind() == expected && error.to_string().contains(reason), "{error:?}");
        }
        assert!(std::fs::read(name.place()).unwrap() == bytes);
    }
}

#[test]
fn damage_anywhere_gives_an_error_or_changes_nothing() {
    alone(|| {
        let (name, mut random) = (Name::new("file"), fastrand::Rng::with_seed(1));
        let mut noticed = 0;
        for _ in 0..2000 {
            let mut bytes = VERSION_1.to_vec();
            for _ in 0..random.u8(1..3) {
                let area = random
                    .choice([0..32, 128..136, 256..264, 512..900, 4096..8192, 7100..7170])
                    .unwrap();
                bytes[random.usize(area)] ^= random.u8(1..);
            }
            std::fs::write(name.place(), &bytes).unwrap();
            let (found, error) = contents(&name);
            assert!(stored_in_version_1().starts_with(&found));
            assert_eq!(error.is_none(), found.len() == 4);
            assert!(std::fs::read(name.place()).unwrap() == bytes);
            noticed += usize::from(error.is_some());
        }
        assert!(noticed > 1000);
    });
}

#[test]
fn a_queue_resumes_at_the_oldest_message_that_was_not_dropped() {
    let receiver = role(|address| {
        let mut rx = Receiver::open(address).unwrap();
        let [first, _handled, third] = [(); 3].map(|()| rx.recv().unwrap());
        drop((third, first));
        fork(await_cue);
        say("handling");
        await_cue();
    });
    alone(|| {
        let name = Name::new("file");
        Sender::open(&name).unwrap().send_batch(&["a", "b", "c", "d"]).unwrap();
        let mut receiver = receiver.start(&name);
        receiver.hear();
        assert_eq!(kind(Receiver::open(&name)), InUse);
        receiver.kill();
        // Each of these outlives its receiver.
        for expected in [b"b", b"c", b"d"] {
            let message = Receiver::open(&name).unwrap().recv().unwrap();
            assert_eq!(&*message, expected);
        }
        assert_eq!(contents(&name), (vec![], None));
    });
}

#[test]
fn a_message_whose_handler_panics_is_delivered_again() {
    let (mut tx, mut rx) = nearwire::channel("file").unwrap();
    tx.send(b"again").unwrap();
    let message = rx.recv().unwrap();
    let handler = std::thread::spawn(move || {
        let _message = message;
        std::panic::resume_unwind(Box::new(()))
    });
    assert_eq!(next(&mut rx), b"again");
    assert!(handler.join().is_err());
    tx.drain_timeout(PATIENCE).unwrap();
}

#[test]
fn whatever_was_sent_is_there_after_either_end_is_killed_at_any_point() {
    let message =
        |id: u8, n: usize| [&[id][..], &n.to_le_bytes(), &pattern(n, n * 7919 % 20_000)].concat();
    let number = |bytes: &[u8]| usize::from_le_bytes(*bytes[1..].first_chunk().unwrap());
    let sender = role(|argument| {
        let (id, address) = argument.split_once(' ').unwrap();
        let mut tx = Sender::open(address).unwrap();
        // The child must not keep a dead sender's turn alive.
        fork(await_cue);
        say("open");
        for n in 0.. {
            tx.send(&message(id.parse().unwrap(), n)).unwrap();
            say(n + 1);
        }
    });
    let receiver = role(|address| {
        let mut rx = Receiver::open(address).unwrap();
        say("open");
        loop {
            let bytes = rx.recv().unwrap();
            assert!(*bytes == message(bytes[0], number(&bytes)));
            say(format_args!("{} {}", bytes[0], number(&bytes)));
        }
    });
    let (name, mut random) = (Name::new("file"), fastrand::Rng::with_seed(1));
    let address = name.with("capacity=256KiB");
    let (mut sent, mut handled) = ([0; 120], [0; 120]);
    for first in (0..120).step_by(2) {
        let mut actors = [
            sender.start(&format!("{first} {address}")),
            sender.start(&format!("{} {address}", first + 1)),
            receiver.start(&address),
        ];
        actors.iter().for_each(|actor| assert_eq!(actor.hear(), "open"));
        let mut order = [0, 1, 2];
        random.shuffle(&mut order);
        for index in order {
            std::thread::sleep(std::time::Duration::from_micros(random.u64(..2000)));
            actors[index].kill();
        }
        let [a, b, receiver] = actors.map(Actor::last_words);
        sent[first..first + 2].copy_from_slice(&[a.len(), b.len()]);
        for (line, text) in receiver.iter().enumerate() {
            let (id, n) = text
                .split_once(' ')
                .map(|(id, n)| (id.parse::<usize>().unwrap(), n.parse::<usize>().unwrap()))
                .unwrap();
            // Only the message that the last receiver was handling may come twice.
            assert!(n == handled[id] || (line == 0 && n + 1 == handled[id]), "message {n} of {id}");
            handled[id] = n + 1;
        }
    }
    for (_, bytes) in contents(&name).0 {
        assert!(number(&bytes) <= handled[usize::from(bytes[0])]);
        handled[usize::from(bytes[0])] = number(&bytes) + 1;
    }
    assert!(sent.iter().zip(handled).all(|(&sent, handled)| (sent..=sent + 1).contains(&handled)));
    assert!(sent.iter().sum::<usize>() > 500);
}

#[test]
fn with_sync_the_record_is_on_disk_before_the_tail_and_a_failure_is_reported() {
    let sender = role(|argument| {
        let (stored, address) = argument.split_once(' ').unwrap();
        let error = Sender::open(address).unwrap().send(b"durable").unwrap_err();
        assert!(error.to_string().contains("write the queue to disk"), "{error}");
        assert_eq!(
            Receiver::open(address).unwrap().try_recv().unwrap().is_some().to_string(),
            stored
        );
    });
    for (failing, stored) in [("EIO:when=1", false), ("EIO:when=2", true)] {
        let name = Name::new("file");
        let argument = format!("{stored} {}", name.with("sync&capacity=4KiB"));
        Actor::start(&mut sender.wrapped(&refusing("msync", failing), &argument)).succeeds();
    }
}

#[test]
#[cfg(feature = "serde")]
fn a_decoded_value_is_released_only_by_the_next_receive() {
    let (mut tx, mut rx) = nearwire::channel("file").unwrap();
    tx.send_value(&7).unwrap();
    assert_eq!(rx.recv_value::<u8>().unwrap(), 7);
    assert_eq!(kind(tx.drain_timeout(std::time::Duration::ZERO)), TimedOut);
    assert!(rx.try_recv().unwrap().is_none());
    tx.drain_timeout(PATIENCE).unwrap();
}

#[test]
fn a_queue_on_overlayfs_has_one_receiver() {
    let tenant = role(|_| {
        let rx = Receiver::open("file:///dev/shm/root/queue").unwrap();
        assert_eq!(kind(Receiver::open(rx.address())), InUse);
        drop(rx);
        Receiver::open("file:///dev/shm/root/queue").unwrap();
    });
    let script = r#"mount -t tmpfs tmpfs /dev/shm && cd /dev/shm && mkdir low up work root &&
        mount -t overlay -o lowerdir=low,upperdir=up,workdir=work overlay root && exec "$0" "$@""#;
    Actor::start(
        &mut tenant.wrapped(&["unshare", "--map-root-user", "--mount", "sh", "-c", script], ""),
    )
    .succeeds();
}
