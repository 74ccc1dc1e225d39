//! `file://`: what is stored, and what survives.
#![allow(unsafe_code)]

use std::os::unix::fs::FileExt;

use nearwire::ErrorKind::{self, *};
use nearwire::{Receiver, Sender};
use rustix::mm::{MapFlags, ProtFlags};

use crate::support::*;

/// Written by format version 1. It has wrapped, and its first two messages are released.
const VERSION_1: &[u8] = include_bytes!("../fixtures/version-1.queue");

/// Written by format version 2. It has a job that has moved, one delivered three times, and a gap.
const VERSION_2: &[u8] = include_bytes!("../fixtures/version-2.queue");

fn stored_in_version_1() -> Vec<(u8, Vec<u8>)> {
    let across_the_end = (0..1500).map(|n| (n % 251) as u8).collect();
    vec![(0, b"hello".to_vec()), (7, vec![]), (255, across_the_end), (1, "größe".into())]
}

/// Every message in the queue, none of them finished, and the errors on the way.
fn contents(name: &Name) -> (Vec<(u8, Vec<u8>)>, Vec<ErrorKind>) {
    let mut rx = match Receiver::open(name) {
        Ok(rx) => rx,
        Err(error) => return (vec![], vec![error.kind()]),
    };
    let (mut found, mut errors) = (Vec::new(), Vec::new());
    while let Some(received) = rx.try_recv().transpose() {
        match received {
            Ok(message) => found.push(message),
            Err(error) => errors.push(error.kind()),
        }
        assert!(errors.len() < 100, "{errors:?}");
    }
    found.iter().for_each(|message| message.nack().unwrap());
    (found.iter().map(|message| (message.tag(), message.to_vec())).collect(), errors)
}

fn version(name: &Name) -> u8 {
    std::fs::read(name.place()).unwrap()[16]
}

#[test]
fn a_version_1_queue_opens_whole_and_takes_more() {
    let name = Name::new("file");
    std::fs::write(name.place(), VERSION_1).unwrap();
    let mut tx = Sender::open(&name).unwrap();
    tx.send(b"more").unwrap();
    assert_eq!(version(&name), 1, "an earlier release's receiver may still be at work");
    assert_eq!(Receiver::open(&name).map(drop).map(|()| version(&name)).unwrap(), 2);
    tx.send(b"most").unwrap();
    let added = vec![(0, b"more".to_vec()), (0, b"most".to_vec())];
    assert_eq!(contents(&name), ([stored_in_version_1(), added].concat(), vec![]));
    assert_eq!(Receiver::open(&name).unwrap().recv().unwrap().deliveries(), 2);
}

#[test]
fn a_version_1_queue_is_whole_after_a_kill_at_any_step_of_its_upgrade() {
    let receiver = program(|address| drop(Receiver::open(address)));
    for (call, reached) in [("pwrite64", 1), ("msync", 2)] {
        let name = Name::new("file");
        std::fs::write(name.place(), VERSION_1).unwrap();
        let killed = receiver.wrapped(&refusing(call, "EIO:signal=KILL"), &name).status().unwrap();
        assert!(!killed.success());
        assert_eq!(version(&name), reached);
        assert_eq!(contents(&name), (stored_in_version_1(), vec![]));
    }
}

#[test]
fn a_version_1_job_is_moved_only_in_step_with_the_disk() {
    let receiver = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        let [_held, _also_held, done] = [(); 3].map(|()| rx.recv().unwrap());
        assert!(done.ack().unwrap_err().to_string().contains("write the queue to disk"));
    });
    let name = Name::new("file");
    std::fs::write(name.place(), VERSION_1).unwrap();
    drop(Receiver::open(&name).unwrap());
    Process::start(&mut receiver.wrapped(&refusing("msync", "EIO"), &name)).succeeds();
}

#[test]
fn a_version_2_queue_opens_with_its_counts_and_without_its_finished_jobs() {
    let name = Name::new("file");
    std::fs::write(name.place(), VERSION_2).unwrap();
    let mut rx = Receiver::open(&name).unwrap();
    let jobs = std::iter::from_fn(|| rx.try_recv().unwrap());
    let jobs: Vec<_> = jobs.map(|job| (job.tag(), job.to_vec(), job.deliveries())).collect();
    assert_eq!(jobs, [(7, b"moved".into(), 4), (0, b"held".into(), 2), (0, b"new".into(), 1)]);
}

