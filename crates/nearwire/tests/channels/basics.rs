//! What every scheme does, driven by the capability table.

use std::io::{BufRead, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Scheme, Sender, channel};

use crate::support::*;

/// Every scheme in every wait mode, and the options that change how messages travel.
fn unnamed() -> Vec<String> {
    let modes = schemes(|_| true)
        .into_iter()
        .flat_map(|scheme| WAITS.map(|wait| format!("{scheme}?{wait}")));
    let chunked = schemes(|can| can.options.contains(&"chunk"))
        .into_iter()
        .map(|scheme| format!("{scheme}?chunk"));
    let extra = [
        "shm?memory=posix",
        "shm?memory=anon",
        "shm?copy",
        "shm?capacity=4KiB",
        "file?capacity=4KiB",
    ];
    modes.chain(chunked).chain(extra.map(String::from)).collect()
}

fn reliable() -> impl Iterator<Item = String> {
    unnamed().into_iter().filter(|address| can(address).reliable)
}

/// The tag to use in place of `tag`, so that it is allowed and keeps the order.
fn allowed_tag(address: &str, tag: usize) -> u8 {
    match can(address) {
        can if can.priorities => 9,
        can if can.tags || address.contains("chunk") => tag as u8,
        _ => 0,
    }
}

const SIZES: [usize; 20] = [
    0,
    1,
    15,
    16,
    32,
    33,
    56,
    57,
    64,
    65,
    253,
    254,
    1024,
    1025,
    8192,
    8193,
    65_535,
    65_536,
    65_537,
    3 << 20,
];

#[test]
fn messages_of_every_size_arrive_whole_in_order_and_tagged() {
    for address in unnamed() {
        let (mut tx, mut rx) = channel(&address).unwrap();
        let sizes = SIZES.map(|size| size.min(tx.max_message())).repeat(4);
        let (taken, may_go_on) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            let (address, sizes) = (&address, &sizes);
            scope.spawn(move || {
                for (index, &size) in sizes.iter().enumerate() {
                    tx.send_tagged(allowed_tag(address, index * 3), &pattern(index, size)).unwrap();
                    (!can(address).reliable).then(|| may_go_on.recv());
                }
            });
            for (index, &size) in sizes.iter().enumerate() {
                if index % 3 == 0 {
                    assert!(
                        rx.recv_with(|bytes| bytes == pattern(index, size)).unwrap(),
                        "{address}"
                    );
                } else {
                    let message = rx.recv().unwrap();
                    assert!(*message == pattern(index, size), "{address}: {size} bytes");
                    assert_eq!(message.tag(), allowed_tag(address, index * 3));
                }
                let _ = taken.send(());
            }
        });
        assert_ended(&mut rx);
        assert_ended(&mut rx);
    }
}

#[test]
fn a_tag_is_refused_where_it_would_be_lost() {
    for address in
        schemes(|can| !can.tags).into_iter().chain(["pipe?framing=lines", "tcp?framing=none"])
    {
        let (mut tx, mut rx) = channel(address).unwrap();
        assert_eq!(kind(tx.send_tagged(1, b"tagged")), Unsupported);
        assert!(rx.try_recv().unwrap().is_none());
    }
}

#[test]
fn a_batch_arrives_in_order_and_one_with_a_message_too_large_sends_nothing() {
    for address in reliable() {
        let (mut tx, mut rx) = channel(&address).unwrap();
        assert_eq!(kind(tx.send_batch(&[vec![1], vec![0; tx.max_message() + 1]])), TooLarge);
        let size = |n: usize| if n % 900 == 7 { 70_000 } else { n % 100 };
        let batch: Vec<_> = (0..3000).map(|n| pattern(n, size(n).min(tx.max_message()))).collect();
        std::thread::scope(|scope| {
            scope.spawn(|| tx.send_batch(&batch).unwrap());
            batch.iter().for_each(|message| assert!(next(&mut rx) == *message, "{address}"));
        });
        tx.send_batch(&batch[..0]).unwrap();
        assert!(rx.try_recv().unwrap().is_none());
    }
}

