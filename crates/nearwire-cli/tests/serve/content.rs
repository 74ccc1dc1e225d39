//! What is served, and what is not.

use std::os::unix::fs::symlink;

use super::*;

#[test]
fn nothing_outside_the_root_or_hidden_is_served_and_links_inside_work() {
    let scratch = site();
    for name in
        ["secret", "site-two/secret", "site/.env", "site/.git/config", "site/.well-known/.x"]
    {
        scratch.write(name, "secret");
    }
    scratch.write("site/.well-known/proof", "home");
    scratch.write("site/deep/er/file", "home");
    scratch.run("mkfifo site/fifo");
    for (link, to) in [
        ("out", "../secret".into()),
        ("absolute-out", scratch.path("secret")),
        ("up", "..".into()),
        ("sibling", "../site-two".into()),
        ("proc", "/proc/self/cwd/secret".into()),
        ("loop", "loop".into()),
        ("deep/index.html", "../../secret".into()),
        ("index.html.gz", "../secret".into()),
        ("in", "deep/er/file".into()),
        ("absolute-in", scratch.path("site/index.html")),
        ("round", "../site/deep".into()),
    ] {
        symlink(to, scratch.path("site").join(link)).unwrap();
    }
    let without_openat2 =
        "exec strace -D -f -o /dev/null -e trace=openat2 -e inject=openat2:error=ENOSYS";
    for prefix in ["exec", without_openat2] {
        let server = serve_after(&scratch, prefix, "--listing");
        for (status, targets) in [
            (400, "/../secret /%2e%2e/secret /deep/..%2f..%2fsecret /index.html%00 ../secret"),
            (404, "/out /absolute-out /up/secret /up/ /up /sibling/secret /proc /loop /fifo"),
            (
                404,
                "/.env /%2eenv /.git/config /.git/ /.git /deep/../.env /.well-known/.x /index.html/",
            ),
        ] {
            for target in targets.split(' ') {
                assert_eq!(server.get(target).status, status, "{target}");
            }
        }
        for target in ["/in", "/absolute-in", "/round/er/file", "/.well-known/proof", "/deep/../"] {
            assert_eq!(
                server.connect().get(target, "Accept-Encoding: gzip").text(),
                "home",
                "{target}"
            );
        }
        let listing = server.get("/deep/");
        assert!(listing.text().contains("er/") && !listing.text().contains("index.html"));
    }
}

#[test]
fn a_root_that_is_a_link_can_be_switched() {
    let scratch = Scratch::new();
    ["one", "two"].iter().for_each(|name| _ = scratch.write(format!("{name}/index.html"), name));
    scratch.run("ln -s one site; sleep 0.1");
    let server = serve(&scratch, "");
    let mut client = server.connect();
    (0..2).for_each(|_| assert_eq!(client.get("/", "").text(), "one"));
    scratch.run("ln -s two next && mv -T next site");
    assert_eq!(client.get("/", "").text(), "two");
    let mut switching = scratch
        .start("for to in $(yes one two | head -150); do ln -s $to next && mv -T next site; done");
    while switching.is_running() {
        assert!(["one", "two"].contains(&client.get("/", "").text()));
    }
}

#[test]
fn a_redirect_stays_on_this_host_and_keeps_its_query() {
    let scratch = site();
    ["a b", "example.com", "\\example.com", "x\r\nSet-Cookie: y"].iter().for_each(|name| {
        fs::create_dir(scratch.path("site").join(name)).unwrap();
    });
    let server = serve(&scratch, "");
    for (target, location) in [
        ("/a%20b?q=%20&r=\"é\"", "/a%20b/?q=%20&r=%22%C3%A9%22"),
        ("//example.com", "/example.com/"),
        ("/\\example.com", "/%5Cexample.com/"),
        ("/x%0d%0aSet-Cookie:%20y", "/x%0D%0ASet-Cookie%3A%20y/"),
    ] {
        let reply = server.get(target);
        assert_eq!((reply.status, reply.header("location")), (301, location));
    }
    assert_eq!(server.get("/a%20b/").status, 403);
}

