//! Publishers and subscribers.

use std::time::Duration;

use nearwire::ErrorKind::*;
use nearwire::{Message, Publisher, Subscriber};

use crate::support::*;

/// A message that fits in the ring, one that is copied out of the pool, and one that is read there.
pub const SIZES: [usize; 3] = [8, 1000, 20_000];
pub const FRAME: usize = 1920 * 1080 * 3;

#[track_caller]
pub fn next(subscriber: &mut Subscriber) -> Message {
    subscriber.recv_timeout(TIMEOUT).unwrap()
}

/// The number of each message that is there now, and how many were missed before it.
pub fn all(subscriber: &mut Subscriber) -> Vec<(u64, u64)> {
    let read = |message: Message| {
        assert!(*message == numbered(number(&message), message.len()), "a torn message");
        (number(&message), message.missed())
    };
    std::iter::from_fn(|| subscriber.try_recv().unwrap()).map(read).collect()
}

pub fn publish(publisher: &mut Publisher, numbers: std::ops::Range<u64>, len: usize) {
    numbers.for_each(|number| publisher.send(&numbered(number, len)).unwrap());
}

#[test]
fn every_subscriber_gets_every_publishers_messages_whoever_came_first() {
    let name = Name::shm();
    let early = Subscriber::open(&name).unwrap();
    let mut publishers = [(); 2].map(|()| Publisher::open(&name).unwrap());
    let mut subscribers = [early, Subscriber::open(name.with("overflow=block&copy")).unwrap()];
    for len in [0, 1, 56, 57, 8192, 8193, 3 << 20] {
        for (publisher, tag) in publishers.iter_mut().zip(0..) {
            publisher.send_tagged(tag, &pattern(len, len)).unwrap();
            let mut loan = publisher.loan(len + 100_000).unwrap();
            loan.truncate(len);
            loan.set_tag(tag);
            loan.copy_from_slice(&pattern(len, len));
            publisher.send_loan(loan).unwrap();
            for subscriber in &mut subscribers {
                for message in [next(subscriber), next(subscriber)] {
                    assert!(*message == pattern(len, len));
                    assert_eq!((message.tag(), message.missed()), (tag, 0));
                }
            }
        }
    }
    drop(publishers);
    for subscriber in &mut subscribers {
        assert_eq!(kind(subscriber.recv_timeout(TIMEOUT)), Closed);
        assert!(subscriber.try_recv().unwrap().is_none());
    }
}

#[test]
fn what_is_published_after_a_subscriber_opens_always_reaches_it() {
    let name = Name::shm();
    let mut publisher = Publisher::open(&name).unwrap();
    for number in 0..100 {
        publisher.send(b"too early").unwrap();
        let mut subscriber = Subscriber::open(&name).unwrap();
        publish(&mut publisher, number..number + 1, 8);
        assert_eq!(all(&mut subscriber), [(number, 0)]);
    }
}

#[test]
fn a_slow_subscriber_keeps_exactly_the_newest_and_counts_the_rest() {
    for len in SIZES {
        for depth in [1, 2, 5, 128, 300] {
            let name = Name::shm();
            let mut subscriber = Subscriber::open(name.with(&format!("depth={depth}"))).unwrap();
            let (mut publisher, mut sent) = (Publisher::open(&name).unwrap(), 0);
            for extra in [0, 1, 2000] {
                publish(&mut publisher, sent..sent + depth + extra, len);
                sent += depth + extra;
                let mut newest: Vec<_> = (sent - depth..sent).map(|number| (number, 0)).collect();
                newest[0].1 = extra;
                assert_eq!(all(&mut subscriber), newest, "{len} bytes, depth {depth}");
            }
            assert_eq!(subscriber.missed(), 2001);
        }
    }
}

#[test]
fn of_100_000_unpaced_messages_each_is_received_or_counted() {
    const COUNT: u64 = 100_000;
    let len =
        |number: u64| if number.is_multiple_of(5) { SIZES[number as usize / 5 % 3] } else { 32 };
    let subscriber = program(|address| {
        let (mut subscriber, mut expected, mut received) =
            (Subscriber::open(address).unwrap(), 0, 0);
        loop {
            let message = match subscriber.recv() {
                Ok(message) => message,
                Err(error) if error.kind() == Lagged => continue,
                Err(_) => break,
            };
            expected += message.missed();
            assert!(*message == numbered(expected, len(expected)));
            (expected, received) = (expected + 1, received + 1);
        }
        assert_eq!((received + subscriber.missed(), expected), (COUNT, COUNT));
        say(received);
    });
    let name = Name::shm();
    let options = [
        "overflow=block",
        "overflow=block&depth=2&wait=sleep",
        "",
        "depth=1",
        "depth=9&wait=sleep",
    ];
    let subscribers = options.map(|options| subscriber.start(&name.with(options)));
    let mut publisher = Publisher::open(&name).unwrap();
    publisher.wait_for_subscribers_timeout(options.len(), TIMEOUT).unwrap();
    (0..COUNT).for_each(|number| publisher.send(&numbered(number, len(number))).unwrap());
    drop(publisher);
    assert_eq!(subscribers.each_ref().map(Process::hear)[..2], ["100000"; 2]);
}

