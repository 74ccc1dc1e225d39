//! Byte streams against peers that contain no Nearwire.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender, channel};

use crate::support::*;

#[test]
fn the_bytes_on_a_socket_are_the_documented_frames() {
    let name = Name::new("unix");
    let listener = UnixListener::bind(name.place()).unwrap();
    let mut tx = Sender::open(&name).unwrap();
    tx.send_tagged(7, b"hi").unwrap();
    tx.send(&[1; 5000]).unwrap();
    drop(tx);
    let mut bytes = Vec::new();
    listener.accept().unwrap().0.read_to_end(&mut bytes).unwrap();
    assert_eq!(bytes, [&[2, 7, b'h', b'i', 254, 0x13, 0x88, 0][..], &[1; 5000]].concat());
}

#[test]
fn a_cut_or_oversized_frame_is_reported_and_other_senders_go_on() {
    let name = Name::new("unix");
    let mut rx = Receiver::open(&name).unwrap();
    let mut tx = Sender::open(&name).unwrap();
    for (tail, expected) in [(&[5, 0, 1][..], PeerLost), (&[254], PeerLost), (&[255; 10], TooLarge)]
    {
        UnixStream::connect(name.place()).unwrap().write_all(&[&[1, 0, 9], tail].concat()).unwrap();
        assert_eq!((next(&mut rx), failure(&mut rx)), (vec![9], expected));
        tx.send(b"on").unwrap();
        assert_eq!(next(&mut rx), b"on");
    }
}

#[test]
fn a_frame_cut_short_by_a_timeout_is_finished_later() {
    for scheme in ["pipe", "unix", "seqpacket?chunk", "mq?chunk", "sysv?chunk"] {
        let (mut tx, mut rx) = channel(scheme).unwrap();
        tx.try_send(&pattern(1, 4 << 20)).unwrap();
        assert!(rx.try_recv().unwrap().is_none());
        assert_eq!(kind(tx.try_send(b"refused")), Full);
        let sender = std::thread::spawn(move || tx.flush().map(|()| tx));
        assert!(next(&mut rx) == pattern(1, 4 << 20));
        sender.join().unwrap().unwrap().send(b"after").unwrap();
        assert_eq!(next(&mut rx), b"after");
    }
}

#[test]
fn an_abstract_name_has_one_owner() {
    let address = format!("unix://@nearwire-test-mode={}", std::process::id());
    let mut rx = Receiver::open(&address).unwrap();
    assert_eq!(kind(Receiver::open(&address)), InUse);
    Sender::open(&address).unwrap().send(b"abstract").unwrap();
    assert_eq!(next(&mut rx), b"abstract");
}

#[test]
fn tcp_and_udp_take_ipv4_ipv6_and_host_names_and_tell_the_port() {
    for scheme in ["tcp", "udp"] {
        for (owner, guest) in
            [("127.0.0.1", "localhost"), ("[::1]", "[::1]"), ("localhost", "localhost")]
        {
            let mut rx = Receiver::open(format!("{scheme}://{owner}:0?wait=sleep")).unwrap();
            let (_, port) = rx.address().name().rsplit_once(':').unwrap();
            Sender::open(format!("{scheme}://{guest}:{port}")).unwrap().send(b"found").unwrap();
            assert_eq!(next(&mut rx), b"found");
        }
    }
}

#[test]
fn a_message_that_is_not_one_line_is_refused() {
    let (mut tx, mut rx) = channel("pipe?framing=lines").unwrap();
    assert_eq!(
        [kind(tx.send(b"a\nb")), kind(tx.send(b"a\r")), kind(tx.send_batch(&["a", "\n"]))],
        [InvalidData; 3]
    );
    tx.send_batch(&["", "a\rb"]).unwrap();
    assert_eq!([next(&mut rx), next(&mut rx)], [&b""[..], b"a\rb"]);
}

