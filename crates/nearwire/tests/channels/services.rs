//! Clients and servers.

use std::time::Duration;

use nearwire::ErrorKind::*;
use nearwire::{Client, Request, Server};

use crate::support::*;

#[track_caller]
fn next(server: &mut Server) -> Request {
    server.recv_timeout(TIMEOUT).unwrap()
}

fn echo(request: Request) {
    request.reply(&request).unwrap();
}

fn pair(name: &Name) -> (Server, Client) {
    (Server::open(name).unwrap(), Client::open(name).unwrap())
}

#[test]
fn many_clients_each_get_their_own_replies() {
    let client = program(|address| {
        let (mut client, seed) = (Client::open(address).unwrap(), std::process::id() as usize);
        for len in (0..300).map(|n| [0, 56, 57, 8192, 8193, 300_000][n % 6]) {
            assert!(*client.call(&pattern(seed, len)).unwrap() == pattern(seed, len));
        }
    });
    let name = Name::shm();
    let mut clients: Vec<_> = (0..12)
        .map(|n| client.start(&name.with(&format!("{}&connect_timeout=60s", WAITS[n % 2 * 2]))))
        .collect();
    let mut server = Server::open(&name).unwrap();
    (0..12 * 300).for_each(|_| echo(next(&mut server)));
    clients.iter_mut().for_each(Process::succeeds);
    assert!(server.try_recv().unwrap().is_none());
    assert_eq!(kind(Server::open(&name)), InUse);
}

#[test]
fn replies_come_in_any_order_and_from_any_thread() {
    let name = Name::shm();
    let (mut server, mut client) = pair(&name);
    let len = |number: u64| [8, 3000, 20_000][number as usize % 3];
    let (mut calls, mut requests) = (Vec::new(), Vec::new());
    for number in 0..512 {
        calls.push(client.start(&numbered(number, len(number))).unwrap());
        requests.push(next(&mut server));
    }
    assert_eq!(client.try_wait_any().unwrap(), None);
    echo(requests.remove(300));
    assert_eq!(client.wait_any().unwrap(), Some(calls[300]));
    fastrand::Rng::with_seed(1).shuffle(&mut requests);
    // The client reads nothing meanwhile, and yet no reply waits.
    std::thread::scope(|scope| {
        let half = requests.split_off(256);
        let _threads = [half, requests].map(|half| scope.spawn(|| half.into_iter().for_each(echo)));
    });
    for (number, &call) in calls.iter().enumerate().rev() {
        assert!(*client.wait(call).unwrap() == numbered(number as u64, len(number as u64)));
    }
    assert_eq!((kind(client.wait(calls[0])), client.wait_any().unwrap()), (InvalidData, None));
}

#[test]
fn thousands_of_calls_can_be_started_before_any_is_waited_for() {
    let name = Name::shm();
    let (mut server, mut client) = pair(&name);
    let serving = std::thread::spawn(move || (0..5000).for_each(|_| echo(next(&mut server))));
    let calls: Vec<_> =
        (0..5000).map(|number| client.start(&numbered(number, 2000)).unwrap()).collect();
    for (call, number) in calls.into_iter().zip(0..) {
        assert!(*client.wait(call).unwrap() == numbered(number, 2000));
    }
    serving.join().unwrap();
}

#[test]
fn a_server_that_answers_nothing_holds_a_client_at_512_calls() {
    let name = Name::shm();
    let (mut server, mut client) = pair(&name);
    (0..512).for_each(|_| _ = client.start(b"").unwrap());
    let error = client.call_timeout(b"one more", Duration::from_millis(5)).unwrap_err();
    assert!(error.kind() == TimedOut && error.to_string().contains("512"), "{error}");
    assert_eq!(std::iter::from_fn(|| server.try_recv().unwrap()).count(), 512);
}

