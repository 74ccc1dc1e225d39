//! Topics on `nats://`: gaps, a publisher's defaults, and how ends leave.

use std::time::Instant;

use nearwire::{Publisher, Subscriber};

use super::*;

/// Runs a check against the broker and against nats-server, which it gets with its port.
macro_rules! on_both_servers {
    ($(fn $name:ident($server:pat, $port:pat) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn check($server: &Running, $port: u16) $body

            #[test]
            fn on_the_broker() {
                let broker = broker(&Scratch::new(), "", "");
                check(&broker.process, broker.nats);
            }

            #[test]
            fn on_nats_server() {
                let scratch = Scratch::new();
                let (server, port) = nats_server(&scratch, "");
                check(&server, port);
            }
        }
    )*};
}

fn topic(port: u16, options: &str) -> String {
    format!("nats://127.0.0.1:{port}/news{}{options}", if options.is_empty() { "" } else { "?" })
}

fn publish(port: u16, options: &str, words: &[&str]) -> Publisher {
    let mut publisher = Publisher::open(topic(port, options)).unwrap();
    words.iter().for_each(|word| publisher.send(word.as_bytes()).unwrap());
    publisher.flush().unwrap();
    publisher
}

/// Waits until the subscribers have received all that the server has for them. They answer a new
/// publisher that counts them only after those messages.
fn until_taken_in(port: u16, subscribers: usize) {
    publish(port, "", &[]).wait_for_subscribers_timeout(subscribers, TIMEOUT).unwrap();
}

/// What the next `count` receives give.
fn outcomes(subscriber: &mut Subscriber, count: usize) -> Vec<String> {
    let next = |_| match subscriber.recv_timeout(TIMEOUT) {
        Ok(message) if message.missed() == 0 => String::from_utf8_lossy(&message).into(),
        Ok(message) => format!("{} after {}", message.escape_ascii(), message.missed()),
        Err(error) => match error.missed() {
            Some(missed) => format!("Lagged {missed}"),
            None => format!("{:?}", error.kind()),
        },
    };
    (0..count).map(next).collect()
}

/// A message as a publisher with this header would send it.
fn stamped(header: &str, payload: &str) -> String {
    let headers = format!("NATS/1.0\r\nNearwire: {header}\r\n\r\n");
    format!(
        "HPUB news {} {}\r\n{headers}{payload}\r\n",
        headers.len(),
        headers.len() + payload.len()
    )
}