#[test]
fn a_stream_of_bytes_is_copied_over_every_reliable_scheme() {
    let bytes = pattern(1, 1_000_000);
    for address in reliable().chain(["unix?framing=none".into()]) {
        let (tx, rx) = channel(&address).unwrap();
        let (mut reader, mut copy) = (nearwire::io::Reader::new(rx).unwrap(), Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut writer = nearwire::io::Writer::new(tx).unwrap();
                writeln!(writer, "first line").unwrap();
                std::io::copy(&mut &bytes[..], &mut writer).unwrap();
                writer.finish().unwrap();
            });
            assert_eq!(reader.by_ref().lines().next().unwrap().unwrap(), "first line");
            std::io::copy(&mut reader, &mut copy).unwrap();
        });
        assert!(copy == bytes && reader.read(&mut [0]).unwrap() == 0, "{address}");
    }
    for address in ["udp", "pipe?framing=lines"] {
        let (tx, rx) = channel(address).unwrap();
        assert_eq!(
            [kind(nearwire::io::Writer::new(tx)), kind(nearwire::io::Reader::new(rx))],
            [Unsupported; 2]
        );
    }
}

#[test]
#[cfg(feature = "serde")]
fn a_value_of_the_wrong_type_or_depth_is_an_error_and_the_next_arrives() {
    let (mut tx, mut rx) = channel("shm").unwrap();
    tx.send_value("text").unwrap();
    assert_eq!(kind(rx.recv_value::<u32>()), InvalidData);
    tx.send(&[0x91; 1_000_000]).unwrap();
    assert_eq!(kind(rx.recv_value::<serde::de::IgnoredAny>()), InvalidData);
    tx.send_value(&[(1, Some("a"))]).unwrap();
    assert_eq!(rx.recv().unwrap().value::<Vec<(u8, Option<&str>)>>().unwrap(), [(1, Some("a"))]);
}

#[test]
fn a_message_past_the_ring_arrives_and_one_past_the_limit_is_refused_at_once() {
    let sender = program(|address| {
        let mut tx = Sender::open(address).unwrap();
        let limit = tx.max_message();
        assert_eq!(limit, can(address).max_message, "the table assumes the kernel's usual limits");
        tx.send(&pattern(1, limit.min(5 << 20))).unwrap();
        let error = tx.send(&vec![0; limit + 1]).unwrap_err();
        assert_eq!((error.kind(), kind(tx.loan(usize::MAX))), (TooLarge, TooLarge));
        assert!(error.to_string().starts_with(&format!("{address}: send: ")), "{error}");
        tx.send(b"small").unwrap();
        let mut loan = tx.loan(limit).unwrap();
        loan[limit - 1] = 9;
        tx.send_loan(loan).unwrap();
    });
    for scheme in schemes(|can| can.named) {
        let (name, limit) = (Name::new(scheme), can(scheme).max_message);
        let mut rx = Receiver::open(&name).unwrap();
        let mut sender = sender.start(&name);
        assert!(next(&mut rx) == pattern(1, limit.min(5 << 20)), "{scheme}");
        assert_eq!(next(&mut rx), b"small");
        let largest = rx.recv_timeout(TIMEOUT).unwrap();
        assert_eq!((largest.len(), largest.last()), (limit, Some(&9)));
        sender.succeeds();
    }
}

