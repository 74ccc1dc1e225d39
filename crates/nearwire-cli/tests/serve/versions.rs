//! Files that change: a response has one version, and only that version gets 304.

use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use super::*;

/// More than the sockets hold, and too large for a snapshot.
const LARGE: usize = 24 << 20;

fn last_year() -> SystemTime {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    UNIX_EPOCH + Duration::from_secs(now.as_secs() - 365 * 86_400)
}

/// Renames a new file into place with its time set, as rsync does.
fn install(scratch: &Scratch, name: &str, contents: impl AsRef<[u8]>, modified: SystemTime) {
    let draft = scratch.write("draft", contents);
    fs::File::open(&draft).unwrap().set_modified(modified).unwrap();
    fs::create_dir_all(scratch.path(name).parent().unwrap()).unwrap();
    fs::rename(draft, scratch.path(name)).unwrap();
}

fn overwrite(path: &Path, contents: &[u8]) {
    let file = fs::File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(contents, 0).and_then(|()| file.set_modified(modified)).unwrap();
}

/// The body that follows `head`, unless it is cut.
fn body(client: &mut Client, head: &Reply) -> Option<Vec<u8>> {
    let mut body = vec![0; head.header("content-length").parse().unwrap()];
    client.0.read_exact(&mut body).ok().map(|()| body)
}

#[test]
fn a_file_that_is_overwritten_during_a_download_arrives_as_it_was_or_is_cut() {
    let scratch = site();
    let server = serve(&scratch, "");
    // The middle size lies whole in the sockets, where lent pages would still change.
    for len in [30_000, 200_000, LARGE] {
        for range in ["", "Range: bytes=1-"] {
            let path = scratch.write("site/file", vec![b'a'; len]);
            let mut client = server.connect();
            let head = client.send(request("/file", range)).head();
            server.process.until_asleep();
            overwrite(&path, &vec![b'b'; len]);
            let body = body(&mut client, &head);
            assert!(body.is_some() || len > 30_000);
            assert!(body.is_none_or(|body| !body.contains(&b'b')), "{len} {range}");
        }
    }
}

#[test]
fn a_busy_file_is_sent_from_a_snapshot_that_no_write_reaches() {
    // The small one's snapshot has the head of its response too.
    for old in [noise(25_000), noise(3 << 20)] {
        let scratch = site();
        let path = scratch.write("site/file", &old);
        let server = serve_after(&scratch, "echo $$ >pid; exec", "");
        let (mut client, mut count) = (server.connect(), 1);
        let descriptors = format!("/proc/{}/fd", scratch.run("cat pid").trim());
        until("a snapshot", || {
            (0..5).for_each(|_| assert!(client.get("/file", "").body == old));
            count += 5;
            let mut open = fs::read_dir(&descriptors).unwrap().flatten();
            let target = |fd: fs::DirEntry| format!("{:?}", fs::read_link(fd.path()));
            open.any(|fd| target(fd).contains("memfd:snapshot")).then_some(())
        });
        let head = client.send(request("/file", "").replace("GET", "HEAD")).head();
        assert_eq!(head.header("content-length"), old.len().to_string());
        let head = client.send(request("/file", "")).head();
        overwrite(&path, &vec![0; old.len()]);
        let got = body(&mut client, &head);
        assert!(got.as_ref().is_none_or(|body| *body == old));
        assert!(server.get("/file").body == vec![0; old.len()]);
        let logged = format!("200 {} ", old.len());
        until("the log", || {
            (server.process.output().matches(&logged).count() >= count).then_some(())
        });
    }
}

