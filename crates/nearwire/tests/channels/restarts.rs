//! Subscribers that fall behind, and publishers that come and go meanwhile.

use nearwire::ErrorKind::*;
use nearwire::{ErrorKind, Publisher, Subscriber};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::*;
use crate::topics::{SIZES, next, publish};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Got(u64),
    Lag(u64),
    Ended(ErrorKind),
}
use Event::*;

/// All that waits for a subscriber.
pub fn pending_events(subscriber: &mut Subscriber) -> Vec<Event> {
    let read = |received: nearwire::Result<nearwire::Message>| match received {
        Ok(message) => {
            assert!(*message == numbered(number(&message), message.len()), "a torn message");
            Got(number(&message))
        }
        Err(error) => error.missed().map_or(Ended(error.kind()), Lag),
    };
    std::iter::from_fn(|| subscriber.try_recv().transpose()).map(read).collect()
}

fn got(numbers: std::ops::Range<u64>) -> Vec<Event> {
    numbers.map(Got).collect()
}

/// One short-lived publisher for each number.
fn publish_once_each(address: &str, numbers: std::ops::Range<u64>, len: usize) {
    for number in numbers {
        publish(&mut Publisher::open(address).unwrap(), number..number + 1, len);
    }
}

/// Checks that each of `count` messages came in order, or was counted exactly where it is missing.
#[track_caller]
fn assert_accounted(events: &[Event], count: u64) {
    let mut expected = 0;
    for &event in events {
        match event {
            Got(number) => assert_eq!(number, std::mem::replace(&mut expected, number + 1)),
            Lag(missed) => expected += missed,
            Ended(_) => {}
        }
    }
    assert_eq!(expected, count);
}

#[test]
fn a_plain_subscriber_is_told_of_each_gap_once_and_goes_on() {
    for (len, kept) in SIZES.into_iter().zip([1024, 1024, 500]) {
        let name = Name::shm();
        let mut subscriber = Subscriber::open(&name).unwrap();
        let mut publisher = Publisher::open(&name).unwrap();
        publish(&mut publisher, 0..kept, len);
        assert_eq!(pending_events(&mut subscriber), got(0..kept));
        for start in [0, 3000] {
            publish(&mut publisher, start..start + 3000, len);
            let error = subscriber.recv().unwrap_err();
            assert_eq!((error.kind(), error.missed()), (Lagged, Some(3000 - kept)));
            assert_eq!(next(&mut subscriber).missed(), 3000 - kept);
            assert_eq!(pending_events(&mut subscriber), got(start + 3001 - kept..start + 3000));
        }
        assert_eq!(subscriber.missed(), 2 * (3000 - kept));
    }
}

#[test]
fn a_publishers_options_count_for_subscribers_that_chose_none() {
    for (publishing, subscribing, sent, first) in [
        ("depth=3", "", 2000, 1997),
        ("depth=1500", "", 2000, 500),
        ("overflow=drop", "", 2000, 976),
        ("", "overflow=drop", 2000, 976),
        ("overflow=block", "", 1024, 0),
        ("overflow=block&depth=5", "", 5, 0),
        ("overflow=block&depth=5", "depth=2", 2000, 1998),
        ("depth=5", "overflow=block", 1024, 0),
    ] {
        let name = Name::shm();
        let mut subscriber = Subscriber::open(name.with(subscribing)).unwrap();
        let mut publisher = Publisher::open(name.with(publishing)).unwrap();
        let taken =
            (0..2000).take_while(|&number| publisher.try_send(&numbered(number, 8)).is_ok());
        assert_eq!(taken.count() as u64, sent, "{publishing} and {subscribing}");
        assert_eq!(
            pending_events(&mut subscriber),
            got(first..sent),
            "{publishing} and {subscribing}"
        );
    }
}

