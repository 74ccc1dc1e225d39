//! `?reserve`: once the ends are connected, no send or receive allocates or takes a page fault.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use nearwire::ErrorKind::*;
use nearwire::{Client, Message, Publisher, Receiver, Sender, Server, Subscriber, channel};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::allocations::{allocations, page_faults};
use crate::support::*;
use crate::topics;

const RESERVE: &str = "reserve=16MiB";
const SIZES: [usize; 6] = [8, 57, 1032, 8192, 20_000, 300_000];
/// Longer than a pool keeps memory that is not used, and than the time between two checks of a name.
const IDLE: Duration = Duration::from_millis(3200);

/// This thread's allocations and page faults in `run`.
fn surprises(run: impl FnOnce()) -> (usize, usize) {
    let before = (allocations(), page_faults());
    run();
    (allocations() - before.0, page_faults() - before.1)
}

/// Checks that `measure` finds nothing with `?reserve`, and both kinds of surprise without. It must
/// open new ends each time, so a fault of the library's would come back in every attempt. One from
/// elsewhere does not: the first use of some code, or a page that the kernel has moved.
fn assert_none_only_with_reserve(mut measure: impl FnMut(&str) -> (usize, usize)) {
    let mut attempts = Vec::new();
    while attempts.last() != Some(&(0, 0)) {
        assert!(attempts.len() < 6, "allocations and page faults: {attempts:?}");
        attempts.push(measure(RESERVE));
    }
    let (allocations, faults) = measure("");
    assert!(allocations > 0 && faults > 0, "the counts do not work");
}

/// Passes messages of every size, and holds on to the last few.
fn pass_all(held: &mut VecDeque<Message>, payload: &[u8], mut pass: impl FnMut(&[u8]) -> Message) {
    for size in SIZES.into_iter().cycle().take(1200) {
        held.truncate(7);
        held.push_front(pass(&payload[..size]));
        assert!(*held[0] == payload[..size]);
    }
    held.clear();
}

#[test]
fn no_pattern_has_surprises_from_its_first_message_on_or_after_a_pause() {
    in_own_process(|| {
        let (payload, mut held) = (pattern(1, 300_000), VecDeque::with_capacity(8));
        let mut has_warm_code = false;
        assert_none_only_with_reserve(|options| {
            let (names, mut loaned) = ([(); 3].map(|()| Name::shm()), 0);
            let [jobs, news, echo] = names.each_ref().map(|name| name.with(options));
            let (mut rx, mut tx) = (Receiver::open(&jobs).unwrap(), Sender::open(&jobs).unwrap());
            let mut subscriber = Subscriber::open(&news).unwrap();
            let mut publisher = Publisher::open(&news).unwrap();
            let (mut server, mut client) =
                (Server::open(&echo).unwrap(), Client::open(&echo).unwrap());
            let mut call = |request: &[u8]| {
                let call = client.start(request).unwrap();
                let request = server.recv().unwrap();
                request.reply(&request).unwrap();
                client.wait(call).unwrap()
            };
            // These admit the peers, and map their memory.
            assert!(rx.try_recv().unwrap().is_none() && subscriber.try_recv().unwrap().is_none());
            call(b"");
            let mut pass_everywhere = || {
                pass_all(&mut held, &payload, |message| {
                    tx.send(message).unwrap();
                    rx.recv().unwrap()
                });
                pass_all(&mut held, &payload, |message| {
                    loaned += 1;
                    if loaned % 5 == 0 {
                        let mut loan = publisher.loan(message.len()).unwrap();
                        loan.copy_from_slice(message);
                        publisher.send_loan(loan).unwrap();
                    } else {
                        publisher.send(message).unwrap();
                    }
                    subscriber.recv().unwrap()
                });
                pass_all(&mut held, &payload, &mut call);
            };
            let pauses = std::mem::replace(&mut has_warm_code, true) && !options.is_empty();
            surprises(|| {
                pass_everywhere();
                std::thread::sleep(if pauses { IDLE } else { Duration::ZERO });
                pass_everywhere();
            })
        });
    });
}

