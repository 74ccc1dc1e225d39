//! What a nats-server does not permit fails the call that needed it, and no other.

use nearwire::{Publisher, Subscriber};

use super::*;

fn settings(permissions: &str) -> String {
    let users = "{user: all, password: pw}, {user: ada, password: pw, permissions:";
    format!("max_payload: 80000\nauthorization {{users: [{users} {{{permissions}}}}}]}}")
}

/// The server, and an address without its subject for the restricted user and for a free one.
fn restricted(scratch: &Scratch, permissions: &str) -> (Running, [String; 2]) {
    let (server, port) = nats_server_with(scratch, &settings(permissions));
    (server, ["ada", "all"].map(|user| format!("nats://{user}:pw@127.0.0.1:{port}")))
}

#[track_caller]
fn assert_refused<T>(outcome: nearwire::Result<T>, subject: &str) {
    let error = outcome.err().expect("it was permitted");
    let text = error.to_string();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{text}");
    assert!(text.contains("Permissions Violation") && text.contains(subject), "{text}");
}

#[test]
fn counting_subscribers_fails_each_time_and_the_topic_still_works() {
    for permissions in ["publish: news", "subscribe: news"] {
        let scratch = Scratch::new();
        let (_server, [ada, _]) = restricted(&scratch, permissions);
        let mut subscriber = Subscriber::open(format!("{ada}/news")).unwrap();
        let mut publisher = Publisher::open(format!("{ada}/news")).unwrap();
        for _ in 0..2 {
            assert_refused(publisher.wait_for_subscribers_timeout(1, TIMEOUT), "_NEARWIRE.");
            publisher.send(b"hi").unwrap();
            publisher.flush().unwrap();
            assert_eq!(*subscriber.recv_timeout(TIMEOUT).unwrap(), *b"hi");
        }
        assert_refused(Err::<(), _>(until("a refusal", || publisher.subscribers().err())), "");
        publisher.close().unwrap();
    }
}

#[test]
fn a_refused_message_piece_request_or_subscription_is_an_error() {
    let scratch = Scratch::new();
    let (_server, [ada, all]) = restricted(&scratch, "publish: news, subscribe: '_INBOX_ada.>'");
    for (subject, len) in [("secret", 1), ("news?chunk", 90_000)] {
        let mut publisher = Publisher::open(format!("{ada}/{subject}")).unwrap();
        (0..2).for_each(|_| assert_refused(publisher.send(&vec![0; len]), &subject[..4]));
        publisher.try_send(&vec![0; len]).unwrap();
        assert_refused(publisher.close(), &subject[..4]);
    }
    assert_refused(Subscriber::open(format!("{ada}/news")), "news");
    assert_refused(Server::open(format!("{ada}/news")), "news");
    assert_refused(Client::open(format!("{ada}/news")), "?inbox=PREFIX");

    let mut client = Client::open(format!("{ada}/secret?inbox=_INBOX_ada")).unwrap();
    (0..2).for_each(|_| assert_refused(client.call_timeout(b"", TIMEOUT), "secret"));
    let _echo = scratch.start(&format!("exec nearwire reply {all}/news --echo"));
    let call = format!("nearwire call '{ada}/news?inbox=_INBOX_ada&connect_timeout=60s' hi");
    assert_eq!(scratch.run(&call), "hi\n");
    for prefix in ["", "a.", "a.*", "a%20b"] {
        let error = Client::open(format!("{ada}/news?inbox={prefix}")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidAddress);
    }
}

#[test]
fn a_publisher_counts_its_subscribers_under_its_inbox_prefix() {
    let scratch = Scratch::new();
    let (_server, [ada, all]) = restricted(&scratch, "subscribe: '_INBOX_ada.>'");
    let _subscriber = Subscriber::open(format!("{all}/news")).unwrap();
    let mut publisher = Publisher::open(format!("{ada}/news?inbox=_INBOX_ada")).unwrap();
    publisher.wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
}

