//! `file://`: a queue that is deleted, replaced or truncated while it is open.

use std::fs;
use std::time::Duration;

use nearwire::ErrorKind::{self, *};
use nearwire::{Receiver, Sender};

use crate::support::*;

/// Longer than a timer tick, within which an end does not look at its file again.
const IDLE: Duration = Duration::from_millis(25);

/// A way to lose a queue's file: the word and the kind of the error, and what causes it.
type Loss = (&'static str, ErrorKind, fn(&str));

const LOSSES: [Loss; 6] = [
    ("deleted", NotFound, |path| fs::remove_file(path).unwrap()),
    ("moved away", NotFound, |path| fs::rename(path, format!("{path}.old")).unwrap()),
    ("replaced", NotFound, |path| fs::rename(other_queue(path), path).unwrap()),
    ("overwritten", Corrupt, |path| copy_in_place(&other_queue(path), path)),
    ("truncated", Corrupt, |path| open(path).set_len(0).unwrap()),
    ("truncated", Corrupt, |path| open(path).set_len(4096).unwrap()),
];

fn open(path: &str) -> fs::File {
    fs::File::options().write(true).open(path).unwrap()
}

fn copy_in_place(from: &str, to: &str) {
    std::io::Write::write_all(&mut open(to), &fs::read(from).unwrap()).unwrap();
}

/// Makes a queue of the same size beside `path`, with more in it.
fn other_queue(path: &str) -> String {
    let other = format!("{path}.other");
    let mut tx = Sender::open(format!("file://{other}?capacity=4KiB")).unwrap();
    tx.send(&[0; 4080]).unwrap();
    other
}

struct Queue {
    directory: tempfile::TempDir,
}

impl Queue {
    fn new() -> Self {
        Self { directory: tempfile::tempdir().unwrap() }
    }

    fn path(&self) -> String {
        format!("{}/queue", self.directory.path().display())
    }

    fn sender(&self) -> Sender {
        Sender::open(format!("file://{}?capacity=4KiB", self.path())).unwrap()
    }

    fn receiver(&self) -> Receiver {
        Receiver::open(format!("file://{}?capacity=4KiB", self.path())).unwrap()
    }
}

#[track_caller]
fn assert_names<T: std::fmt::Debug>(result: nearwire::Result<T>, (word, kind, _): Loss) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(word), "{word}: {error:?}");
}

#[test]
fn an_idle_senders_next_send_drain_or_close_says_what_happened() {
    for loss in LOSSES {
        let queue = Queue::new();
        let mut senders = [(); 3].map(|()| queue.sender());
        senders.iter_mut().for_each(|tx| tx.send(b"job").unwrap());
        let [mut sending, mut draining, closing] = senders;
        loss.2(&queue.path());
        assert_names(draining.drain_timeout(TIMEOUT), loss);
        assert_names(closing.close(), loss);
        std::thread::sleep(IDLE);
        assert_names(sending.send(b"unreachable"), loss);
        assert_names(sending.send(b"unreachable"), loss);
        sending.close().expect("the loss has been reported");
    }
}

#[test]
fn a_blocked_end_is_woken_with_the_cause() {
    for loss in LOSSES {
        let queue = Queue::new();
        let (mut sending, mut draining, mut rx) =
            (queue.sender(), queue.sender(), queue.receiver());
        draining.send(&[0; 4000]).unwrap();
        let _held = rx.recv().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| assert_names(sending.send_timeout(&[0; 4000], TIMEOUT), loss));
            scope.spawn(|| assert_names(draining.drain_timeout(TIMEOUT), loss));
            scope.spawn(|| assert_names(rx.recv_timeout(TIMEOUT), loss));
            until(|| (sleepers_on(&queue.path()) == 3).then_some(()));
            loss.2(&queue.path());
        });
        assert_eq!(failure(&mut rx), NotFound, "a loop that goes on after Corrupt must end");
    }
}

