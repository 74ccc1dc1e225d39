//! Disks that are slow, or that refuse a call. strace stands in for them.

use super::*;

/// The start of a command line whose `calls` on `path` do as `faults` say.
fn with_faults(path: &str, calls: &str, faults: &[&str]) -> String {
    let faults: String = faults.iter().map(|fault| format!(" -e inject={fault}")).collect();
    format!("exec strace -D -f -o calls {path} -e trace={calls}{faults}")
}

fn has_called(scratch: &Scratch, call: &str) -> Option<()> {
    fs::read_to_string(scratch.path("calls")).ok()?.contains(call).then_some(())
}

#[test]
fn a_request_that_waits_for_the_disk_holds_up_no_other_and_gets_503_in_the_end() {
    let scratch = site();
    scratch.write("site/folder/file", "");
    // No response for a huge file waits for a read, so that one stalls after its head.
    sparse(&scratch, "huge", 1 << 30);
    scratch.write("serve.toml", "limits.send_timeout = '2s'");
    let paths = "-P \"$PWD/site/digits.txt\" -P \"$PWD/site/huge\" -P \"$PWD/site/folder\"";
    let faults = ["preadv2:error=EAGAIN", "pread64,getdents64:delay_enter=4s"];
    let prefix = with_faults(paths, "preadv2,pread64,getdents64", &faults);
    let server = serve_after(&scratch, &prefix, "--config serve.toml --listing");
    let [mut small, mut listing, mut huge] = ["/digits.txt", "/folder/", "/huge"].map(|target| {
        let mut client = server.connect();
        client.send(request(target, ""));
        client
    });
    assert_eq!(huge.head().status, 200);
    until("the calls", || has_called(&scratch, "pread64").and(has_called(&scratch, "getdents64")));
    assert_eq!(server.get("/").text(), "home");
    // A thread that had waited itself would have had these answers by now.
    assert_eq!([small.reply().status, listing.reply().status], [503; 2]);
    assert_eq!(huge.rest(), 0);
}

#[test]
fn files_that_are_never_in_memory_arrive_whole_and_in_order() {
    let (scratch, large) = (site(), noise(1 << 20));
    scratch.write("site/large", &large);
    scratch.certify("localhost");
    let prefix = with_faults("", "preadv2", &["preadv2:error=EOPNOTSUPP"]);
    let server = serve_after(&scratch, &prefix, "--no-cache");
    let mut client = server.connect();
    client.send((request("/large", "") + &request("/", "")).repeat(3));
    (0..3).for_each(|_| assert!(client.reply().body == large && client.reply().text() == "home"));

    let server =
        serve_after(&scratch, &prefix, "--no-cache --cert localhost.pem --key localhost.key");
    let url = format!("https://127.0.0.1:{}/large?[1-20]", server.port);
    scratch.run(&format!("curl -sSZ --http2 --cacert ca.pem '{url}' -o 'got#1'"));
    (1..=20).for_each(|it| assert!(fs::read(scratch.path(format!("got{it}"))).unwrap() == large));
}

#[test]
fn where_sendfile_is_refused_it_reads() {
    let scratch = site();
    // A small file's snapshot has the head of its response too.
    for (io, error, len) in [("uring", "EINVAL", 500_000), ("epoll", "ENOSYS", 9000)] {
        let contents = noise(len);
        scratch.write("site/file", &contents);
        let prefix = with_faults("", "sendfile", &[&format!("sendfile:error={error}")]);
        let server = serve_after(&scratch, &prefix, &format!("--io {io}"));
        let mut client = server.connect();
        until("a refusal", || {
            (0..10).for_each(|_| assert!(client.get("/file", "").body == contents));
            has_called(&scratch, error)
        });
        assert!(client.get("/file", "Range: bytes=5-").body == contents[5..]);
    }
}

#[test]
fn the_body_of_a_request_that_waits_for_a_helper_may_begin_with_a_line_end() {
    let scratch = site();
    let server = serve(&scratch, "");
    let mut client = server.connect();
    client.send(request("/", "Content-Length: 4") + "\r\nab" + &request("/", ""));
    assert_eq!([client.reply().status, client.reply().status], [200; 2]);
}