#[test]
fn a_start_that_finds_no_room_in_time_sends_nothing() {
    let name = Name::shm();
    let (mut server, mut client) = pair(&name);
    (0..512).for_each(|_| _ = client.try_start(b"early").unwrap());
    assert_eq!(kind(client.try_start(b"refused")), Full);
    assert_eq!(kind(client.start_timeout(b"refused", Duration::from_millis(5))), TimedOut);
    (0..512).for_each(|_| echo(next(&mut server)));
    let call = client.start_timeout(b"late", TIMEOUT).unwrap();
    echo(next(&mut server));
    assert_eq!(&*client.wait(call).unwrap(), b"late");
}

#[test]
fn a_wait_that_finds_no_answer_leaves_the_call_open() {
    let name = Name::shm();
    let (mut server, mut client) = pair(&name);
    assert_eq!(client.wait_any_timeout(TIMEOUT).unwrap(), None);
    let [replied, dropped] = [b"a", b"b"].map(|bytes| client.start(bytes).unwrap());
    assert!(client.try_wait(replied).unwrap().is_none());
    assert_eq!(kind(client.wait_any_timeout(Duration::from_millis(5))), TimedOut);
    let first = next(&mut server);
    drop(next(&mut server));
    assert_eq!(client.wait_any_timeout(TIMEOUT).unwrap(), Some(dropped));
    echo(first);
    assert_eq!(&*client.try_wait(replied).unwrap().unwrap(), b"a");
    assert_eq!(kind(client.try_wait(dropped)), Unanswered);
    assert_eq!(kind(client.try_wait(replied)), InvalidData);
}

#[test]
fn a_client_can_close_with_a_call_open_and_its_request_still_arrives() {
    let name = Name::shm();
    let (mut server, mut client) = pair(&name);
    client.start(b"last").unwrap();
    client.close().unwrap();
    let request = next(&mut server);
    assert_eq!(&*request, b"last");
    echo(request);
    until(|| (server.try_recv().unwrap().is_none() && server.clients() == 0).then_some(()));
}

#[test]
fn a_client_keeps_65_536_untaken_answers_on_shm_and_more_through_a_broker() {
    const COUNT: usize = 70_000;
    let name = Name::shm();
    let (mut server, mut client) = pair(&name);
    let refusal =
        (0..COUNT).find_map(|_| client.start(b"").inspect(|_| echo(server.recv().unwrap())).err());
    assert!(refusal.unwrap().to_string().contains("65536 answers"));

    // It stands in for a broker: it skips the client's greeting, and echoes each request.
    let name = Name::shm();
    let mut broker = nearwire::listen(&name).unwrap();
    let mut client = Client::open(name.with("queue=echo")).unwrap();
    let (mut tx, mut rx) = broker.accept().unwrap();
    rx.recv().unwrap();
    let mut calls = Vec::new();
    for _ in 0..COUNT / 100 {
        calls.extend((0..100).map(|_| client.start(b"echo").unwrap()));
        (0..100).for_each(|_| tx.send(&rx.recv().unwrap()).unwrap());
        // Waiting for the last call takes in the answers to the 99 before it.
        client.wait(calls.pop().unwrap()).unwrap();
    }
    calls.into_iter().for_each(|call| assert_eq!(&*client.wait(call).unwrap(), b"echo"));
}

#[test]
fn requests_and_replies_can_be_loans() {
    let name = Name::shm();
    let (mut server, mut client) = pair(&name);
    let mut loan = client.loan(5 << 20).unwrap();
    loan.fill(1);
    let call = client.start_loan(loan).unwrap();
    let request = next(&mut server);
    let mut loan = request.loan(request.len()).unwrap();
    loan.iter_mut().zip(&*request).for_each(|(to, from)| *to = from + 1);
    request.reply_loan(loan).unwrap();
    assert_eq!(kind(request.reply(b"twice")), InvalidData);
    let reply = client.wait(call).unwrap();
    assert!(*reply == vec![2; 5 << 20]);
    assert!(shared_mappings().iter().any(|mapping| mapping.contains(&reply.as_ptr().addr())));
}

