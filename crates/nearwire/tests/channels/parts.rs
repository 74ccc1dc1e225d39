//! Messages of several parts.

use nearwire::{Client, ErrorKind, Message, Publisher, Server, Subscriber};

use crate::support::*;

/// Parts on either side of each length at which a message takes another path.
fn samples() -> impl Iterator<Item = Vec<Vec<u8>>> {
    let lens: [&[usize]; 5] = [&[], &[0, 0], &[1, 0, 65], &[7, 9000, 3], &[300_001, 5]];
    lens.into_iter().map(|lens| lens.iter().map(|&len| pattern(len, len)).collect())
}

#[track_caller]
fn assert_parts(message: &Message, sent: &[Vec<u8>]) {
    let parts = message.parts().unwrap();
    assert!(parts.iter().eq(sent));
    assert!(parts.iter().all(|part| part.as_ptr().addr() % 64 == 0), "a part is not aligned");
}

#[test]
fn parts_arrive_aligned_on_every_scheme() {
    for scheme in schemes(|_| true) {
        let chunks = can(scheme).options.contains(&"chunk");
        for options in ["", "stamp"] {
            let address = format!("{scheme}?{options}{}", if chunks { "&chunk" } else { "" });
            let (mut tx, mut rx) = nearwire::channel(address).unwrap();
            let longest = tx.max_message();
            let samples = || samples().filter(move |parts| parts.concat().len() < longest);
            std::thread::scope(|scope| {
                scope.spawn(|| samples().for_each(|parts| tx.send_parts(&parts).unwrap()));
                samples().for_each(|sent| assert_parts(&rx.recv_timeout(TIMEOUT).unwrap(), &sent));
            });
        }
    }
}

#[test]
fn parts_are_published_called_and_replied() {
    let name = Name::shm();
    let mut subscriber = Subscriber::open(&name).unwrap();
    let mut publisher = Publisher::open(&name).unwrap();
    let mut server = Server::open(&name).unwrap();
    let mut client = Client::open(&name).unwrap();
    for sent in samples() {
        publisher.send_parts_within(9, &sent, None).unwrap();
        let message = subscriber.recv_timeout(TIMEOUT).unwrap();
        assert_parts(&message, &sent);
        assert_eq!(message.tag(), 9);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let request = server.recv_timeout(TIMEOUT).unwrap();
                let parts: Vec<_> = request.message().parts().unwrap().iter().collect();
                request.reply_parts(&parts).unwrap();
            });
            assert_parts(&client.call_parts(&sent).unwrap(), &sent);
        });
    }
}

#[test]
fn the_channel_goes_on_after_a_damaged_header() {
    let (mut tx, mut rx) = nearwire::channel("shm").unwrap();
    tx.send_parts(&["one", "two"]).unwrap();
    let whole = next(&mut rx);
    tx.send(&whole[..whole.len() - 1]).unwrap();
    tx.send(&whole).unwrap();
    assert_eq!(kind(rx.recv().unwrap().parts()), ErrorKind::InvalidData);
    assert_parts(&rx.recv().unwrap(), &[b"one".into(), b"two".into()]);
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn async_ends_send_parts() {
    let (name, sent) = (Name::shm(), [pattern(1, 5), pattern(2, 70_000)]);
    let mut subscriber = nearwire::tokio::Subscriber::open(&name).await.unwrap();
    let mut publisher = nearwire::tokio::Publisher::open(&name).await.unwrap();
    publisher.send_parts(&sent).await.unwrap();
    assert_parts(&subscriber.recv().await.unwrap(), &sent);

    let mut server = nearwire::tokio::Server::open(&name).await.unwrap();
    let client = nearwire::tokio::Client::open(&name).await.unwrap();
    let echo = async {
        let request = server.recv().await.unwrap();
        request.reply(&request).unwrap();
    };
    assert_parts(&tokio::join!(client.call_parts(&sent), echo).0.unwrap(), &sent);
}