#[test]
fn a_full_channel_refuses_then_blocks_and_loses_nothing() {
    for address in reliable() {
        for size in [1000, 100_000] {
            let (mut tx, mut rx) = channel(&address).unwrap();
            let size = size.min(tx.max_message());
            let mut queued = 0;
            // TCP can find more room for a while after it first says no.
            let timeout = Duration::from_millis(5);
            let waited = loop {
                let start = Instant::now();
                match tx.try_send(&pattern(queued, size)).or_else(|error| {
                    assert_eq!(error.kind(), Full, "{address}");
                    tx.send_timeout(&pattern(queued, size), timeout)
                }) {
                    Ok(()) => queued += 1,
                    Err(error) => break (error.kind(), start.elapsed() >= timeout),
                }
            };
            assert_eq!(waited, (TimedOut, true), "{address}");
            let sender = std::thread::spawn(move || tx.send(&pattern(queued, size)).unwrap());
            (0..=queued).for_each(|n| assert!(next(&mut rx) == pattern(n, size), "{address}"));
            sender.join().unwrap();
            assert_ended(&mut rx);
        }
    }
}

#[test]
fn a_timed_flush_gives_up_on_a_partly_queued_message_and_a_later_one_finishes_it() {
    let message = pattern(1, 2 << 20);
    for address in ["pipe", "unix", "seqpacket?chunk"] {
        let (mut tx, mut rx) = channel(address).unwrap();
        tx.flush_timeout(Duration::ZERO).unwrap();
        tx.try_send(&message).unwrap();
        let (start, timeout) = (Instant::now(), Duration::from_millis(5));
        assert_eq!(kind(tx.flush_timeout(timeout)), TimedOut, "{address}");
        assert!(start.elapsed() >= timeout);
        std::thread::scope(|scope| {
            scope.spawn(|| tx.flush_timeout(TIMEOUT).unwrap());
            assert!(next(&mut rx) == message, "{address}");
        });
    }
}

#[test]
fn room_for_one_message_is_enough_to_unblock_a_sender() {
    for wait in WAITS {
        let (mut tx, mut rx) = channel(format!("shm?{wait}")).unwrap();
        while tx.try_send(b"x").is_ok() {}
        let sender = std::thread::spawn(move || tx.send_timeout(b"y", TIMEOUT).map(|()| tx));
        assert_eq!(next(&mut rx), b"x");
        sender.join().unwrap().unwrap();
    }
}

#[test]
fn an_empty_channel_times_out_no_earlier_than_asked() {
    for address in unnamed() {
        let (mut tx, mut rx) = channel(&address).unwrap();
        assert!(rx.try_recv().unwrap().is_none());
        for timeout in [0, 300, 10_500].map(Duration::from_micros) {
            let start = Instant::now();
            assert_eq!(kind(rx.recv_timeout(timeout)), TimedOut, "{address}");
            assert!(start.elapsed() >= timeout);
        }
        tx.send_timeout(b"a", Duration::MAX).unwrap();
        tx.send_timeout(b"b", Duration::ZERO).unwrap();
        assert_eq!(&*rx.recv_timeout(Duration::MAX).unwrap(), b"a");
        assert_eq!(&*until(|| rx.recv_timeout(Duration::ZERO).ok()), b"b");
    }
}

#[test]
fn drain_waits_for_the_receiver_and_tells_when_it_leaves_early() {
    // On a network, the other machine's kernel taking the bytes is all that can be known.
    for address in unnamed().into_iter().filter(|address| !can(address).network) {
        let (mut tx, mut rx) = channel(&address).unwrap();
        tx.send(b"taken").unwrap();
        assert_eq!(kind(tx.drain_timeout(Duration::from_millis(5))), TimedOut, "{address}");
        let receiver = std::thread::spawn(move || (next(&mut rx), rx));
        tx.drain().unwrap();
        let (_, rx) = receiver.join().unwrap();
        if !can(&address).tells_close {
            continue;
        }
        tx.send(b"left behind").unwrap();
        drop(rx);
        assert_eq!(
            [kind(tx.drain()), kind(tx.drain()), kind(tx.send(b""))],
            [Closed; 3],
            "{address}"
        );
    }
}