#[test]
fn a_truncated_foreign_or_newer_file_is_named_as_such_and_left_as_it_is() {
    let changed = |at: usize, byte| [&VERSION_1[..at], &[byte], &VERSION_1[at + 1..]].concat();
    for (bytes, expected, reason) in [
        (VERSION_1[..5000].to_vec(), Corrupt, "truncated: it has 5000 bytes in place of 8192"),
        (VERSION_1[..20].to_vec(), Corrupt, "truncated"),
        ([VERSION_1, b"x"].concat(), Corrupt, "too long"),
        (vec![], InUse, "not a Nearwire queue"),
        (vec![0; 8192], InUse, "not a Nearwire queue"),
        (changed(16, 3), Incompatible, "format version 3, and this release reads up to 2"),
        (changed(21, 1), Corrupt, "header is damaged"),
        (changed(256, 1), Corrupt, "header is damaged"),
    ] {
        let name = Name::new("file");
        std::fs::write(name.place(), &bytes).unwrap();
        for error in [Receiver::open(&name).unwrap_err(), Sender::open(&name).unwrap_err()] {
            assert!(error.kind() == expected && error.to_string().contains(reason), "{error:?}");
        }
        assert!(std::fs::read(name.place()).unwrap() == bytes);
    }
}

#[test]
fn damage_anywhere_gives_an_error_or_changes_nothing() {
    in_own_process(|| {
        let (name, mut random) = (Name::new("file"), fastrand::Rng::with_seed(1));
        let mut noticed = 0;
        for _ in 0..2000 {
            let mut bytes = VERSION_1.to_vec();
            for _ in 0..random.u8(1..3) {
                let area = random
                    .choice([0..32, 128..136, 256..264, 512..900, 4096..8192, 7100..7170])
                    .unwrap();
                bytes[random.usize(area)] ^= random.u8(1..);
            }
            std::fs::write(name.place(), &bytes).unwrap();
            let (found, errors) = contents(&name);
            let mut stored = stored_in_version_1().into_iter();
            assert!(found.iter().all(|message| stored.any(|other| other == *message)));
            assert_eq!(errors.is_empty(), found.len() == 4);
            let was_refused = std::fs::read(name.place()).unwrap() == bytes;
            if !was_refused {
                assert!(found.len() >= 2, "two damaged bytes cost two records at most");
                assert_eq!(contents(&name), (found, vec![]));
            }
            noticed += usize::from(!errors.is_empty());
        }
        assert!(noticed > 1000);
    });
}

/// Changes the file, from `offset` bytes after the start of the record that holds `payload`.
fn overwrite(name: &Name, payload: &[u8], offset: usize, bytes: &[u8]) {
    let stored = std::fs::read(name.place()).unwrap();
    let record = stored.windows(payload.len()).position(|found| found == payload).unwrap() - 9;
    let file = std::fs::File::options().write(true).open(name.place()).unwrap();
    file.write_all_at(bytes, (record + offset) as u64).unwrap();
}

#[test]
fn damage_to_any_part_of_any_records_is_reported_once_and_the_others_arrive() {
    // Each of these takes 16 bytes.
    let jobs = ["job 0", "job 1", "job 2", "job 3", "job 4"];
    let length_of_two_records: &[u8] = &[21];
    let changes =
        [(0, length_of_two_records), (0, &[4]), (3, &[0xff]), (4, b"sum!"), (8, &[1]), (11, b"#")];
    let singles =
        (0..5).flat_map(|job| changes.map(|(offset, bytes)| (job..job + 1, offset, bytes)));
    let runs = [(1..4, 0, &[0; 48][..]), (0..5, 0, &[0xff; 80])];
    for (lost, offset, bytes) in singles.chain(runs) {
        let name = Name::new("file");
        Sender::open(name.with("capacity=4KiB")).unwrap().send_batch(&jobs).unwrap();
        overwrite(&name, jobs[lost.start].as_bytes(), offset, bytes);
        let intact = (0..5).filter(|job| !lost.contains(job));
        let intact: Vec<_> = intact.map(|job| (0, jobs[job].as_bytes().to_vec())).collect();
        assert_eq!(contents(&name), (intact.clone(), vec![Corrupt]), "{lost:?} at {offset}");
        assert_eq!(contents(&name), (intact, vec![]));
    }
}

