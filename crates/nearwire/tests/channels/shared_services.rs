//! Several servers on one name.

use std::collections::HashSet;
use std::io::Write;
use std::time::Duration;

use nearwire::ErrorKind::*;
use nearwire::{Client, Request, Server, WaitSet};
use rustix::process::Signal;

use crate::support::*;

fn server(name: &Name) -> Server {
    Server::open(name.with("shared")).unwrap()
}

#[track_caller]
fn next(server: &mut Server) -> Request {
    server.recv_timeout(TIMEOUT).unwrap()
}

fn echo(request: Request) {
    request.reply(&request).unwrap();
}

/// Echoes, except that it says so and never answers when it is asked to hang.
fn echo_or_hang(address: &str) {
    let mut server = Server::open(address).unwrap();
    say("ready");
    loop {
        let request = server.recv().unwrap();
        if &*request == b"hang" {
            say("hanging");
            wait_to_proceed();
        }
        echo(request);
    }
}

fn started(server: &Program, address: &str) -> Process {
    let process = server.start(address);
    assert_eq!(process.hear(), "ready");
    process
}

#[test]
fn many_clients_get_their_own_replies_from_many_servers() {
    let server = program(echo_or_hang);
    let client = program(|address| {
        let (mut client, seed) = (Client::open(address).unwrap(), std::process::id() as usize);
        let lens = [0, 7, 48, 240, 241, 8193, 300_000];
        for round in 0..40 {
            let start = |len| client.start(&pattern(seed + round, len)).unwrap();
            for (call, len) in lens.map(start).into_iter().zip(lens) {
                assert!(*client.wait(call).unwrap() == pattern(seed + round, len));
            }
        }
    });
    let name = Name::shm();
    let _servers = ["auto", "sleep", "sleep&copy"]
        .map(|wait| started(&server, &name.with(&format!("shared&wait={wait}"))));
    let mut clients: Vec<_> = (0..12).map(|_| client.start(name.as_ref())).collect();
    clients.iter_mut().for_each(Process::succeeds);
}

#[test]
fn a_request_never_waits_behind_a_slow_one_even_if_its_client_does_nothing() {
    let server = program(echo_or_hang);
    let name = Name::shm();
    let servers = [(); 4].map(|()| started(&server, &name.with("shared")));
    let mut clients = [(); 2].map(|()| Client::open(&name).unwrap());
    for _ in 0..50 {
        clients[0].call_timeout(b"warm", TIMEOUT).unwrap();
    }
    for index in 0..servers.len() {
        clients[index / 3].start(b"hang").unwrap();
    }
    servers.iter().for_each(|server| assert_eq!(server.hear(), "hanging"));
}

#[test]
fn a_killed_server_fails_only_the_call_that_it_had_taken() {
    let program = program(echo_or_hang);
    let name = Name::shm();
    let mut first = started(&program, &name.with("shared"));
    let mut client = Client::open(name.with("connect_timeout=60s")).unwrap();
    let taken = client.start(b"hang").unwrap();
    let untaken = [9, 100_000].map(|len| (client.start(&pattern(1, len)).unwrap(), len));
    assert_eq!(first.hear(), "hanging");
    first.kill();
    let error = client.wait_timeout(taken, TIMEOUT).unwrap_err();
    assert!(error.kind() == PeerLost && error.to_string().contains(&first.pid().to_string()));

    let _second = started(&program, &name.with("shared"));
    for (call, len) in untaken {
        assert!(*client.wait_timeout(call, TIMEOUT).unwrap() == pattern(1, len));
    }
}

#[test]
fn a_stopped_server_holds_nothing_up() {
    let program = program(echo_or_hang);
    let name = Name::shm();
    let servers = [(); 2].map(|()| started(&program, &name.with("shared")));
    let mut client = Client::open(&name).unwrap();
    for (round, stopped) in servers.iter().cycle().take(6).enumerate() {
        stopped.signal(Signal::STOP);
        until(|| {
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", stopped.pid())).unwrap();
            stat.contains(") T ").then_some(())
        });
        for len in [8, 20_000 << round] {
            assert!(*client.call_timeout(&pattern(2, len), TIMEOUT).unwrap() == pattern(2, len));
        }
        stopped.signal(Signal::CONT);
    }
}

