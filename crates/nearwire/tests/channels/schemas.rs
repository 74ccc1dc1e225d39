//! Ends whose `?schema` differs.

use nearwire::{Address, Client, ErrorKind, Publisher, Receiver, Sender, Server, Subscriber};

use crate::support::*;

#[track_caller]
fn assert_names_both<T: std::fmt::Debug>(result: nearwire::Result<T>) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Incompatible, "{error}");
    let text = error.to_string();
    assert!(text.contains("\"Pose/1\"") && text.contains("\"Pose/2\""), "{text}");
}

#[test]
fn on_shm_and_file_a_sender_with_another_schema_cannot_open() {
    for name in ["shm", "file"].map(Name::new) {
        let mut rx = Receiver::open(name.with("schema=Pose/1")).unwrap();
        assert_names_both(Sender::open(name.with("schema=Pose/2")));
        assert!(rx.try_recv().unwrap().is_none());
        for options in ["schema=Pose/1", ""] {
            Sender::open(name.with(options)).unwrap().send(b"fits").unwrap();
            assert_eq!(&*until(|| rx.recv_timeout(TIMEOUT).ok()), b"fits");
        }
    }
}

#[test]
fn a_queue_keeps_its_schema_with_no_end_open() {
    let name = Name::new("file");
    Sender::open(name.with("schema=Pose/1")).unwrap().send(b"job").unwrap();
    assert_names_both(Receiver::open(name.with("schema=Pose/2")));
    assert_eq!(next(&mut Receiver::open(&name).unwrap()), b"job");
}

#[test]
fn an_end_that_fails_to_open_gives_its_queue_no_schema() {
    let name = Name::new("file");
    let _rx = Receiver::open(&name).unwrap();
    assert!(Receiver::open(name.with("schema=Second")).is_err());
    assert!(Sender::open(name.with("schema=Large&capacity=1GiB")).is_err());
    Sender::open(name.with("schema=Pose/1")).unwrap();
    assert_names_both(Sender::open(name.with("schema=Pose/2")));
}

#[test]
fn on_a_kernel_scheme_each_message_with_another_schema_is_refused() {
    for scheme in schemes(|can| can.named && !["shm", "file"].contains(&can.name)) {
        let name = Name::new(scheme);
        let mut rx = Receiver::open(name.with("schema=Pose/1")).unwrap();
        for options in ["schema=Pose/2", "schema=Pose/1", ""] {
            let mut tx = Sender::open(name.with(options)).unwrap();
            tx.send(b"pose").unwrap();
            let is_open = |got: &nearwire::Result<_>| {
                !got.as_ref().is_err_and(|error| error.kind() == ErrorKind::Closed)
            };
            match (options, until(|| Some(rx.recv_timeout(TIMEOUT)).filter(is_open))) {
                ("schema=Pose/2", received) => assert_names_both(received),
                (_, received) => assert_eq!(&*received.unwrap(), b"pose", "{scheme}"),
            }
        }
    }
}

#[test]
fn a_receiver_without_a_schema_takes_any() {
    for name in schemes(|can| can.named).into_iter().map(Name::new) {
        let mut rx = Receiver::open(&name).unwrap();
        let mut tx = Sender::open(name.with("schema=Pose/1")).unwrap();
        tx.send(b"pose").unwrap();
        assert_eq!(next(&mut rx), b"pose", "{}", &*name);
    }
}

#[test]
fn nobody_joins_a_topic_that_has_another_schema() {
    let name = Name::shm();
    let (first, second) = (name.with("schema=Pose/1"), name.with("schema=Pose/2"));
    let mut subscriber = Subscriber::open(&first).unwrap();
    assert_names_both(Publisher::open(&second));
    assert_names_both(Subscriber::open(&second));
    let mut publisher = Publisher::open(&first).unwrap();
    publisher.send(b"pose").unwrap();
    assert_eq!(&*subscriber.recv_timeout(TIMEOUT).unwrap(), b"pose");
    drop(subscriber);
    assert_names_both(Subscriber::open(&second));
    drop(publisher);
    Subscriber::open(&second).unwrap();
}

#[test]
fn a_client_compares_schemas_with_each_new_server() {
    let name = Name::shm();
    let server = Server::open(name.with("schema=Pose/1")).unwrap();
    assert_names_both(Client::open(name.with("schema=Pose/2")));
    let mut client = Client::open(name.with("schema=Pose/1")).unwrap();
    drop(server);
    let _server = Server::open(name.with("schema=Pose/2")).unwrap();
    assert_names_both(client.start(b"pose"));
}

#[test]
fn a_killed_owners_schema_binds_nobody() {
    let owner = program(|address| {
        let _ends = (Receiver::open(address).unwrap(), Subscriber::open(address).unwrap());
        say("open");
        wait_to_proceed();
    });
    for options in ["", "schema=Pose/2"] {
        let name = Name::shm();
        let mut process = owner.start(&name.with("schema=Pose/1"));
        process.hear();
        process.kill();
        let _rx = Receiver::open(name.with(options)).unwrap();
        Sender::open(name.with("schema=Pose/2")).unwrap();
        Publisher::open(name.with("schema=Pose/2")).unwrap();
    }
}

#[test]
fn a_schema_or_stamp_that_cannot_take_effect_is_refused() {
    let long = format!("shm://a?schema={}", "s".repeat(129));
    let framed = ["unix:///a?framing=lines&schema=A", "pipe?stamp&framing=none"];
    for address in ["shm://a?schema", "shm://a?schema=a b", &long].iter().chain(&framed) {
        assert_eq!(kind(Address::parse(address)), ErrorKind::InvalidAddress, "{address}");
    }
}