#[test]
fn fifteen_messages_of_a_publisher_that_exits_at_once_all_arrive() {
    let publisher = program(|argument| {
        let (len, address) = argument.split_once(' ').unwrap();
        let mut publisher = Publisher::open(address).unwrap();
        say("open");
        publisher.wait_for_subscribers(1).unwrap();
        publish(&mut publisher, 0..15, len.parse().unwrap());
    });
    for len in SIZES.into_iter().chain([FRAME]) {
        let name = Name::shm();
        let mut publisher = publisher.start(&format!("{len} {}", &*name));
        publisher.hear();
        let mut subscriber = Subscriber::open(&name).unwrap();
        publisher.succeeds();
        (0..15).for_each(|number| assert!(*next(&mut subscriber) == numbered(number, len)));
        assert_eq!(kind(subscriber.recv_timeout(TIMEOUT)), Closed);
    }
}

#[test]
fn a_killed_publisher_is_reported_and_its_successor_is_picked_up() {
    let publisher = program(|address| {
        let mut publisher = Publisher::open(address).unwrap();
        publish(&mut publisher, 0..1, 20_000);
        publisher.loan(20_000).unwrap().fill(9);
        say("sent");
        wait_to_proceed();
    });
    for wait in WAITS {
        let name = Name::shm();
        let mut subscriber = Subscriber::open(name.with(wait)).unwrap();
        for _ in 0..3 {
            let mut publisher = publisher.start(&name);
            publisher.hear();
            let killer = std::thread::spawn(move || publisher.kill());
            let message = next(&mut subscriber);
            let error = subscriber.recv_timeout(TIMEOUT).unwrap_err();
            assert!(
                error.kind() == PeerLost && error.to_string().contains("the publisher (process")
            );
            assert!(*message == numbered(0, 20_000));
            killer.join().unwrap();
        }
    }
}

#[test]
fn killing_and_restarting_one_of_three_subscribers_costs_the_others_nothing() {
    let victim = program(|argument| {
        let (to_hold, address) = argument.split_once(' ').unwrap();
        let mut subscriber = Subscriber::open(address).unwrap();
        let _held: Vec<_> = (0..to_hold.parse().unwrap()).map(|_| next(&mut subscriber)).collect();
        say("holding");
        while subscriber.recv().is_ok() {}
    });
    let steady = program(|address| {
        let (mut subscriber, mut received) = (Subscriber::open(address).unwrap(), 0);
        while let Ok(message) = subscriber.recv() {
            assert!(*message == numbered(received, 100_000));
            received += 1;
        }
        say(received);
    });
    in_own_process(|| {
        let (name, mut random) = (Name::shm(), fastrand::Rng::with_seed(1));
        let steady = [(); 2].map(|()| steady.start(&name.with("overflow=block&depth=8")));
        let mut publisher = Publisher::open(&name).unwrap();
        publisher.wait_for_subscribers(2).unwrap();
        let (fds, mut sent) = (open_fds(), 0);
        for _ in 0..60 {
            let address = name.with(random.choice(["depth=8", "depth=8&overflow=block"]).unwrap());
            let mut victim = victim.start(&format!("{} {address}", random.usize(..20)));
            let delay = Duration::from_micros(random.u64(..3000));
            let killer = std::thread::spawn(move || {
                victim.hear();
                std::thread::sleep(delay);
                victim.kill();
            });
            while !killer.is_finished() {
                publish(&mut publisher, sent..sent + 1, 100_000);
                sent += 1;
            }
            killer.join().unwrap();
            assert_eq!(publisher.subscribers().unwrap(), 2);
            // What one victim can pin is under 4 MB, and the pool grows by doubling.
            assert!(mapped() < 12 << 20, "{} bytes", mapped());
        }
        until(|| (open_fds() < fds + 10).then_some(()));
        drop(publisher);
        assert_eq!(steady.each_ref().map(Process::hear), [(); 2].map(|()| sent.to_string()));
    });
}

