//! Who owns a name, and what is left behind.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender};

use crate::support::*;

#[test]
fn a_name_opens_again_after_its_owner_is_killed_at_any_point() {
    let owner = program(|address| {
        say("starting");
        loop {
            drop(Receiver::open(address).unwrap());
        }
    });
    let mut random = fastrand::Rng::with_seed(1);
    for (scheme, options) in
        [("shm", "capacity=1MiB&memory=posix&wait=sleep"), ("unix", "wait=spin")]
    {
        let name = Name::new(scheme);
        for _ in 0..40 {
            let mut owner = owner.start(&name);
            owner.hear();
            std::thread::sleep(Duration::from_micros(random.u64(..1000)));
            owner.kill();
            let mut rx = Receiver::open(name.with(options)).unwrap();
            Sender::open(name.with(options)).unwrap().send(b"again").unwrap();
            assert_eq!(next(&mut rx), b"again");
        }
    }
}

#[test]
fn of_eight_processes_exactly_one_gets_a_stale_name() {
    let rival = program(|address| {
        say("ready");
        wait_to_proceed();
        let opened = Receiver::open(address);
        say(format_args!("{:?}", opened.as_ref().map(drop).map_err(nearwire::Error::kind)));
        if let Ok(mut rx) = opened {
            let len = rx.recv().unwrap().len();
            say(len);
            wait_to_proceed();
        }
    });
    for scheme in ["shm", "unix", "dgram", "file"] {
        let name = Name::new(scheme);
        // Each round's winner is killed, which leaves the name stale for the next.
        for _ in 0..8 {
            let mut rivals = [(); 8].map(|()| rival.start(&name));
            rivals.iter().for_each(|rival| assert_eq!(rival.hear(), "ready"));
            rivals.iter_mut().for_each(Process::proceed);
            let outcomes = rivals.each_ref().map(Process::hear);
            assert_eq!(
                outcomes.iter().filter(|outcome| *outcome == "Err(InUse)").count(),
                7,
                "{outcomes:?}"
            );
            let winner =
                &mut rivals[outcomes.iter().position(|outcome| outcome == "Ok(())").unwrap()];
            Sender::open(&name).unwrap().send(b"won").unwrap();
            assert_eq!(winner.hear(), "3");
            winner.kill();
        }
    }
}

#[test]
fn a_guest_removes_nothing_and_a_refused_rival_disturbs_nothing() {
    let guest = program(|address| {
        assert_eq!(kind(Receiver::open(address)), InUse);
        Sender::open(address).unwrap().send(b"guest").unwrap();
    });
    for scheme in schemes(|can| can.named && !can.many_receivers) {
        let name = Name::new(scheme);
        let mut rx = Receiver::open(&name).unwrap();
        for _ in 0..3 {
            let listening = if can(scheme).duplex { InUse } else { Unsupported };
            assert_eq!(
                [kind(Receiver::open(&name)), kind(nearwire::listen(&name))],
                [InUse, listening]
            );
            assert!(rx.try_recv().unwrap().is_none());
            guest.start(&name).succeeds();
            assert_eq!(next(&mut rx), b"guest");
            assert_ended(&mut rx);
        }
    }
}

#[test]
fn a_sender_may_start_first_and_gives_up_after_its_timeout() {
    for scheme in schemes(|can| can.options.contains(&"connect_timeout")) {
        let name = Name::new(scheme);
        let address = name.with("connect_timeout=60s");
        let early = std::thread::spawn(move || Sender::open(address)?.send(b"early"));
        let start = Instant::now();
        assert_eq!(kind(Sender::open(name.with("connect_timeout=50ms"))), NotFound);
        assert!(start.elapsed() >= Duration::from_millis(50));
        let mut rx = Receiver::open(&name).unwrap();
        assert_eq!(next(&mut rx), b"early");
        early.join().unwrap().unwrap();
    }
}

