//! Signals, and what systemd asks of a service.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener};

use super::*;

const HOST: &str = "[[host]]\nroot = 'site'\n";

impl Served {
    /// Sends SIGHUP, and gives the line that says how it went.
    #[track_caller]
    fn reload(&self) -> String {
        let start = self.process.errors().len();
        self.process.signal(Signal::HUP);
        until("the reload", || {
            let errors = self.process.errors();
            let mut lines = errors[start..].split_inclusive('\n');
            lines.find(|line| line.contains(" reload") && line.ends_with('\n')).map(String::from)
        })
    }
}

#[test]
fn sighup_applies_new_settings_and_drops_no_connection() {
    let scratch = site();
    sparse(&scratch, "large", 30 << 20);
    scratch.write("other/index.html", "other");
    for io in BACKENDS {
        scratch.write("serve.toml", format!("{HOST}headers.Edition = 'first'"));
        let flags = format!("--listen 127.0.0.1:0 --threads 2 --io {io} --header Flag:kept");
        let server = launch(&scratch, &format!("exec nearwire serve --config serve.toml {flags}"));
        let [mut idle, mut downloading, mut halfway] = [0; 3].map(|_| server.connect());
        assert_eq!(idle.get("/", "").header("edition"), "first");
        downloading.send(request("/large", "Connection: close")).head();
        halfway.send("GET / HTTP/1.1\r\n");

        scratch.write("serve.toml", "[[host]]\nroot = 'other'\nheaders.Edition = 'second'");
        assert!(server.reload().ends_with("reloaded the settings\n"));
        for reply in [idle.get("/", ""), halfway.send("Host: a\r\n\r\n").reply(), server.get("/")] {
            let got = [reply.text(), reply.header("edition"), reply.header("flag")];
            assert_eq!(got, ["other", "second", "kept"]);
        }
        assert_eq!(downloading.rest(), 30 << 20);
    }
}

#[test]
fn broken_settings_are_reported_and_the_old_ones_stay() {
    let scratch = site();
    let listen = "[[listen]]\naddress = '127.0.0.1:0'\n";
    scratch.write("serve.toml", format!("threads = 1\n{listen}{HOST}"));
    let server = launch(&scratch, "exec nearwire serve --config serve.toml");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = format!("[[listen]]\naddress = '{}'\n", taken.local_addr().unwrap());
    let changed = format!("{HOST}headers.Edition = 'new'\n");
    for (settings, cause) in [
        (format!("{changed}lisitng = true"), "serve.toml:4: unknown field"),
        (String::new(), "no [[host]]"),
        (format!("access_log = 'no/log'\n{listen}{changed}"), "cannot open the access log"),
        (format!("{listen}tls = true\n{changed}"), "needs a [[host]] with a cert"),
        (format!("{taken}{changed}"), "Address already in use"),
    ] {
        scratch.write("serve.toml", settings);
        let said = server.reload();
        assert!(said.contains("the old settings stay") && said.contains(cause), "{said}");
        let reply = server.get("/");
        assert_eq!([reply.text(), reply.header("edition")], ["home", ""]);
    }
    scratch.write("serve.toml", format!("threads = 2\nio = 'epoll'\n{listen}{changed}"));
    assert!(server.reload().ends_with("needs a restart: threads, io\n"));
    assert_eq!(server.get("/").header("edition"), "new");

    let piped = serve(&scratch, "--config <(echo 'limits.connections = 9')");
    assert!(piped.reload().contains("can be read only once"));
}

#[test]
fn sighup_opens_and_closes_listeners_and_changes_limits() {
    let scratch = site();
    let listen = |host: &str| format!("[[listen]]\naddress = '{host}:0'\n{HOST}");
    scratch.write("serve.toml", listen("127.0.0.1"));
    let mut server = launch(&scratch, "exec nearwire serve --config serve.toml");
    let mut old = server.connect();
    old.get("/", "");
    scratch.write("serve.toml", format!("limits.connections = 2\n{}", listen("127.0.0.2")));
    server.reload();
    let port = server.process.port("://127.0.0.2:", 0);
    until("the listener to close", || TcpStream::connect(("127.0.0.1", server.port)).err());
    let _second = until("the new listener", || {
        let mut client = Client::to_host("127.0.0.2", port);
        (client.get("/", "").body == b"home").then_some(client)
    });
    assert_eq!(old.get("/", "").text(), "home");
    until("the limit", || {
        scratch.run(&format!("curl -s 127.0.0.2:{port}")).starts_with("503").then_some(())
    });
}

