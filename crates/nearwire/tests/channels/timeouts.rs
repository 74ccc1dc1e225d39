//! The `_within` calls, which take their timeout as an option.

use std::os::fd::AsFd;
use std::time::Duration;

use nearwire::ErrorKind::*;
use nearwire::{Client, Publisher, Server, Subscriber, channel};

use crate::support::*;

const AT_ONCE: Option<Duration> = Some(Duration::ZERO);
const BRIEFLY: Option<Duration> = Some(Duration::from_millis(5));

#[test]
fn a_send_that_finds_no_room_can_be_repeated_with_its_tag_loan_or_descriptors() {
    let (mut tx, mut rx) = channel("shm?capacity=4KiB").unwrap();
    let stdin = std::io::stdin();
    let mut loan = tx.loan(100_000).unwrap();
    loan.fill(7);
    while tx.try_send(&[]).is_ok() {}
    for (timeout, expected) in [(AT_ONCE, Full), (BRIEFLY, TimedOut)] {
        assert_eq!(kind(tx.send_within(1, b"tag", timeout)), expected);
        assert_eq!(kind(tx.send_with_fds_within(2, b"fd", &[stdin.as_fd()], timeout)), expected);
        assert_eq!(kind(tx.send_loan_within(&mut loan, timeout)), expected);
        assert!(!loan.is_sent());
    }
    while let Some(message) = rx.try_recv().unwrap() {
        assert!(message.is_empty());
    }

    tx.send_within(1, b"tag", BRIEFLY).unwrap();
    tx.send_with_fds_within(2, b"fd", &[stdin.as_fd()], Some(TIMEOUT)).unwrap();
    tx.send_loan_within(&mut loan, None).unwrap();
    assert!(loan.is_sent() && loan.is_empty());
    assert_eq!(kind(tx.send_loan(loan)), nearwire::ErrorKind::InvalidData);
    for (tag, bytes, fds) in [(1, &b"tag"[..], 0), (2, b"fd", 1), (0, &[7; 100_000], 0)] {
        let mut message = rx.recv_timeout(TIMEOUT).unwrap();
        assert_eq!((message.tag(), message.take_fds().len()), (tag, fds));
        assert!(*message == *bytes);
    }
}

#[test]
fn a_batch_that_times_out_goes_on_where_it_stopped() {
    let batch: Vec<_> = (0..1000).map(|number| numbered(number, 1000)).collect();
    for scheme in ["shm?capacity=4KiB", "dgram"] {
        let (mut tx, mut rx) = channel(scheme).unwrap();
        let mut sent = 0;
        assert_eq!(kind(tx.send_batch_within(&batch, &mut sent, BRIEFLY)), TimedOut);
        let mut received: Vec<_> = (0..sent).map(|_| next(&mut rx)).collect();
        assert!(sent > 0 && rx.try_recv().unwrap().is_none());
        std::thread::scope(|scope| {
            scope.spawn(|| tx.send_batch_within(&batch, &mut sent, None).unwrap());
            received.extend((received.len()..batch.len()).map(|_| next(&mut rx)));
        });
        assert!(received == batch && sent == batch.len());
    }
}

#[test]
fn a_timed_batch_with_too_long_a_message_publishes_nothing() {
    let name = Name::shm();
    let mut subscriber = Subscriber::open(&name).unwrap();
    let mut publisher = Publisher::open(name.with("max_message=4")).unwrap();
    assert_eq!(kind(publisher.send_batch_within(&["fits", "too long"], &mut 0, BRIEFLY)), TooLarge);
    publisher.send_within(9, b"next", BRIEFLY).unwrap();
    assert_eq!(subscriber.recv_timeout(TIMEOUT).unwrap().tag(), 9);
}

#[test]
fn a_loan_says_whether_a_call_that_timed_out_had_been_sent() {
    let name = Name::shm();
    let mut server = Server::open(&name).unwrap();
    let mut client = Client::open(&name).unwrap();
    let mut loan = client.loan_within(100_000, Some(TIMEOUT)).unwrap();
    assert_eq!(kind(client.call_loan_within(&mut loan, BRIEFLY)), TimedOut);
    assert!(loan.is_sent());
    assert_eq!(kind(client.start_loan_within(&mut loan, None)), nearwire::ErrorKind::InvalidData);
    assert_eq!(client.wait_any().unwrap(), None);
    let request = server.recv().unwrap();
    assert_eq!(kind(request.reply_loan(loan)), nearwire::ErrorKind::InvalidData);
    request.reply(&[]).unwrap();

    let mut loan = client.loan_within(100_000, AT_ONCE).unwrap();
    while client.try_start(&[]).is_ok() {}
    assert_eq!(kind(client.start_loan_within(&mut loan, AT_ONCE)), Full);
    assert_eq!(kind(client.call_loan_within(&mut loan, BRIEFLY)), TimedOut);
    assert_eq!((loan.is_sent(), loan.len()), (false, 100_000));

    while let Some(request) = server.try_recv().unwrap() {
        request.reply(&[]).unwrap();
    }
    client.start_loan_within(&mut loan, Some(TIMEOUT)).unwrap();
    assert_eq!(server.recv_timeout(TIMEOUT).unwrap().len(), 100_000);
}