#[test]
fn a_download_finishes_if_its_file_is_only_replaced_or_appended_to() {
    let (scratch, old) = (site(), noise(LARGE));
    let server = serve(&scratch, "");
    for change in
        ["echo new >next; mv next site/file", "echo more >>site/file; chmod 600 site/file"]
    {
        scratch.write("site/file", &old);
        let mut clients = [("", 0), ("Range: bytes=7-", 7)].map(|(range, start)| {
            let mut client = server.connect();
            (client.send(request("/file", range)).head(), client, start)
        });
        scratch.run(change);
        for (head, client, start) in &mut clients {
            assert!(body(client, head).is_some_and(|body| body == old[*start..]), "{change}");
        }
    }
}

#[test]
fn responses_have_one_version_while_a_writer_never_rests() {
    let scratch = site();
    let server = serve(&scratch, "--quiet");
    for len in [60_000, 2 << 20] {
        let path = scratch.write("site/file", vec![0; len]);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for number in 1..=100 {
                    overwrite(&path, &vec![number; len]);
                    std::thread::sleep(Duration::from_micros(50 * u64::from(number)));
                }
            });
            while !writer.is_finished() {
                let mut all = Vec::new();
                let mut client = server.connect();
                let _ = client.send(request("/file", "Connection: close")).0.read_to_end(&mut all);
                if let Some(start) = all.windows(4).position(|end| end == b"\r\n\r\n")
                    && all.len() == start + 4 + len
                {
                    assert!(all[start + 4..] == vec![all[start + 4]; len]);
                }
            }
        });
        assert!(server.get("/file").body == vec![100; len]);
    }
}

#[test]
fn a_changed_file_never_gets_304_whatever_its_time_and_size() {
    let (scratch, then) = (site(), last_year());
    let server = serve(&scratch, "");
    let mut client = server.connect();
    for len in [10, 100_000] {
        let name = format!("/{len}");
        let times = [then, then, then - Duration::from_secs(9), UNIX_EPOCH, UNIX_EPOCH];
        let mut known: Vec<String> = Vec::new();
        for (release, time) in (0..).zip(times) {
            install(&scratch, &format!("site{name}"), vec![release; len], time);
            for condition in &known {
                let reply = client.get(&name, condition);
                assert!(reply.status == 200 && reply.body == vec![release; len], "{condition}");
            }
            let reply = client.get(&name, "");
            let (tag, date) = (reply.header("etag"), reply.header("last-modified"));
            known = vec![
                format!("If-None-Match: {tag}"),
                format!("If-Modified-Since: {date}"),
                format!("If-Range: {tag}\nRange: bytes=1-"),
                format!("If-Range: {date}\nRange: bytes=1-"),
            ];
            assert_eq!(client.get(&name, &known[0]).status, 304);
            assert!(release > 0 || client.get(&name, &known[1]).status == 304);
        }
    }
}

#[test]
fn a_root_that_is_switched_back_gets_no_304() {
    let scratch = Scratch::new();
    ["old", "new"].iter().for_each(|name| _ = scratch.write(format!("{name}/index.html"), name));
    symlink("new", scratch.path("site")).unwrap();
    let server = serve(&scratch, "");
    let known = format!("If-Modified-Since: {}", server.get("/").header("last-modified"));
    scratch.run("ln -s old next && mv -T next site");
    assert_eq!(server.connect().get("/", &known).text(), "old");
}