#[test]
fn names_live_in_nearwire_dir_under_its_permissions_and_leave_nothing() {
    let owner = program(|directory| {
        for name in
            ["shm://camera/front", "shm://..", "shm://größe", &format!("shm://{}", "n".repeat(80))]
        {
            let mut rx = Receiver::open(name).unwrap();
            Sender::open(name).unwrap().send(b"here").unwrap();
            assert_eq!(next(&mut rx), b"here");
            let files = std::fs::read_dir(directory).unwrap();
            let modes: Vec<_> =
                files.map(|file| file.unwrap().metadata().unwrap().permissions().mode()).collect();
            assert_eq!(modes.len(), 2);
            say(format_args!("{:o}", (modes[0] | modes[1]) & 0o777));
        }
    });
    let root = tempfile::tempdir().unwrap();
    // Too long for a socket address.
    let directory = root.path().join("d".repeat(150));
    // The first run makes the directory, and each run sets the mode for the next.
    for (file_mode, next_directory_mode) in
        [("600", 0o755), ("600", 0o770), ("660", 0o1777), ("666", 0o700)]
    {
        let mut owner = Process::start(
            owner.command(directory.to_str().unwrap()).env("NEARWIRE_DIR", &directory),
        );
        assert_eq!(owner.hear(), file_mode);
        owner.succeeds();
        assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 0);
        std::fs::set_permissions(&directory, PermissionsExt::from_mode(next_directory_mode))
            .unwrap();
    }
}

#[test]
fn what_is_not_a_name_is_refused_with_the_reason() {
    let too_long = format!("shm://{}", "n".repeat(81));
    for (address, reason) in [
        ("shm://", "has no name"),
        ("shm://a b", "letters, digits"),
        (&too_long, "up to 80 bytes"),
        ("shm://a?memory=anon", "anonymous memory"),
        ("pipe://a", "no name to open"),
        ("mq:///a/b", "no further slash"),
        ("sysv://0", "other than 0"),
        ("sysv://jobs", "32-bit number"),
        ("tcp://localhost", "host:port"),
        ("udp://[::1]:99999", "host:port"),
        ("fifo:///a?mode=999", "not a mode"),
        ("demo", "unknown scheme \"demo\""),
    ] {
        for error in [Receiver::open(address).unwrap_err(), Sender::open(address).unwrap_err()] {
            assert_eq!(error.kind(), InvalidAddress);
            assert!(error.to_string().contains(reason), "{error}");
        }
    }
    assert_eq!(kind(nearwire::channel("shm://named")), InvalidAddress);
}

#[test]
fn every_name_works_again_after_either_end_is_killed() {
    let receiver = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        say("open");
        let len = rx.recv().unwrap().len();
        say(len);
        wait_to_proceed();
    });
    let sender = program(|address| {
        let mut tx = Sender::open(address).unwrap();
        tx.send(b"sent").unwrap();
        say("sent");
        wait_to_proceed();
    });
    for scheme in schemes(|can| can.named) {
        let name = Name::new(scheme);
        let mut receiver = receiver.start(&name);
        receiver.hear();
        let mut tx = Sender::open(&name).unwrap();
        tx.send(b"one").unwrap();
        assert_eq!(receiver.hear(), "3");
        receiver.kill();
        if !can(scheme).persistent {
            assert!(
                matches!(until(|| tx.send(b"to nobody").err()).kind(), Closed | PeerLost),
                "{scheme}"
            );
        }
        drop(tx);

        // A FIFO keeps its bytes while anyone has it open, as another test's new process may.
        let mut rx = Receiver::open(&name).unwrap();
        while matches!(rx.try_recv(), Ok(Some(_)) | Err(_)) {}
        for _ in 0..2 {
            let mut sender = sender.start(&name);
            sender.hear();
            sender.kill();
            assert_eq!(next(&mut rx), b"sent", "{scheme}");
            if can(scheme).tells_death {
                assert_eq!(failure(&mut rx), PeerLost)
            } else {
                assert_ended(&mut rx)
            }
        }
    }
}

#[test]
fn a_path_is_private_unless_mode_says_otherwise_and_only_its_maker_removes_it() {
    for scheme in ["unix", "seqpacket", "dgram", "fifo", "file"] {
        for (options, mode) in [("", 0o600), ("mode=0666", 0o666), ("mode=640", 0o640)] {
            let name = Name::new(scheme);
            let rx = Receiver::open(name.with(options)).unwrap();
            drop(Sender::open(&name).unwrap());
            assert_eq!(
                std::fs::metadata(name.place()).unwrap().permissions().mode() & 0o7777,
                mode
            );
            drop(rx);
            assert_eq!(std::fs::exists(name.place()).unwrap(), can(scheme).persistent);
        }
        let name = Name::new(scheme);
        std::fs::write(name.place(), "mine").unwrap();
        assert_eq!(kind(Receiver::open(&name)), InUse);
        assert!(
            Sender::open(if scheme == "file" {
                name.with("")
            } else {
                name.with("connect_timeout=0")
            })
            .is_err()
        );
        assert_eq!(std::fs::read(name.place()).unwrap(), b"mine");
    }
}
