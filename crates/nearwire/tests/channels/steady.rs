//! Senders at a steady rate, whose receivers wake early, and ends that sleep for every message.

use std::time::{Duration, Instant};

use nearwire::ErrorKind::*;
use nearwire::{Client, Publisher, Receiver, Sender, Server, Subscriber, WaitSet};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;
use crate::topics;

/// Longer than a timer tick, and long enough to count as steady on a machine that is not idle.
const PERIOD: Duration = Duration::from_millis(11);
/// More messages than it takes to learn a rate, and to move the wake-ups to an eventfd.
const LEARNED: u64 = 24;

/// Yields the numbers from 0, each at its time.
fn paced(period: Duration) -> impl Iterator<Item = u64> {
    let start = Instant::now();
    (0..).inspect(move |&number| {
        std::thread::sleep(
            (start + period * number as u32).saturating_duration_since(Instant::now()),
        )
    })
}

#[test]
fn every_kind_of_receiver_gets_all_from_a_steady_sender_and_learns_of_its_death() {
    let sender = program(|argument| {
        let (pattern, address) = argument.split_once(' ').unwrap();
        type Send = Box<dyn FnMut(&[u8])>;
        let mut send: Send = match pattern {
            "topic" => {
                let mut publisher = Publisher::open(address).unwrap();
                Box::new(move |message| publisher.send(message).unwrap())
            }
            "service" => {
                let mut client = Client::open(address).unwrap();
                Box::new(move |message| assert_eq!(*client.call(message).unwrap(), *message))
            }
            _ => {
                let mut tx = Sender::open(address).unwrap();
                Box::new(move |message| tx.send(message).unwrap())
            }
        };
        for number in paced(Duration::from_millis(2)) {
            send(&numbered(number, topics::SIZES[number as usize % 3]));
        }
    });
    let mut random = fastrand::Rng::with_seed(1);
    // It kills the sender at any point of a period, and receives until there is an error.
    let mut follow = |pattern, name: &Name, recv: &mut dyn FnMut() -> nearwire::Result<Vec<u8>>| {
        let mut sender = sender.start(&format!("{pattern} {}", &**name));
        let mut numbers = 0..;
        let mut check = |message: Vec<u8>| {
            let number = numbers.next().unwrap();
            assert!(message == numbered(number, topics::SIZES[number as usize % 3]), "{pattern}");
        };
        (0..2 * LEARNED).for_each(|_| check(recv().unwrap()));
        let delay = Duration::from_micros(random.u64(..4000));
        std::thread::scope(|scope| {
            scope.spawn(|| (std::thread::sleep(delay), sender.kill()));
            std::iter::repeat_with(|| recv().map(&mut check)).find_map(Result::err).unwrap().kind()
        })
    };
    for _ in 0..3 {
        let name = Name::shm();
        let (mut rx, mut set) = (Receiver::open(&name).unwrap(), WaitSet::new());
        let mut direct = || Ok(rx.recv_timeout(TIMEOUT)?.to_vec());
        assert_eq!(follow("channel", &name, &mut direct), PeerLost);
        let mut in_set = || {
            set.wait_timeout(&mut [&mut rx], TIMEOUT)?;
            Ok(rx.try_recv()?.unwrap().to_vec())
        };
        assert_eq!(follow("channel", &name, &mut in_set), PeerLost);
        drop(rx);

        let mut subscriber = Subscriber::open(name.with("overflow=block")).unwrap();
        let mut subscribed = || Ok(subscriber.recv_timeout(TIMEOUT)?.to_vec());
        assert_eq!(follow("topic", &name, &mut subscribed), PeerLost);

        // A server is not told of a death, and only has one client fewer.
        let (mut server, mut has_served) = (Server::open(&name).unwrap(), false);
        let mut serve = || loop {
            match server.recv_timeout(PERIOD) {
                Ok(request) => {
                    has_served = true;
                    return request.reply(&request).map(|()| request.to_vec());
                }
                Err(error) if has_served && server.clients() == 0 => return Err(error),
                Err(error) => assert_eq!(error.kind(), TimedOut),
            }
        };
        assert_eq!(follow("service", &name, &mut serve), TimedOut);
    }
}

#[test]
fn a_steady_sender_that_pauses_or_changes_its_rate_is_still_heard() {
    let (mut tx, mut rx) = nearwire::channel("shm").unwrap();
    std::thread::scope(|scope| {
        for period in [2, 1, 5].map(Duration::from_millis) {
            let sending = scope.spawn(move || {
                let numbers = paced(period).take(LEARNED as usize);
                numbers.for_each(|number| tx.send(&numbered(number, 64)).unwrap());
                tx
            });
            (0..LEARNED).for_each(|expected| assert_eq!(number(&next(&mut rx)), expected));
            // The next message is due within this timeout, and does not come.
            assert_eq!(kind(rx.recv_timeout(3 * period)), TimedOut);
            tx = sending.join().unwrap();
        }
    });
}

