//! bcrypt hashes in the settings.

use super::*;

/// Of "open sesame".
const HASH: &str = "$2b$04$nob2cTZ6xU5YsDkFF/8HP.O8veUmJOPWCpPocsGGhjud4MDbPyylK";

#[test]
fn a_hash_admits_its_secret_and_not_itself_on_every_kind_of_address() {
    for (auth, user) in [("token", ""), ("user = 'ada'\npassword", "ada:")] {
        let scratch = Scratch::new();
        let (shm, settings) =
            (memory(&scratch), format!("limits.handshake_timeout = 30\n[auth]\n{auth} = '{HASH}'"));
        for kind in ["nats", "tcp", "shm"] {
            // Each has a broker of its own, since only the first login is checked against the hash.
            let broker = broker(&scratch, &settings, &format!("--frames {shm}"));
            let address = |secret: &str| match (kind, secret.replace('/', "%2F")) {
                ("nats", secret) => format!("nats://{user}{secret}@127.0.0.1:{}/a", broker.nats),
                ("tcp", secret) => format!("tcp://{user}{secret}@127.0.0.1:{}", broker.frames),
                (_, secret) => format!("{shm}?queue=a&auth={user}{secret}"),
            };
            let refusal = |secret| {
                let called = Client::open(address(secret)).and_then(|mut it| it.call(b""));
                let text = called.unwrap_err().to_string();
                assert!(text.contains("Authorization") || text.contains("right token"), "{text}");
            };
            refusal(HASH);
            let mut worker = Server::open(address("open%20sesame")).unwrap();
            let mut client = Client::open(address("open%20sesame")).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| worker.recv_timeout(TIMEOUT).unwrap().reply(b"in").unwrap());
                assert_eq!(&*client.call(b"").unwrap(), b"in");
            });
            refusal(HASH);
            drop((worker, client));
            broker.stop();
        }
    }
}

#[test]
fn a_slow_check_holds_up_neither_other_connections_nor_a_stop() {
    let slow = HASH.replace("$04$", "$16$");
    let broker = broker(
        &Scratch::new(),
        &format!("limits.handshake_timeout = 30\nauth.token = '{slow}'"),
        "",
    );
    // These checks take minutes in all.
    let _waiting: Vec<_> = (0..100)
        .map(|number| {
            let mut peer = Peer::to(broker.nats);
            peer.send(format!("CONNECT {{\"auth_token\":\"{number}\"}}\r\n")).line();
            peer
        })
        .collect();
    broker.until_metric("connections{protocol=\"nats\"} 100");
    broker.stop();
}

#[test]
fn a_hash_that_nobody_could_log_in_with_is_refused_and_not_shown() {
    let scratch = Scratch::new();
    for (hash, reason) in [
        (HASH[..59].into(), "toml:2: the bcrypt hash is damaged"),
        (
            HASH.replace("$04$", "$31$"),
            "toml:2: the bcrypt hash has cost 31; make one with 4 to 16",
        ),
    ] {
        scratch.write("broker.toml", format!("nats = '127.0.0.1:0'\n[auth]\ntoken = '{hash}'"));
        let errors = scratch.run("! timeout 60 nearwire broker --config broker.toml 2>&1");
        assert!(errors.contains(reason) && !errors.contains(&HASH[7..29]), "{errors}");
    }
}
