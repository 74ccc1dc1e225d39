//! Ends for plain structs.

use nearwire::typed;
use nearwire::{ErrorKind, array};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Pose {
    frame: u64,
    position: [f32; 2],
}

const POSE: Pose = Pose { frame: 7, position: [0.5, -1.5] };

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(64))]
struct Image([u8; 300_032]);

#[test]
fn a_struct_arrives_on_every_scheme_and_another_size_is_refused() {
    for scheme in schemes(|_| true) {
        let (tx, rx) = nearwire::channel(scheme).unwrap();
        let (mut tx, mut rx) = (typed::Sender::<Pose>::new(tx), typed::Receiver::<Pose>::new(rx));
        tx.get_mut().send(b"short").unwrap();
        tx.send(&POSE).unwrap();
        let error = rx.recv_timeout(TIMEOUT).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert!(error.to_string().contains("Pose has 16 bytes, and the message 5"), "{error}");
        // A queue in a file keeps the refused job, and may give it again first.
        assert_eq!(*until(|| rx.recv_timeout(TIMEOUT).ok()), POSE, "{scheme}");
        if scheme == "file" {
            assert_eq!(next(rx.get_mut()), b"short");
        }
    }
}

#[test]
fn a_large_struct_is_read_in_place_on_shm_and_aligned_elsewhere() {
    for scheme in ["shm", "unix", "pipe", "file"] {
        let (tx, rx) = nearwire::channel(scheme).unwrap();
        let (mut tx, mut rx) = (typed::Sender::<Image>::new(tx), typed::Receiver::<Image>::new(rx));
        let image = std::thread::scope(|scope| {
            scope.spawn(|| tx.send_with(|image| image.0.fill(9)).unwrap());
            rx.recv_timeout(TIMEOUT).unwrap()
        });
        assert!(image.0.iter().all(|&byte| byte == 9));
        assert!(scheme != "shm" || image.0.as_ptr() == image.message().as_ptr());
    }
}

#[test]
fn an_array_of_one_item_is_that_item() {
    let (mut tx, rx) = nearwire::channel("shm").unwrap();
    let mut rx = typed::Receiver::<Pose>::new(rx);
    for (item_size, count) in [(16, 1), (16, 2), (8, 2)] {
        let layout = array::Layout::new("|V16", item_size, &[count]).unwrap();
        let mut loan = tx.loan(layout.message_len()).unwrap();
        layout.write(&mut loan).unwrap()[..16].copy_from_slice(POSE.as_bytes());
        tx.send_loan(loan).unwrap();
        assert_eq!(rx.recv().ok().map(|pose| *pose), (count == 1).then_some(POSE));
    }
}

#[test]
fn a_typed_server_rejects_another_size_and_goes_on() {
    let name = Name::shm();
    let mut server = typed::Server::<Pose, u64>::open(&name).unwrap();
    let mut client = typed::Client::<Pose, u64>::open(&name).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let request = server.recv_timeout(TIMEOUT).unwrap();
            request.reply(&request.frame).unwrap();
        });
        let error = client.get_mut().call(b"short").unwrap_err();
        assert!(error.reason().is_some_and(|reason| reason.contains("16 bytes")), "{error}");
        assert_eq!(*client.call(&POSE).unwrap(), 7);
    });
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn async_ends_take_a_type() {
    let name = Name::shm();
    let subscriber = nearwire::tokio::Subscriber::open(&name).await.unwrap();
    let publisher = nearwire::tokio::Publisher::open(&name).await.unwrap();
    let mut subscriber = typed::Typed::<_, Pose>::new(subscriber);
    typed::Typed::<_, Pose>::new(publisher).send(&POSE).await.unwrap();
    assert_eq!(*subscriber.recv().await.unwrap(), POSE);
}
