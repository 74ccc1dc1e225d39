//! `Client` and `Server` through a broker, and the commands on them.

use nearwire::WaitSet;

use super::*;

/// Echoes, but for the requests `no` and `drop`, until the request `end`.
pub fn serve(address: &str) -> std::thread::JoinHandle<()> {
    let mut server = Server::open(address).unwrap();
    std::thread::spawn(move || {
        loop {
            let request = server.recv_timeout(PATIENCE).unwrap();
            match &*request {
                b"no" => request.reject("first line\nsecond").unwrap(),
                b"drop" => {}
                b"end" => return request.reply(b"").unwrap(),
                _ => request.reply(&request).unwrap(),
            }
        }
    })
}

/// What a service does on every way.
pub fn exercise(address: &str, largest: usize) {
    let (server, mut client) = (serve(address), Client::open(address).unwrap());
    for len in [0, 5, 32_760, 32_768, 70_000, largest] {
        assert!(
            *client.call_timeout(&noise(len), PATIENCE).unwrap() == noise(len),
            "{address} {len}"
        );
    }
    assert_eq!(client.call(b"no").unwrap_err().reason(), Some("first line\nsecond"));
    assert_eq!(client.call(b"drop").unwrap_err().kind(), ErrorKind::Unanswered);
    let calls: Vec<_> =
        (0..300).map(|len| (client.start(&noise(100 * len)).unwrap(), 100 * len)).collect();
    client.cancel(calls[0].0);
    calls[1..].iter().rev().for_each(|&(call, len)| {
        assert!(*client.wait_timeout(call, PATIENCE).unwrap() == noise(len))
    });
    let call = client.start(b"set").unwrap();
    assert_eq!(WaitSet::new().wait_timeout(&mut [&mut client], PATIENCE).unwrap(), 0);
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
    let place = Place::new();
    // A small backlog has the client take replies in while it sends.
    let (socket, memory) = (format!("unix://{}", place.path("socket").display()), memory(&place));
    let broker = broker(
        &place,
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
    let place = Place::new();
    place.certify("localhost");
    let tls = "[tls]\ncert = 'localhost.pem'\nkey = 'localhost.key'\n[limits]\nhandshake_timeout = '3s'\n[auth]\n";
    for (auth, right, wrong) in [
        ("token = 'se@cret'", "se%40cret", "secret"),
        ("user = 'me'\npassword = 'a:b'", "me:a:b", "me:secret"),
    ] {
        let broker = broker(&place, &format!("{tls}{auth}"), "");
        let (mut silent, ca) =
            (Peer::to(broker.frames), format!("?ca={}", place.path("ca.pem").display()));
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
    let place = Place::new();
    let (socket, memory) = (format!("unix://{}", place.path("socket").display()), memory(&place));
    let flags = format!("--frames {socket} --frames {memory}");
    let first = broker(&place, "", &flags);
    let addresses = [first.queue("t"), socket + "?queue=u", memory + "?queue=s"];
    let mut clients = addresses.each_ref().map(|address| Client::open(address).unwrap());
    let _idle = addresses
        .each_ref()
        .map(|address| place.start(&format!("exec nearwire reply '{address}2' --echo")));
    let (calls, port) =
        (clients.each_mut().map(|client| client.start(b"lost").unwrap()), first.frames);
    ["t", "u", "s"]
        .iter()
        .for_each(|name| first.until_metric(&format!("queue_workers{{queue=\"{name}2\"}} 1")));
    drop(first);
    for (client, call) in clients.iter_mut().zip(calls) {
        assert_eq!(client.wait_timeout(call, PATIENCE).unwrap_err().kind(), ErrorKind::PeerLost);
        assert!(client.call_timeout(b"", Duration::from_millis(20)).is_err());
    }
    let second = broker(&place, "", &format!("{flags} --frames tcp://127.0.0.1:{port}"));
    for (client, address) in clients.iter_mut().zip(&addresses) {
        let server = serve(address);
        assert_eq!(
            place.run(&format!("nearwire call '{address}2' hello --timeout 60s")),
            "hello\n"
        );
        client.call_timeout(b"end", PATIENCE).unwrap();
        server.join().unwrap();
    }
    second.stop();
}

#[test]
fn a_brokers_unix_names_follow_the_librarys_rules_for_paths_and_users() {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixStream};

    let place = Place::new();
    let name = memory(&place).replace("shm://", "");
    let path = format!("unix://{}/a%20b", place.0.path().display());
    let flags =
        format!("--frames {path} --frames unix://@{name} --frames 'unix://@{name}-open?mode=666'");
    let _broker = broker(&place, "", &flags);
    Client::open(&path).unwrap();
    assert!(place.0.path().join("a b").exists());

    let is_root = rustix::process::geteuid().is_root();
    assert!(is_root || std::env::var_os("CI").is_none(), "this test needs root");
    if !is_root {
        return std::io::stderr().write_all(b"not run, since it needs root: @name\n").unwrap();
    }
    let stranger_is_heard = |name: String| {
        let stranger = std::thread::spawn(move || {
            rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(61_004)).unwrap();
            let address = SocketAddr::from_abstract_name(name).unwrap();
            let mut socket = UnixStream::connect_addr(&address).unwrap();
            // A frame with no role before it, which a broker that listens answers with an error.
            let _ = socket.write_all(&frame(200, b""));
            socket.read(&mut [0]).is_ok_and(|count| count == 1)
        });
        stranger.join().unwrap()
    };
    assert_eq!([format!("{name}-open"), name].map(stranger_is_heard), [true, false]);
}
