//! SIGHUP, SIGUSR1 and SIGUSR2.

use super::*;

/// Sends SIGHUP, and gives the line that reports the outcome.
fn reload(process: &Running) -> String {
    let before = process.errors().len();
    process.signal(Signal::HUP);
    until("the reload", || {
        let errors = process.errors();
        let mut lines = errors[before..].split_inclusive('\n');
        Some(lines.find(|line| line.contains("reload"))?.strip_suffix('\n')?.into())
    })
}

fn log_in(port: u16, token: &str) -> (Peer, String) {
    let mut peer = Peer::to(port);
    peer.send(format!("CONNECT {{\"auth_token\":\"{token}\"}}\r\n")).line();
    let answer = peer.line();
    (peer, answer)
}

#[test]
fn subscriptions_and_a_request_under_way_outlast_every_signal() {
    for io in BACKENDS {
        let scratch = Scratch::new();
        let broker = broker(&scratch, "", &format!("--io {io}"));
        let mut subscriber = Peer::nats(broker.nats, "SUB a 1\r\n");
        let (mut worker, mut client) = (broker.join(4), broker.join(2));
        client.send(frame(0, b"?"));
        worker.frame();
        broker.process.signal(Signal::USR1);
        broker.process.signal(Signal::USR2);
        // The flags still override the file.
        scratch.write("broker.toml", "nats = '127.0.0.1:1'\nlimits.max_message = 3");
        assert_eq!(reload(&broker.process), "nearwire: reloaded the settings");
        worker.send(frame(0, b"yes"));
        assert_eq!(client.send(frame(0, b"long")).frame().1, b"yes");
        assert_eq!(client.error(), "a 4-byte request is over the broker's limit of 3 bytes");
        Peer::nats(broker.nats, "PUB a 0\r\n\r\n");
        assert_eq!(subscriber.line(), "MSG a 1 0");
    }
}

#[test]
fn a_replaced_token_closes_its_clients_as_in_nats_server() {
    let scratch = Scratch::new();
    let write = |token: &str| {
        scratch.write("broker.toml", format!("auth.token = '{token}'"));
        scratch.write("nats.conf", format!("authorization {{ token: {token} }}"));
    };
    write("first");
    let ours = broker(&scratch, "auth.token = 'first'", "");
    let (theirs, port) = nats_server(&scratch, "-c nats.conf");
    write("second");
    for (process, port) in [(&ours.process, ours.nats), (&theirs, port)] {
        let (mut old, answer) = log_in(port, "first");
        assert_eq!(answer, "+OK");
        process.signal(Signal::HUP);
        assert!(old.rest().ends_with(b"-ERR 'Authorization Violation'\r\n"));
        assert_eq!(log_in(port, "first").1, "-ERR 'Authorization Violation'");
        assert_eq!(log_in(port, "second").1, "+OK");
    }
}

#[test]
fn broken_settings_are_reported_and_none_of_them_apply() {
    let scratch = Scratch::new();
    let broker = broker(&scratch, "auth.token = 'old'", "");
    let check = |reason: &str| {
        let line = reload(&broker.process);
        assert!(line.contains("the old settings stay") && line.contains(reason), "{line}");
        assert_eq!(log_in(broker.nats, "old").1, "+OK");
        assert_ne!(log_in(broker.nats, "new").1, "+OK");
    };
    scratch.write("broker.toml", "auth.token = 'new'\nlimits.total = 1");
    check("broker.toml:2");
    scratch.write("broker.toml", "auth.token = 'new'\ntls = { cert = 'no.pem', key = 'no.key' }");
    check("no.pem");
    scratch.write("broker.toml", "");
    check("turning that off needs a restart");
    scratch.run("rm broker.toml");
    check("No such file");
    scratch.run("mkfifo broker.toml");
    check("not a regular file");
}

#[test]
fn a_reload_names_what_needs_a_restart_and_applies_the_rest() {
    let scratch = Scratch::new();
    scratch.certify("localhost");
    scratch.write("broker.toml", "nats = '127.0.0.1:0'");
    let mut process = scratch.start("exec nearwire broker --config broker.toml");
    let port = process.port("nats://127.0.0.1:", 0);
    let settings = "nats = '127.0.0.1:1'\nmetrics = '127.0.0.1:2'\nframes = ['unix://@a']
        io = 'epoll'\nauth.token = 'new'\ntls = { cert = 'localhost.pem', key = 'localhost.key' }";
    scratch.write("broker.toml", settings);
    let line = reload(&process);
    assert!(line.ends_with("needs a restart: nats, frames, metrics, io, turning TLS on"), "{line}");
    assert!(log_in(port, "new").1 == "+OK" && log_in(port, "").1 != "+OK");
}

#[test]
fn a_renewed_certificate_serves_new_connections_while_the_old_ones_go_on() {
    let scratch = Scratch::new();
    scratch.certify("localhost");
    let settings =
        "tls = { cert = 'localhost.pem', key = 'localhost.key' }\nlimits.handshake_timeout = 30";
    let broker = broker(&scratch, settings, "");
    let address = |start: &str| format!("{start}ca={}", scratch.path("ca.pem").display());
    let addresses =
        [format!("{}&", broker.queue("a")), format!("nats://127.0.0.1:{}/a?", broker.nats)];
    let mut workers = addresses.each_ref().map(|start| Server::open(address(start)).unwrap());
    let mut call_all = || {
        for (start, worker) in addresses.iter().zip(&mut workers) {
            let mut client = Client::open(address(start)).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| worker.recv_timeout(TIMEOUT).unwrap().reply(b"yes").unwrap());
                assert_eq!(&*client.call(b"").unwrap(), b"yes");
            });
        }
    };
    call_all();
    // With a new authority, a new client trusts only the new certificate, and a worker only the old.
    scratch.run("rm ca.pem");
    scratch.certify("localhost");
    assert_eq!(reload(&broker.process), "nearwire: reloaded the settings");
    call_all();
}
