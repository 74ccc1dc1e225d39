//! `names`, which is behind `nearwire ls`.

use nearwire::{Client, Kind, Publisher, Receiver, Sender, Server, Subscriber};
use rustix::process::Signal;

use crate::support::*;

/// Each row of a name: its kind and process, and its peers, messages, backlog and drops.
fn rows(name: &Name) -> Vec<(Kind, u32, [u64; 4])> {
    let all = nearwire::names().unwrap().into_iter().filter(|status| status.name == name.place());
    all.map(|s| {
        (s.kind, s.pid.unwrap(), [s.peers, s.messages, s.backlog, s.drops].map(Option::unwrap))
    })
    .collect()
}

#[test]
fn a_stopped_receivers_backlog_shows_and_a_dead_one_does_not() {
    let receiver = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        (0..3).for_each(|_| drop(rx.recv().unwrap()));
        say("taken");
        wait_to_proceed();
    });
    for options in ["capacity=4KiB", "memory=posix"] {
        let name = Name::shm();
        let mut receiver = receiver.start(&name);
        let address = name.with(&format!("{options}&connect_timeout=60s"));
        let mut tx = Sender::open(&address).unwrap();
        tx.send_batch(&[[0; 1000]; 3]).unwrap();
        receiver.hear();
        receiver.signal(Signal::STOP);
        tx.send_batch(&[&[0; 1000][..], &[0; 1000], &[], &[0; 100_000]]).unwrap();
        let mut late = Sender::open(&address).unwrap();
        late.send(b"not yet accepted").unwrap();
        let pid = receiver.pid().as_raw_pid() as u32;
        assert_eq!(rows(&name), [(Kind::Channel, pid, [2, 3, 5, 0])]);
        drop(tx);
        assert_eq!(rows(&name), [(Kind::Channel, pid, [1, 3, 5, 0])]);
        receiver.kill();
        assert_eq!(rows(&name), []);
    }
}

#[test]
fn a_topic_shows_each_participant_with_its_drops() {
    let (name, pid) = (Name::shm(), std::process::id());
    let mut subscriber = Subscriber::open(name.with("depth=4")).unwrap();
    let mut publisher = Publisher::open(&name).unwrap();
    (0..10).for_each(|_| publisher.send(b"").unwrap());
    assert_eq!(
        rows(&name),
        [(Kind::Publisher, pid, [1, 10, 4, 6]), (Kind::Subscriber, pid, [1, 0, 4, 6])]
    );
    assert_eq!(subscriber.recv().unwrap().missed(), 6);
    assert_eq!(
        rows(&name),
        [(Kind::Publisher, pid, [1, 10, 3, 6]), (Kind::Subscriber, pid, [1, 1, 3, 6])]
    );
    drop(subscriber);
    assert_eq!(rows(&name), [(Kind::Publisher, pid, [0, 10, 0, 0])]);
}

#[test]
fn servers_and_listeners_show_and_looking_leaves_them_their_names() {
    let rival =
        program(|address| assert_eq!(kind(Server::open(address)), nearwire::ErrorKind::InUse));
    let (name, pid) = (Name::shm(), std::process::id());
    let (mut server, mut client) = (Server::open(&name).unwrap(), Client::open(&name).unwrap());
    (0..3).for_each(|_| _ = client.start(b"").unwrap());
    drop(server.recv().unwrap());
    assert_eq!(rows(&name), [(Kind::Server, pid, [1, 1, 2, 0])]);
    rival.start(&name).succeeds();

    let name = Name::shm();
    let (mut listener, (mut tx, _rx)) =
        (nearwire::listen(&name).unwrap(), nearwire::connect(&name).unwrap());
    let (_tx, mut rx) = listener.accept().unwrap();
    tx.send_batch(&[b"a", b"b", b"c"]).unwrap();
    next(&mut rx);
    assert_eq!(rows(&name), [(Kind::Channel, pid, [1, 1, 2, 0])]);
}
