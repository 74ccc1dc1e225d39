//! The library on `nats://`, against real servers.

use std::collections::HashSet;

use nearwire::{Publisher, Subscriber};

use super::*;

/// Three nodes, once each hears the others.
pub fn cluster(scratch: &Scratch) -> Vec<(Running, u16)> {
    let own = "--cluster_name tests --cluster nats://127.0.0.1:-1";
    let mut nodes = vec![nats_server(scratch, own)];
    let seed = nodes[0].0.port("route connections on 127.0.0.1:", 0);
    nodes.extend(
        [0; 2].map(|_| nats_server(scratch, &format!("{own} --routes nats://127.0.0.1:{seed}"))),
    );
    let at = |node: &(Running, u16)| format!("nats://127.0.0.1:{}/up", node.1);
    let _all: Vec<_> = nodes.iter().map(|node| Subscriber::open(at(node)).unwrap()).collect();
    nodes.iter().for_each(|node| {
        Publisher::open(at(node)).unwrap().wait_for_subscribers_timeout(3, TIMEOUT).unwrap()
    });
    nodes
}

/// The next message, which has the count of any `Lagged` before it.
fn past_gap(subscriber: &mut Subscriber) -> nearwire::Message {
    let (lagged, message) = match subscriber.recv_timeout(TIMEOUT) {
        Ok(message) => (0, message),
        Err(error) => (error.missed().unwrap(), subscriber.recv_timeout(TIMEOUT).unwrap()),
    };
    assert_eq!(lagged, message.missed());
    message
}

#[test]
fn a_topic_goes_on_when_a_node_is_killed_and_counts_what_it_missed() {
    for (publisher_on, subscriber_on) in [(1, 0), (0, 1)] {
        let scratch = Scratch::new();
        let mut nodes = cluster(&scratch);
        // The other nodes are learned from the first.
        let at = |node: usize| format!("nats://127.0.0.1:{}/feed", nodes[node].1);
        let (mut publisher, mut subscriber) = (
            Publisher::open(at(publisher_on)).unwrap(),
            Subscriber::open(at(subscriber_on)).unwrap(),
        );
        publisher.wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
        let (stop, stopped) = std::sync::mpsc::channel::<()>();
        let sender = std::thread::spawn(move || {
            for number in (0u64..)
                .take_while(|_| stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty))
            {
                publisher.send_tagged(7, &number.to_be_bytes()).unwrap();
                std::thread::sleep(Duration::from_micros(20));
            }
            publisher.flush().map_err(|error| error.kind())
        });
        let (mut next, mut gaps) = (0, 0);
        for count in 0..4000 {
            let message = past_gap(&mut subscriber);
            let number = u64::from_be_bytes(message[..].try_into().unwrap());
            // What the dead node had passed on can come after what the publisher has sent since.
            if number < next && publisher_on == 0 {
                continue;
            }
            assert!(
                message.tag() == 7
                    && (number == next + message.missed()
                        || (number, message.missed()) == (next, 1))
            );
            (next, gaps) = (number + 1, gaps + u64::from(message.missed() > 0));
            if count == 1000 {
                nodes.remove(0);
            }
            // The subscriber is only known to have reconnected once it has reported its gap.
            if count == 3999 && gaps == 0 && subscriber_on == 0 {
                while past_gap(&mut subscriber).missed() == 0 {}
            }
        }
        drop(stop);
        assert_eq!(
            sender.join().unwrap(),
            if publisher_on == 0 { Err(ErrorKind::PeerLost) } else { Ok(()) }
        );
        assert!(subscriber_on != 0 || subscriber.missed() > 0);
    }
}