#[test]
fn a_blocking_subscriber_holds_the_publisher_back_and_nobody_gets_a_refused_message() {
    for len in SIZES {
        let name = Name::shm();
        let mut lossy = Subscriber::open(&name).unwrap();
        let mut lossless = Subscriber::open(name.with("overflow=block&depth=3")).unwrap();
        let mut publisher = Publisher::open(&name).unwrap();
        publish(&mut publisher, 0..3, len);
        assert_eq!(kind(publisher.try_send(&numbered(9, len))), Full);
        assert_eq!(
            kind(publisher.send_timeout(&numbered(9, len), Duration::from_millis(5))),
            TimedOut
        );
        drop(next(&mut lossless));
        publisher.try_send(&numbered(3, len)).unwrap();
        assert_eq!(all(&mut lossy), [0, 1, 2, 3].map(|number| (number, 0)));
        assert_eq!(all(&mut lossless), [1, 2, 3].map(|number| (number, 0)));
    }
}

#[test]
fn a_batch_is_published_in_order_and_one_with_a_message_too_large_publishes_nothing() {
    for options in ["max_message=30000", "max_message=30000&retain=1"] {
        let name = Name::shm();
        let mut subscriber = Subscriber::open(&name).unwrap();
        let mut publisher = Publisher::open(name.with(options)).unwrap();
        assert_eq!(kind(publisher.send_batch(&[numbered(9, 8), numbered(9, 30_001)])), TooLarge);
        publisher.send_batch(&[0, 1, 2].map(|n| numbered(n as u64, SIZES[n]))).unwrap();
        publisher.flush_timeout(Duration::ZERO).unwrap();
        assert_eq!(all(&mut subscriber), [(0, 0), (1, 0), (2, 0)]);
    }
}

#[test]
fn a_tagged_try_send_is_refused_until_the_full_subscriber_closes() {
    let name = Name::shm();
    let mut other = Subscriber::open(&name).unwrap();
    let full = Subscriber::open(name.with("overflow=block&depth=1")).unwrap();
    let mut publisher = Publisher::open(&name).unwrap();
    publisher.try_send_tagged(1, b"never taken").unwrap();
    assert_eq!(kind(publisher.try_send_tagged(2, b"")), Full);
    full.close().unwrap();
    assert_eq!(publisher.subscribers().unwrap(), 1);
    publisher.try_send_tagged(3, b"").unwrap();
    assert_eq!([next(&mut other).tag(), next(&mut other).tag()], [1, 3]);
}

#[test]
fn a_blocked_publisher_goes_on_when_its_subscriber_dies_or_closes() {
    let subscriber = program(|address| {
        let mut subscriber = Subscriber::open(address).unwrap();
        let _held = next(&mut subscriber);
        wait_to_proceed();
        drop(subscriber);
        wait_to_proceed();
    });
    for (wait, dies) in WAITS.into_iter().flat_map(|wait| [(wait, true), (wait, false)]) {
        let name = Name::shm();
        let mut subscriber = subscriber.start(&name.with("overflow=block&depth=1"));
        let mut publisher = Publisher::open(name.with(wait)).unwrap();
        publisher.wait_for_subscribers(1).unwrap();
        publish(&mut publisher, 0..2, 20_000);
        std::thread::scope(|scope| {
            scope.spawn(|| if dies { subscriber.kill() } else { subscriber.proceed() });
            let start = std::time::Instant::now();
            publisher.send_timeout(b"next", TIMEOUT).unwrap();
            assert!(start.elapsed() < TIMEOUT);
        });
        assert_eq!(publisher.subscribers().unwrap(), 0);
    }
}

#[test]
fn late_joiners_get_the_retained_messages_from_an_idle_publisher() {
    let publisher = program(|address| {
        let mut publisher = Publisher::open(address).unwrap();
        (0..10).for_each(|number| {
            publish(&mut publisher, number..number + 1, SIZES[number as usize % 3])
        });
        say("idle");
        wait_to_proceed();
        publish(&mut publisher, 10..11, 8);
    });
    let name = Name::shm();
    let mut publisher = publisher.start(&name.with("retain=4"));
    publisher.hear();
    let options = [("", 6), ("depth=1", 9), ("depth=1&overflow=block", 6)];
    let subscribers = options.map(|(options, first)| {
        let mut subscriber = Subscriber::open(name.with(options)).unwrap();
        for number in first..10 {
            assert!(*next(&mut subscriber) == numbered(number, SIZES[number as usize % 3]));
        }
        subscriber
    });
    publisher.proceed();
    for mut subscriber in subscribers {
        assert_eq!((number(&next(&mut subscriber)), subscriber.missed()), (10, 0));
    }
    publisher.succeeds();
}