#[test]
fn media_types_follow_the_extension_in_any_case() {
    let scratch = site();
    let server = serve_with(&scratch, "[types]\n'.Log' = 'text/plain'", "");
    for (name, kind) in [
        ("a.HTML", "text/html; charset=utf-8"),
        ("a.css", "text/css; charset=utf-8"),
        ("a.min.js", "text/javascript; charset=utf-8"),
        ("a.mjs", "text/javascript; charset=utf-8"),
        ("a.json", "application/json"),
        ("a.wasm", "application/wasm"),
        ("a.svg", "image/svg+xml"),
        ("a.webp", "image/webp"),
        ("a.avif", "image/avif"),
        ("a.woff2", "font/woff2"),
        ("a.mp4", "video/mp4"),
        ("a.webmanifest", "application/manifest+json"),
        ("a.m3u8", "application/vnd.apple.mpegurl"),
        ("a.ts", "video/mp2t"),
        ("a.js.map", "application/json"),
        ("a.woff", "font/woff"),
        ("a.YML", "application/yaml"),
        ("a.vcf", "text/vcard; charset=utf-8"),
        ("a.log", "text/plain"),
        ("css", "application/octet-stream"),
    ] {
        scratch.write(format!("site/{name}"), "");
        assert_eq!(server.get(&format!("/{name}")).header("content-type"), kind);
    }
}

#[test]
fn a_precompressed_file_goes_to_clients_that_take_it_unless_it_is_out_of_date() {
    let scratch = site();
    scratch.write("site/index.html.br", "brotli");
    scratch.run("gzip -k site/index.html site/digits.txt");
    let server = serve(&scratch, "");
    let get = |target, accepted: &str| {
        server.connect().get(target, &format!("Accept-Encoding: {accepted}"))
    };
    let [plain, brotli, gzip] = ["identity", "gzip, br", "gzip, br;q=0"].map(|list| get("/", list));
    assert_eq!([plain.text(), brotli.text()], ["home", "brotli"]);
    for (reply, coding) in [(&plain, ""), (&brotli, "br"), (&gzip, "gzip")] {
        let headers = ["content-encoding", "vary", "content-type"].map(|name| reply.header(name));
        assert_eq!(headers, [coding, "Accept-Encoding", "text/html; charset=utf-8"]);
    }
    let known = format!("br\nIf-None-Match: {}", brotli.header("etag"));
    assert_eq!(
        [get("/", &known).status, get("/", &known.replace("br\n", "gzip\n")).status],
        [304, 200]
    );
    let curl = format!("curl -sD- --compressed 127.0.0.1:{}/digits.txt", server.port);
    assert!(scratch.run(&curl).contains("gzip") && scratch.run(&curl).ends_with("6789"));
    assert_eq!(get("/index.html.br", "br").header("content-encoding"), "");

    scratch.run("touch -d '1 minute ago' site/*.gz site/*.br");
    assert_eq!(get("/", "gzip, br").text(), "home");
}

#[test]
fn the_fallback_answers_for_pages_and_not_for_missing_assets() {
    let scratch = site();
    let server = serve(&scratch, "--spa");
    assert_eq!(server.get("/users/7").text(), "home");
    assert_eq!(server.connect().get("/users/j.doe", "Accept: text/html,*/*").text(), "home");
    assert_eq!(
        ["/app.js", "/.env", "/digits.txt"].map(|path| server.get(path).status),
        [404, 404, 200]
    );
    for accept in ["text/html", "*/*"] {
        let mut client = server.connect();
        client.send(request("/users/j.doe", &format!("Accept: {accept}\nConnection: close")));
        let reply = std::io::read_to_string(client.0).unwrap();
        assert!(reply.contains("\r\nVary: Accept\r\n"), "{reply}");
    }
}

