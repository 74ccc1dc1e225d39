//! Kills every kind of end at random moments while checksummed messages flow.
//!
//! `NEARWIRE_KILLS` sets the number of kills, shared among the tests, and `NEARWIRE_SEED` the seed.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::process::Command;
use std::thread::JoinHandle;
use std::time::Duration;

use nearwire::ErrorKind::*;
use nearwire::{Client, Publisher, Receiver, Sender, Server, Subscriber};

use crate::support::*;

/// How many kills one surviving process goes through, few enough that it ends well within `TIMEOUT`.
const BATCH: u64 = 200;

fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().expect(variable))
}

fn kills_in_a_test() -> u64 {
    setting("NEARWIRE_KILLS", 1600) / 4
}

fn kills_in_a_batch() -> u64 {
    kills_in_a_test().min(BATCH)
}

fn in_batches(survivor: &Program) {
    let seed = setting("NEARWIRE_SEED", 1);
    for batch in 0..kills_in_a_test().div_ceil(BATCH) {
        survivor.start(&(seed << 32 | batch).to_string()).succeeds();
    }
}

fn options(random: &mut fastrand::Rng) -> String {
    let wait = random.choice(WAITS).unwrap();
    let other = random.choice(["", "capacity=4KiB", "memory=posix", "reserve=1MiB"]).unwrap();
    format!("{wait}&{other}&connect_timeout=60s")
}

/// Messages that each hold a checksum, the sender's id, a number and noise.
fn messages(id: u64) -> impl Iterator<Item = Vec<u8>> {
    let (mut random, noise) = (fastrand::Rng::with_seed(id), pattern(0, 400_000));
    (0u64..).map(move |number| {
        let most = random.choice([56, 56, 56, 300, 300, 9000, 9000, 400_000]).unwrap();
        let mut bytes = noise[..random.usize(20..most)].to_vec();
        bytes[4..20].copy_from_slice([id, number].map(u64::to_le_bytes).as_flattened());
        let sum = crc32fast::hash(&bytes[4..]);
        bytes[..4].copy_from_slice(&sum.to_le_bytes());
        bytes
    })
}

fn filled(mut loan: nearwire::Loan, bytes: &[u8]) -> nearwire::Loan {
    loan.copy_from_slice(bytes);
    loan
}

fn send_until_error(mut tx: Sender, id: u64) -> nearwire::Error {
    let send = |bytes: Vec<u8>| match bytes[0] % 20 {
        0 => tx.send_with_fds(&bytes, &[std::io::stdin().as_fd()]),
        1 => tx.loan(bytes.len()).and_then(|loan| tx.send_loan(filled(loan, &bytes))),
        _ => tx.send(&bytes),
    };
    messages(id).map(send).find_map(Result::err).unwrap()
}

/// The sender's id and the number of a message that is whole.
fn checked(message: &[u8]) -> (u64, u64) {
    assert_eq!(message[..4], crc32fast::hash(&message[4..]).to_le_bytes(), "a torn message");
    (number(&message[4..]), number(&message[12..]))
}

/// The next number from each sender.
#[derive(Default)]
struct Sequences(HashMap<u64, u64>);

impl Sequences {
    fn check_next(&mut self, message: &nearwire::Message) {
        let (id, number) = checked(message);
        let expected = self.0.entry(id).or_default();
        assert_eq!(number, *expected + message.missed(), "a lost, repeated or reordered message");
        *expected = number + 1;
    }
}

fn assert_no_leak(fds: usize, mappings: usize) {
    // The threads that read the processes' output close their pipes a moment later.
    until(|| (open_fds() == fds).then_some(()));
    assert_eq!(shared_mappings().len(), mappings);
}

/// Starts a batch of processes one after another, three at a time, and kills each at a random moment.
fn kill_at_random(
    random: &mut fastrand::Rng,
    mut command: impl FnMut(&mut fastrand::Rng) -> Command,
) -> JoinHandle<()> {
    let mut commands: Vec<_> = (0..kills_in_a_batch()).map(|_| command(random)).collect();
    let mut chance = random.fork();
    std::thread::spawn(move || {
        let mut living = Vec::new();
        for command in &mut commands {
            living.push(Process::start(command));
            living[living.len() - 1].hear();
            let most = chance.choice([300, 8000]).unwrap();
            std::thread::sleep(Duration::from_micros(chance.u64(..most)));
            if living.len() == 3 {
                living.swap_remove(chance.usize(..3)).kill();
            }
        }
        living.iter_mut().for_each(Process::kill);
    })
}

