//! Core NATS, beside nats-server and with its official clients.

use std::io::ErrorKind::{BrokenPipe, ConnectionReset};

use super::*;

/// What a server says to a script after its INFO, up to its close or the PONG at the script's end.
fn answers(port: u16, script: &str, step: usize) -> String {
    let (mut peer, script) = (Peer::to(port), format!("{script}PING\r\n"));
    assert!(peer.line().starts_with("INFO {"));
    script.as_bytes().chunks(step).for_each(|part| _ = peer.0.get_mut().write_all(part));
    let (mut all, pings) = (String::new(), script.to_uppercase().matches("PING").count());
    while all.matches("PONG\r\n").count() < pings
        && peer.0.read_line(&mut all).is_ok_and(|len| len > 0)
    {}
    // nats-server pings a client soon after it connects.
    all.replace("PING\r\n", "")
}

#[test]
fn scripts_get_the_same_answers_as_from_nats_server_however_they_are_split() {
    let scratch = Scratch::new();
    let (ours, (_theirs, port)) = (broker(&scratch, "", ""), nats_server(&scratch, ""));
    let quiet =
        "CONNECT {\"verbose\":false,\"pedantic\":false,\"headers\":true,\"no_responders\":true}|";
    let most = "x".repeat(1 << 20);
    let plain = [
        "SUB a 1|PUB a 2|hi|PUB a r 0||UNSUB 1|PUB a 1|x|",
        "sub\ta  7\npub a\t 1\nx|ping|pong|+OK|",
        "CONNECT {}|SUB a 1|SUB b 1|PUB b 0||PUB a.* 0||PUB a..b 0||UNSUB 9|",
        "CONNECT {\"echo\":false}|SUB a 1|SUB a g 2|PUB a r 1|x|",
        "CONNECT {\"verbose\":false}|SUB a 1|HPUB a 12 12|NATS/1.0|||",
        "CONNECT {\"no_responders\":true}|",
        "CONNECT {\"protocol\":2}|",
        "CONNECT {\"verbose\":1}|",
        "CONNECT nonsense|",
        "CONNECT []|",
        "CONNECT {\"Verbose\":false,\"ECHO\":false,\"name\":\"\\ud800\"}|SUB a 1|PUB a 0||",
        "CONNECT {\"verbose\":true,\"verbose\":false}|",
        "HELLO|",
        "|",
        "SUB a..b 1|SUB a.>.b 2|SUB .a 3|SUB a*.b> 4|PUB a*.b> 0||",
    ];
    let after_connect = [
        "SUB a.*.c 1|PUB a.b.c 1|x|PUB a.c 1|y|PUB a.b.c.d 1|z|PUB a.*.c 1|w|".into(),
        "SUB a.> 1|PUB a 1|x|PUB a.b 1|y|PUB a.b.c 1|z|PUB a..b 0||PUB a. 0||".into(),
        "SUB a 1|PUB a 0||UNSUB 1 3|PUB a 0||PUB a 0||PUB a 0||SUB a 1|PUB a 0||UNSUB 1 1|PUB a 0||".into(),
        "SUB a 1|UNSUB 1 x|PUB a 0||SUB a g 2|PUB a 0||".into(),
        "SUB a 1|HPUB a r 18 20|NATS/1.0|A: b||hi|HPUB a 12 12|NATS/1.0|||".into(),
        "SUB in.* 1|PUB nobody in.1 0||PUB nobody elsewhere 0||PUB $JS.API.INFO in.2 0||".into(),
        "SUB in g 1|PUB nobody in 0||".into(),
        "PUB a 1|xy|".into(),
        "PUB a|".into(),
        "PUB a -1|".into(),
        "PUB a b c 1|".into(),
        "SUB a|".into(),
        "UNSUB 1 2 3|".into(),
        "HPUB a 5 4|".into(),
        "PUB a 1048577|".into(),
        format!("SUB a 1|PUB a 1048576|{most}|"),
        format!("SUB {} 1|", &most[..4000]),
        format!("SUB {} 1|", &most[..4100]),
    ];
    let scripts = plain
        .map(String::from)
        .into_iter()
        .chain(after_connect.map(|script: String| format!("{quiet}{script}")));
    let mut differences = Vec::new();
    for script in scripts.map(|script| script.replace('|', "\r\n")) {
        let wanted = answers(port, &script, usize::MAX);
        for step in [usize::MAX, 1 + script.len() / 5000] {
            let got = answers(ours.nats, &script, step);
            differences.extend(
                (got != wanted).then(|| format!("{script:.300?}\n{got:.300?}\n{wanted:.300?}\n")),
            );
        }
    }
    assert!(differences.is_empty(), "{}", differences.concat());
}

