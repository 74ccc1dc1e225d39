//! How the ends of `shm` leave, which options they take, and which descriptors they use.
#![allow(unsafe_code)]

use nearwire::ErrorKind::*;
use nearwire::{Client, Publisher, Receiver, Sender, Server, Subscriber, WaitSet};

use crate::support::*;

#[test]
fn a_sender_that_aborts_is_lost_after_its_last_message() {
    let (mut tx, mut rx) = nearwire::channel("shm").unwrap();
    let sent = (0..).take_while(|_| tx.try_send(b"sent").is_ok()).count();
    tx.abort();
    (0..sent).for_each(|_| assert_eq!(next(&mut rx), b"sent"));
    assert_eq!(failure(&mut rx), PeerLost);
}

#[test]
fn whoever_closes_second_learns_that_messages_were_never_taken() {
    for len in [8, 100_000] {
        for is_admitted in [false, true] {
            let open = || {
                let name = Name::shm();
                let (mut rx, mut tx) =
                    (Receiver::open(&name).unwrap(), Sender::open(&name).unwrap());
                if is_admitted {
                    assert!(rx.try_recv().unwrap().is_none());
                }
                tx.send(&vec![0; len]).unwrap();
                (tx, rx, name)
            };
            let (tx, rx, _name) = open();
            assert_eq!((tx.close().is_ok(), kind(rx.close())), (true, Closed));

            let (tx, rx, _name) = open();
            assert_eq!((rx.close().is_ok(), kind(tx.close())), (true, Closed));

            let (tx, mut rx, _name) = open();
            next(&mut rx);
            rx.close().and(tx.close()).unwrap();

            // A failure is reported once, and a sender that failed was no success.
            let (mut tx, rx, _name) = open();
            assert_eq!(
                (rx.close().is_ok(), kind(tx.drain()), tx.close().is_ok()),
                (true, Closed, true)
            );
            let (tx, rx, _name) = open();
            tx.abort();
            rx.close().unwrap();
        }
    }
}

#[test]
fn two_ends_that_close_at_once_never_both_succeed_with_a_message_lost() {
    for _ in 0..2000 {
        let (mut tx, rx) = nearwire::channel("shm?capacity=4KiB").unwrap();
        tx.send(b"lost").unwrap();
        let start = std::sync::Barrier::new(2);
        std::thread::scope(|scope| {
            let sender = scope.spawn(|| (start.wait(), tx.close()).1);
            start.wait();
            assert!(rx.close().and(sender.join().unwrap()).is_err());
        });
    }
}

#[test]
fn a_message_that_was_only_waited_for_or_never_accepted_is_not_lost_in_silence() {
    let (mut tx, mut rx) = nearwire::channel("shm").unwrap();
    tx.send(b"seen").unwrap();
    WaitSet::new().wait(&mut [&mut rx]).unwrap();
    assert_eq!(kind(rx.close()), Closed);

    let name = Name::shm();
    let listener = nearwire::listen(&name).unwrap();
    nearwire::connect(&name).unwrap().0.send(b"waits").unwrap();
    assert_eq!(kind(listener.close()), Closed);
}

#[test]
fn a_receiver_that_expects_senders_is_closed_only_when_that_many_have_gone() {
    let name = Name::shm();
    let address = name.with("senders=3");
    let mut rx = Receiver::open(&address).unwrap();
    for aborts in [[false, true, false], [true; 3]] {
        for (index, aborts) in aborts.into_iter().enumerate() {
            assert!(rx.try_recv().unwrap().is_none(), "before sender {index}");
            let mut tx = Sender::open(&address).unwrap();
            tx.send(b"one").unwrap();
            if aborts {
                tx.abort()
            } else {
                tx.close().unwrap()
            }
            assert_eq!(next(&mut rx), b"one");
            if aborts {
                assert_eq!(failure(&mut rx), PeerLost);
            }
        }
        assert_eq!(failure(&mut rx), Closed);
    }
}

#[test]
fn an_option_that_means_nothing_to_a_pattern_is_refused_by_name_at_both_ends() {
    type Open = fn(String) -> Option<nearwire::Error>;
    let channel: [Open; 2] = [|at| Receiver::open(at).err(), |at| Sender::open(at).err()];
    let both: [Open; 2] = [|at| nearwire::listen(at).err(), |at| nearwire::connect(at).err()];
    let topic: [Open; 2] = [|at| Subscriber::open(at).err(), |at| Publisher::open(at).err()];
    let service: [Open; 2] = [|at| Server::open(at).err(), |at| Client::open(at).err()];
    let unnamed: [Open; 2] = [|at| nearwire::channel(at).err(); 2];
    let name = Name::shm();
    for (ends, place, options) in [
        (channel, &*name, "depth=2 overflow=drop retain=2 queue=a auth=b"),
        (both, &name, "depth=2 senders=2"),
        (topic, &name, "capacity=4KiB senders=2 connect_timeout=1s queue=a"),
        (service, &name, "depth=2 overflow=block retain=1 senders=2"),
        (topic, "nats://127.0.0.1:1/a", "queue=a reply_timeout=1s wait=spin"),
        (service, "nats://127.0.0.1:1/a", "depth=2 overflow=block"),
        (service, "tcp://127.0.0.1:1", "framing=lines senders=2"),
        (unnamed, "fifo", "keep mode=600 connect_timeout=1s"),
    ] {
        for (open, option) in options.split(' ').flat_map(|option| ends.map(|open| (open, option)))
        {
            let error = open(format!("{place}?{option}")).expect(option);
            let key = option.split('=').next().unwrap();
            assert_eq!(error.kind(), InvalidAddress);
            assert!(error.to_string().contains(&format!("option {key}")), "{error}");
        }
    }
}

#[test]
fn no_descriptor_takes_the_number_of_a_closed_standard_stream() {
    in_own_process(|| {
        let passed = std::fs::File::open("/dev/null").unwrap();
        let report = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), 3).unwrap();
        std::panic::set_hook(Box::new(move |panic| {
            let _ = rustix::io::write(&report, format!("{panic}\n").as_bytes());
        }));
        // SAFETY: nothing in this process owns the standard streams, and these calls take no memory.
        let open_streams =
            || (0..3).filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } >= 0).count();
        // SAFETY: as above.
        (0..3).for_each(|fd| _ = unsafe { libc::close(fd) });
        for scheme in schemes(|_| true) {
            let _unnamed = nearwire::channel(scheme).unwrap();
            assert_eq!(open_streams(), 0, "{scheme}");
            if !can(scheme).named {
                continue;
            }
            let name = Name::new(scheme);
            let (mut rx, mut tx) = (Receiver::open(&name).unwrap(), Sender::open(&name).unwrap());
            rx.descriptor().unwrap();
            let fds = [std::os::fd::AsFd::as_fd(&passed)];
            let _loan = tx.loan(1000).unwrap();
            tx.send_with_fds(b"one", &fds[..can(scheme).descriptors.into()]).unwrap();
            let _message = rx.recv().unwrap();
            assert_eq!(open_streams(), 0, "{scheme}");
        }
        let name = Name::shm();
        let mut publisher = Publisher::open(name.with("retain=1")).unwrap();
        let mut subscriber = Subscriber::open(&name).unwrap();
        let _service = (Server::open(&name).unwrap(), Client::open(&name).unwrap());
        publisher.send(&[0; 20_000]).unwrap();
        let _message = subscriber.recv().unwrap();
        // The publisher's thread may be in the middle of making a descriptor.
        until(|| (open_streams() == 0).then_some(()));
    });
}
