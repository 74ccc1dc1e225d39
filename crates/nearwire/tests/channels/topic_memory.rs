//! What topics do with memory, also when it is damaged or descriptors run out.

use nearwire::ErrorKind::*;
use nearwire::{Publisher, Subscriber};
use rustix::process::Signal;

use crate::support::*;
use crate::topics::{FRAME, SIZES, all, next, publish};

/// The shared memory that has pages behind it, in bytes.
fn resident() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

#[test]
fn a_large_payload_is_written_once_and_mapped_read_only() {
    in_own_process(|| {
        let name = Name::shm();
        let mut subscribers = [(); 8].map(|()| Subscriber::open(&name).unwrap());
        let mut publisher = Publisher::open(&name).unwrap();
        let mut frame = publisher.loan(FRAME).unwrap();
        frame.fill(7);
        publisher.send_loan(frame).unwrap();
        let frames = subscribers.each_mut().map(next);
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let places = frames.each_ref().map(|frame| {
            let line = maps
                .lines()
                .find(|line| line.starts_with(&format!("{:x}-", frame.as_ptr().addr())));
            let fields: Vec<_> = line.unwrap().split_whitespace().collect();
            assert!(frame.iter().all(|&byte| byte == 7));
            (fields[1], fields[4])
        });
        assert_eq!(places, [("r--s", places[0].1); 8]);
    });
}

#[test]
fn a_message_stays_as_it_is_after_its_subscriber_has_closed() {
    in_own_process(|| {
        let name = Name::shm();
        let (mut subscriber, mut publisher) =
            (Subscriber::open(&name).unwrap(), Publisher::open(&name).unwrap());
        let fds = open_fds();
        publish(&mut publisher, 1..4, 100_000);
        let held = next(&mut subscriber);
        drop(subscriber);
        assert_eq!(publisher.subscribers().unwrap(), 0);
        let loans: Vec<_> = (0..20).map(|_| publisher.loan(100_000).unwrap()).collect();
        loans.into_iter().for_each(|mut loan| loan.fill(0));
        assert!(*held == numbered(1, 100_000));
        let holding = open_fds();
        drop(held);
        publisher.subscribers().unwrap();
        assert!(open_fds() < holding.min(fds));
    });
}

#[test]
fn what_a_stopped_or_hoarding_subscriber_pins_is_bounded() {
    let stopped = program(|address| {
        let mut subscriber = Subscriber::open(address).unwrap();
        wait_to_proceed();
        assert_eq!(subscriber.recv().unwrap_err().missed(), Some(272));
        let kept = all(&mut subscriber);
        say(format!("{:?} {:?}", kept[0], kept[kept.len() - 1]));
    });
    let hoarder = program(|address| {
        let mut subscriber = Subscriber::open(address).unwrap();
        let kept: Vec<_> = (0..400).map(|_| next(&mut subscriber)).collect();
        assert!(
            kept.iter().zip(0..).all(|(message, number)| **message == numbered(number, 1 << 20))
        );
    });
    in_own_process(|| {
        let name = Name::shm();
        let (mut stopped, mut publisher) = (stopped.start(&name), Publisher::open(&name).unwrap());
        publisher.wait_for_subscribers(1).unwrap();
        stopped.signal(Signal::STOP);
        publish(&mut publisher, 0..400, 1 << 20);
        assert!(mapped() < (128 + 20) << 20, "{} bytes", mapped());
        stopped.signal(Signal::CONT);
        stopped.proceed();
        assert_eq!(stopped.hear(), "(272, 272) (399, 0)");
        stopped.succeeds();

        let mut hoarder = hoarder.start(&name.with("overflow=block&depth=2"));
        publisher.wait_for_subscribers(1).unwrap();
        publish(&mut publisher, 0..400, 1 << 20);
        assert!(mapped() < (256 + 20) << 20, "{} bytes", mapped());
        hoarder.succeeds();
    });
}

#[test]
fn memory_that_the_publisher_gives_back_is_freed_though_a_subscriber_is_idle() {
    in_own_process(|| {
        let name = Name::shm();
        let mut subscriber = Subscriber::open(name.with("depth=1")).unwrap();
        let mut publisher = Publisher::open(&name).unwrap();
        publish(&mut publisher, 0..1, 32 << 20);
        assert_eq!(all(&mut subscriber), [(0, 0)]);
        assert!(resident() >= 64 << 20);
        until(|| {
            publish(&mut publisher, 1..2, 8);
            (resident() < 1 << 20).then_some(())
        });
        publish(&mut publisher, 2..3, 20_000);
        assert_eq!(number(&next(&mut subscriber)), 2);
    });
}

