//! Subjects, stamps, schemas and trust, through a broker and on NATS.

use nearwire::{Publisher, Subscriber};

use super::*;

#[test]
fn a_wildcard_subscriber_learns_each_subject_and_sender() {
    let scratch = Scratch::new();
    let (_server, port) = nats_server(&scratch, "");
    let address = |rest: &str| format!("nats://127.0.0.1:{port}/camera.{rest}");
    let mut subscriber = Subscriber::open(address("*?schema=Frame")).unwrap();
    let mut foreign = Peer::nats(port, "SUB camera.left 1\r\n");
    let mut next = || subscriber.recv_timeout(TIMEOUT);

    let mut left = Publisher::open(address("left?stamp&schema=Frame")).unwrap();
    left.send(b"one").unwrap();
    left.send_parts(&[b"two"]).unwrap();
    let (one, two) = (next().unwrap(), next().unwrap());
    assert_eq!((&*one, one.subject(), one.sequence()), (&b"one"[..], Some("camera.left"), Some(0)));
    assert_eq!((two.sender(), two.sequence()), (one.sender(), Some(1)));
    assert!(one.time().is_some() && !one.is_trusted() && one.sender().unwrap().pid().is_none());
    assert_eq!(two.parts().unwrap().get(0).unwrap().as_ptr().addr() % 64, 0);

    // Another program gets the stamp as a header, and the payload as it was sent.
    let lines = (&mut foreign.0).lines().map(Result::unwrap);
    let lines: Vec<_> = lines.take(6).collect();
    assert!(lines[3].starts_with("Nearwire-Stamp: ") && lines[5] == "one", "{lines:?}");

    foreign.send("PUB camera.other 5\r\nplain\r\n");
    let plain = next().unwrap();
    assert_eq!((plain.subject(), plain.sender(), plain.time()), (Some("camera.other"), None, None));

    let mut right = Publisher::open(address("right?schema=Pose")).unwrap();
    right.send(b"pose").unwrap();
    assert_eq!(next().unwrap_err().kind(), ErrorKind::Incompatible);
}

#[test]
fn a_relayed_call_has_its_stamps_and_schema_and_is_not_trusted() {
    let scratch = Scratch::new();
    let local = memory(&scratch);
    let broker = broker(&scratch, "", &format!("--frames {local}"));
    let on_nats = format!("nats://127.0.0.1:{}/poses?", broker.nats);
    for address in [broker.queue("tcp"), format!("{local}?queue=shm"), on_nats] {
        let mut server = Server::open(format!("{address}&stamp&schema=Pose/1")).unwrap();
        let subject = address.starts_with("nats").then_some("poses");
        let serving = std::thread::spawn(move || {
            let request = server.recv_timeout(TIMEOUT).unwrap();
            let message = request.message();
            assert_eq!((&**message, message.subject()), (&b"fits"[..], subject));
            assert!(message.time().is_some() && !message.is_trusted());
            assert_eq!((message.sequence(), message.sender().unwrap().pid()), (Some(0), None));
            request.reply_parts(&[b"part"]).unwrap();
        });
        let mut other = Client::open(format!("{address}&schema=Pose/2")).unwrap();
        let error = other.call_timeout(b"other", TIMEOUT).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Incompatible, "{error}");
        assert!(error.to_string().contains(r#""Pose/2", and the peer has "Pose/1""#), "{error}");

        let mut client = Client::open(format!("{address}&stamp&trust")).unwrap();
        let reply = client.call_timeout(b"fits", TIMEOUT).unwrap();
        let part = reply.parts().unwrap().get(0).unwrap();
        assert_eq!((part, part.as_ptr().addr() % 64), (&b"part"[..], 0));
        assert!(reply.time().is_some() && reply.is_trusted());
        serving.join().unwrap();
    }
    broker.stop();
}