#[test]
fn drain_on_a_connection_tells_when_the_peer_stops_reading() {
    for scheme in schemes(|can| can.duplex && !can.network) {
        for keeps_sending in [true, false] {
            let name = Name::new(scheme);
            let mut listener = nearwire::listen(&name).unwrap();
            let (mut tx, mut rx) = nearwire::connect(&name).unwrap();
            tx.send(b"unread").unwrap();
            let _their_tx = keeps_sending.then_some(listener.accept().unwrap().0);
            (!keeps_sending).then(|| assert_eq!(failure(&mut rx), Closed));
            assert_eq!(kind(tx.drain_timeout(TIMEOUT)), Closed, "{scheme}");
        }
    }
}

#[test]
fn loans_are_sent_in_any_order_and_a_dropped_one_sends_nothing() {
    for address in unnamed() {
        let (mut tx, mut rx) = channel(&address).unwrap();
        let (mut other, _rx) = channel(&address).unwrap();
        let mut loans = [tx.loan(10), tx.loan(10), tx.loan(10), other.loan(10)].map(Result::unwrap);
        loans.iter_mut().zip(1..).for_each(|(loan, byte)| loan.fill(byte));
        let [first, dropped, mut third, foreign] = loans;
        drop((dropped, other));
        third.truncate(2);
        let tag = if can(&address).priorities { 9 } else { allowed_tag(&address, 5) };
        third.set_tag(tag);
        for loan in [third, foreign, first, tx.loan(0).unwrap()] {
            tx.send_loan(loan).unwrap();
        }
        let message = rx.recv().unwrap();
        assert_eq!((&*message, message.tag()), (&[3, 3][..], tag));
        assert_eq!([(); 3].map(|()| next(&mut rx)), [vec![4; 10], vec![1; 10], vec![]]);
        assert!(rx.try_recv().unwrap().is_none());
    }
}

#[test]
fn messages_outlive_their_channel_on_another_thread() {
    // A message that is kept takes up room in a file.
    for address in unnamed().into_iter().filter(|address| address != "file?capacity=4KiB") {
        let (mut tx, mut rx) = channel(&address).unwrap();
        let sizes = [5, 500, tx.max_message().min(9000)].repeat(500);
        let mut kept = Vec::new();
        for (index, &size) in sizes.iter().enumerate() {
            tx.send(&pattern(index, size)).unwrap();
            kept.push((index, size, rx.recv().unwrap()));
        }
        drop((tx, rx));
        fastrand::Rng::with_seed(1).shuffle(&mut kept);
        let check =
            move || kept.into_iter().all(|(index, size, message)| *message == pattern(index, size));
        assert!(std::thread::spawn(check).join().unwrap(), "{address}");
    }
}

#[test]
fn descriptors_travel_with_their_message() {
    for scheme in Scheme::ALL.iter().map(|scheme| scheme.capabilities()) {
        let (mut tx, mut rx) = channel(scheme.name).unwrap();
        let (mut reader, writer) = std::io::pipe().unwrap();
        if !scheme.descriptors {
            assert_eq!(kind(tx.send_with_fds(b"", &[writer.as_fd()])), Unsupported);
            continue;
        }
        assert_eq!(kind(tx.send_with_fds(b"", &[writer.as_fd(); 254])), TooLarge);
        let shapes = [(1, 0), (0, 1), (20_000, 253), (3, 0), (3, 2)];
        for (size, count) in shapes {
            tx.send_with_fds(&pattern(count, size), &vec![writer.as_fd(); count]).unwrap();
        }
        drop(writer);
        for (size, count) in shapes {
            let mut message = rx.recv().unwrap();
            let fds = message.take_fds();
            assert!(*message == pattern(count, size));
            assert_eq!(fds.len(), count);
            fds.into_iter().for_each(|fd| std::fs::File::from(fd).write_all(b"x").unwrap());
        }
        assert_eq!(reader.read_to_end(&mut Vec::new()).unwrap(), 256);
    }
}

