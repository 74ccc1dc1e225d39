//! Byte streams against peers that contain no Nearwire.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender, channel};

use crate::stage::*;

fn path(name: &Name) -> &str {
    name.split_once("://").unwrap().1
}

#[test]
fn the_bytes_on_a_socket_are_the_documented_frames() {
    let name = Name::new("unix");
    let listener = UnixListener::bind(path(&name)).unwrap();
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
        UnixStream::connect(path(&name)).unwrap().write_all(&[&[1, 0, 9], tail].concat()).unwrap();
        assert_eq!((next(&mut rx), failure(&mut rx)), (vec![9], expected));
        tx.send(b"on").unwrap();
        assert_eq!(next(&mut rx), b"on");
    }
}

#[test]
fn a_frame_cut_short_by_a_timeout_is_finished_later() {
    for scheme in ["pipe", "unix"] {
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
fn a_socket_file_is_private_and_removed_and_an_ordinary_file_is_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let address = format!("unix://{}", path.display());
    let rx = Receiver::open(&address).unwrap();
    assert_eq!(std::fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    drop(rx);
    assert!(!path.exists());
    std::fs::write(&path, "mine").unwrap();
    assert_eq!(kind(Receiver::open(&address)), InUse);
    assert_eq!(std::fs::read(&path).unwrap(), b"mine");
}

#[test]
fn an_abstract_name_has_one_owner() {
    let address = format!("unix://@nearwire-test-{}", std::process::id());
    let mut rx = Receiver::open(&address).unwrap();
    assert_eq!(kind(Receiver::open(&address)), InUse);
    Sender::open(&address).unwrap().send(b"abstract").unwrap();
    assert_eq!(next(&mut rx), b"abstract");
}
