//! The directory of `shm` names: cleaners that empty it, and users who share it.

use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use nearwire::ErrorKind::*;
use nearwire::{Client, Publisher, Receiver, Sender, Server, Subscriber};
use rustix::fs::{FlockOperation, flock};

use crate::restarts::{Event, pending_events};
use crate::support::*;
use crate::topics::{self, publish};

/// Runs a test in a process of its own, with a directory of its own.
#[track_caller]
fn in_own_directory(test: impl FnOnce(&Path)) {
    let program = program(|directory| test(Path::new(directory)));
    let root = tempfile::tempdir().unwrap();
    let directory = root.path().join("names");
    let mut command = program.command(directory.to_str().unwrap());
    Process::start(command.env("NEARWIRE_DIR", &directory)).succeeds();
}

/// Removes every file with this suffix, and says how many. Files may come and go meanwhile: a member
/// of a topic makes a lock file for a moment when it clears up after one that has left.
fn remove_all(directory: &Path, suffix: &str) -> usize {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let remove = |path: PathBuf| match path.extension() {
        _ if path.is_dir() => remove_all(&path, suffix),
        Some(found) if found == suffix => std::fs::remove_file(&path).is_ok().into(),
        _ => 0,
    };
    // The list is complete first, so that a file that its owner puts back is not removed again.
    let paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.into_iter().map(remove).sum()
}

#[test]
fn every_kind_of_name_comes_back_after_a_cleaner() {
    in_own_directory(|directory| {
        let cleanings = ["everything", "sock", "srv", "lock"];
        let mut rx = Receiver::open("shm://jobs").unwrap();
        let mut listener = nearwire::listen("shm://both").unwrap();
        let mut server = Server::open("shm://echo").unwrap();
        let mut subscriber = Subscriber::open("shm://news").unwrap();
        let mut idle = Publisher::open("shm://state?retain=1").unwrap();
        idle.send(b"kept").unwrap();
        let ids = || nearwire::names().unwrap().iter().map(|name| name.id).collect::<Vec<_>>();
        let before = ids();
        let is_closed = |error: nearwire::Error| error.kind() == Closed || panic!("{error}");
        let mut owners: [&mut (dyn FnMut() + Send); 4] = [
            &mut || while rx.recv_timeout(TIMEOUT).is_err_and(is_closed) {},
            &mut || drop(listener.accept_timeout(TIMEOUT).unwrap()),
            &mut || server.recv_timeout(TIMEOUT).unwrap().reply(b"pong").unwrap(),
            &mut || while subscriber.recv_timeout(TIMEOUT).is_err_and(is_closed) {},
        ];
        std::thread::scope(|scope| {
            let (done, finished) = std::sync::mpsc::channel();
            for serve in &mut owners {
                let done = done.clone();
                scope.spawn(move || {
                    for _ in cleanings {
                        serve();
                        done.send(()).unwrap();
                    }
                });
            }
            for cleaning in cleanings {
                if cleaning == "everything" {
                    std::fs::rename(directory, directory.with_extension("gone")).unwrap();
                } else {
                    assert!(remove_all(directory, cleaning) > 0);
                }
                until(|| (ids() == before).then_some(()));
                Sender::open("shm://jobs").unwrap().send(b"job").unwrap();
                nearwire::connect("shm://both").unwrap();
                assert_eq!(&*Client::open("shm://echo").unwrap().call(b"ping").unwrap(), b"pong");
                Publisher::open("shm://news").unwrap().send(b"news").unwrap();
                assert_eq!(&*topics::next(&mut Subscriber::open("shm://state").unwrap()), b"kept");
                (0..4).for_each(|_| finished.recv_timeout(TIMEOUT).unwrap());
            }
        });
    });
}

