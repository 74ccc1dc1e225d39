//! Credentials that are hashes, and credentials that change.

use nearwire_wire::work::{CREDENTIALS, UNAUTHORIZED};

use super::*;
use crate::credentials::Credentials;

const VIOLATION: &str = "-ERR 'Authorization Violation'\r\n";

fn hashed(secret: &str) -> Credentials {
    Credentials::Token(bcrypt::hash_with_salt(secret, 4, [7; 16]).unwrap().to_string())
}

impl World {
    fn wanting(credentials: Credentials) -> Self {
        Self(Simulation::new(Config { credentials: Some(credentials), ..Config::default() }))
    }

    fn want(&mut self, credentials: Option<Credentials>) {
        self.0.engine.reload(Limits::default(), credentials);
    }

    fn nats_with(&mut self, token: &str) -> u64 {
        self.nats(&format!(",\"auth_token\":\"{token}\""), "PING\r\n")
    }

    fn join_with(&mut self, role: u8, shown: &str) -> u64 {
        let peer = self.join(role, "");
        self.0.send(peer, &frame(CREDENTIALS, shown.as_bytes()));
        peer
    }

    /// Gives how many there were.
    fn run_checks(&mut self) -> usize {
        let mut count = 0;
        while let Some(check) = self.0.engine.next_check() {
            self.0.engine.finish_check(&check, check.run());
            count += 1;
        }
        count
    }
}

#[test]
fn what_follows_a_login_waits_for_its_check_in_both_protocols() {
    let mut world = World::wanting(hashed("right"));
    let nats = world.nats(",\"auth_token\":\"right\"", "SUB a 1\r\nPUB a 2\r\nh");
    world.0.send(nats, b"i\r\n");
    let [worker, client] = [WORKER, CLIENT].map(|role| world.join_with(role, "right"));
    let intruder = world.join_with(CLIENT, "wrong");
    world.say(intruder, "refused");
    world.say(client, "wanted");
    // The wait is the broker's, so it does not count towards the handshake's timeout.
    world.0.wait(Duration::from_secs(10));
    assert!(world.text(nats).is_empty() && world.hear(worker).is_empty());
    world.run_checks();
    assert_eq!(world.text(nats), "MSG a 1 2\r\nhi\r\n");
    assert_eq!(world.hear(worker), ["", "wanted"]);
    assert_eq!(world.hear(intruder), [format!("!{UNAUTHORIZED}")]);
}

#[test]
fn a_crowd_costs_one_check_for_each_secret_and_none_after_the_right_one() {
    let mut world = World::wanting(hashed("right"));
    let tokens = ["old", "old", "right", "old", "other", "right"].repeat(50);
    let crowd: Vec<_> = tokens.iter().map(|token| world.nats_with(token)).collect();
    assert_eq!(world.run_checks(), 2);
    for (token, first) in tokens.into_iter().zip(crowd) {
        let wanted = if token == "right" { "PONG\r\n" } else { VIOLATION };
        let later = world.nats_with(token);
        assert_eq!([world.text(first), world.text(later)], [wanted; 2]);
    }
}

#[test]
fn a_hash_admits_the_same_secrets_before_and_after_its_first_login() {
    let long = "x".repeat(72);
    let longer = format!("{long}y");
    for (secret, shown, is_right) in [
        ("a", "a\\u0000a", false),
        ("a", "", false),
        ("a", "aa", false),
        (&long, &longer, true),
        (&longer, &long, true),
        (&long, &long[1..], false),
    ] {
        let mut world = World::wanting(hashed(secret));
        for (token, is_right) in [(shown, is_right), (secret, true), (shown, is_right)] {
            let client = world.nats_with(token);
            world.run_checks();
            assert_eq!(world.text(client) == "PONG\r\n", is_right, "{token} for {secret}");
        }
    }
}

#[test]
fn a_login_whose_check_never_comes_is_ended_and_forgotten() {
    let mut world = World::wanting(hashed("right"));
    let (nats, client) = (world.nats_with("right"), world.join_with(CLIENT, "right"));
    let killed = world.nats_with("other");
    world.0.kill(killed);
    world.0.wait(Duration::from_secs(30));
    assert_eq!(world.text(nats), "-ERR 'Authentication Timeout'\r\n");
    assert_eq!(world.hear(client), ["!the broker has too many other logins to check"]);
    assert_eq!(world.run_checks(), 0);
}

#[test]
fn a_check_against_a_hash_that_has_been_replaced_decides_nothing() {
    let mut world = World::wanting(hashed("old"));
    let [old, new] = ["old", "new"].map(|token| world.nats_with(token));
    let check = world.0.engine.next_check().unwrap();
    world.want(Some(hashed("new")));
    world.0.engine.finish_check(&check, check.run());
    world.run_checks();
    assert_eq!([world.text(old), world.text(new)], [VIOLATION, "PONG\r\n"]);
}

#[test]
fn new_credentials_close_exactly_the_peers_that_did_not_show_them() {
    let mut world = World::new(|_| {});
    let nats = ["a", "b", ""].map(|token| world.nats_with(token));
    let frames =
        [world.join_with(WORKER, "a"), world.join_with(CLIENT, "b"), world.join(CLIENT, "")];
    let silent = [true, false].map(|is_nats| world.0.connect(is_nats));
    for credentials in [Some(Credentials::Token("a".into())), Some(hashed("a")), None] {
        world.want(credentials);
        world.run_checks();
        world.0.wait(Duration::from_secs(2));
        for peers in [nats, frames] {
            assert_eq!(peers.map(|peer| world.0.read(peer).1), [true, false, false]);
        }
        assert_eq!(silent.map(|peer| world.0.read(peer).1), [false; 2]);
    }
    world.want(Some(hashed("b")));
    world.run_checks();
    assert_eq!(world.text(nats[0]), VIOLATION);
    assert_eq!(world.hear(frames[0]), [format!("!{UNAUTHORIZED}")]);
}
