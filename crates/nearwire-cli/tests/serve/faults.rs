//! Faults that file servers are known for.

use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

#[test]
fn http_1_0_announces_keep_alive_or_closes() {
    let scratch = site();
    scratch.write("site/large", noise(200_000));
    for io in BACKENDS {
        let server = serve(&scratch, &format!("--io {io}"));
        for (flag, kept) in [("", false), ("-k", true)] {
            for file in ["digits.txt", "large"] {
                let printed = scratch
                    .run(&format!("ab {flag} -n 300 -c 10 127.0.0.1:{}/{file}", server.port));
                let printed = printed.split_whitespace().collect::<Vec<_>>().join(" ");
                assert!(
                    printed.contains("Complete requests: 300 Failed requests: 0 "),
                    "{printed}"
                );
                assert_eq!(printed.contains("Keep-Alive requests: 300"), kept, "{printed}");
            }
        }
        let mut client = server.connect();
        let reply = client.send("GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n").reply();
        assert_eq!((reply.text(), reply.header("connection")), ("home", "keep-alive"));
        let reply = client.send("GET / HTTP/1.0\r\n\r\n").reply();
        assert_eq!((reply.text(), reply.header("connection"), client.rest()), ("home", "close", 0));
    }
}

#[test]
fn a_range_leaves_the_next_response_intact() {
    let (scratch, large) = (site(), noise(3 << 20));
    scratch.write("site/large", &large);
    for io in BACKENDS {
        let server = serve(&scratch, &format!("--io {io}"));
        let mut client = server.connect();
        for (file, start) in [("/digits.txt", &b"0123456789"[..]), ("/large", &large[..10])] {
            let reply = client.get(file, "Range: bytes=0-9");
            assert_eq!((reply.status, &reply.body[..]), (206, start));
            assert!(client.get("/large", "").body == large);
            assert_eq!(client.get("/", "").text(), "home");
        }
    }
}

#[test]
fn any_name_is_served_and_decoded_exactly_once() {
    let scratch = site();
    let names: [(&[u8], _); 9] = [
        (b"a b", "/a%20b"),
        (b"a+b", "/a+b"),
        ("café".as_bytes(), "/caf%C3%A9"),
        ("文件".as_bytes(), "/文件"),
        (b"100%", "/100%25"),
        (b"a%20b", "/a%2520b"),
        (b"%2e%2e", "/%252e%252e"),
        (b"why?#", "/why%3F%23?query"),
        (b"latin\xe9", "/latin%e9"),
    ];
    names.iter().for_each(|(name, _)| {
        _ = scratch.write(scratch.path("site").join(std::ffi::OsStr::from_bytes(name)), name)
    });
    let server = serve(&scratch, "");
    for (name, target) in names {
        assert_eq!(server.get(target).body, name, "{target}");
    }
}

#[test]
fn a_file_is_new_and_whole_as_soon_as_its_change_has_returned() {
    let scratch = site();
    let server = serve(&scratch, "");
    let (mut client, path) = (server.connect(), scratch.path("site/file"));
    for (round, len) in [100, 200_000].repeat(12).into_iter().enumerate() {
        let mut wanted = noise(len + round);
        fs::write(&path, &wanted).unwrap();
        // Only a file that has been left alone is cached.
        std::thread::sleep(Duration::from_millis(if round < 12 { 70 } else { 0 }));
        let before = [0; 2].map(|_| client.get("/file", ""));
        assert!(before.iter().all(|reply| reply.body == wanted));
        let modified = path.metadata().unwrap().modified().unwrap();
        let mut file = fs::File::options().write(true).append(round % 6 < 2).open(&path).unwrap();
        match round % 6 / 2 {
            0 => wanted.extend(b"more"),
            _ => wanted.reverse(),
        }
        match round % 6 / 2 {
            0 => file.write_all(b"more").unwrap(),
            1 => file.write_all(&wanted).and_then(|()| file.set_modified(modified)).unwrap(),
            _ => {
                let other = scratch.write("other", &wanted);
                fs::File::open(&other).unwrap().set_modified(modified).unwrap();
                fs::rename(other, &path).unwrap();
            }
        }
        let known = format!("If-None-Match: {}", before[1].header("etag"));
        assert!(client.get("/file", &known).body == wanted, "round {round}");
    }
    fs::remove_file(&path).unwrap();
    assert_eq!(client.get("/file", "").status, 404);
}

