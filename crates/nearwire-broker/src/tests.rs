//! The engine's rules one by one, and all together in seeded random runs.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use nearwire_wire::frame::Header;
use nearwire_wire::work::{CLIENT, DATA, ERROR, WORKER};

use crate::config::{Config, Limits};
use crate::simulation::Simulation;

fn frame(tag: u8, payload: &[u8]) -> Vec<u8> {
    [Header::new(payload.len(), tag).as_bytes(), payload].concat()
}

struct World(Simulation);

impl World {
    fn new(change: impl FnOnce(&mut Limits)) -> Self {
        let mut config = Config::default();
        change(&mut config.limits);
        Self(Simulation::new(config))
    }

    fn join(&mut self, role: u8, queue: &str) -> u64 {
        let peer = self.0.connect(false);
        self.0.send(peer, &frame(role, queue.as_bytes()));
        peer
    }

    fn say(&mut self, peer: u64, text: &str) {
        self.0.send(peer, &frame(DATA, text.as_bytes()));
    }

    /// The frames that a peer has been sent, as text. An error starts with `!`.
    fn hear(&mut self, peer: u64) -> Vec<String> {
        let (bytes, mut all) = (self.0.read(peer).0, Vec::new());
        let mut rest = &bytes[..];
        while let Some((len, tag, start)) = Header::parse(rest) {
            let payload;
            (payload, rest) = rest[start..].split_at(len as usize);
            all.push(format!(
                "{}{}",
                if tag == ERROR { "!" } else { "" },
                String::from_utf8_lossy(payload)
            ));
        }
        all
    }
}

#[test]
fn the_worker_that_has_been_free_longest_gets_the_oldest_request() {
    let mut world = World::new(|_| {});
    let [client, other] = [CLIENT; 2].map(|role| world.join(role, ""));
    let workers = [WORKER; 3].map(|role| world.join(role, "default"));
    let elsewhere = world.join(WORKER, "another");
    (0..5).for_each(|number| world.say([client, other][number / 4], &number.to_string()));
    assert_eq!(workers.map(|worker| world.hear(worker)), [["0"], ["1"], ["2"]]);
    world.say(workers[2], "two");
    world.say(workers[1], "one");
    assert_eq!([world.hear(workers[2]), world.hear(workers[1])], [["3"], ["4"]]);
    assert!(world.hear(client).is_empty());
    [(1, "four"), (0, "zero"), (2, "three")]
        .into_iter()
        .for_each(|(index, text)| world.say(workers[index], text));
    assert_eq!(world.hear(client), ["zero", "one", "two", "three"]);
    world.say(client, "5");
    assert_eq!(
        [world.hear(other), world.hear(workers[1]), world.hear(elsewhere)],
        [&["four"][..], &["5"], &[]]
    );
}

#[test]
fn a_hung_workers_request_goes_to_another_and_its_late_reply_is_discarded() {
    let mut world =
        World::new(|limits| (limits.deadline, limits.attempts) = (Duration::from_secs(1), 2));
    let [client, slow, quick] = [CLIENT, WORKER, WORKER].map(|role| world.join(role, ""));
    world.say(client, "a");
    world.0.wait(Duration::from_millis(990));
    assert_eq!([world.hear(slow), world.hear(quick)], [&["a"][..], &[]]);
    world.0.wait(Duration::from_millis(200));
    assert_eq!(world.hear(quick), ["a"]);
    world.say(slow, "late");
    world.say(quick, "A");
    world.say(client, "b");
    world.0.wait(Duration::from_secs(3));
    assert_eq!(
        world.hear(client),
        ["A", "!the request failed on attempt 2 of 2: its worker took over 1s"]
    );
    world.say(client, "c");
    world.0.wait(Duration::from_secs(61));
    assert_eq!(world.hear(client), ["!no worker took the request within 60s"]);
}

#[test]
fn replies_that_wait_their_turn_hold_their_client_back_and_no_other() {
    let mut world = World::new(|limits| limits.backlog = 10_000);
    let [greedy, modest, stuck, worker] =
        [CLIENT, CLIENT, WORKER, WORKER].map(|role| world.join(role, ""));
    (0..100).for_each(|_| world.say(greedy, "more"));
    let mut served = 0;
    while !world.hear(worker).is_empty() {
        world.say(worker, &"x".repeat(1000));
        served += 1;
    }
    assert!((10..=11).contains(&served) && world.hear(greedy).is_empty(), "{served}");
    world.say(modest, "mine");
    assert_eq!(world.hear(worker), ["mine"]);
    world.say(worker, "yours");
    // The request that all the others wait behind must still be tried again.
    world.0.kill(stuck);
    let mut replies = 0;
    while !world.hear(worker).is_empty() {
        world.say(worker, "");
        replies += world.hear(greedy).len();
    }
    assert_eq!((replies, world.hear(modest)), (100, vec!["yours".into()]));
}

#[test]
fn a_full_queue_takes_no_more_until_there_is_room() {
    let mut world = World::new(|limits| limits.queue_size = 5000);
    let client = world.join(CLIENT, "");
    world.0.send(client, &frame(DATA, &[7; 840]).repeat(50));
    assert!(world.0.engine.router.counts.accepted == 5 && !world.0.engine.wants_input(client));
    let worker = world.join(WORKER, "");
    (0..50).for_each(|_| world.say(worker, ""));
    assert!(world.hear(client).len() == 50 && world.0.engine.wants_input(client));
}