on_both_servers! {
    fn a_plain_subscriber_that_falls_behind_gets_lagged_once(_, port) {
        let mut subscriber = Subscriber::open(topic(port, "")).unwrap();
        publish(port, "", &["x"; 65_536 + 7]);
        until_taken_in(port, 1);
        assert_eq!(outcomes(&mut subscriber, 1), ["Lagged 7"]);
        let ready = nearwire::WaitSet::new().wait_timeout(&mut [&mut subscriber], TIMEOUT);
        assert_eq!(ready.unwrap(), 0);
        assert_eq!(outcomes(&mut subscriber, 2), ["x after 7", "x"]);
        assert_eq!(subscriber.missed(), 7);
    }

    fn a_gap_on_the_way_is_lagged_unless_an_end_chose_to_drop(_, port) {
        let open = |options| Subscriber::open(topic(port, options)).unwrap();
        let [mut plain, mut blocking, mut dropping] = ["", "overflow=block", "depth=9"].map(open);
        let messages =
            [("p 0 0", "a"), ("p 3 0", "b"), ("p 5 0 depth=9 later=word", "c"), ("p 6 0 depth=0", "d")];
        Peer::nats(port, &messages.map(|(header, word)| stamped(header, word)).concat());
        assert_eq!(outcomes(&mut plain, 5), ["a", "Lagged 2", "b after 2", "c after 1", "d"]);
        assert_eq!(outcomes(&mut blocking, 4), ["a", "Lagged 2", "b after 2", "Lagged 1"]);
        assert_eq!(outcomes(&mut dropping, 4), ["a", "b after 2", "c after 1", "d"]);
    }

    fn a_publishers_depth_binds_only_its_own_messages_and_only_plain_subscribers(_, port) {
        let open = |options| Subscriber::open(topic(port, options)).unwrap();
        let [mut plain, mut chosen] = ["", "overflow=drop"].map(open);
        publish(port, "", &["a", "b"]);
        publish(port, "depth=1", &["c", "d", "e"]);
        publish(port, "", &["f"]);
        until_taken_in(port, 2);
        assert_eq!(outcomes(&mut plain, 4), ["a", "b", "e after 2", "f"]);
        assert_eq!(outcomes(&mut chosen, 6), ["a", "b", "c", "d", "e", "f"]);
    }

    fn a_publishers_overflow_block_makes_a_plain_subscriber_lossless(_, port) {
        let mut subscriber = Subscriber::open(topic(port, "")).unwrap();
        publish(port, "overflow=block&depth=2", &["x"; 2000]);
        assert_eq!(outcomes(&mut subscriber, 2000), ["x"; 2000]);
    }

    fn an_abort_follows_the_last_message_and_other_programs_see_nothing_of_it(_, port) {
        let addresses = [topic(port, ""), topic(port, "depth=1"), topic(port, "").replace("news", ">")];
        let [mut plain, mut newest, mut wild] = addresses.map(|it| Subscriber::open(it).unwrap());
        let mut other = Peer::nats(port, "SUB news 1\r\n");
        publish(port, "", &["a", "b"]).abort();
        until_taken_in(port, 3);
        assert_eq!(outcomes(&mut newest, 2), ["b after 1", "PeerLost"]);
        publish(port, "", &["c"]).close().unwrap();
        publish(port, "", &["d"]);
        assert_eq!(outcomes(&mut plain, 5), ["a", "b", "PeerLost", "c", "d"]);
        assert_eq!(outcomes(&mut wild, 5), ["a", "b", "PeerLost", "c", "d"]);
        let lines = std::iter::repeat_with(|| other.line()).take_while(|line| line != "d");
        assert_eq!(lines.filter(|line| line.contains("MSG ")).count(), 4);
    }

    fn a_close_fails_after_one_wait_for_a_stopped_server(server, port) {
        let mut publisher = publish(port, "", &[]);
        let mut service = Server::open(topic(port, "")).unwrap();
        let mut client = Client::open(topic(port, "")).unwrap();
        client.start(b"").unwrap();
        let request = service.recv_timeout(TIMEOUT).unwrap();
        server.signal(Signal::STOP);
        server.until_asleep();
        publisher.send(b"unconfirmed").unwrap();
        request.reply(b"unconfirmed").unwrap();
        drop(request);
        let start = Instant::now();
        let closing = std::thread::spawn(|| service.close());
        assert_eq!(publisher.close().unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(closing.join().unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(start.elapsed() < Duration::from_secs(9), "{:?}", start.elapsed());
    }

    fn a_lost_server_fails_a_close_only_if_it_had_not_confirmed_all(server, port) {
        let [confirmed, mut unconfirmed] = [(); 2].map(|()| publish(port, "", &["a"]));
        server.signal(Signal::STOP);
        server.until_asleep();
        unconfirmed.send(b"b").unwrap();
        server.signal(Signal::KILL);
        assert_eq!(unconfirmed.close().unwrap_err().kind(), ErrorKind::PeerLost);
        confirmed.close().unwrap();
    }
}

#[test]
fn a_workers_close_delivers_the_reply_that_was_left_unsent_or_fails() {
    for resumes in [true, false] {
        let broker = broker(&Scratch::new(), "", "");
        let mut worker = Server::open(broker.queue("q")).unwrap();
        let mut client = Client::open(broker.queue("q")).unwrap();
        let (call, reply) = (client.start(b"").unwrap(), vec![7; 30 << 20]);
        let request = worker.recv_timeout(TIMEOUT).unwrap();
        broker.process.signal(Signal::STOP);
        broker.process.until_asleep();
        nearwire::embed::without_waiting(|| request.reply(&reply)).unwrap();
        drop(request);
        if resumes {
            broker.process.signal(Signal::CONT);
            worker.close().unwrap();
            assert!(*client.wait_timeout(call, TIMEOUT).unwrap() == reply);
        } else {
            assert_eq!(worker.close().unwrap_err().kind(), ErrorKind::TimedOut);
        }
    }
}

#[test]
fn a_worker_that_is_told_to_stop_finishes_its_job_and_leaves_the_next_to_another() {
    let scratch = Scratch::new();
    let broker = broker(&scratch, "", "");
    let job = "sh -c 'touch begun; until [ -e go ]; do sleep 0.01; done; echo first'";
    let mut first = scratch.start(&format!("exec nearwire reply '{}' -- {job}", broker.queue("q")));
    let mut client = Client::open(broker.queue("q")).unwrap();
    let calls = [b"one", b"two"].map(|request| client.start(request).unwrap());
    until("the job", || scratch.path("begun").exists().then_some(()));
    first.signal(Signal::TERM);
    scratch.write("go", "");
    assert!(first.end().success());
    let _second = scratch.start(&format!("exec nearwire reply '{}' --echo", broker.queue("q")));
    let replies = calls.map(|call| client.wait_timeout(call, TIMEOUT).unwrap().to_vec());
    assert_eq!(replies, [&b"first\n"[..], b"two"]);
}
