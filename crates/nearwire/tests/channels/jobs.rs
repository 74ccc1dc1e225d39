//! `file://`: a job leaves the queue only when it is done.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nearwire::ErrorKind::*;
use nearwire::{Message, Receiver, Sender, WaitSet};

use crate::support::*;

fn small_queue() -> (Name, Sender, Receiver) {
    let name = Name::new("file");
    let tx = Sender::open(name.with("capacity=4KiB")).unwrap();
    let rx = Receiver::open(&name).unwrap();
    (name, tx, rx)
}

fn job(rx: &mut Receiver) -> Message {
    rx.recv_timeout(TIMEOUT).unwrap()
}

/// The jobs that a new receiver gets, each with its count of deliveries.
fn rest(name: &Name) -> Vec<(String, u32)> {
    let mut rx = Receiver::open(name).unwrap();
    let jobs = std::iter::from_fn(|| rx.try_recv().unwrap());
    jobs.map(|job| (String::from_utf8_lossy(&job).into(), job.deliveries())).collect()
}

fn is_drained(tx: &mut Sender) -> bool {
    tx.drain_timeout(Duration::ZERO).inspect_err(|error| assert_eq!(error.kind(), TimedOut)).is_ok()
}

#[test]
fn only_the_first_outcome_counts_and_a_new_receiver_gets_the_rest_in_order() {
    let (name, mut tx, mut rx) = small_queue();
    tx.send_batch(&["a", "b", "c", "d", "e"]).unwrap();
    let [a, b, c, d] = [(); 4].map(|()| job(&mut rx));
    d.nack().and_then(|()| d.ack()).unwrap();
    b.ack().and_then(|()| b.nack()).unwrap();
    a.nack().unwrap();
    assert_eq!((&*b, b.awaits_ack(), c.awaits_ack()), (&b"b"[..], false, true));
    drop((a, b, c, d, rx));
    assert_eq!(rest(&name), [("a".into(), 2), ("d".into(), 2), ("e".into(), 1)]);
}

#[test]
fn a_job_whose_handler_panics_wakes_its_receiver() {
    let (mut tx, mut rx) = nearwire::channel("file").unwrap();
    tx.send(b"again").unwrap();
    let message = rx.recv().unwrap();
    let handler = std::thread::spawn(move || {
        let _message = message;
        std::panic::resume_unwind(Box::new(()))
    });
    assert_eq!(next(&mut rx), b"again");
    assert!(handler.join().is_err());
    tx.drain_timeout(TIMEOUT).unwrap();
}

#[test]
fn a_failed_job_comes_again_after_a_growing_pause() {
    let (_name, mut tx, mut rx) = small_queue();
    tx.send(b"fails").unwrap();
    let mut failing = job(&mut rx);
    for (deliveries, pause) in [(2, 50), (3, 100), (4, 200)] {
        let start = Instant::now();
        failing.nack().unwrap();
        failing = job(&mut rx);
        assert!(start.elapsed() >= Duration::from_millis(pause));
        assert_eq!(failing.deliveries(), deliveries);
    }
}

#[test]
fn a_job_that_kills_its_receivers_is_counted() {
    let receiver = program(|address| {
        let job = Receiver::open(address).unwrap().recv().unwrap();
        say(job.deliveries());
        wait_to_proceed();
    });
    let name = Name::new("file");
    Sender::open(&name).unwrap().send_batch(&["deadly", "unseen"]).unwrap();
    for deliveries in ["1", "2", "3"] {
        let mut receiver = receiver.start(&name);
        assert_eq!(receiver.hear(), deliveries);
        receiver.kill();
    }
    assert_eq!(rest(&name), [("deadly".into(), 4), ("unseen".into(), 1)]);
}

#[test]
fn a_job_that_only_a_wait_set_has_seen_was_not_delivered() {
    let (name, mut tx, rx) = small_queue();
    drop(rx);
    for deliveries in [1, 2] {
        tx.send(b"job").unwrap();
        let mut rx = Receiver::open(&name).unwrap();
        WaitSet::new().wait(&mut [&mut rx]).unwrap();
        drop(rx);
        let job = job(&mut Receiver::open(&name).unwrap());
        assert_eq!(job.deliveries(), deliveries);
        job.nack().unwrap();
    }
}

#[test]
fn a_job_that_fails_or_is_held_holds_up_no_sender() {
    let (name, mut tx, mut rx) = small_queue();
    tx.send_batch(&["held", "fails"]).unwrap();
    let held = job(&mut rx);
    // A message of three quarters of the ring needs the room of even a few finished jobs.
    let lens = [100, 8, 3000, 500, 900].repeat(100);
    let sender = std::thread::spawn({
        let lens = lens.clone();
        move || {
            for (n, len) in lens.into_iter().enumerate() {
                tx.send_timeout(&pattern(n, len), TIMEOUT).unwrap();
            }
            tx
        }
    });
    let mut others = std::iter::repeat_with(|| job(&mut rx))
        .filter(|job| &**job != b"fails" || job.nack().is_err());
    for (n, len) in lens.into_iter().enumerate() {
        assert!(*others.next().unwrap() == pattern(n, len));
    }
    let mut tx = sender.join().unwrap();
    assert!(!is_drained(&mut tx));
    held.nack().unwrap();
    drop(rx);
    assert_eq!(rest(&name).into_iter().map(|(job, _)| job).collect::<Vec<_>>(), ["held", "fails"]);
    assert!(is_drained(&mut tx));
}