#[test]
fn a_rejected_dropped_or_oversized_exchange_fails_only_its_own_call() {
    let name = Name::shm();
    let mut server = Server::open(name.with("max_message=100")).unwrap();
    let mut client = Client::open(name.with("max_message=200")).unwrap();
    assert_eq!(kind(client.start(&[0; 201])), TooLarge);
    let calls =
        [&[0; 150][..], b"a", b"b", b"c", b"d", b"e"].map(|bytes| client.start(bytes).unwrap());
    next(&mut server).reject("no such\n\u{1b}[2Jsize").unwrap();
    drop(next(&mut server));
    assert_eq!(kind(next(&mut server).reply(&[0; 101])), TooLarge);
    next(&mut server).reject(&"é".repeat(5000)).unwrap();
    echo(next(&mut server));
    let [long, rejected, dropped, unsent, shortened, fine] = calls.map(|call| client.wait(call));
    assert!(long.unwrap_err().reason().unwrap().contains("100 bytes"));
    let rejected = rejected.unwrap_err();
    assert_eq!((rejected.kind(), rejected.reason()), (Rejected, Some("no such\n\u{1b}[2Jsize")));
    assert!(!rejected.to_string().contains(char::is_control), "{rejected}");
    assert_eq!(kind(dropped), Unanswered);
    assert!(unsent.unwrap_err().reason().unwrap().contains("101-byte"));
    assert_eq!(shortened.unwrap_err().reason().unwrap(), "é".repeat(2048));
    assert_eq!(&*fine.unwrap(), b"e");
}

#[test]
fn a_reply_over_the_clients_limit_fails_only_its_own_call() {
    let name = Name::shm();
    let (mut server, mut client) =
        (Server::open(&name).unwrap(), Client::open(name.with("max_message=4")).unwrap());
    let calls = [5, 100_000, 4].map(|len| {
        let call = client.start(b"").unwrap();
        next(&mut server).reply(&vec![0; len]).unwrap();
        call
    });
    let lens =
        calls.map(|call| client.wait(call).map(|reply| reply.len()).map_err(|error| error.kind()));
    assert_eq!(lens, [Err(TooLarge), Err(TooLarge), Ok(4)]);
}

#[test]
fn a_late_reply_is_never_taken_for_a_later_calls() {
    let name = Name::shm();
    let (mut server, mut client) = pair(&name);
    for number in 0..1000 {
        assert_eq!(kind(client.call_timeout(b"slow", Duration::ZERO)), TimedOut);
        let call = client.start(&numbered(number, 8)).unwrap();
        assert_eq!(kind(client.wait_timeout(call, Duration::ZERO)), TimedOut);
        let mut requests = vec![next(&mut server), next(&mut server)];
        requests.rotate_left(number as usize % 2);
        requests.into_iter().for_each(echo);
        assert_eq!(*client.wait(call).unwrap(), numbered(number, 8));
    }
    assert_eq!(client.try_wait_any().unwrap(), None);
}

#[test]
fn killing_the_server_fails_a_call_that_has_no_timeout_and_the_client_goes_on() {
    let server = program(|address| {
        let mut server = Server::open(address).unwrap();
        say("open");
        loop {
            let request = server.recv().unwrap();
            say(String::from_utf8_lossy(&request));
            if *request == *b"hang" {
                wait_to_proceed();
            }
            echo(request);
        }
    });
    for wait in WAITS {
        let name = Name::shm();
        let first = server.start(&name);
        first.hear();
        let mut client = Client::open(name.with(wait)).unwrap();
        let killer = std::thread::spawn(move || assert_eq!(first.hear(), "hang"));
        let error = client.call(b"hang").unwrap_err();
        assert!(
            error.kind() == PeerLost && error.to_string().contains("the server (process"),
            "{error}"
        );
        killer.join().unwrap();

        // The second restart comes while the client is idle, and it notices nothing.
        for _ in 0..2 {
            let mut server = server.start(&name);
            server.hear();
            std::thread::sleep(Duration::from_millis(20));
            assert_eq!(&*client.call(b"again").unwrap(), b"again");
            server.kill();
            assert_eq!(server.hear_rest(), ["again"]);
        }
    }
}

