//! `Client` and `Server` through a broker, and the commands on them.

use nearwire::WaitSet;

use super::*;

/// Echoes, but for the requests `no` and `drop`, until the request `end`.
pub fn serve(address: &str) -> std::thread::JoinHandle<()> {
    let mut server = Server::open(address).unwrap();
    std::thread::spawn(move || {
        loop {
            let request = server.recv_timeout(TIMEOUT).unwrap();
            match &*request {
                b"no" => request.reject("first line\nsecond").unwrap(),
                b"drop" => {}
                b"end" => return request.reply(b"").unwrap(),
                _ => request.reply(&request).unwrap(),
            }
        }
    })
}

/// Checks what a service must do on every transport.
pub fn exercise(address: &str, largest: usize) {
    let (server, mut client) = (serve(address), Client::open(address).unwrap());
    for len in [0, 5, 32_760, 32_768, 70_000, largest] {
        assert!(
            *client.call_timeout(&noise(len), TIMEOUT).unwrap() == noise(len),
            "{address} {len}"
        );
    }
    assert_eq!(client.call(b"no").unwrap_err().reason(), Some("first line\nsecond"));
    assert_eq!(client.call(b"drop").unwrap_err().kind(), ErrorKind::Unanswered);
    let calls: Vec<_> =
        (0..300).map(|len| (client.start(&noise(100 * len)).unwrap(), 100 * len)).collect();
    client.cancel(calls[0].0);
    calls[1..].iter().rev().for_each(|&(call, len)| {
        assert!(*client.wait_timeout(call, TIMEOUT).unwrap() == noise(len))
    });
    let call = client.start(b"set").unwrap();
    assert_eq!(WaitSet::new().wait_timeout(&mut [&mut client], TIMEOUT).unwrap(), 0);
    assert_eq!(&*client.wait(call).unwrap(), b"set");
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let (client, large) = (nearwire::tokio::Client::new(client).unwrap(), noise(largest));
        let (one, two) = tokio::join!(client.call(&large), client.call(b"two"));
        assert!(*one.unwrap() == large && *two.unwrap() == *b"two");
        client.call(b"end").await.unwrap();
    });
    server.join().unwrap();
}

#[test]
fn a_service_works_through_each_kind_of_address() {
    let scratch = Scratch::new();
    // A small backlog has the client take replies in while it sends.
    let (socket, memory) =
        (format!("unix://{}", scratch.path("socket").display()), memory(&scratch));
    let broker = broker(
        &scratch,
        "limits.backlog = '64KiB'\nqueues.size = '64KiB'",
        &format!("--frames {socket} --frames {memory}"),
    );
    for address in [broker.queue("a%20b"), socket, memory + "?queue=c"] {
        exercise(&address, 20 << 20);
    }
    broker.stop();
}

#[test]
fn tls_and_credentials_are_needed_and_never_shown() {
    let scratch = Scratch::new();
    scratch.certify("localhost");
    let tls = "[tls]\ncert = 'localhost.pem'\nkey = 'localhost.key'\n[limits]\nhandshake_timeout = '3s'\n[auth]\n";
    for (auth, right, wrong) in [
        ("token = 'se@cret'", "se%40cret", "secret"),
        ("user = 'me'\npassword = 'a:b'", "me:a:b", "me:secret"),
    ] {
        let broker = broker(&scratch, &format!("{tls}{auth}"), "");
        let (mut silent, ca) =
            (Peer::to(broker.frames), format!("?ca={}", scratch.path("ca.pem").display()));
        let at =
            |who: &str, options: &str| format!("tcp://{who}127.0.0.1:{}{options}", broker.frames);
        exercise(&at(&format!("{right}@"), &ca), 3 << 20);
        exercise(&format!("nats://{right}@127.0.0.1:{}/echo{ca}", broker.nats), 1 << 20);
        for (address, cause) in [
            (at(&format!("{wrong}@"), &ca), "needs the right token"),
            (at("", &ca), "needs the right token"),
            (at("", ""), "needs TLS"),
            (at("", "?tls"), "TLS failed"),
            (
                format!("nats://{wrong}@127.0.0.1:{}/echo{ca}", broker.nats),
                "Authorization Violation",
            ),
        ] {
            let error = Client::open(&address)
                .and_then(|mut client| client.call(b""))
                .unwrap_err()
                .to_string();
            assert!(error.contains(cause) && !error.contains("secret"), "{address}: {error}");
        }
        assert_eq!(silent.error(), "the handshake took too long");
    }
    let plain = nearwire::Sender::open("tcp://127.0.0.1:1?tls").unwrap_err();
    assert_eq!(plain.kind(), ErrorKind::InvalidAddress);
}