#[test]
fn a_sender_is_told_when_only_a_failing_job_is_in_its_way() {
    let (_name, mut tx, mut rx) = small_queue();
    tx.send(&[0; 3000]).unwrap();
    let sender = std::thread::spawn(move || (tx.send_timeout(&[1; 3000], TIMEOUT), tx));
    until(|| {
        rx.try_recv().unwrap().inspect(|job| job.nack().unwrap());
        sender.is_finished().then_some(())
    });
    let (refused, mut tx) = sender.join().unwrap();
    let error = refused.unwrap_err();
    assert!(error.kind() == Exhausted && error.to_string().contains("keep failing"), "{error}");
    job(&mut rx).ack().unwrap();
    tx.try_send(&[1; 3000]).unwrap();
}

#[test]
fn a_drain_does_not_wait_for_another_senders_older_job() {
    let (name, mut first, mut rx) = small_queue();
    first.send(b"held").unwrap();
    let held = job(&mut rx);
    let mut second = Sender::open(&name).unwrap();
    for _ in 0..50 {
        second.try_send(&[0; 300]).unwrap();
        let own = job(&mut rx);
        assert!(!is_drained(&mut second));
        drop(own);
        assert!(is_drained(&mut second) && !is_drained(&mut first));
    }
    drop(held);
    assert!(is_drained(&mut first));
}

/// Sends and finishes a job so large that the unfinished ones are moved into its room.
fn move_jobs(tx: &mut Sender, rx: &mut Receiver) {
    tx.try_send(&[0; 2000]).unwrap();
    assert_eq!(next(rx).len(), 2000);
}

#[test]
fn a_drain_does_not_wait_for_an_older_job_that_moved_along_with_its_own() {
    for changes_receiver in [false, true] {
        let (name, mut first, mut rx) = small_queue();
        let mut second = Sender::open(&name).unwrap();
        first.send(b"older").unwrap();
        second.send_batch(&["a", "b", "c"]).unwrap();
        let [mut older, a, b, c] = [(); 4].map(|()| job(&mut rx));
        move_jobs(&mut first, &mut rx);
        drop((c, a));
        assert!(!is_drained(&mut second));
        drop(b);
        if changes_receiver {
            older.nack().unwrap();
            drop(rx);
            rx = Receiver::open(&name).unwrap();
            older = job(&mut rx);
            move_jobs(&mut first, &mut rx);
        }
        assert!(is_drained(&mut second) && !is_drained(&mut first));
        drop(older);
        assert!(is_drained(&mut first));
    }
}

#[test]
fn a_drain_waits_for_a_moved_job_that_the_next_receiver_has_not_reached() {
    let name = Name::new("file");
    let mut first = Sender::open(name.with("capacity=16KiB")).unwrap();
    let mut second = Sender::open(&name).unwrap();
    first.send_batch(&[&b"held"[..], &[0; 4200], &[0; 200]]).unwrap();
    second.send(b"last").unwrap();
    first.send(&[0; 4500]).unwrap();
    let mut rx = Receiver::open(&name).unwrap();
    let [held, large, small, last, done] = [(); 5].map(|()| job(&mut rx));
    drop((small, done));
    [held, large, last].iter().for_each(|job| job.nack().unwrap());
    drop(rx);

    // Finishing the large job moves the held one again, but not as far as the last.
    let mut rx = Receiver::open(&name).unwrap();
    let held = job(&mut rx);
    assert_eq!(next(&mut rx).len(), 4200);
    assert!(!is_drained(&mut second));
    drop(held);
    assert!(!is_drained(&mut second));
    assert_eq!(next(&mut rx), b"last");
    assert!(is_drained(&mut second));
}

#[test]
fn a_message_that_outlives_its_receiver_still_finishes_its_job() {
    // A child that another test is starting could keep the closed receiver's lock for a moment.
    in_own_process(|| {
        let (name, mut tx, mut rx) = small_queue();
        tx.send_batch(&["a", "b", "c", "d"]).unwrap();
        let [a, b, c, d] = [(); 4].map(|()| job(&mut rx));
        drop((rx, d));
        let mut successor = Receiver::open(&name).unwrap();
        drop(b);
        let again = job(&mut successor);
        assert_eq!(next(&mut successor), b"c");
        again.nack().unwrap();
        drop((a, c));
        tx.drain_timeout(TIMEOUT).unwrap();
        assert_eq!(kind(successor.recv_timeout(Duration::from_millis(300))), TimedOut);

        tx.send(&[0; 4000]).unwrap();
        let last = job(&mut successor);
        drop((successor, last));
        tx.try_send(&[0; 4000]).unwrap();
    });
}