#[test]
fn with_kills_at_random_moments_every_call_ends_and_none_runs_twice() {
    let server = program(|argument| {
        let (address, log) = argument.split_once(' ').unwrap();
        let mut log = std::fs::OpenOptions::new().append(true).open(log).unwrap();
        let mut server = Server::open(address).unwrap();
        say("ready");
        loop {
            let request = server.recv().unwrap();
            log.write_all(&request[..8]).unwrap();
            echo(request);
        }
    });
    let (name, log) = (Name::shm(), tempfile::NamedTempFile::new().unwrap());
    let argument = format!("{} {}", name.with("shared"), log.path().display());
    let mut servers = [(); 3].map(|()| started(&server, &argument));
    let mut client = Client::open(name.with("connect_timeout=60s")).unwrap();
    let (mut random, mut answered) = (fastrand::Rng::with_seed(17), Vec::new());
    let len = |number: u64| [8, 200, 5000][number as usize % 3];
    for round in 0..25 {
        let (victim, moment) = (random.usize(..servers.len()), random.u64(..300));
        let mut calls = Vec::new();
        for number in round * 300..(round + 1) * 300 {
            calls.push((client.start(&numbered(number, len(number))).unwrap(), number));
            if number % 300 == moment {
                servers[victim].signal(Signal::KILL);
            }
        }
        let mut lost = 0;
        for (call, number) in calls {
            match client.wait_timeout(call, TIMEOUT) {
                Ok(reply) if *reply == numbered(number, len(number)) => answered.push(number),
                Err(error) if error.kind() == PeerLost => lost += 1,
                wrong => panic!("call {number}: {wrong:?}"),
            }
        }
        assert!(lost <= 1, "{lost} calls failed with one server");
        servers[victim] = started(&server, &argument);
    }
    let log = std::fs::read(log.path()).unwrap();
    let ran: HashSet<_> = log.chunks(8).map(number).collect();
    assert_eq!(ran.len(), log.len() / 8);
    assert!(answered.iter().all(|number| ran.contains(number)));
}

#[test]
fn a_server_that_closes_leaves_the_rest_to_others_and_can_still_answer() {
    let name = Name::shm();
    let (mut first, mut second) = (server(&name), server(&name));
    let mut client = Client::open(&name).unwrap();
    let calls = [1, 2].map(|seed| client.start(&pattern(seed, 50_000)).unwrap());
    second.descriptor().unwrap();
    let kept = next(&mut first);
    first.close().unwrap();
    echo(next(&mut second));
    assert!(*client.wait(calls[1]).unwrap() == pattern(2, 50_000));
    // This request must not get the memory of the one that is kept.
    let later = client.start(&pattern(3, 50_000)).unwrap();
    echo(kept);
    assert!(*client.wait(calls[0]).unwrap() == pattern(1, 50_000));
    drop(next(&mut second));
    assert_eq!(kind(client.wait(later)), Unanswered);
}

#[test]
fn with_no_server_left_a_call_waits_for_one_no_longer_than_connect_timeout() {
    let name = Name::shm();
    let only = server(&name);
    let mut client = Client::open(name.with("connect_timeout=50ms")).unwrap();
    let call = client.start(b"never taken").unwrap();
    drop(only);
    WaitSet::new().wait_timeout(&mut [&mut client], TIMEOUT).unwrap();
    assert_eq!(kind(client.wait(call)), NotFound);
    assert_eq!(kind(client.call(b"")), NotFound);

    let mut later = server(&name);
    client.start(b"taken").unwrap();
    assert_eq!(&*next(&mut later), b"taken");
}

#[test]
fn a_cancelled_call_that_still_waits_never_runs() {
    let name = Name::shm();
    let (mut server, mut client) = (server(&name), Client::open(&name).unwrap());
    for len in (0..2000).map(|round| [1, 1000][round % 2]) {
        let call = client.start(&vec![0; len]).unwrap();
        client.cancel(call);
    }
    assert_eq!(kind(client.call_timeout(b"late", Duration::from_millis(1))), TimedOut);
    client.start(b"wanted").unwrap();
    drop(client);
    assert_eq!(&*next(&mut server), b"wanted");
    assert!(server.try_recv().unwrap().is_none());
}

#[test]
fn a_client_is_held_at_512_calls_or_64_mib_that_no_server_has_taken() {
    let name = Name::shm();
    let mut server = server(&name);
    for (len, most) in [(0, 512), (16 << 20, 4)] {
        let (mut client, request) = (Client::open(&name).unwrap(), vec![0; len]);
        (0..most).for_each(|_| _ = client.try_start(&request).unwrap());
        assert_eq!(kind(client.try_start(&request)), Full);
        echo(next(&mut server));
        client.start_timeout(&request, TIMEOUT).unwrap();
        assert_eq!(std::iter::from_fn(|| server.try_recv().unwrap()).count(), most);
    }
}

