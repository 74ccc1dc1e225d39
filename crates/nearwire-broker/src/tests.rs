//! The engine's rules one by one, and all together in seeded random runs.

mod logins;
mod pings;
mod reloads;

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use nearwire_wire::frame::Header;
use nearwire_wire::work::{
    CANCEL, CLIENT, CLIENT_WITH_IDS, DATA, ERROR, ID, WORKER, WORKER_WITH_PREFETCH, encode_id,
    parse_id, prefetch_greeting,
};

use crate::config::{Config, Limits};
use crate::simulation::Simulation;

fn frame(tag: u8, payload: &[u8]) -> Vec<u8> {
    [Header::new(payload.len(), tag).as_bytes(), payload].concat()
}

fn id_frame(tag: u8, id: u64) -> Vec<u8> {
    frame(tag, &encode_id(id))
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

    /// A NATS client that has had its INFO, and has sent CONNECT with these options, then `lines`.
    fn nats(&mut self, options: &str, lines: &str) -> u64 {
        let peer = self.0.connect(true);
        self.0.read(peer);
        let connect = format!("CONNECT {{\"verbose\":false,\"protocol\":1{options}}}\r\n{lines}");
        self.0.send(peer, connect.as_bytes());
        peer
    }

    /// What a NATS client has been sent.
    fn text(&mut self, peer: u64) -> String {
        String::from_utf8(self.0.read(peer).0).unwrap()
    }

    fn prefetch(&mut self, count: u16) -> u64 {
        let peer = self.0.connect(false);
        self.0.send(peer, &frame(WORKER_WITH_PREFETCH, &prefetch_greeting(count, b"")));
        peer
    }

    fn answer(&mut self, worker: u64, id: u64, text: &str) {
        self.0.send(worker, &id_frame(ID, id));
        self.say(worker, text);
    }

    fn cancel(&mut self, client: u64, id: u64) {
        self.0.send(client, &id_frame(CANCEL, id));
    }

    fn say(&mut self, peer: u64, text: &str) {
        self.0.send(peer, &frame(DATA, text.as_bytes()));
    }

    /// The frames that a peer has been sent, as text. An error starts with `!`, and an id with `#`.
    fn hear(&mut self, peer: u64) -> Vec<String> {
        let (bytes, mut all) = (self.0.read(peer).0, Vec::new());
        let mut rest = &bytes[..];
        while let Some((len, tag, start)) = Header::parse(rest) {
            let payload;
            (payload, rest) = rest[start..].split_at(len as usize);
            let text = String::from_utf8_lossy(payload);
            all.push(match tag {
                ERROR => format!("!{text}"),
                ID => format!("#{}", parse_id(payload).unwrap()),
                _ => text.into(),
            });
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
fn a_client_with_ids_gets_each_answer_as_it_is_ready() {
    let mut world = World::new(|limits| limits.max_message = 5);
    let [client, slow, quick] = [CLIENT_WITH_IDS, WORKER, WORKER].map(|role| world.join(role, ""));
    ["a", "b", "c", "too long"].into_iter().for_each(|text| world.say(client, text));
    ["B", "C"].into_iter().for_each(|text| world.say(quick, text));
    let too_long = "!a 8-byte request is over the broker's limit of 5 bytes";
    assert_eq!(world.hear(client), ["#3", too_long, "#1", "B", "C"]);
    world.say(slow, "A");
    assert_eq!(world.hear(client), ["#0", "A"]);
}

#[test]
fn a_cancelled_request_is_not_run_retried_or_answered() {
    let mut world = World::new(|_| {});
    let [client, dying, dead, finishing] =
        [CLIENT_WITH_IDS, WORKER, WORKER, WORKER].map(|role| world.join(role, ""));
    (0..5).for_each(|number| world.say(client, &number.to_string()));
    world.0.kill(dead);
    // They are running, waiting to be retried, running, waiting, cancelled already and unknown.
    [0, 1, 2, 3, 3, u64::MAX].into_iter().for_each(|id| world.cancel(client, id));
    world.0.kill(dying);
    ["two", "four"].into_iter().for_each(|text| world.say(finishing, text));
    assert_eq!([world.hear(finishing), world.hear(client)], [["2", "4"], ["#4", "four"]]);
    assert_eq!((world.0.engine.router.bytes, world.0.engine.router.counts.cancelled), (0, 4));
}

#[test]
fn a_cancel_is_read_while_the_queue_is_full_or_its_client_is_held() {
    let mut world = World::new(|limits| limits.queue_size = 1);
    let [client, other] = [CLIENT_WITH_IDS, CLIENT].map(|role| world.join(role, ""));
    world.say(client, "unwanted");
    world.say(other, "wanted");
    world.cancel(client, 0);
    let worker = world.join(WORKER, "");
    assert_eq!(world.hear(worker), ["wanted"]);

    let mut world = World::new(|limits| limits.backlog = 1);
    let [client, worker] = [CLIENT_WITH_IDS, WORKER].map(|role| world.join(role, ""));
    ["a", "b", "c", "d"].into_iter().for_each(|text| world.say(client, text));
    ["A", "B"].into_iter().for_each(|text| world.say(worker, text));
    world.cancel(client, 2);
    assert_eq!([world.hear(client), world.hear(worker)], [&["A", "B"][..], &["a", "b", "d"]]);
}

#[test]
fn a_worker_prefetches_only_while_none_is_free_and_answers_in_any_order() {
    let mut world = World::new(|_| {});
    let (eager, plain, client) =
        (world.prefetch(3), world.join(WORKER, ""), world.join(CLIENT, ""));
    (0..5).for_each(|number| world.say(client, &number.to_string()));
    assert_eq!([world.hear(eager), world.hear(plain)], [&["0", "2", "3"][..], &["1"]]);
    world.answer(eager, 1, "two");
    world.say(eager, "three");
    world.say(plain, "one");
    world.say(client, "5");
    assert_eq!([world.hear(eager), world.hear(plain)], [["4"], ["5"]]);
    world.answer(eager, 0, "zero");
    assert_eq!(world.hear(client), ["zero", "one", "two", "three"]);
    world.answer(eager, 0, "again");
    assert_eq!(world.hear(eager), ["!a worker replied while it had no request"]);
    world.say(plain, "five");
    assert_eq!(world.hear(plain), ["4"]);
}

#[test]
fn a_worker_prefetches_no_more_than_a_backlog() {
    let mut world = World::new(|limits| limits.backlog = 2000);
    let (worker, client) = (world.prefetch(100), world.join(CLIENT, ""));
    (0..10).for_each(|_| world.say(client, &"x".repeat(900)));
    assert_eq!(world.hear(worker).len(), 2);
    world.say(worker, "");
    assert_eq!(world.hear(worker).len(), 1);
}

#[test]
fn a_request_that_kills_its_workers_fails_none_that_were_prefetched_with_it() {
    let mut world = World::new(|_| {});
    let client = world.join(CLIENT, "");
    ["a", "poison", "b"].into_iter().for_each(|text| world.say(client, text));
    for _ in 0..4 {
        let worker = world.prefetch(8);
        loop {
            match &world.hear(worker)[..] {
                [request] if request != "poison" => world.say(worker, request),
                _ => break world.0.kill(worker),
            }
        }
    }
    let failure = "!the request failed on attempt 3 of 3: its worker died";
    assert_eq!(world.hear(client), ["a", failure, "b"]);
}

#[test]
fn a_late_request_does_not_go_back_to_the_worker_that_hangs_on_it() {
    let mut world = World::new(|limits| limits.deadline = Duration::from_secs(1));
    let (hung, client) = (world.prefetch(8), world.join(CLIENT_WITH_IDS, ""));
    world.say(client, "a");
    world.0.wait(Duration::from_secs(2));
    world.say(client, "b");
    let other = world.join(WORKER, "");
    assert_eq!([world.hear(hung), world.hear(other)], [&["a", "b"][..], &["a"]]);
    [(hung, "late"), (hung, "B"), (other, "A")].into_iter().for_each(|(by, it)| world.say(by, it));
    assert_eq!(world.hear(client), ["#1", "B", "#0", "A"]);
}

#[test]
fn a_worker_that_cannot_be_written_to_keeps_the_answers_that_it_has_sent() {
    let mut world = World::new(|_| {});
    let (leaving, client) = (world.prefetch(2), world.join(CLIENT, ""));
    ["a", "b", "c"].into_iter().for_each(|text| world.say(client, text));
    world.0.engine.end_output(leaving).unwrap();
    world.say(leaving, "A");
    assert!(world.hear(leaving).is_empty() && world.hear(client) == ["A"]);
    world.0.wait(Duration::from_secs(1));
    let next = world.prefetch(8);
    assert_eq!(world.hear(next), ["b", "c"]);
}

#[test]
fn a_malformed_count_or_id_is_refused() {
    let greeting = |count| frame(WORKER_WITH_PREFETCH, &prefetch_greeting(count, b""));
    for (bytes, reason) in [
        (greeting(0), "!tag 5 starts with a count"),
        (greeting(1025), "!tag 5 starts with a count"),
        (frame(WORKER_WITH_PREFETCH, b"x"), "!tag 5 starts with a count"),
        ([greeting(1024), frame(ID, b"short")].concat(), "!an id has 8 bytes"),
        ([greeting(2), id_frame(ID, u64::MAX), frame(DATA, b"")].concat(), "!a worker replied"),
        ([frame(CLIENT_WITH_IDS, b""), frame(CANCEL, &[0; 9])].concat(), "!an id has 8 bytes"),
        ([frame(CLIENT_WITH_IDS, b""), id_frame(ID, 0)].concat(), "!tag 6 means nothing"),
        ([frame(CLIENT, b""), id_frame(CANCEL, 0)].concat(), "!tag 7 means nothing"),
    ] {
        let mut world = World::new(|_| {});
        let peer = world.0.connect(false);
        world.0.send(peer, &bytes);
        assert!(world.hear(peer)[0].starts_with(reason) && !world.0.read(peer).1, "{reason}");
    }
}

/// A client or a worker in a random run.
#[derive(Default)]
struct Actor {
    peer: u64,
    role: u8,
    prefetch: usize,
    unsent: VecDeque<u8>,
    /// The requests that it awaits or has, with their ids.
    requests: Vec<(u64, String)>,
    cancelled: Vec<u64>,
    next_id: u64,
    answers_next: u64,
}

impl Actor {
    fn new(peer: u64, is_worker: bool, random: &mut fastrand::Rng) -> Self {
        let queue = ["a", "b"][random.usize(..5) / 4].as_bytes();
        let (role, prefetch) = match (is_worker, random.bool()) {
            (true, true) => (WORKER_WITH_PREFETCH, random.u16(1..8)),
            (true, false) => (WORKER, 1),
            (false, true) => (CLIENT_WITH_IDS, 0),
            (false, false) => (CLIENT, 0),
        };
        let greeting = match role {
            WORKER_WITH_PREFETCH => frame(role, &prefetch_greeting(prefetch, queue)),
            _ => frame(role, queue),
        };
        Self { peer, role, prefetch: prefetch.into(), unsent: greeting.into(), ..Self::default() }
    }

    fn is_worker(&self) -> bool {
        self.prefetch > 0
    }

    fn add(&mut self, request: String) {
        self.requests.push((self.next_id, request));
        self.next_id += 1;
    }

    fn take_any(&mut self, random: &mut fastrand::Rng) -> Option<(u64, String)> {
        Some(self.requests.swap_remove(random.choice(0..self.requests.len())?))
    }

    /// For a client: takes a frame, and if that answers an open request, says whether it is an error.
    fn take_answer(&mut self, heard: &str, seed: u64) -> Option<bool> {
        if let Some(id) = heard.strip_prefix('#') {
            assert_eq!(self.role, CLIENT_WITH_IDS, "seed {seed}");
            self.answers_next = id.parse().unwrap();
            return None;
        }
        let id = self.answers_next;
        self.answers_next += 1;
        if self.cancelled.extract_if(.., |other| *other == id).count() > 0 {
            return None;
        }
        let found = self.requests.extract_if(.., |(other, _)| *other == id).next();
        let (_, request) = found.unwrap_or_else(|| panic!("seed {seed}: {heard}"));
        assert!(heard == request || heard.starts_with('!'), "seed {seed}");
        Some(heard != request)
    }
}

#[test]
fn every_request_has_exactly_one_outcome_whatever_happens() {
    // The replies, the errors and the cancels.
    let mut totals = [0; 3];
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
        let mut actors: Vec<Actor> = Vec::new();
        let mut runs: HashMap<String, usize> = HashMap::new();
        for step in 0.. {
            let is_calm = step > 1500;
            let has_workers = actors.iter().any(Actor::is_worker);
            if (!is_calm && random.u8(..) < 8) || !has_workers {
                let is_worker = !has_workers || random.bool();
                actors.push(Actor::new(world.0.connect(false), is_worker, &mut random));
            }
            if is_calm && actors.iter().all(|it| it.unsent.is_empty() && it.requests.is_empty()) {
                break;
            }
            assert!(step < 500_000, "seed {seed} hangs");
            let index = random.usize(..actors.len());
            let actor = &mut actors[index];
            match (random.u8(..100), actor.role) {
                (0, _) if !is_calm => world.0.kill(actors.swap_remove(index).peer),
                (1..3, _) => world.0.wait(Duration::from_millis(random.u64(..1500))),
                (3..8, CLIENT_WITH_IDS) if !is_calm => {
                    if let Some((id, _)) = actor.take_any(&mut random) {
                        actor.cancelled.push(id);
                        actor.unsent.extend(id_frame(CANCEL, id));
                    }
                }
                (3..30, CLIENT | CLIENT_WITH_IDS) if !is_calm => {
                    let len = if random.u8(..20) == 0 {
                        random.usize(..40_000)
                    } else {
                        random.usize(..300)
                    };
                    let request = format!("{step}{}", " ".repeat(len));
                    actor.unsent.extend(frame(DATA, request.as_bytes()));
                    actor.add(request);
                }
                (3..30, WORKER | WORKER_WITH_PREFETCH) => {
                    if let Some((id, request)) = actor.take_any(&mut random) {
                        if std::mem::replace(&mut actor.answers_next, id + 1) != id {
                            actor.unsent.extend(id_frame(ID, id));
                        }
                        actor.unsent.extend(frame(DATA, request.as_bytes()));
                    }
                }
                (30..70, _) if world.0.engine.wants_input(actor.peer) => {
                    let count = actor.unsent.len().min([1, 20, 100_000][random.usize(..3)]);
                    let bytes: Vec<_> = actor.unsent.drain(..count).collect();
                    world.0.send(actor.peer, &bytes);
                }
                (70.., WORKER | WORKER_WITH_PREFETCH) => {
                    for request in world.hear(actor.peer) {
                        let count = runs.entry(request.clone()).or_default();
                        *count += 1;
                        assert!(*count <= attempts && !request.starts_with('!'), "seed {seed}");
                        actor.add(request);
                        assert!(actor.requests.len() <= actor.prefetch, "seed {seed}");
                    }
                }
                (70.., _) => {
                    for heard in world.hear(actor.peer) {
                        if let Some(is_error) = actor.take_answer(&heard, seed) {
                            totals[usize::from(is_error)] += 1;
                        }
                    }
                }
                _ => {}
            }
        }
        for mut actor in actors {
            if !actor.is_worker() {
                let rest = world.hear(actor.peer);
                assert!(rest.iter().all(|heard| actor.take_answer(heard, seed).is_none()));
            }
            world.0.kill(actor.peer);
        }
        world.0.wait(Duration::from_secs(100));
        let (engine, counts) = (&world.0.engine, &world.0.engine.router.counts);
        let ended = counts.replied + counts.failed + counts.abandoned + counts.cancelled;
        assert_eq!((counts.accepted, engine.router.calls.len()), (ended, 0), "seed {seed}");
        assert_eq!(
            (engine.memory, engine.router.bytes, engine.router.queues.len(), engine.next_tick()),
            (0, 0, 0, None)
        );
        totals[2] += counts.cancelled;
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