#[test]
fn a_sender_waits_for_a_slow_receiver_rather_than_grow_its_pool() {
    in_own_process(|| {
        let (mut tx, mut rx) = channel("shm?reserve=1MiB").unwrap();
        let (before, payload) = (mapped(), [7; 100_000]);
        let queued = std::iter::from_fn(|| tx.try_send(&payload).ok()).count();
        assert_eq!((queued, kind(tx.try_send(&payload)), mapped()), (5, Full, before));
        // A message that does not fit is still sent.
        (0..queued).for_each(|_| assert_eq!(next(&mut rx), payload));
        tx.send(&pattern(2, 3 << 20)).unwrap();
        assert!(next(&mut rx) == pattern(2, 3 << 20));
    });
}

#[test]
fn subscribers_that_come_and_go_cost_the_sending_thread_nothing_and_miss_nothing() {
    in_own_process(|| {
        assert_none_only_with_reserve(|options| {
            let (name, next_number) = (Name::shm(), AtomicU64::new(0));
            let mut publisher = Publisher::open(name.with(options)).unwrap();
            let mut payload = numbered(0, 1000);
            std::thread::scope(|scope| {
                let subscribing = scope.spawn(|| {
                    for _ in 0..10 {
                        let mut subscriber = Subscriber::open(name.with("overflow=block")).unwrap();
                        let after_open = next_number.load(SeqCst);
                        let first = number(&topics::next(&mut subscriber));
                        assert!(first <= after_open);
                        for expected in first + 1..first + 20 {
                            assert_eq!(number(&topics::next(&mut subscriber)), expected);
                        }
                    }
                });
                surprises(|| {
                    while !subscribing.is_finished() {
                        payload[..8]
                            .copy_from_slice(&next_number.fetch_add(1, SeqCst).to_le_bytes());
                        publisher.send(&payload).unwrap();
                        std::thread::sleep(Duration::from_micros(200));
                    }
                })
            })
        });
    });
}

#[test]
fn a_subscriber_that_opens_while_the_publisher_is_stopped_gets_its_next_message() {
    let publisher = program(|address| {
        let mut publisher = Publisher::open(address).unwrap();
        publisher.send(b"before").unwrap();
        say("open");
        wait_to_proceed();
        publisher.send(b"after").unwrap();
    });
    let name = Name::shm();
    let mut publisher = publisher.start(&name.with(RESERVE));
    publisher.hear();
    publisher.signal(Signal::STOP);
    let mut subscriber = Subscriber::open(&name).unwrap();
    publisher.proceed();
    publisher.signal(Signal::CONT);
    assert_eq!(&*topics::next(&mut subscriber), b"after");
    assert_eq!(kind(subscriber.recv_timeout(TIMEOUT)), Closed);
    publisher.succeeds();
}

#[test]
fn an_idle_publisher_serves_any_number_of_newcomers_also_with_retained_messages() {
    in_own_process(|| {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        for (options, first) in [("", 3), ("retain=2", 1)] {
            let name = Name::shm();
            let mut publisher =
                Publisher::open(name.with(&format!("reserve=1MiB&{options}"))).unwrap();
            topics::publish(&mut publisher, 0..3, 1000);
            // More than can wait between the publisher's two threads.
            let mut subscribers: Vec<_> =
                (0..66).map(|_| Subscriber::open(&name).unwrap()).collect();
            topics::publish(&mut publisher, 3..4, 1000);
            assert_eq!(publisher.subscribers().unwrap(), 66);
            let expected: Vec<_> = (first..4).map(|number| (number, 0)).collect();
            subscribers
                .iter_mut()
                .for_each(|subscriber| assert_eq!(topics::all(subscriber), expected));
            subscribers.clear();
            assert_eq!(publisher.subscribers().unwrap(), 0);
        }
    });
}

#[test]
fn a_reserve_that_cannot_be_had_fails_the_open_and_is_refused_elsewhere() {
    in_own_process(|| {
        let name = Name::shm();
        let mut rx = Receiver::open(&name).unwrap();
        let limit = Rlimit { current: Some(8 << 30), ..getrlimit(Resource::As) };
        setrlimit(Resource::As, limit).unwrap();
        assert_eq!(kind(Sender::open(name.with("reserve=32GiB"))), Exhausted);
        assert!(rx.try_recv().unwrap().is_none(), "no sender has come, so none has closed");
        assert_eq!(kind(Publisher::open(name.with("reserve=32GiB"))), Exhausted);
        assert_eq!(kind(channel("shm?reserve=lots")), InvalidAddress);
        assert_eq!(kind(channel("pipe?reserve=1MiB")), InvalidAddress);
    });
}