#[test]
fn only_retain_starts_a_thread() {
    in_own_process(|| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let (name, before) = (Name::shm(), threads());
        let _plain = (Publisher::open(&name).unwrap(), Subscriber::open(&name).unwrap());
        assert_eq!(threads(), before);
        let retaining = Publisher::open(name.with("retain=1")).unwrap();
        assert_eq!(threads(), before + 1);
        drop(retaining);
        until(|| (threads() == before).then_some(()));
    });
}

#[test]
fn limits_and_wrong_addresses_are_named() {
    let name = Name::shm();
    let mut subscriber = Subscriber::open(name.with("max_message=10")).unwrap();
    let mut publisher = Publisher::open(name.with("max_message=30000")).unwrap();
    assert_eq!(kind(publisher.send(&[0; 30_001])), TooLarge);
    assert_eq!(kind(publisher.wait_for_subscribers_timeout(2, Duration::from_millis(1))), TimedOut);
    for len in [11, 1000, 20_000] {
        publish(&mut publisher, 0..1, len);
        publish(&mut publisher, 1..2, 10);
        assert_eq!(kind(subscriber.try_recv()), TooLarge);
        assert_eq!(all(&mut subscriber), [(1, 1)]);
    }
    assert_eq!(kind(Publisher::open("unix://@topic")), Unsupported);
    assert_eq!(kind(Subscriber::open(name.with("depth=0"))), InvalidAddress);
    let error = nearwire::Sender::open(name.with("connect_timeout=0s")).unwrap_err();
    assert!(error.to_string().contains("a topic's"), "{error}");
}

#[test]
fn a_forked_child_cannot_use_or_disturb_a_topic() {
    in_own_process(|| {
        let name = Name::shm();
        let mut ends = Some((
            Publisher::open(name.with("retain=1")).unwrap(),
            Subscriber::open(&name).unwrap(),
        ));
        join(fork(|| {
            let (mut publisher, mut subscriber) = ends.take().unwrap();
            assert_eq!((kind(publisher.send(b"")), kind(subscriber.try_recv())), (Forked, Forked));
        }));
        let (mut publisher, mut subscriber) = ends.unwrap();
        publish(&mut publisher, 0..1, 8);
        assert_eq!(number(&next(&mut subscriber)), 0);
        assert_eq!(number(&next(&mut Subscriber::open(&name).unwrap())), 0);
    });
}

#[test]
fn the_last_to_leave_removes_the_topic_with_what_the_killed_left() {
    let victim = program(|address| {
        let _ends = (Publisher::open(address).unwrap(), Subscriber::open(address).unwrap());
        say("open");
        wait_to_proceed();
    });
    let visitor = program(|address| {
        for _ in 0..100 {
            drop((Subscriber::open(address).unwrap(), Publisher::open(address).unwrap()));
        }
    });
    let directory = tempfile::tempdir().unwrap();
    let start = |program: &Program| {
        Process::start(program.command("shm://a/b").env("NEARWIRE_DIR", directory.path()))
    };
    let mut victim = start(&victim);
    victim.hear();
    victim.kill();
    [(); 4].map(|()| start(&visitor)).iter_mut().for_each(Process::succeeds);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_publisher_that_has_sent_nothing_counts_until_it_closes_or_dies() {
    let idle = program(|address| {
        let _publisher = Publisher::open(address).unwrap();
        say("open");
        wait_to_proceed();
    });
    for dies in [false, true] {
        let name = Name::shm();
        let mut idle = idle.start(&name);
        idle.hear();
        let mut subscriber = Subscriber::open(&name).unwrap();
        drop(Publisher::open(&name).unwrap());
        assert_eq!(kind(subscriber.recv_timeout(Duration::from_millis(20))), TimedOut);
        if dies {
            idle.kill();
            assert_eq!(kind(subscriber.recv_timeout(TIMEOUT)), PeerLost);
        } else {
            idle.proceed();
            idle.succeeds();
        }
        assert_eq!(kind(subscriber.recv_timeout(TIMEOUT)), Closed);
        assert!(subscriber.try_recv().unwrap().is_none());
    }
}