#[test]
fn servers_share_the_load_and_calls_go_on_when_a_node_is_killed() {
    let scratch = Scratch::new();
    let mut nodes = cluster(&scratch);
    let at = |order: [usize; 3]| {
        format!("nats://{}/who", order.map(|node| format!("127.0.0.1:{}", nodes[node].1)).join(","))
    };
    let servers = [("a", [0, 1, 2]), ("b", [0, 1, 2])];
    let _servers = servers.map(|(name, order)| {
        scratch.start(&format!("exec nearwire reply {} -- echo {name}", at(order)))
    });
    let mut client = Client::open(at([0, 1, 2]) + "?reply_timeout=2s&connect_timeout=60s").unwrap();
    for _ in 0..2 {
        let mut heard = HashSet::new();
        until("both servers", || {
            heard.extend(client.call(b"").map(|reply| reply.to_vec()));
            (heard.len() == 2).then_some(())
        });
        let calls: Vec<_> = (0..50).map(|_| client.start(b"").unwrap()).collect();
        nodes.remove(0);
        for outcome in calls.into_iter().map(|call| client.wait_timeout(call, TIMEOUT)) {
            assert!(
                outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::PeerLost),
                "{outcome:?}"
            );
        }
    }
}

#[test]
fn a_service_keeps_its_promises_on_nats_server() {
    let scratch = Scratch::new();
    scratch.certify("localhost");
    let (_server, port) = nats_server(
        &scratch,
        "--tls --tlscert localhost.pem --tlskey localhost.key --user me --pass right",
    );
    let at = |subject: &str| {
        format!(
            "nats://me:right@127.0.0.1:{port}/{subject}?ca={}",
            scratch.path("ca.pem").display()
        )
    };
    library::exercise(&at("echo"), 1 << 20);

    let mut client = Client::open(at("late") + "&connect_timeout=200ms&reply_timeout=1s").unwrap();
    assert_eq!(client.call(b"").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(client.call(&vec![0; (1 << 20) + 1]).unwrap_err().kind(), ErrorKind::TooLarge);
    let _deaf = Server::open(at("late")).unwrap();
    assert!(client.call(b"").unwrap_err().to_string().contains("no reply came within 1s"));

    let mut early = Client::open(at("soon") + "&connect_timeout=60s").unwrap();
    let call = early.start(b"end").unwrap();
    let server = library::serve(&at("soon"));
    early.wait_timeout(call, TIMEOUT).unwrap();
    server.join().unwrap();
}

#[test]
fn idle_handles_answer_pings_and_a_subscriber_counts_what_it_drops() {
    let scratch = Scratch::new();
    let broker = broker(&scratch, "limits.ping_interval = '1s'", "");
    let at = format!("nats://127.0.0.1:{}/a.b", broker.nats);
    let [mut newest, mut all] = ["?depth=1", "?depth=1&overflow=block"]
        .map(|options| Subscriber::open(format!("{at}{options}")).unwrap());
    let mut printer =
        scratch.start(&format!("exec nearwire sub '{}' --count 100", at.replace(".b", ".*")));
    // A client that answers no ping is closed in this time.
    Peer::nats(broker.nats, "").rest();
    scratch.run(&format!("seq 100 | nearwire pub {at} --wait-for 3"));
    (1..=100).for_each(|number| {
        assert_eq!(*all.recv_timeout(TIMEOUT).unwrap(), *format!("{number}").as_bytes())
    });
    let received = (1..).find(|_| *newest.recv_timeout(TIMEOUT).unwrap() == *b"100").unwrap();
    assert_eq!((received + newest.missed(), all.missed()), (100, 0));
    assert!(printer.end().success() && printer.output().lines().count() == 100);

    let mut lonely = Subscriber::open(format!("{at}?connect_timeout=50ms")).unwrap();
    drop(broker);
    assert_eq!(lonely.recv_timeout(TIMEOUT).unwrap_err().kind(), ErrorKind::PeerLost);
    for (address, kind) in [
        ("nats://a:1", ErrorKind::InvalidAddress),
        ("nats://a:1/b.*", ErrorKind::InvalidAddress),
        ("nats://a:1/b%20c", ErrorKind::InvalidAddress),
    ] {
        assert_eq!(Publisher::open(address).unwrap_err().kind(), kind);
    }
    assert_eq!(nearwire::Receiver::open(&at).unwrap_err().kind(), ErrorKind::Unsupported);
}
