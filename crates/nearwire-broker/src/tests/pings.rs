//! What shows that a NATS client is alive.

use super::*;

const INTERVAL: Duration = Duration::from_secs(120);

#[test]
fn a_client_is_not_pinged_while_its_message_trickles_in_and_is_stale_once_it_stops() {
    let mut world = World::new(|_| {});
    let client = world.nats("", "PUB a 100\r\n");
    for _ in 0..10 {
        world.0.send(client, b"x");
        world.0.wait(INTERVAL);
    }
    assert_eq!(world.text(client), "");
    world.0.wait(3 * INTERVAL);
    assert_eq!(world.text(client), "PING\r\nPING\r\n-ERR 'Stale Connection'\r\n");
}

#[test]
fn any_command_stands_for_the_pongs_that_a_client_owes() {
    let mut world = World::new(|_| {});
    let client = world.nats("", "");
    for command in ["PONG\r\n", "SUB a 1\r\n", "PUB b 0\r\n\r\n", "+OK\r\n"] {
        world.0.wait(2 * INTERVAL);
        world.0.send(client, command.as_bytes());
    }
    assert_eq!(world.text(client).replace("PING\r\n", ""), "");
}

#[test]
fn a_subscriber_that_works_through_a_backlog_is_alive_and_one_that_has_stopped_is_not() {
    let mut world = World::new(|_| {});
    let [reading, stopped] = [0; 2].map(|_| world.nats("", "SUB a 1\r\n"));
    let publisher = world.nats("", "");
    for _ in 0..10 {
        world.0.wait(INTERVAL / 2);
        assert!(world.0.read(reading).1);
        world.0.send(publisher, b"PUB a 1\r\nx\r\n");
        world.0.wait(INTERVAL / 2);
    }
    assert!(world.text(stopped).ends_with("-ERR 'Stale Connection'\r\n"));
}