#[test]
fn slow_handshakes_wrong_credentials_and_silence_get_nats_servers_errors() {
    let scratch = Scratch::new();
    let limits = "limits.handshake_timeout = 2\nlimits.ping_interval = '200ms'";
    scratch.write("nats.conf", "authorization { token: right, timeout: 2 }\nping_interval: 1");
    let (ours, (_theirs, port)) = (
        broker(&scratch, &format!("auth.token = 'right'\n{limits}"), ""),
        nats_server(&scratch, "-c nats.conf"),
    );
    let connect = |token| format!("CONNECT {{\"auth_token\":\"{token}\",\"verbose\":false}}\r\n");
    let cases = [
        ("".into(), "Authentication Timeout"),
        ("PING\r\n".into(), "Authorization Violation"),
        (connect("wrong"), "Authorization Violation"),
        (connect("right"), "Stale Connection"),
    ];
    let open = |(script, error): &(String, &'static str)| {
        [ours.nats, port].map(|port| {
            let mut peer = Peer::to(port);
            assert!(peer.line().contains("\"auth_required\":true"));
            peer.send(script);
            (peer, *error)
        })
    };
    for (mut peer, error) in cases.iter().flat_map(open).collect::<Vec<_>>() {
        assert_eq!(
            String::from_utf8(peer.rest()).unwrap().replace("PING\r\n", ""),
            format!("-ERR '{error}'\r\n")
        );
    }
}

#[test]
fn a_closed_publisher_has_its_reason_and_then_its_writes_fail() {
    let broker = broker(&Scratch::new(), "", "");
    let mut peer = Peer::nats(broker.nats, "");
    assert_eq!(peer.send("PUB a 1048577\r\n").rest(), b"-ERR 'Maximum Payload Violation'\r\n");
    // This is more than the sockets hold.
    let error = peer.0.get_mut().write_all(&vec![0; 40 << 20]).unwrap_err();
    assert!(matches!(error.kind(), BrokenPipe | ConnectionReset), "{error}");
}

#[test]
fn the_official_clients_work_with_tls_credentials_and_a_restart() {
    let python = go_program("../venv").join("bin/python");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/broker/official.py");
    for client in
        [go_program("natscheck").display().to_string(), format!("{} {script}", python.display())]
    {
        for (auth, credentials) in
            [("token = 'right'", "right"), ("user = 'me'\npassword = 'right'", "me:right")]
        {
            let scratch = Scratch::new();
            scratch.certify("localhost");
            let tls = "[tls]\ncert = 'localhost.pem'\nkey = 'localhost.key'\n[limits]\nhandshake_timeout = 30";
            let first = broker(&scratch, &format!("{tls}\n[auth]\n{auth}"), "");
            let _worker = scratch.start(&format!("exec nearwire reply 'tcp://{credentials}@127.0.0.1:{}?ca=ca.pem&queue=up' -- tr a-z A-Z", first.frames));
            let (port, mut check) = (
                first.nats,
                scratch.start(&format!("exec {client} {credentials}@127.0.0.1:{}", first.nats)),
            );
            until("the checks", || {
                (check.output() == "restart\n" || !check.is_running()).then_some(())
            });
            drop(first);
            until("the port", || std::net::TcpListener::bind(("127.0.0.1", port)).ok().map(drop));
            let _second = scratch.start(&format!(
                "exec nearwire broker --config broker.toml --nats 127.0.0.1:{port}"
            ));
            assert!(check.end().success() && check.output() == "restart\npassed\n", "{client}");
        }
    }
}

#[test]
fn a_stopped_subscriber_is_cut_off_with_a_reason_and_the_other_misses_nothing() {
    for io in BACKENDS {
        let broker = broker(&Scratch::new(), "limits.backlog = '2MiB'", &format!("--io {io}"));
        let [mut stopped, mut live, mut publisher] =
            ["SUB a 1\r\n", "SUB a 1\r\n", ""].map(|lines| Peer::nats(broker.nats, lines));
        // Each batch must arrive before the next is sent, so a pause would be a hang.
        for batch in 0..300 {
            publisher.send(format!("PUB a 1000\r\n{batch:01000}\r\n").repeat(100));
            (0..100).for_each(|_| {
                assert_eq!((live.line(), live.line().parse()), ("MSG a 1 1000".into(), Ok(batch)))
            });
        }
        let rest = stopped.rest();
        assert!(rest.ends_with(b"\r\n-ERR 'Slow Consumer'\r\n") && rest.len() < 20 << 20);
        assert!(broker.process.errors().contains(
            "is cut off: the broker holds too much for it, with limits.backlog at 2 MiB"
        ));
    }
}

#[test]
fn a_burst_that_fits_the_backlog_waits_for_a_paused_subscriber() {
    let broker = broker(&Scratch::new(), "", "");
    let mut paused = Peer::nats(broker.nats, "SUB a 1\r\n");
    Peer::nats(
        broker.nats,
        &(0..25_000).map(|number| format!("PUB a 1000\r\n{number:01000}\r\n")).collect::<String>(),
    );
    (0..25_000).for_each(|number| assert_eq!((paused.line(), paused.line().parse()).1, Ok(number)));
}

#[test]
fn a_request_to_work_enters_the_queue_and_its_errors_have_the_service_headers() {
    let broker = broker(&Scratch::new(), "", "");
    let (mut worker, mut caller) =
        (broker.join(4), Peer::nats(broker.nats, "SUB in 1\r\nPUB work.default 1\r\n0\r\n"));
    for (reply, wanted) in [
        (frame(0, b"yes"), "yes"),
        (frame(1, b"no\r\nX: y"), "Nats-Service-Error: no  X: y"),
        (
            frame(0, &vec![0; (1 << 20) + 1]),
            "Nats-Service-Error: a 1,048,577-byte reply is over NATS's limit of 1,048,576 bytes",
        ),
    ] {
        caller.send("PUB work.default in 1\r\n?\r\n");
        assert_eq!(worker.frame().1, b"?");
        worker.send(reply);
        while caller.line() != wanted {}
    }
}
