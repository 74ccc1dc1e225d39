//! Machines that are short of memory, descriptors or kernel features.

use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender, channel};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

/// Runs a program with a `/dev/shm` and queues of its own, and with no privileges on the machine.
const CONTAINER: [&str; 7] = [
    "unshare",
    "--map-root-user",
    "--mount",
    "--ipc",
    "sh",
    "-c",
    r#"mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$0" "$@""#,
];

fn limited<T>(resource: Resource, limit: usize, run: impl FnOnce() -> T) -> T {
    let before = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit as u64), ..before }).unwrap();
    let result = run();
    setrlimit(resource, before).unwrap();
    result
}

/// Runs with only `spare` more descriptors to be had.
fn with_fds<T>(spare: usize, run: impl FnOnce() -> T) -> T {
    limited(Resource::Nofile, 64, || {
        let mut used_fds: Vec<_> =
            std::iter::from_fn(|| rustix::io::dup(std::io::stdin()).ok()).collect();
        used_fds.truncate(used_fds.len() - spare);
        run()
    })
}

#[track_caller]
fn assert_exhausted<T: std::fmt::Debug>(result: nearwire::Result<T>, remedy: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == Exhausted && error.to_string().contains(remedy), "{error:?}");
}

#[test]
fn a_small_dev_shm_is_an_error_for_posix_memory_and_no_limit_for_memfds() {
    let contained = program(|_| {
        let large = vec![7; 100 << 20];
        let mut rx = Receiver::open("shm://contained").unwrap();
        let mut tx = Sender::open("shm://contained").unwrap();
        tx.send(&large).unwrap();
        assert!(*rx.recv().unwrap() == large);

        let mut tx = Sender::open("shm://contained?memory=posix").unwrap();
        let before = (open_fds(), shared_mappings());
        assert_exhausted(tx.send(&large), "/dev/shm");
        assert_exhausted(channel("shm?memory=posix&capacity=128MiB"), "/dev/shm");
        assert_eq!((open_fds(), shared_mappings()), before);
        tx.send(&large[..50 << 20]).unwrap();
        assert!(*rx.recv().unwrap() == large[..50 << 20]);
    });
    Process::start(contained.wrapped(&CONTAINER, "").env_remove("NEARWIRE_DIR")).succeeds();
}

#[test]
fn the_default_directory_must_be_private() {
    let contained = program(|_| {
        let directory = "/dev/shm/nearwire-0";
        drop(Receiver::open("shm://a").unwrap());
        assert_eq!(std::fs::metadata(directory).unwrap().permissions().mode() & 0o777, 0o700);
        std::fs::rename(directory, "/dev/shm/moved").unwrap();
        std::os::unix::fs::symlink("moved", directory).unwrap();
        assert_eq!(kind(Receiver::open("shm://a")), PermissionDenied);
        std::fs::remove_file(directory).unwrap();
        std::fs::create_dir(directory).unwrap();
        std::fs::set_permissions(directory, PermissionsExt::from_mode(0o777)).unwrap();
        assert_eq!(kind(Sender::open("shm://a")), PermissionDenied);
    });
    Process::start(contained.wrapped(&CONTAINER, "").env_remove("NEARWIRE_DIR")).succeeds();
}

#[test]
fn with_few_descriptors_every_call_works_or_says_so_and_leaks_none() {
    in_own_process(|| {
        let before = open_fds();
        for scheme in schemes(|can| can.duplex) {
            let outcomes = (0..20).map(|spare| {
                let name = Name::new(scheme);
                let outcome = with_fds(spare, || {
                    let mut listener = nearwire::listen(&name)?;
                    let (mut tx, _rx) = nearwire::connect(&name)?;
                    tx.send(&[1; 20_000])?;
                    listener.accept()?.1.recv().map(|message| assert_eq!(*message, [1; 20_000]))
                });
                assert_eq!((open_fds(), shared_mappings()), (before, vec![]));
                outcome.map_err(|error| assert_exhausted::<()>(Err(error), "ulimit -n")).is_ok()
            });
            let outcomes: Vec<_> = outcomes.collect();
            assert!(!outcomes[0] && outcomes[19]);
        }
    });
}