/// How many of this process's threads sleep on a futex in the file.
fn sleepers_on(path: &str) -> usize {
    let hex = |text: &str| usize::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let starts = maps.lines().filter(|line| line.ends_with(path));
    let starts: Vec<_> = starts.filter_map(|line| hex(line.split_once('-')?.0)).collect();
    let first_argument = |task: std::io::Result<fs::DirEntry>| {
        hex(fs::read_to_string(task.ok()?.path().join("syscall")).ok()?.split(' ').nth(1)?)
    };
    let addresses = fs::read_dir("/proc/self/task").unwrap().filter_map(first_argument);
    addresses.filter(|address| starts.contains(&(address & !4095))).count()
}

#[test]
fn a_job_whose_file_is_gone_can_be_finished_or_dropped_without_a_signal() {
    for loss in LOSSES {
        let queue = Queue::new();
        let mut rx = queue.receiver();
        queue.sender().send_batch(&["a", "b", "c", "d"]).unwrap();
        let [acked, nacked, dropped, late] = [(); 4].map(|()| rx.recv().unwrap());
        loss.2(&queue.path());
        let bytes = fs::read(queue.path()).ok();
        std::thread::sleep(IDLE);
        for outcome in [acked.ack(), nacked.nack()] {
            if loss.1 == Corrupt { assert_names(outcome, loss) } else { outcome.unwrap() }
        }
        drop((dropped, rx, late));
        assert!(fs::read(queue.path()).ok() == bytes, "what now has the name is left alone");
    }
}

#[test]
fn a_receive_that_waited_for_another_threads_ack_notices_a_truncation() {
    let worker = program(|path| {
        let address = format!("file://{path}");
        let mut tx = Sender::open(&address).unwrap();
        tx.send(b"first").unwrap();
        Sender::open(&address).unwrap().send(b"second").unwrap();
        let mut rx = Receiver::open(format!("{address}?sync")).unwrap();
        let first = rx.recv().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| assert_eq!(kind(first.ack()), Corrupt));
            // From here on the ack waits for the disk, and keeps the receiver's other threads out.
            tx.drain_timeout(TIMEOUT).unwrap();
            let (tell, told) = std::sync::mpsc::channel();
            scope.spawn(move || {
                tell.send(fs::canonicalize("/proc/thread-self/stat").unwrap()).unwrap();
                assert_eq!(kind(rx.try_recv()), Corrupt);
            });
            let stat = told.recv().unwrap();
            until(|| fs::read_to_string(&stat).unwrap().contains(") S ").then_some(()));
            open(path).set_len(0).unwrap();
        });
    });
    let queue = Queue::new();
    drop(queue.sender());
    let slow_disk = refusing("msync", "EIO:delay_enter=3s");
    Process::start(&mut worker.wrapped(&slow_disk, &queue.path())).succeeds();
}

#[test]
fn the_jobs_in_a_deleted_file_still_reach_its_receiver() {
    let queue = Queue::new();
    let (mut tx, mut rx) = (queue.sender(), queue.receiver());
    tx.send(b"last").unwrap();
    fs::remove_file(queue.path()).unwrap();
    assert_eq!(next(&mut rx), b"last");
    assert_eq!(failure(&mut rx), NotFound);
    tx.close().unwrap();
}

#[test]
fn an_older_copy_of_the_same_queue_is_noticed() {
    let queue = Queue::new();
    let (mut tx, mut rx) = (queue.sender(), queue.receiver());
    let backup = format!("{}.backup", queue.path());
    fs::copy(queue.path(), &backup).unwrap();
    tx.send_batch(&["taken", "lost"]).unwrap();
    next(&mut rx);
    fs::copy(backup, queue.path()).unwrap();
    std::thread::sleep(IDLE);
    assert_names(tx.send(b"more"), LOSSES[3]);
    assert_names(rx.try_recv(), LOSSES[3]);
}

#[test]
fn a_relative_path_outlasts_a_change_of_directory() {
    in_own_process(|| {
        let queue = Queue::new();
        std::env::set_current_dir(&queue.directory).unwrap();
        let mut tx = Sender::open("file://queue").unwrap();
        std::env::set_current_dir("/").unwrap();
        tx.send(b"job").unwrap();
        tx.close().unwrap();
    });
}