#[test]
fn noise_over_a_broadcast_ring_never_crashes_or_hangs_either_side() {
    use std::os::unix::fs::FileExt;
    in_own_process(|| {
        let memory = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
        let (name, mut noticed) = (Name::shm(), 0);
        for seed in 0..400 {
            let mut random = fastrand::Rng::with_seed(seed);
            let options = random.choice(["depth=3", "depth=3&overflow=block"]).unwrap();
            let mut subscriber = Subscriber::open(name.with(options)).unwrap();
            let mut publisher = Publisher::open(&name).unwrap();
            // Noise in its position can make the publisher overrun a blocking subscriber, which
            // then rightly reports the gap.
            let is_final =
                |kind: &_| *kind != Full && !(*kind == Lagged && options.ends_with("block"));
            let mut errors = Vec::new();
            for _ in 0..80 {
                let step = match random.u8(..12) {
                    0 => {
                        let is_ring = |range: &std::ops::Range<_>| range.len() == 12_288 + 256 * 64;
                        let Some(ring) = shared_mappings().into_iter().find(is_ring) else {
                            break;
                        };
                        let word = random.choice([0, 128, 136, 256, 384, 392, 512, 4096]).unwrap();
                        let word =
                            if random.bool() { word } else { 12_288 + 8 * random.usize(..8 * 30) };
                        let noise = random.u64(..) >> random.choice([0, 42, 61]).unwrap();
                        memory
                            .write_all_at(&noise.to_le_bytes(), (ring.start + word) as u64)
                            .unwrap();
                        Ok(())
                    }
                    1..7 => publisher.try_send(&vec![0; random.choice(SIZES).unwrap()]),
                    _ => subscriber
                        .try_recv()
                        .map(|message| drop(message.map(|message| message.to_vec()))),
                };
                errors.extend(step.err().map(|error| error.kind()).filter(is_final));
            }
            drop(publisher);
            while errors.is_empty() {
                let error = subscriber.recv_timeout(TIMEOUT).err();
                errors.extend(error.map(|error| error.kind()).filter(is_final));
            }
            assert!(matches!(errors[0], Corrupt | Closed | PeerLost), "seed {seed}: {errors:?}");
            noticed += usize::from(errors[0] == Corrupt);
        }
        assert!(noticed > 50, "the noise hit only {noticed} times");
    });
}

#[test]
fn a_held_message_stays_as_it_is_after_its_connection_is_damaged() {
    use std::os::unix::fs::FileExt;
    // The subscriber's position, which the publisher reads, and the next stamp.
    const WORDS: [usize; 2] = [256, 12_288 + 64];
    in_own_process(|| {
        for word in WORDS {
            let name = Name::shm();
            let mut subscriber = Subscriber::open(name.with("depth=1&overflow=block")).unwrap();
            let mut publisher = Publisher::open(&name).unwrap();
            publish(&mut publisher, 1..2, 100_000);
            let held = next(&mut subscriber);
            let ring = shared_mappings().into_iter().find(|range| range.len() == 12_288 + 256 * 64);
            let memory = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
            memory.write_all_at(&[0xee; 8], (ring.unwrap().start + word) as u64).unwrap();
            let error = until(|| {
                let received = subscriber.try_recv();
                publish(&mut publisher, 2..3, 100_000);
                received.err()
            });
            assert_eq!((error.kind(), publisher.subscribers().unwrap()), (Corrupt, 0));
            let loans: Vec<_> = (0..20).map(|_| publisher.loan(100_000).unwrap()).collect();
            loans.into_iter().for_each(|mut loan| loan.fill(0));
            assert!(*held == numbered(1, 100_000));
        }
    });
}

#[test]
fn a_publisher_without_descriptors_says_so_and_loses_nothing() {
    let subscriber = program(|address| {
        let mut subscriber = Subscriber::open(address).unwrap();
        say("open");
        wait_to_proceed();
        assert_eq!(all(&mut subscriber), [(0, 0)]);
    });
    in_own_process(|| {
        let name = Name::shm();
        let mut publisher = Publisher::open(&name).unwrap();
        let mut subscriber = subscriber.start(&name);
        subscriber.hear();
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        let few = rustix::process::Rlimit { current: Some(64), ..limit };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, few).unwrap();
        let mut used_fds: Vec<_> =
            std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        // With each number of free descriptors, it tries more often than the subscriber's backlog holds.
        while let Some(errors) =
            (0..5000).map(|_| publisher.send(&numbered(0, 8)).err()).collect::<Option<Vec<_>>>()
        {
            assert!(errors.iter().all(|error| error.kind() == Exhausted), "{}", errors[0]);
            used_fds.pop().unwrap();
        }
        subscriber.proceed();
        subscriber.succeeds();
    });
}