#[test]
fn one_slow_call_does_not_fill_the_queue() {
    let name = Name::shm();
    let (mut server, mut client) = (server(&name), Client::open(&name).unwrap());
    let slow = client.start(&pattern(0, 9000)).unwrap();
    let kept = next(&mut server);
    for number in 0..3000 {
        let call = client.try_start(&numbered(number, 9000)).unwrap();
        echo(next(&mut server));
        assert!(*client.wait(call).unwrap() == numbered(number, 9000));
    }
    echo(kept);
    assert!(*client.wait(slow).unwrap() == pattern(0, 9000));
}

#[test]
fn loans_stamps_and_limits_work_as_with_a_sole_server() {
    let name = Name::shm();
    let mut server = Server::open(name.with("shared&max_message=1MiB")).unwrap();
    let mut client = Client::open(name.with("stamp")).unwrap();
    let too_large = client.start(&vec![0; 2 << 20]).unwrap();
    let mut loan = client.loan(100_000).unwrap();
    loan.fill(7);
    let call = client.start_loan(loan).unwrap();

    let request = next(&mut server);
    let message = request.message();
    assert!(message.is_shared() && *request == [7; 100_000] && message.time().is_some());
    let pid = message.sender().and_then(|sender| sender.pid());
    assert_eq!((message.sequence(), pid), (Some(1), Some(std::process::id())));
    request.reject("no").unwrap();
    assert_eq!(client.wait(call).unwrap_err().reason(), Some("no"));
    assert!(client.wait(too_large).unwrap_err().to_string().contains("max_message"));
}

#[test]
fn a_name_is_shared_by_all_its_servers_or_by_none() {
    let name = Name::shm();
    let mut sole = Server::open(&name).unwrap();
    assert_eq!(kind(Server::open(name.with("shared"))), InUse);
    let mut client = Client::open(name.with("connect_timeout=60s")).unwrap();
    for is_shared in [true, false, true] {
        drop(sole);
        sole = if is_shared { server(&name) } else { Server::open(&name).unwrap() };
        assert_eq!(kind(Server::open(&name)), InUse);
        assert_eq!(client.try_wait_any().unwrap(), None);
        let call = client.start(b"ping").unwrap();
        echo(next(&mut sole));
        assert_eq!(&*client.wait(call).unwrap(), b"ping");
    }
    assert_eq!(kind(nearwire::Receiver::open(name.with("shared"))), InvalidAddress);
    assert_eq!(kind(Server::open(name.with("shared&queue=jobs"))), InvalidAddress);
}

#[test]
fn servers_and_clients_must_agree_on_the_schema() {
    let name = Name::shm();
    let _server = Server::open(name.with("shared&schema=One")).unwrap();
    assert_eq!(kind(Server::open(name.with("shared&schema=Two"))), Incompatible);
    assert_eq!(kind(Client::open(name.with("schema=Two"))), Incompatible);
    Client::open(name.with("schema=One")).unwrap();
}

#[test]
fn each_server_is_listed_and_the_last_leaves_no_files() {
    let list = program(|_| {
        let name = Name::shm();
        let (mut first, second) = (server(&name), server(&name));
        let mut client = Client::open(&name).unwrap();
        client.start(b"").unwrap();
        echo(next(&mut first));
        let all = nearwire::names().unwrap();
        let mut counts: Vec<_> = all.iter().map(|it| (it.kind, it.peers, it.messages)).collect();
        counts.sort();
        assert_eq!(counts, [0, 1].map(|taken| (nearwire::Kind::Server, Some(1), Some(taken))));
        drop((first, second));
    });
    let directory = tempfile::tempdir().unwrap();
    Process::start(list.command("").env("NEARWIRE_DIR", directory.path())).succeeds();
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn async_ends_find_a_server_that_joins_while_a_call_waits() {
    let name = Name::shm();
    let _busy = server(&name);
    let client = nearwire::tokio::Client::open(&name).await.unwrap();
    let serve = async {
        let mut later = nearwire::tokio::Server::open(name.with("shared")).await.unwrap();
        let request = later.recv().await.unwrap();
        request.reply(b"pong").unwrap();
    };
    let (reply, ()) = tokio::join!(biased; client.call(b"ping"), serve);
    assert_eq!(&*reply.unwrap(), b"pong");
}