#[test]
fn a_close_reports_damage_that_only_a_wait_set_has_seen() {
    let name = Name::new("file");
    Sender::open(name.with("capacity=4KiB")).unwrap().send(b"damaged").unwrap();
    overwrite(&name, b"damaged", 9, b"#");
    let mut rx = Receiver::open(&name).unwrap();
    nearwire::WaitSet::new().wait(&mut [&mut rx]).unwrap();
    assert_eq!(kind(rx.close()), Corrupt);
}

#[test]
fn a_job_that_is_damaged_between_two_deliveries_is_reported_once() {
    let name = Name::new("file");
    let mut tx = Sender::open(name.with("capacity=4KiB")).unwrap();
    tx.send(b"fails").unwrap();
    let mut rx = Receiver::open(&name).unwrap();
    let job = rx.recv().unwrap();
    overwrite(&name, b"fails", 9, b"#");
    // Moving it out of the way must not give the damaged bytes a good checksum.
    for _ in 0..8 {
        tx.send_timeout(&[0; 1000], TIMEOUT).unwrap();
        next(&mut rx);
    }
    job.nack().unwrap();
    assert_eq!(failure(&mut rx), Corrupt);
    tx.drain_timeout(TIMEOUT).unwrap();
}

#[test]
fn a_message_over_the_receivers_limit_stays_but_a_damaged_length_does_not() {
    let name = Name::new("file");
    let long = [7; 2000];
    Sender::open(&name).unwrap().send_batch(&[&b"short"[..], &long]).unwrap();
    overwrite(&name, b"short", 1, &[5]);
    let mut rx = Receiver::open(name.with("max_message=1KiB")).unwrap();
    assert_eq!([(); 3].map(|()| failure(&mut rx)), [Corrupt, TooLarge, TooLarge]);
    drop(rx);
    let job = Receiver::open(&name).unwrap().recv().unwrap();
    assert_eq!((&*job, job.deliveries()), (&long[..], 1));
}

#[test]
fn the_record_after_megabytes_that_look_like_headers_is_found_in_time() {
    let name = Name::new("file");
    let numbers = [&b"numbers"[..], &(2u64 << 20).to_le_bytes().repeat(1 << 19)].concat();
    Sender::open(&name).unwrap().send_batch(&[&numbers[..], b"intact"]).unwrap();
    overwrite(&name, b"numbers", 0, &[0; 4]);
    let mut rx = Receiver::open(&name).unwrap();
    assert_eq!(failure(&mut rx), Corrupt);
    assert_eq!(next(&mut rx), b"intact");
}

#[test]
fn a_payload_that_changes_during_the_send_is_stored_with_its_own_checksum() {
    const LEN: usize = 1 << 20;
    let overwriter = program(|path| {
        let file = std::fs::File::options().write(true).open(path).unwrap();
        say("writing");
        for byte in (0..=255).cycle() {
            file.write_all_at(&vec![byte; LEN], 0).unwrap();
        }
    });
    let shared_file = tempfile::NamedTempFile::new().unwrap();
    shared_file.as_file().set_len(LEN as u64).unwrap();
    let overwriter = overwriter.start(shared_file.path().to_str().unwrap());
    overwriter.hear();
    let (access, shared) = (ProtFlags::READ, MapFlags::SHARED);
    // SAFETY: the mapping is never removed. Its bytes change, as a C caller's may.
    let frame = unsafe {
        let start = rustix::mm::mmap(std::ptr::null_mut(), LEN, access, shared, &shared_file, 0);
        std::slice::from_raw_parts(start.unwrap().cast(), LEN)
    };
    let (mut tx, mut rx) = nearwire::channel("file").unwrap();
    for _ in 0..200 {
        tx.send(frame).unwrap();
        assert_eq!(next(&mut rx).len(), LEN);
    }
}

#[test]
fn a_killed_receivers_successor_gets_only_the_jobs_that_were_not_done() {
    let receiver = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        let [first, _handled, third] = [(); 3].map(|()| rx.recv().unwrap());
        drop((third, first));
        fork(wait_to_proceed);
        say("handling");
        wait_to_proceed();
    });
    in_own_process(|| {
        let name = Name::new("file");
        Sender::open(&name).unwrap().send_batch(&["a", "b", "c", "d"]).unwrap();
        let mut receiver = receiver.start(&name);
        receiver.hear();
        assert_eq!(kind(Receiver::open(&name)), InUse);
        receiver.kill();
        // Each of these messages is acknowledged after its receiver has closed.
        for expected in [b"b", b"d"] {
            let message = Receiver::open(&name).unwrap().recv().unwrap();
            assert_eq!(&*message, expected);
        }
        assert_eq!(contents(&name), (vec![], vec![]));
    });
}