#[test]
fn a_receiver_out_of_descriptors_loses_nothing() {
    // Each message has the spare descriptors that are too few for it, and those that it carries.
    let cases = || [(2, b"small".to_vec(), 0), (0, pattern(1, 50_000), 0), (4, b"fds".to_vec(), 5)];
    let sender = program(|argument| {
        let (count, address) = argument.split_once(' ').unwrap();
        let mut tx = Sender::open(address).unwrap();
        for (_, bytes, fds) in &cases()[..count.parse().unwrap()] {
            // A receive may take the descriptors of the next message in too, if they have come.
            wait_to_proceed();
            tx.send_with_fds(bytes, &vec![std::io::stdin().as_fd(); *fds]).unwrap();
            say("sent");
        }
    });
    in_own_process(|| {
        for count in 1..=cases().len() {
            let name = Name::shm();
            let mut rx = Receiver::open(&name).unwrap();
            let mut sender = sender.start(&format!("{count} {}", &*name));
            for (number, (spare, bytes, fds)) in (1..=count).zip(cases()) {
                sender.proceed();
                sender.hear();
                if number == count {
                    sender.succeeds();
                    // Its pipe must not close later, and so free a descriptor.
                    sender.hear_rest();
                }
                with_fds(spare, || {
                    (0..3).for_each(|_| assert_exhausted(rx.recv_timeout(TIMEOUT), "ulimit -n"))
                });
                let mut message = rx.recv_timeout(TIMEOUT).unwrap();
                assert!(*message == bytes && message.take_fds().len() == fds);
            }
            assert_eq!(failure(&mut rx), Closed);
        }
    });
}

#[test]
fn descriptors_that_a_socket_loses_at_the_limit_are_reported() {
    in_own_process(|| {
        for scheme in ["unix", "seqpacket", "dgram"] {
            let (mut tx, mut rx) = channel(scheme).unwrap();
            tx.send_with_fds(b"bare", &[std::io::stdin().as_fd()]).unwrap();
            let error = with_fds(0, || rx.recv()).unwrap_err();
            assert!(error.to_string().contains("descriptors were lost"), "{error}");
            assert_eq!(next(&mut rx), b"bare");
        }
    });
}

#[test]
fn enobufs_only_holds_a_sender_back() {
    let sender = program(|_| {
        let (mut tx, mut rx) = channel("dgram").unwrap();
        assert_eq!(kind(tx.try_send(b"refused")), Full);
        tx.send(b"sent").unwrap();
        assert_eq!(next(&mut rx), b"sent");
    });
    Process::start(&mut sender.wrapped(&refusing("sendto", "ENOBUFS:when=1..4"), "")).succeeds();
}

#[test]
fn a_full_disk_is_an_error_when_a_queue_is_made_and_leaves_nothing() {
    let contained = program(|_| {
        assert_exhausted(Sender::open("file:///dev/shm/queue?capacity=128MiB"), "lower ?capacity");
        assert_eq!(std::fs::read_dir("/dev/shm").unwrap().count(), 0);
    });
    Process::start(&mut contained.wrapped(&CONTAINER, "")).succeeds();
}

#[test]
fn no_scheme_leaves_anything_behind() {
    let contained = program(|_| {
        let before = open_fds();
        for scheme in schemes(|_| true) {
            drop(channel(scheme).unwrap());
            let spawn = || nearwire::spawn(std::process::Command::new("/no/such"), scheme);
            assert!(spawn().is_err());
            // With each number of descriptors, it fails at another step.
            (0..12).for_each(|spare| assert!(with_fds(spare, spawn).is_err()));
        }
        for address in ["mq:///a", "sysv://1", "fifo:///dev/shm/a", "dgram:///dev/shm/b"] {
            let mut rx = Receiver::open(address).unwrap();
            Sender::open(address).unwrap().send(b"").unwrap();
            rx.recv().unwrap();
        }
        assert_eq!((open_fds(), shared_mappings()), (before, vec![]));
        assert_eq!(std::fs::read_dir("/dev/shm").unwrap().count(), 0);
        assert_eq!(std::fs::read_to_string("/proc/sysvipc/msg").unwrap().lines().count(), 1);
        assert_eq!(kind(Sender::open("mq:///a?connect_timeout=0")), NotFound);
    });
    Process::start(contained.wrapped(&CONTAINER, "").env("TMPDIR", "/dev/shm")).succeeds();
}