#[test]
fn odd_times_give_valid_dates() {
    let scratch = site();
    scratch
        .run("touch -d 1901-12-31 site/old; touch -d 2200-01-01 site/future; rm site/index.html");
    let server = serve(&scratch, "--listing");
    for name in ["old", "future"] {
        let changed =
            format!("LC_ALL=C date -ud @$(stat -c %Z site/{name}) '+%a, %d %b %Y %T GMT'");
        let reply = server.get(&format!("/{name}"));
        assert_eq!(reply.header("last-modified"), scratch.run(&changed).trim());
    }
    assert!(server.get("/").text().contains("01 Jan 2200"));
}

#[test]
fn pipelined_requests_are_answered_in_order_however_they_are_split() {
    let (scratch, large) = (site(), noise(300_000));
    scratch.write("site/large", &large);
    let script = [
        request("/", "Content-Length: 16") + "GET /no HTTP/1.1",
        "\r\n".to_owned() + &request("/large", ""),
        request("/digits.txt", "").replace("GET", "HEAD").replace("\r\n", "\n"),
        request("/missing", "Connection: close"),
    ]
    .concat();
    for io in BACKENDS {
        let server = serve(&scratch, &format!("--io {io} --quiet"));
        for size in [1, 2, 7, 64, 1000] {
            let mut client = server.connect();
            for part in script.as_bytes().chunks(size) {
                client.send(part);
                std::thread::yield_now();
            }
            assert_eq!(client.reply().text(), "home");
            assert!(client.reply().body == large);
            assert_eq!(client.head().header("content-length"), "100");
            assert_eq!(client.reply().status, 404);
        }
    }
}

#[test]
fn bytes_after_the_last_request_do_not_cut_its_response_short() {
    let scratch = site();
    sparse(&scratch, "large", 50 << 20);
    let server = serve(&scratch, "");
    let mut client = server.connect();
    client.send(request("/large", "Connection: close")).head();
    assert_eq!(client.send("\r\n").rest(), 50 << 20);
}

#[test]
fn the_log_is_in_the_combined_format_and_keeps_text_as_text() {
    let scratch = site();
    sparse(&scratch, "large", 1 << 30);
    let mut server = serve(&scratch, "");
    server
        .connect()
        .get("/?a=\"b\"", "Referer: http://localhost/\nUser-Agent: é \\ \"quoted\"\tend");
    server.connect().send("HEAD /missing HTTP/1.0\r\n\r\n").rest();
    server.connect().send("\x1b[2J \"\x07\r\n").rest();
    server.connect().send(request("/large", "")).head();
    until("the log", || (server.process.output().lines().count() == 4).then_some(()));
    server.process.signal(Signal::TERM);
    assert!(server.process.end().success());
    let log = server.process.output();
    let (starts, mut ends): (Vec<_>, Vec<_>) =
        log.lines().map(|line| line.split_once("] ").unwrap()).unzip();
    let shape =
        starts[0].replace(|c: char| c.is_ascii_digit(), "0").replace(char::is_alphabetic, "a");
    assert_eq!((&starts[0][..9], &shape[9..]), ("127.0.0.1", " - - [00/aaa/0000:00:00:00 +0000"));
    ends.sort();
    let sent = ends[1].strip_prefix("\"GET /large HTTP/1.1\" 200 ").unwrap().split(' ').next();
    assert!(sent.unwrap().parse::<u64>().unwrap() < 1 << 30);
    let wanted = [
        r#""GET /?a=\x22b\x22 HTTP/1.1" 200 4 "http://localhost/" "\xC3\xA9 \x5C \x22quoted\x22\x09end""#,
        r#""HEAD /missing HTTP/1.0" 404 0 "-" "-""#,
        r#""\x1B[2J \x22\x07" 400 16 "-" "-""#,
    ];
    assert_eq!([ends[0], ends[2], ends[3]], wanted);
}

#[test]
fn a_log_that_nobody_reads_holds_nothing_up() {
    let scratch = site();
    scratch.run("mkfifo log");
    let mut server = serve(&scratch, "1<>log");
    let (mut client, agent) = (server.connect(), format!("User-Agent: {}", "x".repeat(8000)));
    (0..3000).for_each(|_| assert_eq!(client.get("/", &agent).text(), "home"));
    server.process.signal(Signal::TERM);
    assert!(server.process.end().success() && server.process.errors().contains("lines dropped"));
}