#[test]
fn files_that_are_renamed_over_under_load_are_never_mixed_or_old() {
    let (scratch, done) = (site(), AtomicBool::new(false));
    let version = |number: u8| vec![number; 1000 + usize::from(number % 2) * 100_000];
    scratch.write("site/file", version(0));
    let server = serve(&scratch, "--quiet");
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let (mut client, start) = (server.connect(), std::time::Instant::now());
                while !done.load(Ordering::Relaxed) && start.elapsed() < TIMEOUT {
                    let body = client.get("/file", "").body;
                    assert!(body == version(body[0]));
                }
            });
        }
        let mut client = server.connect();
        for number in 1..=15 {
            std::thread::sleep(Duration::from_millis(60));
            fs::rename(scratch.write("next", version(number)), scratch.path("site/file")).unwrap();
            assert_eq!(client.get("/file", "").body[0], number);
        }
        done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn without_the_cache_a_write_through_mmap_shows_at_once() {
    let scratch = site();
    let server = serve(&scratch, "--no-cache");
    let script = format!(
        "import mmap, time, urllib.request
file = open('site/index.html', 'r+b')
pages = mmap.mmap(file.fileno(), 0)
for text in b'one.', b'two.', b'3333':
    pages[:] = text
    print(urllib.request.urlopen('http://127.0.0.1:{}/').read().decode())
    time.sleep(0.1)",
        server.port
    );
    scratch.write("script.py", script);
    assert_eq!(scratch.run("python3 script.py"), "one.\ntwo.\n3333\n");
}

#[test]
fn truncating_a_file_closes_its_download_and_nothing_spins() {
    let scratch = site();
    scratch.certify("localhost");
    for io in BACKENDS {
        let (file, server) =
            (sparse(&scratch, "large", 1 << 30), serve(&scratch, &format!("--io {io}")));
        let mut client = server.connect();
        assert_eq!(client.send(request("/large", "")).head().status, 200);
        file.set_len(1000).unwrap();
        assert!(client.rest() < 1 << 30);
        server.process.until_asleep();
        assert_eq!(server.get("/large").body.len(), 1000);
    }
    let server = serve(&scratch, "--cert localhost.pem --key localhost.key");
    for (version, code) in [("--http1.1", 18), ("--http2", 92)] {
        sparse(&scratch, "large", 1 << 30);
        let line = format!(
            "curl -s {version} --cacert ca.pem https://127.0.0.1:{}/large \
                | (head -c 1 && truncate -s 1000 site/large && cat) >/dev/null; echo ${{PIPESTATUS[0]}}",
            server.port
        );
        assert_eq!(scratch.run(&line), format!("{code}\n"));
        server.process.until_asleep();
    }
}

#[test]
fn cancelled_downloads_give_their_descriptors_back() {
    let scratch = site();
    (0..20).for_each(|number| _ = sparse(&scratch, &format!("{number}"), 1 << 30));
    for io in BACKENDS {
        let server = serve_after(&scratch, "ulimit -n 64; exec", &format!("--io {io}"));
        let start = server.process.descriptors();
        for number in 0..200 {
            // The server may not have seen the earlier ones leave yet.
            let status =
                || server.connect().send(request(&format!("/{}", number % 20), "")).head().status;
            until("a download", || (status() == 200).then_some(()));
        }
        until("the descriptors", || (server.process.descriptors() == start).then_some(()));
    }
}

#[test]
fn where_io_uring_is_denied_it_serves_and_says_why() {
    let scratch = site();
    let deny = |calls: &str| {
        format!("exec strace -D -f -o /dev/null -e trace={calls} -e inject={calls}:error=EPERM")
    };
    for calls in ["io_uring_setup,openat2", "io_uring_enter", "io_uring_register"] {
        let server = serve_after(&scratch, &deny(calls), "");
        assert_eq!(server.get("/").text(), "home");
        assert!(server.process.errors().contains("on epoll, because io_uring is denied"));
    }
    let line =
        format!("{} nearwire serve --io uring --listen 127.0.0.1:0", &deny("io_uring_setup")[5..]);
    scratch.refuses(&line, 1, "io_uring is denied");
}

#[test]
fn an_unprivileged_user_with_little_locked_memory_is_served() {
    let scratch = site();
    scratch.write("site/closed", "secret");
    scratch.run("cp \"$(command -v nearwire)\" . && chmod -R a+rX . && chmod 0 site/closed");
    let user = match rustix::process::geteuid().is_root() {
        true => "setpriv --reuid 65534 --regid 65534 --clear-groups",
        false => "",
    };
    let server =
        serve_after(&scratch, &format!("ulimit -l 64; exec {user} env PATH=."), "--threads 4");
    (0..20).for_each(|_| assert_eq!(server.get("/").text(), "home"));
    assert_eq!(server.get("/closed").status, 403);
    // Whether rings count as locked memory depends on the kernel.
    let errors = server.process.errors();
    let reason = "epoll, because io_uring has too little locked memory";
    assert!(errors.contains(reason) || !errors.contains("epoll") && errors.contains("on io_uring"));
}