#[test]
#[cfg(feature = "serde")]
fn a_value_is_done_at_the_next_receive_unless_decoding_or_its_handler_fails() {
    let (name, mut tx, mut rx) = small_queue();
    tx.send_value(&7).unwrap();
    assert_eq!(rx.recv_value::<u8>().unwrap(), 7);
    assert!(!is_drained(&mut tx));
    assert!(rx.try_recv().unwrap().is_none());
    assert!(is_drained(&mut tx));

    tx.send_value("text").unwrap();
    assert_eq!(kind(rx.recv_value::<u8>()), InvalidData);
    let handler = std::thread::spawn(move || {
        assert_eq!(rx.recv_value::<String>().unwrap(), "text");
        std::panic::resume_unwind(Box::new(()))
    });
    assert!(handler.join().is_err());
    assert_eq!(Receiver::open(&name).unwrap().recv().unwrap().deliveries(), 3);
}

#[test]
#[cfg(feature = "serde")]
fn a_close_finishes_the_last_value_or_says_why_not() {
    let (name, mut tx, mut rx) = small_queue();
    tx.send_value(&1).and_then(|()| tx.send_value(&2)).unwrap();
    assert_eq!(rx.recv_value::<u8>().unwrap(), 1);
    rx.close().unwrap();
    let mut rx = Receiver::open(&name).unwrap();
    assert_eq!(rx.recv_value::<u8>().unwrap(), 2);
    std::fs::write(name.place(), b"").unwrap();
    // Within a timer tick, an end does not look at its file again.
    std::thread::sleep(Duration::from_millis(25));
    assert_eq!(kind(rx.close()), Corrupt);
}

#[test]
fn random_calls_lose_no_job_and_bring_back_none_that_is_done() {
    for seed in 0..20 {
        let (name, first, mut rx) = small_queue();
        let mut senders = [first, Sender::open(&name).unwrap()];
        let mut random = fastrand::Rng::with_seed(seed);
        // The length and the deliveries of each unfinished job. Its number's parity is its sender.
        let mut model = BTreeMap::<u64, (usize, u32)>::new();
        let mut held = Vec::new();
        for step in 0..3000 {
            let index = random.usize(..held.len().max(1));
            match random.u8(..100) {
                0..30 => {
                    let (sender, len) = (random.usize(..2), random.usize(8..400));
                    let id = 2 * step + sender as u64;
                    if senders[sender].try_send(&numbered(id, len)).is_ok() {
                        model.insert(id, (len, 0));
                    }
                }
                30..65 => held.extend(rx.try_recv().unwrap().inspect(|job| {
                    let (len, deliveries) = model.get_mut(&number(job)).unwrap();
                    *deliveries += 1;
                    assert!(**job == numbered(number(job), *len));
                    assert_eq!(job.deliveries(), *deliveries);
                })),
                65..93 if !held.is_empty() => _ = model.remove(&number(&held.swap_remove(index))),
                93..95 if !held.is_empty() => held.swap_remove(index).nack().unwrap(),
                95 => {
                    held.drain(..).for_each(|job| job.nack().unwrap());
                    drop(rx);
                    rx = Receiver::open(&name).unwrap();
                }
                _ => {
                    let sender = random.usize(..2);
                    let has_jobs = model.keys().any(|id| id % 2 == sender as u64);
                    let is_drained = is_drained(&mut senders[sender]);
                    assert!(!(is_drained && has_jobs) && (is_drained || !model.is_empty()));
                }
            }
        }
        held.drain(..).for_each(|job| job.nack().unwrap());
        drop(rx);
        let mut rx = Receiver::open(&name).unwrap();
        let left = std::iter::from_fn(|| rx.try_recv().unwrap().map(|job| number(&job)));
        assert!(left.eq(model.into_keys()), "seed {seed}");
    }
}

#[test]
fn jobs_that_are_being_moved_survive_a_kill_once_each_and_in_order() {
    const KEPT: u64 = 5;
    let worker = program(|address| {
        let (mut tx, mut rx) = (Sender::open(address).unwrap(), Receiver::open(address).unwrap());
        let _kept: Vec<_> = (0..KEPT).map(|_| rx.recv().unwrap()).collect();
        say("holding");
        loop {
            while rx.try_recv().unwrap().is_some() {}
            tx.send(&numbered(KEPT, 20_000)).unwrap();
        }
    });
    let (name, mut random) = (Name::new("file"), fastrand::Rng::with_seed(1));
    let kept: Vec<_> = (0..KEPT).map(|n| numbered(n, 30_000)).collect();
    Sender::open(name.with("capacity=256KiB")).unwrap().send_batch(&kept).unwrap();
    for round in 1..=100 {
        let mut worker = worker.start(&name);
        worker.hear();
        std::thread::sleep(Duration::from_micros(random.u64(..2000)));
        worker.kill();
        let mut rx = Receiver::open(&name).unwrap();
        let found: Vec<_> = std::iter::from_fn(|| rx.try_recv().unwrap()).collect();
        for (job, expected) in found.iter().zip(&kept) {
            assert!(**job == **expected && job.deliveries() == 2 * round);
            job.nack().unwrap();
        }
        assert!((kept.len()..=kept.len() + 1).contains(&found.len()));
    }
}