#[test]
fn whatever_was_sent_is_there_after_either_end_is_killed_at_any_point() {
    let message =
        |id: u8, n: usize| [&[id][..], &n.to_le_bytes(), &pattern(n, n * 7919 % 20_000)].concat();
    let number = |bytes: &[u8]| usize::from_le_bytes(*bytes[1..].first_chunk().unwrap());
    let sender = program(|argument| {
        let (id, address) = argument.split_once(' ').unwrap();
        let mut tx = Sender::open(address).unwrap();
        // A forked child must not keep a dead sender's write lock held.
        fork(wait_to_proceed);
        say("open");
        for n in 0.. {
            tx.send(&message(id.parse().unwrap(), n)).unwrap();
            say(n + 1);
        }
    });
    let receiver = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        say("open");
        loop {
            let bytes = rx.recv().unwrap();
            assert!(*bytes == message(bytes[0], number(&bytes)));
            say(format_args!("{} {}", bytes[0], number(&bytes)));
        }
    });
    let (name, mut random) = (Name::new("file"), fastrand::Rng::with_seed(1));
    let address = name.with("capacity=256KiB");
    let (mut sent, mut handled) = ([0; 120], [0; 120]);
    for first in (0..120).step_by(2) {
        let mut processes = [
            sender.start(&format!("{first} {address}")),
            sender.start(&format!("{} {address}", first + 1)),
            receiver.start(&address),
        ];
        processes.iter().for_each(|process| assert_eq!(process.hear(), "open"));
        let mut order = [0, 1, 2];
        random.shuffle(&mut order);
        for index in order {
            std::thread::sleep(std::time::Duration::from_micros(random.u64(..2000)));
            processes[index].kill();
        }
        let [a, b, receiver] = processes.map(|mut process| process.hear_rest());
        sent[first..first + 2].copy_from_slice(&[a.len(), b.len()]);
        for (line, text) in receiver.iter().enumerate() {
            let (id, n) = text
                .split_once(' ')
                .map(|(id, n)| (id.parse::<usize>().unwrap(), n.parse::<usize>().unwrap()))
                .unwrap();
            // Only the message that the last receiver was handling may come twice.
            assert!(n == handled[id] || (line == 0 && n + 1 == handled[id]), "message {n} of {id}");
            handled[id] = n + 1;
        }
    }
    for (_, bytes) in contents(&name).0 {
        assert!(number(&bytes) <= handled[usize::from(bytes[0])]);
        handled[usize::from(bytes[0])] = number(&bytes) + 1;
    }
    assert!(sent.iter().zip(handled).all(|(&sent, handled)| (sent..=sent + 1).contains(&handled)));
    assert!(sent.iter().sum::<usize>() > 500);
}

#[test]
fn with_sync_the_record_is_on_disk_before_the_tail_and_a_failure_is_reported() {
    let sender = program(|argument| {
        let (stored, address) = argument.split_once(' ').unwrap();
        let error = Sender::open(address).unwrap().send(b"durable").unwrap_err();
        assert!(error.to_string().contains("write the queue to disk"), "{error}");
        assert_eq!(
            Receiver::open(address).unwrap().try_recv().unwrap().is_some().to_string(),
            stored
        );
    });
    for (failing, stored) in [("EIO:when=1", false), ("EIO:when=2", true)] {
        let name = Name::new("file");
        let argument = format!("{stored} {}", name.with("sync&capacity=4KiB"));
        Process::start(&mut sender.wrapped(&refusing("msync", failing), &argument)).succeeds();
    }
}