#[test]
fn killed_senders_never_tear_repeat_reorder_or_leak() {
    let sender = program(|argument| {
        let (id, address) = argument.split_once(' ').unwrap();
        say("opening");
        panic!("{}", send_until_error(Sender::open(address).unwrap(), id.parse().unwrap()));
    });
    in_batches(&program(|seed| {
        let mut random = fastrand::Rng::with_seed(seed.parse().unwrap());
        let name = Name::shm();
        let mut rx = Receiver::open(name.with(&options(&mut random))).unwrap();
        let (fds, mut sequences, mut kept) = (open_fds(), Sequences::default(), Vec::new());
        let (mut deaths, mut buffer) = (0, vec![0; 400_000]);
        let killer = kill_at_random(&mut random, |random| {
            sender.command(&format!("{} {}", random.u64(..), name.with(&options(random))))
        });
        loop {
            let all_dead = killer.is_finished();
            let (copies, timeout) = (random.bool(), Duration::from_millis(20));
            let received = if copies {
                rx.take_into(&mut buffer, Some(timeout))
            } else {
                rx.recv_timeout(timeout)
            };
            match received {
                Ok(message) => {
                    sequences.check_next(&message);
                    assert!(!copies || buffer.starts_with(&message), "a torn copy");
                    kept.push(message);
                    (kept.len() > 20).then(|| kept.swap_remove(random.usize(..20)));
                }
                Err(error) if error.kind() == PeerLost => deaths += 1,
                Err(error) if error.kind() == TimedOut && all_dead => break,
                Err(error) => assert_eq!(error.kind(), TimedOut, "{error}"),
            }
        }
        killer.join().unwrap();
        // One that is killed while opening may go unreported, but then it had sent nothing.
        assert!(
            (sequences.0.len() as u64..=kills_in_a_batch()).contains(&deaths) && rx.senders() == 0
        );
        assert!(
            sequences.0.len() as u64 > kills_in_a_batch() / 4,
            "only {} senders got to send",
            sequences.0.len()
        );
        drop(kept);
        assert_no_leak(fds, 1);
    }));
}

#[test]
fn killed_receivers_never_hang_their_senders_or_leak() {
    let receiver = program(|address| {
        let (mut rx, mut sequences) = (Receiver::open(address).unwrap(), Sequences::default());
        say("open");
        loop {
            sequences.check_next(&rx.recv().unwrap());
        }
    });
    in_batches(&program(|seed| {
        let mut random = fastrand::Rng::with_seed(seed.parse().unwrap());
        let (name, fds) = (Name::shm(), open_fds());
        for _ in 0..kills_in_a_batch() {
            let mut receiver = receiver.start(&name.with(&options(&mut random)));
            receiver.hear();
            let senders = [(); 2].map(|()| {
                let (tx, id) =
                    (Sender::open(name.with(&options(&mut random))).unwrap(), random.u64(..));
                std::thread::spawn(move || send_until_error(tx, id))
            });
            let most = random.choice([300, 8000]).unwrap();
            std::thread::sleep(Duration::from_micros(random.u64(..most)));
            receiver.kill();
            for sender in senders {
                assert_eq!(sender.join().unwrap().kind(), PeerLost);
            }
        }
        assert_no_leak(fds, 0);
    }));
}

#[test]
fn killed_publishers_and_subscribers_never_tear_miscount_hang_or_leak() {
    const QUEUE_OPTIONS: [&str; 5] =
        ["", "depth=1", "depth=7", "overflow=block", "overflow=block&depth=3"];
    fn publish(publisher: &mut Publisher, bytes: &[u8]) {
        match bytes[0] % 10 {
            0 => publisher
                .loan(bytes.len())
                .and_then(|loan| publisher.send_loan(filled(loan, bytes))),
            _ => publisher.send(bytes),
        }
        .unwrap();
    }
    let victim = program(|argument| {
        let (id, address) = argument.split_once(' ').unwrap();
        let id: u64 = id.parse().unwrap();
        say("opening");
        if id.is_multiple_of(2) {
            let mut publisher = Publisher::open(address).unwrap();
            messages(id).for_each(|bytes| publish(&mut publisher, &bytes));
        }
        let (mut subscriber, mut sequences) =
            (Subscriber::open(address).unwrap(), Sequences::default());
        let mut kept = std::collections::VecDeque::new();
        loop {
            match subscriber.recv() {
                Ok(message) => {
                    // It joins each publisher in mid-stream.
                    let (id, number) = checked(&message);
                    sequences.0.entry(id).or_insert(number - message.missed());
                    sequences.check_next(&message);
                    kept.push_back(message);
                    (kept.len() > 20).then(|| checked(&kept.pop_front().unwrap()));
                }
                Err(error) => assert!(matches!(error.kind(), PeerLost | Lagged), "{error}"),
            }
        }
    });
    in_batches(&program(|seed| {
        let mut random = fastrand::Rng::with_seed(seed.parse().unwrap());
        let (name, fds) = (Name::shm(), open_fds());
        let survivors = ["overflow=block", "depth=2"].map(|options| {
            let mut subscriber = Subscriber::open(name.with(options)).unwrap();
            std::thread::spawn(move || {
                let (mut sequences, mut deaths) = (Sequences::default(), 0);
                loop {
                    match subscriber.recv_timeout(TIMEOUT) {
                        Ok(message) => sequences.check_next(&message),
                        Err(error) if error.kind() == PeerLost => deaths += 1,
                        Err(error) => break assert_eq!(error.kind(), Closed, "{error}"),
                    }
                }
                assert!(
                    deaths + 1 >= sequences.0.len()
                        && sequences.0.len() as u64 > kills_in_a_batch() / 16
                );
                assert!(options != "overflow=block" || subscriber.missed() == 0);
                sequences.0[&1]
            })
        });
        let mut publisher = Publisher::open(&name).unwrap();
        let killer = kill_at_random(&mut random, |random| {
            let (options, retain) =
                (random.choice(QUEUE_OPTIONS).unwrap(), random.choice([0, 0, 5]).unwrap());
            let (wait, memory) = (
                random.choice(WAITS).unwrap(),
                random.choice(["", "memory=posix", "reserve=1MiB"]).unwrap(),
            );
            let address = name.with(&format!("{wait}&{memory}&{options}&retain={retain}"));
            victim.command(&format!("{} {address}", random.u64(2..)))
        });
        let running = messages(1).take_while(|_| !killer.is_finished());
        let sent = running.map(|bytes| publish(&mut publisher, &bytes)).count();
        killer.join().unwrap();
        assert_eq!(publisher.subscribers().unwrap(), 2);
        drop(publisher);
        assert_eq!(survivors.map(|survivor| survivor.join().unwrap()), [sent as u64; 2]);
        assert_no_leak(fds, 0);
    }));
}