#[test]
fn sighup_loads_a_renewed_certificate_unless_its_key_is_still_to_come() {
    let scratch = site();
    ["old", "new"].iter().for_each(|name| scratch.certify(name));
    scratch.run("cp old.pem cert.pem; cp old.key key.pem");
    let server = serve(&scratch, "--cert cert.pem --key key.pem");
    let is_for = |name: &str| {
        let at = format!("{name}:{}", server.port);
        scratch.run(&format!("curl -sS --cacert ca.pem --resolve {at}:127.0.0.1 https://{at}/"))
    };
    scratch.run("cp new.pem cert.pem");
    assert!(server.reload().contains("cannot be used with"));
    assert_eq!(is_for("old"), "home");
    scratch.run("cp new.key key.pem");
    server.reload();
    assert_eq!(is_for("new"), "home");
}

#[test]
fn sighup_and_sigusr1_reopen_the_log_and_lose_no_line() {
    let scratch = site();
    let mut server = serve_with(&scratch, "access_log = 'off'", "");
    let mut client = server.connect();
    client.get("/unlogged", "");
    scratch.write("serve.toml", "access_log = 'log'");
    server.reload();
    // Broken settings must not keep a log from being rotated.
    scratch.write("serve.toml", "broken");
    for (round, signal) in [Signal::HUP, Signal::USR1].into_iter().enumerate() {
        client.get(&format!("/{round}"), "");
        scratch.run(&format!("mv log log.{round}"));
        server.process.signal(Signal::USR2);
        server.process.signal(signal);
        until("the new log", || scratch.path("log").exists().then_some(()));
    }
    server.reload();
    client.get("/last", "");
    drop(client);
    server.process.signal(Signal::TERM);
    assert!(server.process.end().success());
    assert_eq!(scratch.run("cat log.0 log.1 log | cut -d' ' -f1,7 | xargs"), {
        "127.0.0.1 /0 127.0.0.1 /1 127.0.0.1 /last\n"
    });
    assert!(scratch.run("cat log").contains("/last"));
}

/// Starts a server that is given `socket` as systemd would give it.
fn activate(scratch: &Scratch, socket: impl Into<OwnedFd>, flags: &str) -> Running {
    let variables = "LISTEN_FDS=1 LISTEN_PID=$$ NOTIFY_SOCKET=$PWD/notify";
    let line =
        format!("echo $$ >pid; {variables} exec nearwire serve site {flags} 3<&0 </dev/null");
    Running::start(scratch.command(&line).stdin(socket.into()))
}

#[test]
fn it_serves_on_systemds_socket_in_every_thread_and_says_when_it_is_ready() {
    // In memory, so that the serving threads read the file themselves on any kernel.
    let scratch = Scratch(tempfile::tempdir_in("/dev/shm").unwrap());
    scratch.write("site/index.html", "home");
    scratch.write("site/file", noise(50_000));
    let systemd = UnixDatagram::bind(scratch.path("notify")).unwrap();
    systemd.set_read_timeout(Some(TIMEOUT)).unwrap();
    let hears = |wanted: &str| {
        let mut text = [0; 100];
        let len = systemd.recv(&mut text).unwrap();
        assert!(text.starts_with(wanted.as_bytes()), "{}", text[..len].escape_ascii());
    };
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = socket.local_addr().unwrap().port();
    // The socket outlives each run, as it does under systemd.
    for flags in ["--io uring".into(), format!("--io epoll --listen 127.0.0.1:{port}")] {
        let mut early = Client::to(port);
        early.send(request("/", "Connection: close"));
        let flags = format!("--threads 2 --no-cache {flags}");
        let mut process = activate(&scratch, socket.try_clone().unwrap(), &flags);
        hears("READY=1");
        assert_eq!(early.reply().text(), "home");
        process.signal(Signal::HUP);
        ["RELOADING=1", "READY=1"].into_iter().for_each(hears);
        // A thread's count of bytes read goes up when it serves the file.
        let readers = "cd /proc/$(cat pid)/task; grep -lx serve */comm | sed s/comm/io/ \
            | xargs awk '/^rchar/ && $2 > 500000' | wc -l";
        until("both threads to serve", || {
            (0..20).for_each(|_| assert_eq!(Client::to(port).get("/file", "").status, 200));
            (scratch.run(readers) == "2\n").then_some(())
        });
        process.signal(Signal::TERM);
        hears("STOPPING=1");
        assert!(process.end().success());
        assert_eq!(process.errors().matches("serving").count(), 1, "{}", process.errors());
    }
}

#[test]
fn systemds_socket_speaks_tls_if_there_is_a_certificate_and_must_be_tcp() {
    let scratch = site();
    scratch.certify("localhost");
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut process = activate(&scratch, socket, "--cert localhost.pem --key localhost.key");
    let port = process.port("https://127.0.0.1:", 0);
    assert_eq!(scratch.run(&format!("curl -sS --cacert ca.pem https://127.0.0.1:{port}/")), "home");

    let mut process = activate(&scratch, UnixListener::bind(scratch.path("unix")).unwrap(), "");
    assert!(process.end().code() == Some(1) && process.errors().contains("takes only TCP"));
}