#[test]
fn a_steady_publisher_gives_a_new_subscriber_the_very_next_message_once() {
    std::thread::scope(|scope| {
        for (len, options) in
            topics::SIZES.into_iter().flat_map(|len| [(len, ""), (len, "retain=1")])
        {
            scope.spawn(move || {
                let name = Name::shm();
                let mut early = Subscriber::open(&name).unwrap();
                let mut publisher = Publisher::open(name.with(options)).unwrap();
                let mut late = None;
                for number in paced(PERIOD).take(LEARNED as usize + 3) {
                    if number == LEARNED {
                        late = Some(Subscriber::open(name.with("overflow=block")).unwrap());
                    }
                    publisher.send(&numbered(number, len)).unwrap();
                }
                let from =
                    |first| (first..LEARNED + 3).map(|number| (number, 0)).collect::<Vec<_>>();
                assert_eq!(topics::all(&mut early), from(0));
                let retained = u64::from(!options.is_empty());
                assert_eq!(topics::all(&mut late.unwrap()), from(LEARNED - retained));
            });
        }
    });
}

#[test]
fn a_steady_publisher_that_cannot_admit_a_subscriber_says_so_and_skips_nothing() {
    in_own_process(|| {
        let name = Name::shm();
        let mut early = Subscriber::open(&name).unwrap();
        let mut publisher = Publisher::open(&name).unwrap();
        for number in paced(PERIOD).take(LEARNED as usize) {
            publisher.send(&numbered(number, 1000)).unwrap();
        }
        let mut late = Subscriber::open(&name).unwrap();
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
        // A message that has gone before the check is not taken back, and the next send fails.
        let sent = u64::from(publisher.send(&numbered(LEARNED, 1000)).is_ok());
        let refused = [(); 2].map(|()| publisher.send(b"refused"));
        setrlimit(Resource::Nofile, limit).unwrap();
        assert_eq!(refused.map(kind), [Exhausted; 2]);
        let last = LEARNED + sent;
        publisher.send(&numbered(last, 1000)).unwrap();
        let from = |first| (first..=last).map(|number| (number, 0)).collect::<Vec<_>>();
        assert_eq!((topics::all(&mut early), topics::all(&mut late)), (from(0), from(LEARNED)));
    });
}

#[test]
fn a_steady_publisher_that_is_dropped_without_free_descriptors_leaves_nobody_short() {
    let publisher = program(|address| {
        let mut publisher = Publisher::open(address).unwrap();
        for number in paced(PERIOD).take(LEARNED as usize) {
            publisher.send(&numbered(number, 1000)).unwrap();
        }
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(200), ..limit }).unwrap();
        let _all: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/").ok()).collect();
        say("full");
        wait_to_proceed();
        say(publisher.send(&numbered(LEARNED, 1000)).is_ok());
        drop(publisher);
    });
    let name = Name::shm();
    let _early = [(); 3].map(|()| Subscriber::open(&name).unwrap());
    let mut publisher = publisher.start(&name);
    publisher.hear();
    let mut late = Subscriber::open(&name).unwrap();
    publisher.proceed();
    // On a busy machine the rate may not have counted as steady. The send has then failed.
    if publisher.hear() == "true" {
        assert_eq!(number(&topics::next(&mut late)), LEARNED);
    }
    publisher.succeeds();
}

/// A thousand round trips between two threads that share one CPU.
fn round_trips_on_one_cpu(address: &str) {
    let mut here = rustix::thread::CpuSet::new();
    here.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &here).unwrap();
    let ((mut tx, mut theirs), (mut back, mut rx)) =
        (nearwire::channel(address).unwrap(), nearwire::channel(address).unwrap());
    let echo =
        std::thread::spawn(move || (0..1000).for_each(|_| back.send(&next(&mut theirs)).unwrap()));
    for expected in 0..1000 {
        tx.send(&numbered(expected, 32)).unwrap();
        assert_eq!(number(&next(&mut rx)), expected);
    }
    echo.join().unwrap();
}

#[test]
fn ends_on_one_cpu_never_yield_and_soon_wake_each_other_without_their_sockets() {
    let pair = program(round_trips_on_one_cpu);
    let count = |address, calls: [&str; 2]| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let trace = format!("--trace={}", calls.join(","));
        let strace = ["strace", "-f", "--seccomp-bpf", &trace, "-o", log.path().to_str().unwrap()];
        Process::start(&mut pair.wrapped(&strace, address)).succeeds();
        let log = std::fs::read_to_string(&log).unwrap();
        calls.map(|call| log.matches(&format!("{call}(")).count())
    };
    for address in ["shm", "shm?wait=sleep"] {
        let [yields, packets] = count(address, ["sched_yield", "sendto"]);
        assert!(yields == 0 && (1..100).contains(&packets), "{address}: {yields}, {packets}");
    }
    // An end that may not sleep has no other way to let its peer run.
    assert!(count("shm?wait=spin", ["sched_yield", "sendto"])[0] > 100);
}

#[test]
fn wake_ups_go_on_over_the_socket_if_either_side_cannot_have_an_eventfd() {
    let pair = program(round_trips_on_one_cpu);
    let full_receiver = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        say("open");
        next(&mut rx);
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
        for expected in 0..100 {
            say(expected);
            assert_eq!(number(&next(&mut rx)), expected);
        }
    });
    Process::start(&mut pair.wrapped(&refusing("eventfd2", "ENOSYS"), "shm")).succeeds();

    let name = Name::shm();
    let mut receiver = full_receiver.start(&name.with("wait=sleep"));
    receiver.hear();
    let mut tx = Sender::open(&name).unwrap();
    tx.send(b"first").unwrap();
    for number in paced(Duration::from_millis(1)).take(100) {
        receiver.hear();
        tx.send(&numbered(number, 8)).unwrap();
    }
    receiver.succeeds();
}
