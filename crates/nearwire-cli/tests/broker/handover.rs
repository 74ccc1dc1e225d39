//! Ends move off a nats-server in lame duck mode, and lose nothing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};

use nearwire::{Publisher, Subscriber};

use super::cluster::cluster;
use super::*;

/// Tells a node to shut down. It exits as soon as its last client has left, or cuts them off after 10 s.
fn retire(node: &mut Running) {
    node.signal(Signal::USR2);
    until("lame duck mode", || node.errors().contains("Entering lame duck mode").then_some(()));
}

/// Waits until no process but the nodes has a connection to this port.
fn until_deserted(scratch: &Scratch, port: u16) {
    let connections = format!("ss -Htn state established dst 127.0.0.1:{port}");
    until("the clients to leave", || scratch.run(&connections).is_empty().then_some(()));
}

/// Runs `step` with 0, 1, 2… from before the first node retires until after all have left it, and
/// gives how often.
fn through_a_handover(
    scratch: &Scratch,
    node: &mut (Running, u16),
    mut step: impl FnMut(u64) + Send,
) -> u64 {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let steps = scope.spawn(|| {
            let numbers = (0..).take_while(|_| !is_over.load(Relaxed));
            numbers.map(|number| (step(number), sleep(Duration::from_micros(200)))).count()
        });
        retire(&mut node.0);
        let start = std::time::Instant::now();
        until_deserted(scratch, node.1);
        sleep(Duration::from_millis(100));
        is_over.store(true, Relaxed);
        assert!(start.elapsed() < Duration::from_secs(9), "they stayed until they were cut off");
        steps.join().unwrap() as u64
    })
}

#[test]
fn a_topic_has_every_message_once_and_in_order() {
    for (publisher_on, subscriber_on) in [(0, 0), (0, 1), (1, 0)] {
        let scratch = Scratch::new();
        let mut nodes = cluster(&scratch);
        let at = |node: usize| format!("nats://127.0.0.1:{}/feed", nodes[node].1);
        let mut publisher = Publisher::open(at(publisher_on) + "?chunk").unwrap();
        let mut subscriber = Subscriber::open(at(subscriber_on)).unwrap();
        publisher.wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
        // Some go in pieces.
        let len = |number: u64| if number % 400 == 399 { 1_200_000 } else { 8 };
        let count = through_a_handover(&scratch, &mut nodes[0], |number| {
            let mut message = number.to_be_bytes().to_vec();
            message.resize(len(number), 0);
            publisher.send(&message).unwrap();
        });
        publisher.send(b"end").unwrap();
        publisher.close().unwrap();
        for number in 0..count {
            let message = subscriber.recv_timeout(TIMEOUT).unwrap();
            assert_eq!((&message[..8], message.len()), (&number.to_be_bytes()[..], len(number)));
        }
        assert_eq!(*subscriber.recv_timeout(TIMEOUT).unwrap(), *b"end");
    }
}

#[test]
fn another_programs_messages_all_arrive_or_are_reported() {
    let scratch = Scratch::new();
    let mut nodes = cluster(&scratch);
    let at = |node: usize, subject| format!("nats://127.0.0.1:{}/{subject}", nodes[node].1);
    let [mut distinct, mut same] = ["distinct", "same"].map(|subject| {
        // It moves to the publishers' node, so that no copy can be held up between two nodes.
        let hosts = format!("127.0.0.1:{},127.0.0.1:{}", nodes[0].1, nodes[1].1);
        let subscriber = Subscriber::open(format!("nats://{hosts}/{subject}")).unwrap();
        let mut publisher = Publisher::open(at(1, subject)).unwrap();
        publisher.wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
        subscriber
    });
    let mut other = Peer::nats(nodes[1].1, "");
    let count = through_a_handover(&scratch, &mut nodes[0], |number| {
        other.send(format!("PUB distinct 8\r\n{number:08}\r\nPUB same 1\r\nx\r\n"));
    });
    other.send("PUB same 3\r\nend\r\n");
    let mut next = 0;
    while next < count {
        let message =
            distinct.recv_timeout(TIMEOUT).or_else(|_| distinct.recv_timeout(TIMEOUT)).unwrap();
        let number: u64 = str::from_utf8(&message).unwrap().parse().unwrap();
        // A copy can be delivered, but that is rare.
        assert!(number <= next && number + 100 > next, "{number} came for {next}");
        next = next.max(number + 1);
    }
    let receive = || same.recv_timeout(TIMEOUT).or_else(|_| same.recv_timeout(TIMEOUT)).ok();
    let copies =
        std::iter::from_fn(receive).take_while(|message| **message != *b"end").count() as u64;
    // On a busy machine too few may have come during the move to give any doubt, or any certainty.
    assert!(
        distinct.missed() <= 1 && (same.missed() == 1 || copies >= count),
        "{copies} of {count}"
    );
}