#[test]
fn over_the_total_the_heaviest_subscriber_is_cut_off() {
    let mut world = World::new(|limits| limits.total = 100_000);
    let [light, heavy, publisher] = [true; 3].map(|nats| world.0.connect(nats));
    world.0.send(light, b"SUB a 1\r\n");
    world.0.send(heavy, b"SUB a 1\r\nSUB a 2\r\nSUB a 3\r\n");
    world
        .0
        .send(publisher, format!("PUB a 1000\r\n{}\r\n", "x".repeat(1000)).repeat(50).as_bytes());
    assert_eq!(world.0.read(heavy), (b"-ERR 'Slow Consumer'\r\n".into(), false));
    let (bytes, is_open) = world.0.read(light);
    assert!(is_open && String::from_utf8_lossy(&bytes).matches("MSG a 1 1000").count() == 50);
}

#[test]
fn every_request_has_exactly_one_outcome_whatever_happens() {
    let mut totals = [0; 2];
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new(|limits| {
            (limits.queue_size, limits.backlog) =
                (random.usize(1..100_000), random.usize(1..100_000));
            (limits.queue_age, limits.attempts) =
                (Duration::from_secs(random.u64(1..20)), random.usize(1..4));
            (limits.deadline, limits.max_message) = (Duration::from_secs(random.u64(0..3)), 38_000);
        });
        let attempts = world.0.engine.limits.attempts;
        // For each peer: the bytes that it has yet to send, and the requests that it awaits or has.
        let mut peers: Vec<(u64, u8, VecDeque<u8>, VecDeque<String>)> = Vec::new();
        let mut runs: HashMap<String, usize> = HashMap::new();
        for step in 0.. {
            let is_calm = step > 1500;
            let has_workers = peers.iter().any(|peer| peer.1 == WORKER);
            if (!is_calm && random.u8(..) < 8) || !has_workers {
                let role = if has_workers && random.bool() { CLIENT } else { WORKER };
                let hello = frame(role, ["a", "b"][random.usize(..5) / 4].as_bytes());
                peers.push((world.0.connect(false), role, hello.into(), VecDeque::new()));
            }
            if is_calm && peers.iter().all(|peer| peer.2.is_empty() && peer.3.is_empty()) {
                break;
            }
            assert!(step < 500_000, "seed {seed} hangs");
            let index = random.usize(..peers.len());
            let (id, role, unsent, requests) = &mut peers[index];
            match (random.u8(..100), *role) {
                (0, _) if !is_calm => world.0.kill(peers.swap_remove(index).0),
                (1..3, _) => world.0.wait(Duration::from_millis(random.u64(..1500))),
                (3..30, CLIENT) if !is_calm => {
                    let len = if random.u8(..20) == 0 {
                        random.usize(..40_000)
                    } else {
                        random.usize(..300)
                    };
                    requests.push_back(format!("{step}{}", " ".repeat(len)));
                    unsent.extend(frame(DATA, requests[requests.len() - 1].as_bytes()));
                }
                (3..30, WORKER) => {
                    unsent.extend(
                        requests.pop_front().iter().flat_map(|it| frame(DATA, it.as_bytes())),
                    );
                }
                (30..70, _) if world.0.engine.wants_input(*id) => {
                    let max = [1, 20, 100_000][random.usize(..3)];
                    let bytes: Vec<_> = unsent.drain(..unsent.len().min(max)).collect();
                    world.0.send(*id, &bytes);
                }
                (70.., WORKER) => {
                    for request in world.hear(*id) {
                        let count = runs.entry(request.clone()).or_default();
                        *count += 1;
                        assert!(
                            *count <= attempts && requests.is_empty() && !request.starts_with('!'),
                            "seed {seed}"
                        );
                        requests.push_back(request);
                    }
                }
                (70.., _) => {
                    for outcome in world.hear(*id) {
                        let request = requests
                            .pop_front()
                            .unwrap_or_else(|| panic!("seed {seed}: {outcome}"));
                        assert!(outcome == request || outcome.starts_with('!'), "seed {seed}");
                        totals[usize::from(outcome != request)] += 1;
                    }
                }
                _ => {}
            }
        }
        for (id, role, ..) in peers {
            assert!(role == WORKER || world.hear(id).is_empty(), "seed {seed}");
            world.0.kill(id);
        }
        world.0.wait(Duration::from_secs(100));
        let (engine, counts) = (&world.0.engine, &world.0.engine.router.counts);
        assert_eq!(
            counts.accepted,
            counts.replied + counts.failed + counts.abandoned,
            "seed {seed}"
        );
        assert_eq!(
            (engine.memory, engine.router.bytes, engine.router.queues.len(), engine.next_tick()),
            (0, 0, 0, None)
        );
    }
    assert!(totals.iter().all(|&total| total > 1000), "{totals:?}");
}

#[test]
fn a_client_is_never_held_on_the_request_that_its_replies_wait_behind() {
    let mut world = World::new(|limits| (limits.backlog, limits.max_message) = (1000, 5));
    let client = world.join(CLIENT, "");
    world.say(client, "first");
    (0..20).for_each(|_| world.say(client, "too long"));
    let worker = world.join(WORKER, "");
    assert_eq!(world.hear(worker), ["first"]);
}

#[test]
fn a_client_that_reads_nothing_cannot_keep_every_queue_full() {
    let mut world = World::new(|limits| (limits.backlog, limits.total) = (1000, 100_000));
    let [deaf, other] = [CLIENT; 2].map(|role| world.join(role, ""));
    [10, 10, 40_000].into_iter().for_each(|len| world.say(deaf, &"x".repeat(len)));
    world.say(other, &"x".repeat(40_000));
    let worker = world.join(WORKER, "");
    (0..2).for_each(|_| world.say(worker, &"x".repeat(1000)));
    assert!(world.hear(deaf)[0].starts_with("!this connection is cut off"));
}