/// Sends back `count` messages.
fn echo((mut tx, mut rx): (Sender, Receiver), count: usize) {
    (0..count).for_each(|_| tx.send(&rx.recv().unwrap()).unwrap());
    assert_ended(&mut rx);
}

const EXCHANGED: usize = 10_000;

/// Keeps both directions full at once, from two threads.
fn exchange(mut tx: Sender, mut rx: Receiver) {
    let largest = tx.max_message().min(300_000);
    let size = move |n: usize| if n.is_multiple_of(500) { largest } else { n % 700 };
    if can(tx.address()).reliable {
        let sender = std::thread::spawn(move || {
            (0..EXCHANGED).for_each(|n| tx.send(&pattern(n, size(n))).unwrap())
        });
        (0..EXCHANGED).for_each(|n| assert!(next(&mut rx) == pattern(n, size(n))));
        sender.join().unwrap();
    } else {
        for n in 0..EXCHANGED {
            tx.send(&pattern(n, size(n))).unwrap();
            assert!(next(&mut rx) == pattern(n, size(n)));
        }
    }
    assert_ended(&mut rx);
}

#[test]
fn a_connection_carries_both_ways_at_once() {
    let client = program(|address| echo(nearwire::connect(address).unwrap(), EXCHANGED));
    for scheme in schemes(|can| can.duplex) {
        for wait in WAITS {
            let name = Name::new(scheme);
            let mut listener = nearwire::listen(name.with(wait)).unwrap();
            assert!(listener.try_accept().unwrap().is_none());
            assert_eq!(kind(listener.accept_timeout(Duration::from_millis(2))), TimedOut);
            let mut client = client.start(&name.with(wait));
            let (tx, rx) = listener.accept().unwrap();
            drop(listener);
            exchange(tx, rx);
            client.succeeds();
        }
    }
}

#[test]
fn a_spawned_program_finds_its_parent_once() {
    let child = program(|_| {
        let ends = nearwire::parent().unwrap();
        assert_eq!(kind(nearwire::parent()), InUse);
        echo(ends, EXCHANGED);
    });
    for address in schemes(|_| true).into_iter().chain(["shm?memory=posix&wait=sleep"]) {
        let (child, tx, rx) = nearwire::spawn(child.command(""), address).unwrap();
        let mut child = Process::new(child);
        exchange(tx, rx);
        child.succeeds();
    }
    assert_eq!(kind(nearwire::parent()), NotFound);
    assert_eq!(kind(nearwire::spawn(child.command(""), "shm?memory=anon")), Unsupported);
    let error = nearwire::spawn(std::process::Command::new("/no/such"), "shm").unwrap_err();
    assert!(error.to_string().contains("cannot start \"/no/such\""), "{error}");
}

#[test]
fn one_way_and_two_way_ends_can_meet() {
    for scheme in schemes(|can| can.duplex) {
        let name = Name::new(scheme);
        let mut listener = nearwire::listen(&name).unwrap();
        Sender::open(&name).unwrap().send(b"one way").unwrap();
        let (mut tx, mut rx) = listener.accept().unwrap();
        assert_eq!(next(&mut rx), b"one way");
        assert_eq!(until(|| tx.send(b"").err()).kind(), Closed);
        drop(listener);

        let mut owner = Receiver::open(&name).unwrap();
        let (mut tx, mut rx) = nearwire::connect(&name).unwrap();
        tx.send(b"two ways").unwrap();
        assert_eq!(next(&mut owner), b"two ways");
        drop(owner);
        assert_eq!(failure(&mut rx), Closed);
    }
}

#[test]
fn handles_and_errors_can_be_shared_between_threads() {
    fn shared<T: Send + Sync + 'static>(value: T) -> T {
        value
    }
    let (mut tx, mut rx) = shared(channel("shm").unwrap());
    let loan = shared(tx.loan(1).unwrap());
    tx.send_loan(loan).unwrap();
    assert_eq!(shared(rx.recv()).unwrap().len(), 1);
}