#[test]
fn a_publishers_messages_and_its_failure_come_before_its_successors() {
    for len in SIZES {
        for (options, is_admitted) in [("", false), ("", true), ("overflow=block", false)] {
            let name = Name::shm();
            let mut subscriber = Subscriber::open(name.with(options)).unwrap();
            let mut first = Publisher::open(&name).unwrap();
            if is_admitted {
                assert_eq!(pending_events(&mut subscriber), []);
            }
            publish(&mut first, 0..100, len);
            first.abort();
            publish(&mut Publisher::open(&name).unwrap(), 100..200, len);
            let mut third = Publisher::open(&name).unwrap();
            publish(&mut third, 200..300, len);
            let expected = [got(0..100), vec![Ended(PeerLost)], got(100..300)].concat();
            assert_eq!(pending_events(&mut subscriber), expected);
        }
    }
}

#[test]
fn depth_1_gives_the_newest_of_all_publishers_that_have_gone() {
    for (len, count) in [(8, 2), (8, 2000), (1000, 100), (200_000, 40)] {
        let name = Name::shm();
        let mut subscriber = Subscriber::open(name.with("depth=1")).unwrap();
        publish_once_each(&name, 0..count, len);
        let silent = Publisher::open(&name).unwrap();
        let newest = next(&mut subscriber);
        assert_eq!((number(&newest), subscriber.missed()), (count - 1, count - 1));
        assert_eq!(pending_events(&mut subscriber), []);
        drop(silent);

        publish_once_each(&name, 0..count, len);
        let mut live = Publisher::open(&name).unwrap();
        publish(&mut live, 7..9, len);
        assert_eq!(pending_events(&mut subscriber), [Got(8)]);
        assert_eq!(subscriber.missed(), 2 * count);
    }
}

#[test]
fn a_live_publisher_is_not_starved_by_those_that_come_and_go() {
    let name = Name::shm();
    let mut subscriber = Subscriber::open(&name).unwrap();
    let mut live = Publisher::open(&name).unwrap();
    publish(&mut live, 1000..1001, 8);
    publish(&mut Publisher::open(&name).unwrap(), 0..100, 8);
    assert!(pending_events(&mut subscriber)[..2].contains(&Got(1000)));
}

#[test]
fn a_subscriber_that_sleeps_through_many_runs_fails_no_publisher_and_gets_the_newest() {
    in_own_process(|| {
        // Root has no limit on descriptors in flight, but it would show in the subscriber's count.
        setrlimit(Resource::Nofile, Rlimit { current: Some(128), maximum: Some(128) }).unwrap();
        let name = Name::shm();
        let mut sleeper = Subscriber::open(&name).unwrap();
        publish_once_each(&name, 0..5000, 100);
        let mut live = Publisher::open(&name).unwrap();
        publish(&mut live, 5000..5001, 100);
        assert_eq!(live.subscribers().unwrap(), 1);
        let events = pending_events(&mut sleeper);
        assert_accounted(&events, 5001);
        assert_eq!(events.iter().filter(|event| !matches!(event, Got(_))).count(), 1);
        assert!(events.ends_with(&got(5001 - 1024..5001)));

        // The live one goes on, and connects once there is room.
        for number in 5001..5030 {
            publish(&mut live, number..number + 1, 100);
            assert!(*next(&mut sleeper) == numbered(number, 100));
        }
        assert_eq!(sleeper.publishers(), 1);
        drop(live);
        assert_eq!(kind(sleeper.recv_timeout(TIMEOUT)), Closed);
    });
}

#[test]
fn a_blocking_subscriber_that_sleeps_through_many_runs_holds_them_back_and_loses_nothing() {
    let name = Name::shm();
    let mut sleeper = Subscriber::open(name.with("overflow=block&depth=50")).unwrap();
    let send = |number| Publisher::open(&name).unwrap().try_send(&numbered(number, 1000));
    let sent = (0..1000).take_while(|&number| send(number).is_ok()).count() as u64;
    assert!((50..100).contains(&sent), "{sent}");
    assert_eq!(kind(send(sent)), Full);
    std::thread::scope(|scope| {
        let mut waiting = Publisher::open(&name).unwrap();
        scope.spawn(move || publish(&mut waiting, sent..500, 1000));
        (0..500).for_each(|number| assert!(*next(&mut sleeper) == numbered(number, 1000)));
    });
    assert_eq!((kind(sleeper.recv_timeout(TIMEOUT)), sleeper.missed()), (Closed, 0));
}

