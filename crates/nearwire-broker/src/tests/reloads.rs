//! Limits that change while peers are connected.

use super::*;

impl World {
    fn change(&mut self, change: impl FnOnce(&mut Limits)) {
        let mut limits = self.0.engine.limits.clone();
        change(&mut limits);
        self.0.engine.reload(limits, None);
    }
}

#[test]
fn a_client_is_told_of_a_new_max_payload_and_is_not_closed_for_the_old_one() {
    let mut world = World::new(|limits| limits.max_payload = 4);
    let old = world.nats("", "PUB a 4\r\nab");
    world.change(|limits| limits.max_payload = 2);
    assert!(world.text(old).contains("\"max_payload\":2,"));
    world.0.send(old, b"cd\r\nPING\r\n");
    assert_eq!(world.text(old), "PONG\r\n");
    let new = world.nats("", "PUB a 4\r\n");
    assert_eq!(world.text(new), "-ERR 'Maximum Payload Violation'\r\n");
    world.change(|limits| limits.max_payload = 5);
    world.0.send(old, b"PUB a 5\r\nabcde\r\nPING\r\n");
    assert!(world.text(old).ends_with("} \r\nPONG\r\n"));
}

#[test]
fn fewer_connections_refuse_new_peers_and_close_none() {
    let mut world = World::new(|_| {});
    let old = [0; 3].map(|_| world.nats("", ""));
    world.change(|limits| limits.connections = 1);
    let new = world.0.connect(true);
    assert!(old.iter().all(|&peer| world.0.read(peer).1) && !world.0.read(new).1);
}

#[test]
fn new_times_apply_to_what_is_waiting_already() {
    let mut world = World::new(|_| {});
    let (nats, client) = (world.nats("", ""), world.join(CLIENT, ""));
    world.say(client, "a");
    let second = Duration::from_secs(1);
    world.change(|limits| (limits.queue_age, limits.ping_interval) = (second, second));
    world.0.wait(second * 3 / 2);
    assert_eq!(world.text(nats), "PING\r\n");
    assert_eq!(world.hear(client), ["!no worker took the request within 1s"]);
}

#[test]
fn more_room_lets_waiting_clients_and_workers_go_on() {
    let mut world = World::new(|limits| (limits.queue_size, limits.backlog) = (1, 4096));
    let (worker, client) = (world.prefetch(8), world.join(CLIENT, ""));
    (0..4).for_each(|_| world.say(client, &"x".repeat(5000)));
    assert_eq!(world.hear(worker).len(), 1);
    world.change(|limits| *limits = Limits::default());
    world.0.send(worker, b"");
    assert_eq!(world.hear(worker).len(), 3);
}

#[test]
fn more_attempts_do_not_revive_the_request_of_a_client_that_has_gone() {
    let mut world = World::new(|_| {});
    let (first, client) = (world.join(WORKER, ""), world.join(CLIENT, ""));
    world.say(client, "abandoned");
    world.0.kill(client);
    world.change(|limits| limits.attempts = 10);
    let second = world.join(WORKER, "");
    world.0.kill(first);
    assert!(world.hear(second).is_empty());
}

#[test]
fn a_lower_backlog_cuts_off_a_subscriber_that_is_over_it() {
    let mut world = World::new(|_| {});
    let subscriber = world.nats("", "SUB a 1\r\n");
    world.nats("", &format!("PUB a 9000\r\n{}\r\n", "x".repeat(9000)));
    world.change(|limits| limits.backlog = 4096);
    assert!(!world.0.read(subscriber).1);
}
