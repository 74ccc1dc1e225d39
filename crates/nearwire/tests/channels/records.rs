//! What is special to record sockets and kernel queues.

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender, channel};

use crate::support::*;

#[test]
fn a_record_over_the_receivers_limit_is_an_error_and_never_a_shorter_message() {
    for (scheme, sender, receiver, size) in [
        ("dgram", "max_message=400000", "", 400_000),
        ("seqpacket", "max_message=400000", "", 400_000),
        ("udp", "", "max_message=100", 101),
        ("sysv", "", "max_message=100", 101),
        ("dgram", "chunk", "chunk&max_message=100", 100_000),
    ] {
        let name = Name::new(scheme);
        let mut rx = Receiver::open(name.with(receiver)).unwrap();
        let mut tx = Sender::open(name.with(sender)).unwrap();
        tx.send(&vec![1; size]).unwrap();
        assert_eq!(failure(&mut rx), TooLarge, "{scheme}");
        tx.send(b"next").unwrap();
        assert_eq!(next(&mut rx), b"next");
    }
}

#[test]
fn a_refusal_names_the_limit_and_the_way_past_it() {
    for (scheme, limit, way) in [
        ("mq", "8,192", "fs.mqueue.msgsize_max"),
        ("sysv", "8,192", "kernel.msgmax"),
        ("dgram", "212,960", "?chunk"),
        ("udp", "65,507", "tcp://"),
    ] {
        let error = channel(scheme).unwrap().0.send(&[0; 300_000]).unwrap_err().to_string();
        assert!(
            error.contains(&format!("limit of {limit} bytes")) && error.contains(way),
            "{error}"
        );
    }
    let error = channel("mq?max_message=32MiB").unwrap_err().to_string();
    assert!(error.contains("fs.mqueue.msgsize_max"), "{error}");
}

#[test]
fn a_plain_record_or_half_a_message_is_reported_to_a_receiver_of_chunks() {
    let sender = program(|address| {
        let mut tx = Sender::open(address).unwrap();
        tx.try_send(&vec![0; 10 << 20]).unwrap();
        std::mem::forget(tx);
    });
    let name = Name::new("seqpacket");
    let mut rx = Receiver::open(name.with("chunk")).unwrap();
    sender.start(&name.with("chunk")).succeeds();
    assert_eq!(failure(&mut rx), PeerLost);
    Sender::open(&name).unwrap().send(b"plain").unwrap();
    assert_eq!(failure(&mut rx), Corrupt);
}

#[test]
fn a_posix_queue_has_the_depth_and_size_asked_for_and_gives_priorities_first() {
    let (mut tx, mut rx) = channel("mq?depth=4&max_message=16").unwrap();
    assert_eq!(tx.max_message(), 16);
    (0..).zip([1, 200, 0, 200]).for_each(|(n, priority)| tx.send_tagged(priority, &[n]).unwrap());
    assert_eq!(kind(tx.try_send(b"")), Full);
    let taken = [(); 4].map(|()| rx.recv().map(|message| (message.tag(), message[0])).unwrap());
    assert_eq!(taken, [(200, 1), (200, 3), (1, 0), (0, 2)]);
}

#[test]
fn a_system_v_receiver_can_select_one_type() {
    let name = Name::new("sysv");
    let mut any = Receiver::open(&name).unwrap();
    let mut seventh = Receiver::open(name.with("type=7")).unwrap();
    let mut tx = Sender::open(&name).unwrap();
    tx.send(b"untagged").unwrap();
    tx.send_tagged(7, b"tagged").unwrap();
    Sender::open(name.with("type=7")).unwrap().send(b"typed").unwrap();
    assert_eq!([next(&mut seventh), next(&mut seventh)], [&b"tagged"[..], b"typed"]);
    assert!(seventh.try_recv().unwrap().is_none());
    assert_eq!(
        any.recv().map(|message| (message.tag(), message.to_vec())).unwrap(),
        (0, b"untagged".to_vec())
    );
}

#[test]
fn a_kept_queue_holds_its_messages_for_a_later_reader_who_does_not_remove_it() {
    for scheme in ["mq", "sysv"] {
        for maker_sends in [true, false] {
            let name = Name::new(scheme);
            (!maker_sends).then(|| Receiver::open(name.with("keep")).unwrap());
            Sender::open(name.with(if maker_sends { "keep" } else { "" }))
                .unwrap()
                .send_batch(&["a", "b"])
                .unwrap();
            for expected in [b"a", b"b"] {
                assert_eq!(next(&mut Receiver::open(&name).unwrap()), expected);
            }
        }
    }
}

#[test]
fn a_sender_that_waits_on_a_full_queue_learns_that_it_was_removed() {
    for scheme in ["mq", "sysv", "dgram"] {
        for wait in WAITS {
            let name = Name::new(scheme);
            let rx = Receiver::open(&name).unwrap();
            let mut tx = Sender::open(name.with(wait)).unwrap();
            while tx.try_send(&[0; 1000]).is_ok() {}
            let sender = std::thread::spawn(move || tx.send(&[0; 1000]));
            drop((rx, name));
            assert_eq!(kind(sender.join().unwrap()), Closed, "{scheme}");
        }
    }
}

#[test]
fn a_second_receiver_learns_that_the_queue_was_removed() {
    for scheme in schemes(|can| can.many_receivers) {
        for timed in [true, false] {
            let name = Name::new(scheme);
            let [creator, mut second] = [(); 2].map(|()| Receiver::open(&name).unwrap());
            let waiting =
                std::thread::spawn(
                    move || if timed { failure(&mut second) } else { kind(second.recv()) },
                );
            drop(creator);
            assert_eq!(waiting.join().unwrap(), Closed);
        }
    }
}
