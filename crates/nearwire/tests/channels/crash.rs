//! Kills senders and receivers at random moments while checksummed messages flow.
//!
//! `NEARWIRE_KILLS` sets the number of kills, half for each test, and `NEARWIRE_SEED` the seed.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::time::Duration;

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender};

use crate::stage::*;

/// Kills in one survivor's life, so that each stays well within its parent's patience.
const BATCH: u64 = 200;

fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().expect(variable))
}

fn in_batches(survivor: &Role) {
    let (kills, seed) = (setting("NEARWIRE_KILLS", 800) / 2, setting("NEARWIRE_SEED", 1));
    for batch in 0..kills.div_ceil(BATCH) {
        survivor.start(&(seed << 32 | batch).to_string()).succeeds();
    }
}

fn options(random: &mut fastrand::Rng) -> String {
    let wait = random.choice(WAITS).unwrap();
    let other = random.choice(["", "capacity=4KiB", "memory=posix"]).unwrap();
    format!("{wait}&{other}&connect_timeout=60s")
}

/// Sends messages of a checksum, the sender's id, a number and noise, until that fails.
fn pour(mut tx: Sender, id: u64) -> nearwire::Error {
    let (mut random, noise) = (fastrand::Rng::with_seed(id), pattern(0, 400_000));
    let send = |number: u64| {
        let most = random.choice([56, 56, 56, 300, 300, 9000, 9000, 400_000]).unwrap();
        let mut bytes = noise[..random.usize(20..most)].to_vec();
        bytes[4..20].copy_from_slice([id, number].map(u64::to_le_bytes).as_flattened());
        let sum = crc32fast::hash(&bytes[4..]);
        bytes[..4].copy_from_slice(&sum.to_le_bytes());
        match random.u8(..20) {
            0 => tx.send_with_fds(&bytes, &[std::io::stdin().as_fd()]),
            1 => tx.loan(bytes.len()).and_then(|mut loan| {
                loan.copy_from_slice(&bytes);
                tx.send_loan(loan)
            }),
            _ => tx.send(&bytes),
        }
    };
    (0..).map(send).find_map(Result::err).unwrap()
}

/// The next number from each sender.
#[derive(Default)]
struct Ledger(HashMap<u64, u64>);

impl Ledger {
    fn enter(&mut self, message: &[u8]) {
        assert_eq!(message[..4], crc32fast::hash(&message[4..]).to_le_bytes(), "a torn message");
        let field = |at: usize| u64::from_le_bytes(message[at..at + 8].try_into().unwrap());
        let expected = self.0.entry(field(4)).or_default();
        assert_eq!(field(12), *expected, "a lost, repeated or reordered message");
        *expected += 1;
    }
}

fn assert_no_leak(fds: usize) {
    // The threads that read the actors' output close their pipes a moment later.
    until(|| (open_fds() == fds).then_some(()));
    assert_eq!(shared_mappings(), []);
}

#[test]
fn killed_senders_never_tear_repeat_reorder_or_leak() {
    let sender = role(|argument| {
        let (id, address) = argument.split_once(' ').unwrap();
        say("opening");
        panic!("{}", pour(Sender::open(address).unwrap(), id.parse().unwrap()));
    });
    in_batches(&role(|seed| {
        let mut random = fastrand::Rng::with_seed(seed.parse().unwrap());
        let name = Name::shm();
        let mut rx = Receiver::open(name.with(&options(&mut random))).unwrap();
        let (fds, mut ledger, mut kept) = (open_fds(), Ledger::default(), Vec::new());
        let mut deaths = 0;
        std::thread::scope(|scope| {
            let mut commands: Vec<_> = (0..BATCH)
                .map(|_| {
                    sender.command(&format!(
                        "{} {}",
                        random.u64(..),
                        name.with(&options(&mut random))
                    ))
                })
                .collect();
            let mut chance = random.fork();
            let killer = scope.spawn(move || {
                let mut living = Vec::new();
                for command in &mut commands {
                    living.push(Actor::start(command));
                    living[living.len() - 1].hear();
                    let most = chance.choice([300, 8000]).unwrap();
                    std::thread::sleep(Duration::from_micros(chance.u64(..most)));
                    if living.len() == 3 {
                        living.swap_remove(chance.usize(..3)).kill();
                    }
                }
                living.iter_mut().for_each(Actor::kill);
            });
            loop {
                let all_dead = killer.is_finished();
                match rx.recv_timeout(Duration::from_millis(20)) {
                    Ok(message) => {
                        ledger.enter(&message);
                        kept.push(message);
                        (kept.len() > 20).then(|| kept.swap_remove(random.usize(..20)));
                    }
                    Err(error) if error.kind() == PeerLost => deaths += 1,
                    Err(error) if error.kind() == TimedOut && all_dead => break,
                    Err(error) => assert_eq!(error.kind(), TimedOut, "{error}"),
                }
            }
        });
        // One that is killed while opening may go unreported, but then it had sent nothing.
        assert!((ledger.0.len() as u64..=BATCH).contains(&deaths) && rx.senders() == 0);
        assert!(ledger.0.len() as u64 > BATCH / 4, "only {} senders got to send", ledger.0.len());
        drop(kept);
        assert_no_leak(fds);
    }));
}

#[test]
fn killed_receivers_never_hang_their_senders_or_leak() {
    let receiver = role(|address| {
        let (mut rx, mut ledger) = (Receiver::open(address).unwrap(), Ledger::default());
        say("open");
        loop {
            ledger.enter(&rx.recv().unwrap());
        }
    });
    in_batches(&role(|seed| {
        let mut random = fastrand::Rng::with_seed(seed.parse().unwrap());
        let (name, fds) = (Name::shm(), open_fds());
        for _ in 0..BATCH {
            let mut receiver = receiver.start(&name.with(&options(&mut random)));
            receiver.hear();
            let senders = [(); 2].map(|()| {
                let (tx, id) =
                    (Sender::open(name.with(&options(&mut random))).unwrap(), random.u64(..));
                std::thread::spawn(move || pour(tx, id))
            });
            let most = random.choice([300, 8000]).unwrap();
            std::thread::sleep(Duration::from_micros(random.u64(..most)));
            receiver.kill();
            for sender in senders {
                assert_eq!(sender.join().unwrap().kind(), PeerLost);
            }
        }
        assert_no_leak(fds);
    }));
}