#[test]
fn killed_clients_and_servers_never_mix_replies_up_hang_or_leak() {
    /// Answers in a shuffled order, until `done`.
    fn serve(mut server: Server, done: impl Fn() -> bool) -> Server {
        let mut pending = Vec::new();
        loop {
            let idle = done();
            match server.recv_timeout(Duration::from_micros(if pending.is_empty() {
                20_000
            } else {
                0
            })) {
                Ok(request) => pending.push(request),
                Err(error) if pending.is_empty() && idle => {
                    break assert_eq!(error.kind(), TimedOut);
                }
                Err(error) => assert_eq!(error.kind(), TimedOut, "{error}"),
            }
            if pending.len() > 4 || (!pending.is_empty() && fastrand::bool()) {
                let request = pending.swap_remove(fastrand::usize(..pending.len()));
                match checked(&request).1 % 10 {
                    0 => drop(request),
                    1 => request
                        .loan(request.len())
                        .map(|loan| filled(loan, &request))
                        .and_then(|loan| request.reply_loan(loan))
                        .unwrap(),
                    _ => request.reply(&request).unwrap(),
                }
            }
        }
        server
    }
    /// Calls three at a time, until the server is lost.
    fn call_until_lost(client: &mut Client, id: u64) -> nearwire::ErrorKind {
        let mut requests = messages(id);
        loop {
            let calls = [(); 3]
                .map(|()| requests.next().map(|bytes| (client.start(&bytes), bytes)).unwrap());
            let outcomes = calls.map(|(call, bytes)| {
                match call.and_then(|call| client.wait_timeout(call, TIMEOUT)) {
                    Ok(reply) => {
                        assert!(*reply == bytes, "another call's reply");
                        None
                    }
                    Err(error)
                        if error.kind() == Unanswered && checked(&bytes).1.is_multiple_of(10) =>
                    {
                        None
                    }
                    Err(error) => Some(error.kind()),
                }
            });
            if let Some(kind) = outcomes.into_iter().flatten().next() {
                return kind;
            }
        }
    }
    let client = program(|address| {
        say("opening");
        panic!("{:?}", call_until_lost(&mut Client::open(address).unwrap(), fastrand::u64(..)));
    });
    let server = program(|address| {
        let server = Server::open(address).unwrap();
        say("open");
        serve(server, || false);
    });
    in_batches(&program(|seed| {
        let mut random = fastrand::Rng::with_seed(seed.parse().unwrap());
        let (name, fds) = (Name::shm(), open_fds());
        if seed.parse::<u64>().unwrap().is_multiple_of(2) {
            let server = Server::open(&name).unwrap();
            let killer =
                kill_at_random(&mut random, |random| client.command(&name.with(&options(random))));
            assert_eq!(serve(server, || killer.is_finished()).clients(), 0);
            killer.join().unwrap();
        } else {
            let mut survivor = None;
            for _ in 0..kills_in_a_batch() {
                let mut server = server.start(&name.with(&options(&mut random)));
                server.hear();
                let open = || Client::open(name.with("connect_timeout=1ms")).unwrap();
                let (client, id) = (survivor.get_or_insert_with(open), random.u64(..));
                assert_eq!(kind(client.call(&messages(id).next().unwrap())), Unanswered);
                std::thread::scope(|scope| {
                    let calls = scope.spawn(|| call_until_lost(client, id));
                    let most = random.choice([300, 8000]).unwrap();
                    std::thread::sleep(Duration::from_micros(random.u64(..most)));
                    server.kill();
                    assert!(matches!(calls.join().unwrap(), PeerLost | NotFound));
                });
            }
        }
        assert_no_leak(fds, 0);
    }));
}
