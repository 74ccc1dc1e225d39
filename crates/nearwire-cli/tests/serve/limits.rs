//! Clients that are too large, too slow or too many, and stopping.

use std::net::Shutdown;

use super::*;

#[test]
fn a_request_over_a_limit_gets_its_status_even_while_it_is_still_being_sent() {
    let scratch = site();
    let server = serve(&scratch, "--quiet");
    let long = |len: usize| "x".repeat(len);
    for (text, status) in [
        (request("/", &format!("Cookie: {}", long(30_000))), 200),
        (request("/", &format!("Cookie: {}", long(3 << 20))), 431),
        (request("/", &"A: b\n".repeat(300)), 431),
        (request(&format!("/?{}", long(16_000)), ""), 200),
        (request(&format!("/?{}", long(17_000)), ""), 414),
        (request(&format!("/{}", long(100_000)), ""), 414),
        (request(&format!("/{}", long(5000)), ""), 404),
        (request("/", "Content-Length: 2000000") + &long(2_000_000), 413),
    ] {
        assert_eq!(server.connect().send(&text).reply().status, status, "{}", &text[..50]);
    }
}

#[test]
fn a_body_is_never_taken_for_a_request() {
    let scratch = site();
    let server = serve(&scratch, "--quiet");
    for (headers, status) in [
        ("Transfer-Encoding: chunked", 200),
        ("Content-Length: 5\nExpect: 100-continue", 200),
        ("Transfer-Encoding: chunked\nContent-Length: 0", 400),
        ("Content-Length: 0\nContent-Length: 5", 400),
        ("Content-Length: +0", 400),
        ("Content-Length : 0", 400),
        ("A: b\n Content-Length: 5", 400),
        ("Transfer-Encoding: gzip, chunked", 501),
    ] {
        let mut client = server.connect();
        let reply = client.send(request("/", headers) + &request("/digits.txt", "")).reply();
        assert_eq!((reply.status, reply.header("connection"), client.rest()), (status, "close", 0));
    }
}

#[test]
fn slow_and_idle_clients_are_let_go() {
    let scratch = site();
    sparse(&scratch, "large", 1 << 30);
    let limits = "[limits]\nheader_timeout = '1S'\nidle_timeout = '500ms'\nsend_timeout = 0.5";
    for io in BACKENDS {
        let server = serve_with(&scratch, limits, &format!("--io {io}"));
        let start = server.process.descriptors();
        let [mut silent, mut idle, mut deaf, mut slow] = [0; 4].map(|_| server.connect());
        idle.get("/", "");
        deaf.send(request("/large", ""));
        // Each header comes well within the time, and the request never ends.
        slow.send("GET / HTTP/1.1\r\n").0.get_ref().set_nonblocking(true).unwrap();
        until("408", || {
            std::thread::sleep(Duration::from_millis(50));
            slow.send("A: b\r\n").0.get_ref().peek(&mut [0]).ok()
        });
        slow.0.get_ref().set_nonblocking(false).unwrap();
        assert_eq!(slow.reply().status, 408);
        assert_eq!([silent.rest(), idle.rest(), slow.rest()], [0; 3]);
        until("the descriptors", || (server.process.descriptors() == start).then_some(()));
        assert!(deaf.rest() < 1 << 30);
    }
}

#[test]
fn a_client_that_reads_slowly_is_not_taken_for_deaf() {
    let scratch = site();
    sparse(&scratch, "large", 30 << 20);
    let server = serve_with(&scratch, "limits.send_timeout = '2s'", "");
    let mut client = server.connect();
    client.send(request("/large", "Connection: close")).head();
    // Each read frees too little of the socket buffer for a write of the server to complete.
    for _ in 0..60 {
        std::thread::sleep(Duration::from_millis(50));
        client.0.read_exact(&mut [0; 16 << 10]).unwrap();
    }
    assert_eq!(client.rest(), (30 << 20) - 60 * (16 << 10));
}

#[test]
fn a_connection_over_the_limit_gets_503() {
    let scratch = site();
    let server = serve_with(&scratch, "limits.connections = 3", "--threads 2");
    let mut held = [0; 3].map(|_| server.connect());
    held.iter_mut().for_each(|client| assert_eq!(client.get("/", "").status, 200));
    let refused = server.get("/");
    assert_eq!((refused.status, refused.header("retry-after")), (503, "1"));
    assert_eq!(held[0].get("/", "").status, 200);
    drop(held);
    until("room", || (server.get("/").status == 200).then_some(()));
    assert!(server.process.errors().contains("at the limit of 3 connections"));
}

#[test]
fn running_out_of_descriptors_sheds_load_and_recovers() {
    let scratch = site();
    (0..100).for_each(|number| _ = sparse(&scratch, &format!("{number}"), 1 << 30));
    for io in BACKENDS {
        let server = serve_after(&scratch, "ulimit -n 64; exec", &format!("--io {io}"));
        let start = server.process.descriptors();
        // Each download holds a socket and a file.
        let mut crowd = Vec::new();
        let statuses: Vec<_> = (0..100)
            .map(|number| {
                crowd.push(server.connect());
                crowd[number].send(request(&format!("/{number}"), "")).head().status
            })
            .collect();
        assert!(statuses[..15] == [200; 15] && statuses[60..].contains(&503), "{statuses:?}");
        assert!(statuses.iter().all(|status| [200, 503].contains(status)), "{statuses:?}");
        drop(crowd);
        until("the descriptors", || (server.process.descriptors() == start).then_some(()));
        server.process.until_asleep();
        assert_eq!(server.get("/").text(), "home");
    }
}