#[test]
fn a_reply_to_a_forbidden_prefix_fails_itself() {
    let scratch = Scratch::new();
    let (_nats, [ada, all]) = restricted(&scratch, "publish: '_INBOX.>'");
    let mut server = Server::open(format!("{ada}/echo")).unwrap();
    let mut client = Client::open(format!("{all}/echo?inbox=odd")).unwrap();
    for _ in 0..2 {
        client.start(b"").unwrap();
        assert_refused(server.recv_timeout(TIMEOUT).unwrap().reply(b""), "odd.");
    }
    server.close().unwrap();
}

#[test]
fn the_reply_command_outlives_a_refused_reply_but_not_its_subscription() {
    let scratch = Scratch::new();
    let (nats, [ada, all]) = restricted(&scratch, "publish: 'to.usual.>'");
    let mut echo = scratch.start(&format!("exec nearwire reply {ada}/echo --echo"));
    let open = |inbox| Client::open(format!("{all}/echo?connect_timeout=60s&inbox={inbox}"));
    let [mut odd, mut usual] = ["to.odd", "to.usual"].map(|inbox| open(inbox).unwrap());
    for count in 1..=2 {
        assert_eq!(*usual.call_timeout(b"hi", TIMEOUT).unwrap(), *b"hi");
        odd.start(b"").unwrap();
        until("a report", || (echo.errors().matches("to.odd.").count() == count).then_some(()));
    }
    scratch.write("nats.conf", settings("subscribe: other"));
    nats.signal(Signal::HUP);
    assert_eq!(echo.end().code(), Some(1));
}

#[test]
fn a_reply_that_is_refused_later_does_not_hold_back_the_next() {
    let scratch = Scratch::new();
    let (nats, [ada, all]) = restricted(&scratch, "publish: 'to.usual.>'");
    let until_refused = |count| {
        until("a refusal", || (nats.errors().matches("Violation").count() == count).then_some(()));
        nats.until_asleep();
    };
    let mut server = Server::open(format!("{ada}/echo")).unwrap();
    let open = |options| Client::open(format!("{all}/echo{options}")).unwrap();
    let [mut odd, mut usual] = ["?inbox=to.odd", "?inbox=to.usual"].map(open);
    usual.start(b"").unwrap();
    server.recv_timeout(TIMEOUT).unwrap().reply(b"").unwrap();
    odd.start(b"").unwrap();
    let refused = server.recv_timeout(TIMEOUT).unwrap();
    let call = usual.start(b"").unwrap();
    let permitted = server.recv_timeout(TIMEOUT).unwrap();
    refused.reply(b"").unwrap();
    until_refused(1);
    permitted.reply(b"yes").unwrap();
    assert_eq!(*usual.wait_timeout(call, TIMEOUT).unwrap(), *b"yes");
    assert_refused(server.recv_timeout(TIMEOUT), "odd.");
    odd.start(b"").unwrap();
    // It is long enough to be confirmed without a close.
    server.recv_timeout(TIMEOUT).unwrap().reply(&[0; 70_000]).unwrap();
    until_refused(2);
    assert_refused(server.close(), "odd.");
}

#[test]
fn once_a_subscription_is_taken_away_no_call_waits_for_it() {
    let scratch = Scratch::new();
    let (server, [ada, _]) = restricted(&scratch, "subscribe: '>'");
    let mut subscriber = Subscriber::open(format!("{ada}/news")).unwrap();
    let mut service = Server::open(format!("{ada}/echo")).unwrap();
    let mut client = Client::open(format!("{ada}/echo")).unwrap();
    scratch.write("nats.conf", settings("subscribe: other"));
    server.signal(Signal::HUP);
    for _ in 0..2 {
        assert_refused(subscriber.recv_timeout(TIMEOUT), "news");
        assert_refused(service.recv_timeout(TIMEOUT), "echo");
        assert_refused(client.call_timeout(b"", TIMEOUT), "_INBOX.");
    }
}