#[test]
fn too_many_descriptors_in_flight_only_hold_the_sender_back() {
    let sender = program(|address| {
        let mut tx = Sender::open(address).unwrap();
        limited(Resource::Nofile, 32, || {
            for n in 0..100 {
                tx.send_with_fds(&[n], &[std::io::stdin().as_fd(); 10]).unwrap();
            }
        });
    });
    let name = Name::shm();
    let mut rx = Receiver::open(&name).unwrap();
    // Root is exempt from this limit, but not in a namespace of its own.
    let mut sender = Process::start(&mut sender.wrapped(&["unshare", "--map-current-user"], &name));
    for n in 0..100 {
        let mut message = rx.recv_timeout(TIMEOUT).unwrap();
        assert_eq!((message[0], message.take_fds().len()), (n, 10));
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    sender.succeeds();
}

#[test]
fn a_small_address_space_is_an_error_that_loses_nothing() {
    in_own_process(|| {
        let in_use = || {
            let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
            pages.split(' ').next().unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
        };
        for (address, room) in [("shm", 16 << 20), ("shm?copy", 216 << 20)] {
            let (mut tx, mut rx) = channel(address).unwrap();
            limited(Resource::As, in_use() + (16 << 20), || {
                assert_exhausted(tx.loan(200 << 20), "ulimit -v")
            });
            let loan = tx.loan(200 << 20).unwrap();
            tx.send_loan(loan).unwrap();
            limited(Resource::As, in_use() + room, || assert_exhausted(rx.recv(), "ulimit -v"));
            assert_eq!(rx.recv().unwrap().len(), 200 << 20);
        }
    });
}

#[test]
fn a_file_size_limit_is_an_error_and_not_a_signal() {
    in_own_process(|| {
        assert_exhausted(limited(Resource::Fsize, 4096, || channel("shm")), "ulimit -f")
    });
}

#[test]
fn a_peer_without_membarrier_loses_no_wake_up() {
    let echo = program(|_| {
        let (mut tx, mut rx) = nearwire::parent().unwrap();
        while let Ok(message) = rx.recv() {
            tx.send(&message).unwrap();
        }
    });
    let command = echo.wrapped(&refusing("membarrier", "ENOSYS"), "");
    let (child, mut tx, mut rx) = nearwire::spawn(command, "shm?wait=sleep").unwrap();
    let mut echo = Process::new(child);
    for burst in 0..200 {
        (0..burst * 5).for_each(|n| tx.send(&pattern(n, 9)).unwrap());
        (0..burst * 5).for_each(|n| assert_eq!(next(&mut rx), pattern(n, 9)));
    }
    drop(tx);
    echo.succeeds();
}

#[test]
fn a_small_message_costs_one_system_call_at_each_end_and_none_in_a_file() {
    let pair = program(|address| {
        let (mut tx, mut rx) = channel(address).unwrap();
        say("start");
        for _ in 0..1000 {
            tx.send(&[0; 1032]).unwrap();
            rx.recv().unwrap();
        }
        say("end");
    });
    for scheme in schemes(|can| can.name != "shm") {
        let log = tempfile::NamedTempFile::new().unwrap();
        let strace = ["strace", "-f", "-o", log.path().to_str().unwrap()];
        let start = std::time::Instant::now();
        Process::start(&mut pair.wrapped(&strace, scheme)).succeeds();
        // A receiver checks who may write to its object every 50 ms, with up to three calls.
        let checks = 3 * (start.elapsed().as_millis() as usize / 50);
        let log = std::fs::read_to_string(&log).unwrap();
        let (_, traced) = log.split_once("said: start").unwrap();
        let (traced, _) = traced.split_once("said: end").unwrap();
        // Without RWF_NOSIGNAL a pipe masks the signal, and some machines have no clock in the vDSO.
        let aside = ["sigprocmask", "clock_gettime", "resumed"];
        let calls =
            traced.lines().filter(|line| !aside.iter().any(|word| line.contains(word))).count();
        let expected = if scheme == "file" { 0 } else { 2000 };
        assert!((expected..expected + 30 + checks).contains(&calls), "{scheme}: {calls} calls");
    }
}