#[test]
fn ends_connect_again_when_the_broker_comes_back() {
    let scratch = Scratch::new();
    let (socket, memory) =
        (format!("unix://{}", scratch.path("socket").display()), memory(&scratch));
    let flags = format!("--frames {socket} --frames {memory}");
    let first = broker(&scratch, "", &flags);
    let addresses = [first.queue("t"), socket + "?queue=u", memory + "?queue=s"];
    let mut clients = addresses.each_ref().map(|address| Client::open(address).unwrap());
    let _idle = addresses
        .each_ref()
        .map(|address| scratch.start(&format!("exec nearwire reply '{address}2' --echo")));
    let (calls, port) =
        (clients.each_mut().map(|client| client.start(b"lost").unwrap()), first.frames);
    ["t", "u", "s"]
        .iter()
        .for_each(|name| first.until_metric(&format!("queue_workers{{queue=\"{name}2\"}} 1")));
    drop(first);
    for (client, call) in clients.iter_mut().zip(calls) {
        assert_eq!(client.wait_timeout(call, TIMEOUT).unwrap_err().kind(), ErrorKind::PeerLost);
        assert!(client.call_timeout(b"", Duration::from_millis(20)).is_err());
    }
    let second = broker(&scratch, "", &format!("{flags} --frames tcp://127.0.0.1:{port}"));
    for (client, address) in clients.iter_mut().zip(&addresses) {
        let server = serve(address);
        assert_eq!(
            scratch.run(&format!("nearwire call '{address}2' hello --timeout 60s")),
            "hello\n"
        );
        client.call_timeout(b"end", TIMEOUT).unwrap();
        server.join().unwrap();
    }
    second.stop();
}

#[test]
fn a_brokers_unix_names_follow_the_librarys_rules_for_paths_and_users() {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixStream};

    let scratch = Scratch::new();
    let name = memory(&scratch).replace("shm://", "");
    let path = format!("unix://{}/a%20b", scratch.0.path().display());
    let flags =
        format!("--frames {path} --frames unix://@{name} --frames 'unix://@{name}-open?mode=666'");
    let _broker = broker(&scratch, "", &flags);
    Client::open(&path).unwrap();
    assert!(scratch.0.path().join("a b").exists());

    let is_root = rustix::process::geteuid().is_root();
    assert!(is_root || std::env::var_os("CI").is_none(), "this test needs root");
    if !is_root {
        return std::io::stderr().write_all(b"not run, since it needs root: @name\n").unwrap();
    }
    let other_user_is_heard = |name: String| {
        let other_user = std::thread::spawn(move || {
            rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(61_004)).unwrap();
            let address = SocketAddr::from_abstract_name(name).unwrap();
            let mut socket = UnixStream::connect_addr(&address).unwrap();
            // A frame with no role before it, which a broker that listens answers with an error.
            let _ = socket.write_all(&frame(200, b""));
            socket.read(&mut [0]).is_ok_and(|count| count == 1)
        });
        other_user.join().unwrap()
    };
    assert_eq!([format!("{name}-open"), name].map(other_user_is_heard), [true, false]);
}

#[test]
fn a_missing_local_broker_is_reported_with_the_one_time_that_was_waited() {
    let scratch = Scratch::new();
    for name in [format!("unix://{}", scratch.path("socket").display()), memory(&scratch)] {
        let error = Client::open(format!("{name}?queue=q&connect_timeout=10ms")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        let cause = "no broker answered within 10ms: nobody has opened this name";
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn an_async_workers_close_leaves_the_runtime_free_while_it_waits_for_the_broker() {
    let broker = broker(&Scratch::new(), "", "");
    let mut worker = Server::open(broker.queue("q")).unwrap();
    let mut client = Client::open(broker.queue("q")).unwrap();
    let (call, reply) = (client.start(b"").unwrap(), vec![7; 30 << 20]);
    let request = worker.recv_timeout(TIMEOUT).unwrap();
    broker.process.signal(Signal::STOP);
    broker.process.until_asleep();
    nearwire::embed::without_waiting(|| request.reply(&reply)).unwrap();
    drop(request);
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let closing = nearwire::tokio::Async::new(worker).unwrap().close();
        // The one thread reaches this only if the close does not block it.
        let resuming = async { broker.process.signal(Signal::CONT) };
        tokio::join!(biased; closing, resuming).0.unwrap();
    });
    assert!(*client.wait_timeout(call, TIMEOUT).unwrap() == reply);
}