#[test]
fn with_no_server_a_call_waits_no_longer_than_it_was_told() {
    let name = Name::shm();
    let server = Server::open(&name).unwrap();
    let mut clients = ["1ms", "60s"]
        .map(|wait| Client::open(name.with(&format!("connect_timeout={wait}"))).unwrap());
    let unseen = clients[0].start(b"never taken").unwrap();
    drop(server);
    assert_eq!(kind(clients[0].call(b"")), NotFound);
    assert_eq!(kind(clients[0].wait(unseen)), Closed);
    assert_eq!(kind(clients[1].call_timeout(b"", Duration::from_millis(5))), TimedOut);
    let _receiver = nearwire::Receiver::open(&name).unwrap();
    assert!(clients[0].call(b"").unwrap_err().to_string().contains("a channel's"));
}

#[test]
fn a_request_can_be_answered_after_its_server_has_closed() {
    let name = Name::shm();
    let (mut server, mut client) = pair(&name);
    let [taken, left] = [b"taken", b"left!"].map(|bytes| client.start(bytes).unwrap());
    let request = next(&mut server);
    drop(server);
    assert_eq!(kind(client.wait_timeout(left, TIMEOUT)), Closed);
    let mut server = Server::open(&name).unwrap();
    let later = client.start(b"later").unwrap();
    echo(next(&mut server));
    echo(request);
    assert_eq!(&*client.wait(taken).unwrap(), b"taken");
    assert_eq!(&*client.wait(later).unwrap(), b"later");
}

#[test]
fn a_first_call_that_the_server_never_took_fails_as_closed() {
    for is_admitted in [false, true] {
        let name = Name::shm();
        let (mut server, mut client) = pair(&name);
        if is_admitted {
            until(|| (server.try_recv().unwrap().is_none() && server.clients() == 1).then_some(()));
        }
        let call = client.start(b"first").unwrap();
        drop(server);
        assert_eq!(kind(client.wait_timeout(call, TIMEOUT)), Closed);
    }
}

#[test]
fn a_dead_client_costs_the_server_nothing() {
    let client = program(|address| drop(Client::open(address).unwrap().call(&[0; 100_000])));
    in_own_process(|| {
        let name = Name::shm();
        let mut server = Server::open(&name).unwrap();
        let before = (open_fds(), shared_mappings());
        let mut client = client.start(&name);
        let request = next(&mut server);
        client.kill();
        drop(client);
        until(|| (server.try_recv().unwrap().is_none() && server.clients() == 0).then_some(()));
        let loan = request.loan(100_000).unwrap();
        request.reply_loan(loan).unwrap();
        drop(request);
        until(|| ((open_fds(), shared_mappings()) == before).then_some(()));
    });
}

#[test]
fn a_forked_child_cannot_use_or_disturb_a_service() {
    in_own_process(|| {
        let name = Name::shm();
        let (mut server, mut client) = pair(&name);
        let calls = [b"a", b"b"].map(|bytes| client.start(bytes).unwrap());
        let mut ends = Some((next(&mut server), next(&mut server), server, client));
        join(fork(|| {
            let (request, _dropped, mut server, mut client) = ends.take().unwrap();
            assert_eq!(
                [kind(request.reply(b"")), kind(server.try_recv()), kind(client.call(b""))],
                [Forked; 3]
            );
        }));
        let (first, second, _server, mut client) = ends.unwrap();
        [first, second].into_iter().for_each(echo);
        assert_eq!(calls.map(|call| client.wait(call).unwrap()[0]), *b"ab");
    });
}