#[test]
fn a_sender_that_was_queued_when_the_name_was_removed_is_still_served() {
    in_own_directory(|directory| {
        let mut rx = Receiver::open("shm://jobs").unwrap();
        Sender::open("shm://jobs").unwrap().send(b"queued").unwrap();
        std::fs::remove_dir_all(directory).unwrap();
        // Long enough for the next call to look at the name before it looks at the queue.
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(next(&mut rx), b"queued");
        Sender::open("shm://jobs").unwrap();
    });
}

#[test]
fn an_owner_whose_removed_name_another_has_taken_is_told_once_and_gets_it_back() {
    in_own_directory(|directory| {
        let mut first = Receiver::open("shm://jobs").unwrap();
        std::fs::rename(directory, directory.with_extension("gone")).unwrap();
        let second = Receiver::open("shm://jobs").unwrap();
        assert_eq!(failure(&mut first), InUse);
        drop(second);
        let late =
            std::thread::spawn(|| Sender::open("shm://jobs?connect_timeout=60s")?.send(b"late"));
        assert_eq!(next(&mut first), b"late");
        late.join().unwrap().unwrap();
    });
}

#[test]
fn what_was_published_while_a_subscribers_name_was_missing_is_counted() {
    in_own_directory(|directory| {
        let mut subscriber = Subscriber::open("shm://news").unwrap();
        std::fs::remove_dir_all(directory).unwrap();
        let mut publisher = Publisher::open("shm://news").unwrap();
        publish(&mut publisher, 0..5, 8);
        let lag = until(|| {
            publisher.subscribers().unwrap();
            pending_events(&mut subscriber).pop()
        });
        publish(&mut publisher, 5..6, 8);
        assert_eq!((lag, pending_events(&mut subscriber)), (Event::Lag(5), vec![Event::Got(5)]));
    });
}

#[test]
fn that_gap_comes_before_the_first_message_also_of_a_publisher_that_admits_on_a_thread() {
    in_own_directory(|directory| {
        let mut subscriber = Subscriber::open("shm://news").unwrap();
        std::fs::remove_dir_all(directory).unwrap();
        let mut publisher = Publisher::open("shm://news?reserve=1MiB").unwrap();
        publish(&mut publisher, 0..5, 8);
        until(|| {
            assert_eq!(pending_events(&mut subscriber), []);
            (subscriber.publishers() == 1).then_some(())
        });
        until(|| (publisher.subscribers().unwrap() == 1).then_some(()));
        publish(&mut publisher, 5..6, 8);
        assert_eq!(pending_events(&mut subscriber), [Event::Lag(5), Event::Got(5)]);
    });
}

#[test]
fn a_gap_after_a_cleaner_is_counted_also_if_its_publisher_has_closed() {
    in_own_directory(|directory| {
        let mut subscriber = Subscriber::open("shm://news").unwrap();
        std::fs::remove_dir_all(directory).unwrap();
        let mut publisher = Publisher::open("shm://news").unwrap();
        publish(&mut publisher, 0..5, 8);
        until(|| {
            assert_eq!(pending_events(&mut subscriber), []);
            (nearwire::names().unwrap().len() == 2).then_some(())
        });
        drop(publisher);
        assert_eq!(pending_events(&mut subscriber), [Event::Lag(5), Event::Ended(Closed)]);
    });
}

#[test]
fn a_subscriber_that_drops_in_silence_counts_a_gap_after_a_cleaner_that_no_message_follows() {
    in_own_directory(|directory| {
        let mut subscriber = Subscriber::open("shm://news?depth=8").unwrap();
        std::fs::remove_dir_all(directory).unwrap();
        let mut publisher = Publisher::open("shm://news").unwrap();
        publish(&mut publisher, 0..5, 8);
        until(|| {
            assert_eq!(pending_events(&mut subscriber), []);
            (nearwire::names().unwrap().len() == 2).then_some(())
        });
        drop(publisher);
        assert_eq!(
            (pending_events(&mut subscriber), subscriber.missed()),
            (vec![Event::Ended(Closed)], 5)
        );
    });
}

