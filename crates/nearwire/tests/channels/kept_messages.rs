//! Large messages that a program keeps: across a fork, and after the traffic has moved on.
#![allow(unsafe_code)]

use nearwire::ErrorKind::*;
use nearwire::{Message, Publisher, Subscriber};

use crate::support::*;
use crate::topics::{self, publish};

/// The memory of one kind that has pages behind it, in bytes.
fn resident(kind: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(kind)).unwrap();
    line.trim_start_matches(':').trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

#[track_caller]
fn assert_intact(messages: &[Message]) {
    for message in messages {
        assert!(**message == numbered(number(message), message.len()));
    }
}

#[test]
fn a_forked_childs_messages_stay_as_they_are_whatever_its_parent_does() {
    in_own_process(|| {
        let name = Name::shm();
        let (mut subscriber, mut publisher) =
            (Subscriber::open(&name).unwrap(), Publisher::open(&name).unwrap());
        let (mut tx, mut rx) = nearwire::channel("shm").unwrap();
        let (mut held, mut children, mut random) =
            (Vec::new(), Vec::new(), fastrand::Rng::with_seed(1));
        let (go, mut say_go) = std::io::pipe().unwrap();
        for round in 0..200 {
            // With these lengths, neighbouring messages share pages. Some are held over several forks.
            let len = random.usize(9000..70_000);
            tx.send(&numbered(round, len)).unwrap();
            publish(&mut publisher, round..round + 1, len);
            held.extend([rx.recv().unwrap(), topics::next(&mut subscriber)]);
            while held.len() > 12 {
                held.swap_remove(random.usize(..held.len()));
            }
            assert_intact(&held);
            if round % 20 == 3 {
                let numbers: Vec<_> = held.iter().map(|message| number(message)).collect();
                children.push(fork(|| {
                    rustix::io::read(&go, &mut [0]).unwrap();
                    assert!(held.iter().map(|message| number(message)).eq(numbers));
                    assert_intact(&held);
                    join(fork(|| assert_intact(&held)));
                }));
            }
        }
        drop((held, tx, rx, subscriber, publisher));
        std::io::Write::write_all(&mut say_go, &vec![0; children.len()]).unwrap();
        children.into_iter().for_each(join);
    });
}

#[test]
fn forks_share_one_copy_which_goes_with_the_message() {
    in_own_process(|| {
        let (mut tx, mut rx) = nearwire::channel("shm").unwrap();
        tx.loan(64 << 20).and_then(|loan| tx.send_loan(loan)).unwrap();
        let (before, message) = (resident("RssAnon"), rx.recv().unwrap());
        (0..5).for_each(|_| join(fork(|| assert_eq!(message[1 << 20], 0))));
        assert!(resident("RssAnon") < before + (70 << 20));
        drop(message);
        assert!(resident("RssAnon") < before + (4 << 20));
    });
}

#[test]
fn a_small_message_does_not_keep_a_live_senders_large_segment() {
    in_own_process(|| {
        let (mut tx, mut rx) = nearwire::channel("shm").unwrap();
        let large = numbered(1, 64 << 20);
        tx.send(&large).unwrap();
        assert!(*rx.recv().unwrap() == large);
        tx.send(&numbered(2, 20_000)).unwrap();
        let small = [rx.recv().unwrap()];
        assert!(resident("RssShmem") > 64 << 20);
        until(|| {
            tx.send(&numbered(3, 30_000)).unwrap();
            assert_intact(&[rx.recv().unwrap()]);
            (resident("RssShmem") < 2 << 20).then_some(())
        });
        // The same memory is reserved again when it is needed.
        let before = mapped();
        tx.send(&large[..60 << 20]).unwrap();
        assert_intact(&[rx.recv().unwrap()]);
        assert_intact(&small);
        assert_eq!(mapped(), before);
    });
}

#[test]
fn a_small_message_does_not_keep_the_segment_of_a_sender_that_has_gone() {
    in_own_process(|| {
        for large_goes_last in [false, true] {
            let (mut tx, mut rx) = nearwire::channel("shm").unwrap();
            drop(tx.loan(64 << 20).unwrap());
            tx.send(&numbered(1, 40 << 20)).unwrap();
            let mut large = Some(rx.recv().unwrap());
            tx.send(&numbered(2, 20_000)).unwrap();
            let small = [rx.recv().unwrap()];
            assert_intact(large.as_slice());
            large.take_if(|_| !large_goes_last);
            drop(tx);
            assert_eq!(failure(&mut rx), Closed);
            assert_intact(large.take().as_slice());
            assert!(mapped() < 1 << 20, "{} bytes", mapped());
            assert_intact(&small);
        }
    });
}

#[test]
fn a_receiver_cannot_make_the_pool_writable() {
    let name = Name::shm();
    let (mut subscriber, mut publisher) =
        (Subscriber::open(&name).unwrap(), Publisher::open(&name).unwrap());
    let (mut tx, mut rx) = nearwire::channel("shm").unwrap();
    publish(&mut publisher, 0..1, 20_000);
    tx.send(&[0; 20_000]).unwrap();
    for message in [topics::next(&mut subscriber), rx.recv().unwrap()] {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the first message of a pool starts a page, and the call changes no byte.
        let changed = unsafe { libc::mprotect(message.as_ptr().cast_mut().cast(), 4096, access) };
        assert_eq!(
            (changed, std::io::Error::last_os_error().raw_os_error()),
            (-1, Some(libc::EACCES))
        );
    }
}