#[test]
fn a_fifo_takes_one_sender_at_a_time_unless_they_share_it() {
    let name = Name::new("fifo");
    let _rx = Receiver::open(&name).unwrap();
    let open = |options: &str| Sender::open(name.with(&format!("connect_timeout=10ms&{options}")));
    let sole = open("").unwrap();
    assert_eq!([kind(open("")), kind(open("shared"))], [InUse; 2]);
    drop(sole);
    let mut shared = [open("shared").unwrap(), open("shared&framing=lines").unwrap()];
    assert_eq!(kind(open("")), InUse);
    assert_eq!(shared.each_ref().map(Sender::max_message), [4092, 4095]);
    assert_eq!(kind(shared[0].send(&[0; 4093])), TooLarge);
}

#[test]
fn a_frame_that_a_killed_sender_left_in_a_fifo_never_joins_the_next_senders() {
    let sender = program(|address| {
        let mut tx = Sender::open(address).unwrap();
        tx.try_send(&[1; 1 << 20]).unwrap();
        say("cut");
        wait_to_proceed();
    });
    let name = Name::new("fifo");
    let mut rx = Receiver::open(&name).unwrap();
    let mut sender = sender.start(&name);
    sender.hear();
    sender.kill();
    assert_eq!(kind(Sender::open(name.with("connect_timeout=10ms"))), InUse);
    assert_eq!(failure(&mut rx), PeerLost);
    Sender::open(&name).unwrap().send(b"whole").unwrap();
    assert_eq!(next(&mut rx), b"whole");
}

#[test]
fn a_fifo_goes_on_after_a_sender_that_wrote_nonsense() {
    let name = Name::new("fifo");
    let mut rx = Receiver::open(&name).unwrap();
    let mut raw_peer = std::fs::File::options().write(true).open(name.place()).unwrap();
    raw_peer.write_all(&[255; 10]).unwrap();
    assert_eq!(failure(&mut rx), TooLarge);
    raw_peer.write_all(&[1, 0, 1]).unwrap();
    drop(raw_peer);
    let address = name.with("connect_timeout=60s");
    let sender = std::thread::spawn(move || Sender::open(address)?.send(b"sense"));
    assert_eq!((failure(&mut rx), next(&mut rx)), (Closed, b"sense".to_vec()));
    sender.join().unwrap().unwrap();
}

#[test]
fn a_fifo_that_was_there_or_is_kept_stays() {
    let name = Name::new("fifo");
    for options in ["keep", ""] {
        drop(Receiver::open(name.with(options)).unwrap());
        assert!(std::fs::exists(name.place()).unwrap());
    }
}

#[test]
fn a_fifo_skips_just_the_message_that_is_too_large() {
    for framing in ["frames", "lines"] {
        let name = Name::new("fifo");
        let mut rx =
            Receiver::open(name.with(&format!("max_message=4&framing={framing}"))).unwrap();
        for size in [5, 300, 20_000] {
            Sender::open(name.with(&format!("framing={framing}")))
                .unwrap()
                .send_batch(&[&vec![1; size][..], b"next"])
                .unwrap();
        }
        (0..3).for_each(|_| {
            assert_eq!((failure(&mut rx), next(&mut rx)), (TooLarge, b"next".to_vec()))
        });
    }
}

#[test]
fn a_new_receiver_never_starts_in_the_middle_of_a_fifos_frame() {
    let name = Name::new("fifo");
    let mut rx = Receiver::open(name.with("keep")).unwrap();
    let mut tx = Sender::open(&name).unwrap();
    tx.send_batch(&[[1; 100]; 100]).unwrap();
    next(&mut rx);
    drop(rx);
    assert!(Receiver::open(&name).unwrap_err().to_string().contains("close that sender first"));
}

#[test]
fn closing_tcp_with_replies_unread_loses_nothing_that_was_sent() {
    let name = Name::new("tcp");
    let mut listener = nearwire::listen(&name).unwrap();
    let (mut tx, unread) = nearwire::connect(&name).unwrap();
    let (mut replies, mut rx) = listener.accept().unwrap();
    replies.send(b"unread").and_then(|()| replies.drain()).unwrap();
    let sender = std::thread::spawn(move || {
        tx.send(&pattern(1, 30 << 20)).unwrap();
        drop((tx, unread));
    });
    assert!(next(&mut rx) == pattern(1, 30 << 20));
    sender.join().unwrap();
}