#[test]
fn a_subscriber_that_comes_just_after_a_cleaner_gets_the_next_message() {
    in_own_directory(|directory| {
        for address in ["shm://news", "shm://news?reserve=1MiB"] {
            let mut publisher = Publisher::open(address).unwrap();
            // The publisher's thread may put the name back at any time.
            let _ = std::fs::remove_dir_all(directory);
            let mut subscriber = Subscriber::open("shm://news").unwrap();
            publish(&mut publisher, 0..1, 8);
            assert_eq!(pending_events(&mut subscriber), [Event::Got(0)]);
        }
    });
}

#[test]
fn the_directory_is_locked_against_tmpfiles_while_a_name_lives() {
    in_own_directory(|directory| {
        let can_clean = || {
            let directory = std::fs::File::open(directory).unwrap();
            flock(directory, FlockOperation::NonBlockingLockExclusive).is_ok()
        };
        let rx = Receiver::open("shm://jobs").unwrap();
        assert!(!can_clean());
        drop(rx);
        assert!(can_clean());
        let _subscriber = Subscriber::open("shm://news").unwrap();
        assert!(!can_clean());
    });
}

const ALICE: u32 = 61_001;
const BOB: u32 = 61_002;
const STAFF: u32 = 61_010;

/// Becomes a user with a group of its own, who is also in [`STAFF`] and has a strict umask.
fn become_staff(user: &str) {
    become_user(&format!("{user} {user} {STAFF}"));
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
}

#[test]
fn users_share_every_pattern_through_a_directory_also_after_one_of_them_was_killed() {
    let owner = program(|user| {
        become_staff(user);
        let (mut rx, mut server) =
            (Receiver::open("shm://jobs").unwrap(), Server::open("shm://echo").unwrap());
        let mut subscriber = Subscriber::open("shm://news").unwrap();
        let mut state = Publisher::open("shm://state?retain=1").unwrap();
        state.send(&[7; 20_000]).unwrap();
        say("open");
        assert_eq!(next(&mut rx), b"job");
        server.recv_timeout(TIMEOUT).unwrap().reply(b"pong").unwrap();
        wait_to_proceed();
        (0..30).for_each(|run| assert_eq!(number(&topics::next(&mut subscriber)), run));
        say("served");
        wait_to_proceed();
    });
    let guest = program(|user| {
        become_staff(user);
        Sender::open("shm://jobs").unwrap().send(b"job").unwrap();
        assert_eq!(&*Client::open("shm://echo").unwrap().call(b"ping").unwrap(), b"pong");
        assert_eq!(*topics::next(&mut Subscriber::open("shm://state").unwrap()), [7; 20_000]);
        // Enough of them for the later ones to use the subscriber's spool.
        (0..30).for_each(|run| {
            publish(&mut Publisher::open("shm://news").unwrap(), run..run + 1, 100)
        });
        assert_eq!(nearwire::names().unwrap().len(), 4);
    });
    if !can_act_as_others() {
        return;
    }
    for (user, group, mode, [one, other]) in [
        (0, STAFF, 0o770, [ALICE, BOB]),
        (0, STAFF, 0o2775, [ALICE, BOB]),
        (0, STAFF, 0o1770, [ALICE, BOB]),
        (0, 0, 0o1777, [ALICE, BOB]),
        (ALICE, ALICE, 0o700, [0, ALICE]),
    ] {
        let directory = tempfile::tempdir().unwrap();
        chown(&directory, Some(user), Some(group)).unwrap();
        std::fs::set_permissions(&directory, PermissionsExt::from_mode(mode)).unwrap();
        let start = |program: &Program, user: u32| {
            Process::start(program.command(&user.to_string()).env("NEARWIRE_DIR", directory.path()))
        };
        for (owning, visiting) in [(one, other), (other, one), (one, other)] {
            let mut owner = start(&owner, owning);
            assert_eq!(owner.hear(), "open", "{mode:o}");
            start(&guest, visiting).succeeds();
            owner.proceed();
            assert_eq!(owner.hear(), "served", "{mode:o}");
            owner.kill();
        }
    }
}