#[test]
fn a_sender_without_sync_waits_for_the_disk_only_while_anothers_promise_is_at_stake() {
    let plain = program(|address| {
        let mut tx = Sender::open(address).unwrap();
        say(tx.send(b"plain").map_or_else(|error| error.to_string(), |()| "sent".into()));
    });
    let name = Name::new("file");
    let send_without_disk =
        |when| Process::start(&mut plain.wrapped(&refusing("msync", when), &name)).hear();
    assert_eq!(send_without_disk("EIO"), "sent");
    Sender::open(name.with("sync")).unwrap().send(b"promised").unwrap();
    // Its record must be on the disk before a tail that covers it.
    assert!(send_without_disk("EIO").contains("write the queue to disk"));
    let mut rx = Receiver::open(&name).unwrap();
    assert_eq!([next(&mut rx), next(&mut rx)], [&b"plain"[..], b"promised"]);
    assert!(rx.try_recv().unwrap().is_none());
    // The head that has passed the promised job must be on the disk before that job's room is used.
    assert!(send_without_disk("EIO").contains("write the queue to disk"));
    assert_eq!(send_without_disk("EIO:when=2+"), "sent");
}

#[test]
fn a_receiver_without_sync_moves_a_promised_job_only_in_step_with_the_disk() {
    let receiver = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        let [_held, done] = [(); 2].map(|()| rx.recv().unwrap());
        assert!(done.ack().unwrap_err().to_string().contains("write the queue to disk"));
        std::process::exit(0);
    });
    // Compaction flushes four times: the header, the joined gap, the copy, and the gap that hides
    // the original. Each fails in turn.
    for step in 1..=4 {
        let name = Name::new("file");
        let mut tx = Sender::open(name.with("sync&capacity=4KiB")).unwrap();
        tx.send_batch(&[&b"promised"[..], &[0; 2000]]).unwrap();
        let failing = refusing("msync", &format!("EIO:when={step}"));
        Process::start(&mut receiver.wrapped(&failing, &name)).succeeds();
        assert_eq!(contents(&name), (vec![(0, b"promised".to_vec())], vec![]));
    }
}

#[test]
fn a_path_is_percent_decoded_unless_a_queue_is_stored_under_its_very_letters() {
    let root = tempfile::tempdir().unwrap();
    let address = |rest: &str| format!("file://{}/{rest}?capacity=4KiB", root.path().display());
    let exists = |rest: &str| root.path().join(rest).exists();
    Sender::open(address("new%20queue")).unwrap();
    assert!(exists("new queue") && !exists("new%20queue"));

    std::fs::create_dir(root.path().join("a%20b")).unwrap();
    Sender::open(address("a%20b/made")).unwrap();
    assert!(exists("a%20b/made"));

    std::fs::create_dir(root.path().join("a b")).unwrap();
    for (literal, decoded) in [("old%41", "oldA"), ("a%20b/jobs", "a b/jobs"), ("x%2Fy", "x/y")] {
        std::fs::write(root.path().join(literal), VERSION_1).unwrap();
        assert_eq!(next(&mut Receiver::open(address(literal)).unwrap()), b"hello");
        assert!(!exists(decoded));
    }
    Sender::open(address("oldA")).unwrap();
    let refusal = Receiver::open(address("old%41")).unwrap_err().to_string();
    assert!(refusal.contains("both exist"), "{refusal}");
    assert_eq!(Receiver::open(address("old%2541")).unwrap().recv().unwrap().tag(), 7);
}

#[test]
fn only_a_sender_that_asks_for_more_capacity_than_the_file_has_is_refused() {
    let name = Name::new("file");
    for address in [name.with("capacity=60000"), name.with("capacity=4KiB"), name.to_string()] {
        assert_eq!(Sender::open(address).unwrap().max_message(), (64 << 10) - 9);
    }
    let refusal = Sender::open(name.with("capacity=1MiB")).unwrap_err();
    assert!(
        refusal.kind() == InvalidAddress && refusal.to_string().contains("64 KiB"),
        "{refusal}"
    );
    Receiver::open(name.with("capacity=1MiB")).unwrap();
}

#[test]
fn a_queue_on_overlayfs_has_one_receiver() {
    let contained = program(|_| {
        let rx = Receiver::open("file:///dev/shm/root/queue").unwrap();
        assert_eq!(kind(Receiver::open(rx.address())), InUse);
        drop(rx);
        Receiver::open("file:///dev/shm/root/queue").unwrap();
    });
    let script = r#"mount -t tmpfs tmpfs /dev/shm && cd /dev/shm && mkdir low up work root &&
        mount -t overlay -o lowerdir=low,upperdir=up,workdir=work overlay root && exec "$0" "$@""#;
    Process::start(
        &mut contained.wrapped(&["unshare", "--map-root-user", "--mount", "sh", "-c", script], ""),
    )
    .succeeds();
}