#[test]
fn calls_go_on_and_one_in_flight_gets_its_reply() {
    let scratch = Scratch::new();
    let mut nodes = cluster(&scratch);
    let at = |subject| format!("nats://127.0.0.1:{}/{subject}", nodes[0].1);
    let _echo = scratch.start(&format!("exec nearwire reply {} --echo", at("echo")));
    let mut client = Client::open(at("echo") + "?connect_timeout=60s").unwrap();
    client.call(b"").unwrap();
    let mut slow = Server::open(at("slow")).unwrap();
    let mut patient = Client::open(at("slow")).unwrap();
    let calls = [b"taken", b"waits"].map(|request| patient.start(request).unwrap());
    let taken = slow.recv_timeout(TIMEOUT).unwrap();
    let mut lost = 0;
    through_a_handover(&scratch, &mut nodes[0], |number| {
        match client.call_timeout(&number.to_be_bytes(), Duration::from_secs(3)) {
            Ok(reply) => assert_eq!(*reply, number.to_be_bytes()),
            Err(_) => lost += 1,
        }
    });
    // A cluster drops a request that is on its way to a node when the server there unsubscribes.
    assert!(lost <= 1, "{lost}");
    taken.reply(b"first").unwrap();
    slow.recv_timeout(TIMEOUT).unwrap().reply(b"second").unwrap();
    let replies = calls.map(|call| patient.wait_timeout(call, TIMEOUT).unwrap().to_vec());
    assert_eq!(replies, [&b"first"[..], b"second"]);
}

#[test]
fn an_end_stays_until_there_is_another_server() {
    let scratch = Scratch::new();
    let (mut only, port) = nats_server(&scratch, "");
    let address = format!("nats://127.0.0.1:{port}/news");
    let mut subscriber = Subscriber::open(&address).unwrap();
    let mut publisher = Publisher::open(&address).unwrap();
    let exchange = |publisher: &mut Publisher, subscriber: &mut Subscriber| {
        publisher.wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
        publisher.send(b"here").unwrap();
        publisher.flush().unwrap();
        assert_eq!(*subscriber.recv_timeout(TIMEOUT).unwrap(), *b"here");
    };
    retire(&mut only);
    exchange(&mut publisher, &mut subscriber);
    // Its successor takes the port, on which it has stopped listening.
    let before = scratch.run(&format!("ss -Htn state established dst 127.0.0.1:{port}"));
    let own_ports: Vec<_> =
        before.lines().map(|line| line.split_whitespace().nth(2).unwrap()).collect();
    assert_eq!(own_ports.len(), 2);
    until("the port", || TcpStream::connect(("127.0.0.1", port)).err());
    let _successor = nats_server(&scratch, &format!("-p {port}"));
    until("the move", || {
        let now = scratch.run(&format!("ss -Htn state established dst 127.0.0.1:{port}"));
        own_ports.iter().all(|own| !now.contains(own)).then_some(())
    });
    exchange(&mut publisher, &mut subscriber);
}

#[test]
fn a_request_is_answered_through_the_server_that_brought_it() {
    let scratch = Scratch::new();
    let service = "{user: service, password: pw, permissions: {allow_responses: true}}";
    let settings = format!("authorization {{users: [{{user: all, password: pw}}, {service}]}}");
    let [(mut leaving, first), (_staying, second)] =
        [(); 2].map(|()| nats_server_with(&scratch, &settings));
    let hosts = format!("127.0.0.1:{first},127.0.0.1:{second}");
    let mut server = Server::open(format!("nats://service:pw@{hosts}/echo")).unwrap();
    let open = |port| Client::open(format!("nats://all:pw@127.0.0.1:{port}/echo")).unwrap();
    let mut client = open(first);
    let call = client.start(b"").unwrap();
    let request = server.recv_timeout(TIMEOUT).unwrap();
    retire(&mut leaving);
    // Long enough for the move, if nothing held it.
    sleep(Duration::from_millis(500));
    request.reply(b"first").unwrap();
    drop(request);
    assert_eq!(*client.wait_timeout(call, TIMEOUT).unwrap(), *b"first");
    let mut client = open(second);
    let call = client.start(b"").unwrap();
    // Only a call on the client sends a request again that came before the server had moved.
    let request = until("the request", || {
        assert!(client.try_wait(call).unwrap().is_none());
        server.try_recv().unwrap()
    });
    request.reply(b"second").unwrap();
    assert_eq!(*client.wait_timeout(call, TIMEOUT).unwrap(), *b"second");
}