#[test]
fn a_file_that_is_written_through_mmap_never_gets_304() {
    // A plain request may get the old bytes for a second, where the kernel does not report the write.
    let script = "import http.client, mmap, sys, time
server = http.client.HTTPConnection('127.0.0.1', sys.argv[1])
def get(name, headers={}, method='GET'):
    server.request(method, '/' + name, headers=headers)
    reply = server.getresponse()
    return reply.status, reply.read()[:3], reply.headers
for size in 100, 200_000:
    for header, condition in ('ETag', 'If-None-Match'), ('Last-Modified', 'If-Modified-Since'), ('', ''):
        name = f'{size}{header}'
        file = open('site/' + name, 'w+b')
        file.truncate(size)
        pages = mmap.mmap(file.fileno(), 0)
        pages[:3] = b'old'
        time.sleep(0.06)
        known = get(name)[2]
        headers = {condition: known[header]} if header else {}
        assert get(name, headers)[0] == (304 if header else 200), name
        pages[:3] = b'new'
        give_up = time.monotonic() + float(sys.argv[2])
        while not header and get(name, method='HEAD')[2]['ETag'] == known['ETag']:
            assert time.monotonic() < give_up, name
            time.sleep(0.05)
        assert get(name, headers)[:2] == (200, b'new'), name";
    for scratch in [Scratch::new(), Scratch(tempfile::tempdir_in("/dev/shm").unwrap())] {
        scratch.write("site/index.html", "");
        scratch.write("script.py", script);
        let is_on_disk =
            ["ext2/ext3\n", "xfs\n", "btrfs\n"].contains(&&*scratch.run("stat -fc %T ."));
        let server = serve(&scratch, "");
        let patience = if is_on_disk { 0 } else { TIMEOUT.as_secs() };
        scratch.run(&format!("python3 script.py {} {patience}", server.port));
    }
}

#[test]
fn replicas_agree_on_etags_and_a_huge_file_gets_one_when_it_has_been_read() {
    let replicas = [site(), site()];
    for scratch in &replicas {
        scratch.write("site/medium", noise(300_000));
        sparse(scratch, "huge", (128 << 20) + 1);
    }
    let [one, other] = replicas.each_ref().map(|scratch| serve(scratch, ""));
    for name in ["/", "/medium"] {
        let tags = [&one, &other].map(|server| server.get(name).header("etag").to_owned());
        assert!(tags[0] == tags[1] && tags[0].len() == 34, "{tags:?}");
    }
    let tag = |server: &Served| {
        server.connect().get("/huge", "Range: bytes=0-0").header("etag").to_owned()
    };
    assert_eq!(tag(&one), "");
    let learned = until("the tag", || {
        one.connect().send(request("/huge", "Connection: close")).rest();
        Some(tag(&one)).filter(|tag| !tag.is_empty())
    });
    assert_eq!(other.connect().get("/huge", &format!("If-None-Match: {learned}")).status, 304);
}

#[test]
fn a_precompressed_file_that_is_older_than_its_source_at_all_is_not_served() {
    let (scratch, then) = (site(), last_year());
    let at = |millis| then + Duration::from_millis(millis);
    let server = serve(&scratch, "");
    for (source, packed, wanted) in
        [(500, 500, "packed"), (500, 499, "plain"), (1000, 0, "plain"), (500, 0, "packed")]
    {
        install(&scratch, "site/app.js", "plain", at(source));
        install(&scratch, "site/app.js.br", "packed", at(packed));
        let reply = server.connect().get("/app.js", "Accept-Encoding: br");
        assert_eq!(reply.text(), wanted, "{source} {packed}");
    }
    // A time without its fraction is no excuse for a file that was there before its source.
    until("the clock to tick", || {
        install(&scratch, "site/app.js", "plain", at(500));
        (server.connect().get("/app.js", "Accept-Encoding: br").text() == "plain").then_some(())
    });
}

#[test]
fn a_page_that_stands_in_for_a_deleted_one_gets_no_304_by_its_date() {
    let scratch = site();
    ["about", "index.html"].iter().for_each(|name| _ = scratch.write(format!("site/{name}"), name));
    let server = serve(&scratch, "--spa");
    let known = format!("If-Modified-Since: {}", server.get("/").header("last-modified"));
    scratch.run("rm site/about");
    let reply = server.connect().get("/about", &known);
    assert_eq!((reply.text(), reply.header("last-modified")), ("index.html", ""));
}

#[test]
fn several_ranges_that_could_be_of_two_versions_get_the_whole_file() {
    let scratch = site();
    sparse(&scratch, "huge", (128 << 20) + 1);
    let server = serve(&scratch, "");
    assert_eq!(
        server.connect().send(request("/huge", "Range: bytes=0-0,999-999")).head().status,
        200
    );
}