#[test]
fn large_files_and_long_pipelines_take_constant_memory() {
    let scratch = site();
    sparse(&scratch, "large", 5 << 30);
    scratch.write("site/small", noise(20_000));
    for io in BACKENDS {
        let server = serve(&scratch, &format!("--io {io} --quiet"));
        let (start, mut client) = (server.process.peak_memory(), server.connect());
        let end = client.get("/large", "Range: bytes=-1");
        assert_eq!(end.header("content-range"), "bytes 5368709119-5368709119/5368709120");
        let mut socket = client.0.get_ref().try_clone().unwrap();
        let sender = std::thread::spawn(move || {
            let small = request("/small", &format!("Cookie: {}", "x".repeat(10_000)));
            socket.write_all(request("/large", "Range: bytes=-200000000").as_bytes()).unwrap();
            (0..5000).for_each(|_| socket.write_all(small.as_bytes()).unwrap());
            socket.shutdown(Shutdown::Write).unwrap();
        });
        server.process.until_asleep();
        assert_eq!(client.reply().body.len(), 200_000_000);
        (0..5000).for_each(|_| assert_eq!(client.reply().body.len(), 20_000));
        assert_eq!(client.rest(), 0);
        sender.join().unwrap();
        assert!(server.process.peak_memory() < start + 20);
    }
    scratch.certify("localhost");
    let server = serve(&scratch, "--cert localhost.pem --key localhost.key");
    let start = server.process.peak_memory();
    for version in ["--http1.1", "--http2"] {
        let curl = format!(
            "curl -s {version} --cacert ca.pem -r -200000000 https://127.0.0.1:{}/large",
            server.port
        );
        assert_eq!(scratch.run(&format!("{curl} | (sleep 0.5; wc -c)")), "200000000\n");
    }
    assert!(server.process.peak_memory() < start + 20);
}

#[test]
fn the_cache_keeps_to_its_bounds() {
    let scratch = site();
    (0..60).for_each(|number| _ = sparse(&scratch, &format!("small{number}"), 1 << 20));
    (0..60).for_each(|number| _ = sparse(&scratch, &format!("large{number}"), 2 << 20));
    let server =
        serve_with(&scratch, "[cache]\nmemory = '4MiB'\nlargest_file = '1m'\ndescriptors = 5", "");
    std::thread::sleep(Duration::from_millis(70));
    let (memory, descriptors) = (server.process.peak_memory(), server.process.descriptors());
    let mut client = server.connect();
    for name in (0..60).flat_map(|number| [format!("/large{number}"), format!("/small{number}")]) {
        assert_eq!(client.get(&name, "Range: bytes=0-0").status, 206);
        // The cached descriptors, the connection, and the file that has just been sent.
        assert!(server.process.descriptors() <= descriptors + 7);
    }
    assert!(server.process.peak_memory() < memory + 20);
}

#[test]
fn sigterm_lets_responses_finish() {
    let scratch = site();
    sparse(&scratch, "large", 100 << 20);
    for io in BACKENDS {
        let mut server = serve(&scratch, &format!("--io {io} --threads 2"));
        let [mut idle, mut downloading] = [0; 2].map(|_| server.connect());
        idle.get("/", "");
        downloading.send(request("/large", "")).head();
        server.process.signal(Signal::TERM);
        assert_eq!(idle.rest(), 0);
        until("the listener to close", || TcpStream::connect(("127.0.0.1", server.port)).err());
        assert!(server.process.is_running());
        assert_eq!(downloading.rest(), 100 << 20);
        assert!(server.process.end().success());
        assert!(server.process.output().contains("\"GET /large HTTP/1.1\" 200 104857600 "));
    }
    scratch.certify("localhost");
    let mut server = serve(&scratch, "--cert localhost.pem --key localhost.key");
    let curl = format!("curl -s --http2 --cacert ca.pem https://127.0.0.1:{}/large", server.port);
    let mut download = scratch.start(&format!(
        "{curl} | (head -c 1 >started; until test -e go; do sleep 0.01; done; wc -c)"
    ));
    until("the download", || {
        fs::read(scratch.path("started")).ok().filter(|first| first.len() == 1)
    });
    server.process.signal(Signal::TERM);
    until("the listener to close", || TcpStream::connect(("127.0.0.1", server.port)).err());
    scratch.write("go", "");
    assert!(download.end().success() && server.process.end().success());
    assert_eq!(download.output(), "104857599\n");
}

#[test]
fn a_stop_ends_at_its_time_limit_or_at_a_second_signal() {
    let scratch = site();
    sparse(&scratch, "large", 1 << 30);
    for (settings, signals) in
        [("limits.stop_timeout = '100ms'", 1), ("limits.stop_timeout = '1h'", 2)]
    {
        let mut server = serve_with(&scratch, settings, "");
        let mut deaf = server.connect();
        deaf.send(request("/large", "")).head();
        for _ in 0..signals {
            server.process.signal(Signal::INT);
            until("the listener to close", || TcpStream::connect(("127.0.0.1", server.port)).err());
        }
        assert!(server.process.end().success() && server.process.errors().contains("cut short"));
    }
}