#[test]
fn a_publisher_that_may_drop_never_drops_what_a_blocking_one_left_for_a_sleeper() {
    let name = Name::shm();
    let mut sleeper = Subscriber::open(&name).unwrap();
    publish_once_each(&name.with("overflow=block"), 0..40, 100);
    publish(&mut Publisher::open(name.with("depth=1")).unwrap(), 40..5000, 100);
    Publisher::open(&name).unwrap().abort();
    let last = vec![Got(4999), Ended(PeerLost), Ended(Closed)];
    assert_eq!(pending_events(&mut sleeper), [got(0..40), last].concat());
}

#[test]
fn messages_kept_from_publishers_that_have_gone_cost_no_descriptors() {
    in_own_process(|| {
        let name = Name::shm();
        let (mut subscriber, mut kept) = (Subscriber::open(&name).unwrap(), Vec::new());
        let before = open_fds();
        for run in 0..50 {
            publish_once_each(&name, run..run + 1, 20_000);
            kept.push(next(&mut subscriber));
            assert_eq!(kind(subscriber.recv_timeout(TIMEOUT)), Closed);
        }
        assert_eq!(open_fds(), before);
        assert!(kept.iter().zip(0..).all(|(message, run)| **message == numbered(run, 20_000)));
    });
}

#[test]
fn what_a_sleeping_subscriber_pins_does_not_grow_with_crashes_and_goes_with_it() {
    const LEN: usize = 4 << 20;
    let camera = program(|first| {
        let first: u64 = first.parse().unwrap();
        let mut camera = Publisher::open("shm://camera").unwrap();
        publish(&mut camera, first..first + 40, LEN);
        say("sent");
        wait_to_proceed();
    });
    let viewer = program(|_| {
        let mut viewer = Subscriber::open("shm://camera").unwrap();
        say("open");
        wait_to_proceed();
        let events = pending_events(&mut viewer);
        assert_accounted(&events, 200);
        assert!(events.ends_with(&[Got(199), Ended(PeerLost)]), "{events:?}");
        // A publisher that had connected would have left at least 32.
        assert!(events.len() < 32 + 32 + 8, "{events:?}");
    });
    let directory = tempfile::tempdir().unwrap();
    let start = |program: &Program, argument: &str| {
        let process =
            Process::start(program.command(argument).env("NEARWIRE_DIR", directory.path()));
        process.hear();
        process
    };
    let mut viewer = start(&viewer, "");
    for run in 0..5 {
        start(&camera, &(40 * run).to_string()).kill();
        assert!(bytes_under(directory.path()) <= 129 << 20);
    }
    assert!(bytes_under(directory.path()) >= 64 << 20);
    viewer.proceed();
    viewer.succeeds();
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

fn bytes_under(path: &std::path::Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| bytes_under(&entry.unwrap().path())).sum(),
        Err(_) => path.metadata().unwrap().len(),
    }
}

#[test]
fn runs_that_race_a_slow_subscriber_stay_in_order_and_are_all_accounted_for() {
    for options in ["", "overflow=block&depth=4"] {
        let name = Name::shm();
        let mut subscriber = Subscriber::open(name.with(options)).unwrap();
        let (mut events, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for run in 0..600 {
                    let mut publisher = Publisher::open(&name).unwrap();
                    publish(&mut publisher, 3 * run..3 * run + 3, SIZES[run as usize % 3]);
                }
            });
            while events.last() != Some(&Got(1799)) {
                if random.u8(..) == 0 {
                    std::thread::sleep(std::time::Duration::from_millis(random.u64(..40)));
                }
                match subscriber.recv_timeout(TIMEOUT) {
                    Ok(message) => events.push(Got(number(&message))),
                    Err(error) if error.kind() == Closed => {}
                    Err(error) => events.push(Lag(error.missed().expect("only a gap"))),
                }
            }
        });
        assert_accounted(&events, 1800);
        assert!(options.is_empty() || subscriber.missed() == 0);
    }
}
