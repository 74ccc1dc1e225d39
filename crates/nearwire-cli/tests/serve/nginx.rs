//! The same requests to us and to nginx.

use super::*;

/// These stand for the server's own `Last-Modified`, and for a date before and after it.
const THEN: &str = "OWN_DATE";
const BEFORE: &str = "Sun, 06 Nov 1994 08:49:36 GMT";
const AFTER: &str = "Fri, 01 Jan 2100 00:00:00 GMT";

fn start_nginx(scratch: &Scratch) -> Served {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|kind| format!("{kind}_temp_path temporary;")).concat();
    let settings = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; absolute_redirect off; default_type application/octet-stream; {temporary}
            server {{ root site; listen 127.0.0.1:{port}; }}
        }}"
    );
    scratch.write("nginx.conf", settings);
    let process = scratch.start("exec nginx -e stderr -c nginx.conf -p \"$PWD\"");
    until("nginx", || TcpStream::connect(("127.0.0.1", port)).ok());
    Served { process, port }
}

/// The status, the range headers, the location and, but for an error's, the body. `TAG` in the
/// request stands for that server's own tag.
fn outcome(server: &Served, text: &str) -> (u16, [String; 3], Vec<u8>) {
    let own = server.get("/digits");
    let mut client = server.connect();
    client.send(text.replace("TAG", own.header("etag")).replace(THEN, own.header("last-modified")));
    let mut reply = if text.starts_with("HEAD") { client.head() } else { client.reply() };
    let names = ["content-range", "accept-ranges", "location"];
    let headers = names.map(|name| reply.header(name).to_owned());
    if let Some((_, boundary)) = reply.header("content-type").split_once("boundary=") {
        reply.body = String::from_utf8_lossy(&reply.body).replace(boundary, "").into();
    } else if reply.status < 300 {
        let len = reply.header("content-length").to_owned();
        reply.body.extend(len.bytes());
    }
    (reply.status, headers, if reply.status < 300 { reply.body } else { Vec::new() })
}

#[test]
fn requests_get_the_same_from_nginx_but_for_the_listed_differences() {
    let scratch = site();
    scratch.write("site/digits", "0123456789".repeat(10));
    scratch.write("site/large", noise(500_000));
    ["empty", ".env", "a b/index.html", "bare/file"]
        .iter()
        .for_each(|name| _ = scratch.write(format!("site/{name}"), ""));
    scratch.write("secret", "");
    scratch.run("ln -s ../secret site/out");
    let (ours, theirs) = (serve(&scratch, ""), start_nginx(&scratch));
    let digits = |headers: &str| request("/digits", headers);

    let targets = "/ /index.html /digits?x=1 /digits#x /large /empty /missing /digits/ /digits/x /bare /bare?x=1 /bare/ \
        /a%20b/ //digits /./digits /bare/../digits /bare%2ffile /%64igits /.. /bare/../.. /%2e%2e/secret /%00 /%zz /% \
        digits * http://localhost/digits http://localhost";
    let mut same: Vec<_> = targets.split(' ').map(|target| request(target, "")).collect();
    let ranges = "0-0 0-9 90- 90-999 -10 -999 0- 99-99 100- 100-200 -0 9-0 a-b 5 - 0-9,20-29 -1,0-0 0-9,200- 200-,300- 0-,0- 0-9,x";
    same.extend(ranges.split(' ').map(|ranges| digits(&format!("Range: bytes={ranges}"))));
    same.push(request("/large", "Range: bytes=400000-"));
    same.extend(["0-", "-1"].map(|ranges| request("/empty", &format!("Range: bytes={ranges}"))));
    let conditions = format!(
        "Range: lines=1-2|Range: bytes=0-1, 4-5|If-None-Match: TAG|If-None-Match: W/TAG|If-None-Match: \"x\", TAG|\
        If-None-Match: \"x\"|If-None-Match: *|If-Match: TAG|If-Match: W/TAG|If-Match: \"x\"|If-Match: *|\
        If-Modified-Since: {THEN}|If-Modified-Since: {BEFORE}|If-Modified-Since: {AFTER}|If-Modified-Since: soon|\
        If-Unmodified-Since: {THEN}|If-Unmodified-Since: {BEFORE}|If-None-Match: \"x\"\nIf-Modified-Since: {THEN}|\
        If-Match: \"x\"\nIf-None-Match: TAG|If-Range: TAG|If-Range: W/TAG|If-Range: \"x\"|If-Range: {THEN}|If-Range: {AFTER}"
    );
    for headers in conditions.split('|') {
        same.push(digits(headers));
        same.extend(
            (!headers.starts_with("Range")).then(|| digits(headers).replace("GET", "HEAD")),
        );
        same.extend(
            (!headers.starts_with("Range"))
                .then(|| digits(&format!("{headers}\nRange: bytes=3-5"))),
        );
    }
    let odd = "Host: a\nHost: b|Host: a/b|Content-Length: x|Content-Length: 9999999|Transfer-Encoding: gzip|Bad Name: x";
    same.extend(odd.split('|').map(digits));
    same.extend(
        ["POST", "PUT", "DELETE", "OPTIONS", "TRACE", "BREW"]
            .map(|method| digits("").replace("GET", method)),
    );
    same.extend(
        [
            "GET / HTTP/1.0",
            "GET / HTTP/1.1",
            "GET / HTTP/2.0",
            "GET / SMTP/1.0",
            "\r\nGET / HTTP/1.0",
            "\x16\x03\x01",
        ]
        .map(|line| format!("{line}\r\n\r\n")),
    );
    let differing: Vec<_> = same
        .iter()
        .map(|text| (text, outcome(&ours, text), outcome(&theirs, text)))
        .filter(|(_, ours, theirs)| ours != theirs)
        .map(|(text, ours, theirs)| (text, [ours, theirs].map(|it| (it.0, it.1, it.2.len()))))
        .collect();
    assert!(differing.is_empty() && same.len() > 120, "{differing:?}");

    // A large file that has only just been written is sent whole, in place of several ranges.
    let parts = request("/large", "Range: bytes=7-9,100000-300000");
    let in_parts = until("parts", || Some(outcome(&ours, &parts)).filter(|it| it.0 == 206));
    assert!(in_parts == outcome(&theirs, &parts));

    // These are the rows of the table in docs/serve.md.
    for (text, statuses) in [
        (request("/.env", ""), [404, 200]),
        (request("/out", ""), [404, 200]),
        (digits("Range: bytes=0-1").replace("GET", "HEAD"), [200, 206]),
        (digits(&format!("If-None-Match: TAG\nIf-Modified-Since: {BEFORE}")), [304, 200]),
        (digits(&format!("If-Match: TAG\nIf-Unmodified-Since: {BEFORE}")), [200, 412]),
        (digits("If-Unmodified-Since: soon"), [200, 412]),
        (digits("If-None-Match: \"x\"\nIf-None-Match: TAG"), [304, 400]),
        (request("/empty", "Range: bytes=5-"), [200, 416]),
        (digits(&format!("Cookie: {}", "x".repeat(40_000))), [431, 400]),
        (digits("").replace("GET", "get"), [405, 400]),
        (request("/missing", "").replace("GET", "POST"), [405, 404]),
    ] {
        assert_eq!([&ours, &theirs].map(|server| outcome(server, &text).0), statuses, "{text}");
    }
}
