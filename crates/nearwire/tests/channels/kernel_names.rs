//! The names of the kernel's schemes: who may use them, who keeps them, and who deletes them.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender, WaitSet, channel};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

const SOCKETS: [&str; 3] = ["unix", "seqpacket", "dgram"];
const PATHS: [&str; 4] = ["unix", "seqpacket", "dgram", "fifo"];

fn abstract_name(scheme: &str) -> String {
    format!("{scheme}://@nearwire-test-{}-{}", std::process::id(), fastrand::u64(..))
}

#[test]
fn an_abstract_name_admits_only_those_whom_its_mode_allows() {
    let guest = program(|argument| {
        let (address, ids) = argument.split_once(' ').unwrap();
        become_user(ids);
        Sender::open(address).unwrap().send(b"guest").unwrap();
    });
    let other_owner = program(|address| {
        become_user("60001 60001");
        let _rx = Receiver::open(address).unwrap();
        say("open");
        wait_to_proceed();
    });
    if !can_act_as_others() {
        return;
    }
    for scheme in SOCKETS {
        for (options, ids, is_admitted) in [
            ("", "60001 0", false),
            ("mode=660", "60001 60001", false),
            ("mode=660", "60001 0", true),
            ("mode=660", "60001 60001 0", scheme != "dgram"),
            ("mode=666", "60001 60001", true),
        ] {
            let name = abstract_name(scheme);
            let mut rx = Receiver::open(format!("{name}?{options}")).unwrap();
            guest.start(&format!("{name} {ids}")).succeeds();
            assert_eq!(rx.try_recv().unwrap().is_some(), is_admitted, "{scheme} {options} {ids}");
        }
    }
    let name = abstract_name("unix");
    let mut listener = nearwire::listen(&name).unwrap();
    guest.start(&format!("{name} 60001 60001")).succeeds();
    assert!(listener.try_accept().unwrap().is_none());

    let name = abstract_name("unix");
    let other_owner = other_owner.start(&name);
    other_owner.hear();
    assert_eq!([kind(Sender::open(&name)), kind(nearwire::connect(&name))], [PermissionDenied; 2]);
    Sender::open(format!("{name}?mode=666")).unwrap();
}

#[test]
fn a_path_is_percent_decoded() {
    let directory = tempfile::tempdir().unwrap();
    for scheme in PATHS {
        let address = format!("{scheme}://{}/a%20b%3F%2541", directory.path().display());
        let path = directory.path().join("a b?%41");
        let mut rx = Receiver::open(&address).unwrap();
        std::fs::remove_file(&path).unwrap();
        until(|| (rx.try_recv().unwrap().is_none() && path.exists()).then_some(()));
        Sender::open(&address).unwrap().send(b"found").unwrap();
        assert_eq!(next(&mut rx), b"found");
    }
}

#[test]
fn a_forked_child_keeps_no_name_of_a_parent_that_closed_or_was_killed() {
    let owner = program(|address| {
        let rx = Receiver::open(address).unwrap();
        fork(|| {
            say("forked");
            // This child must not read the `proceed` that is meant for its parent.
            let input = std::io::stdin();
            let mut closed =
                [rustix::event::PollFd::new(&input, rustix::event::PollFlags::empty())];
            rustix::event::poll(&mut closed, None).unwrap();
        });
        wait_to_proceed();
        rx.close().unwrap();
    });
    for is_killed in [false, true] {
        let names =
            ["unix", "seqpacket", "dgram", "fifo", "tcp", "udp", "mq", "sysv"].map(Name::new);
        let chunks = |name: &Name| name.with(if can(name).persistent { "chunk" } else { "" });
        for address in names.iter().map(chunks).chain(SOCKETS.map(abstract_name)) {
            let mut owner = owner.start(&address);
            owner.hear();
            assert_eq!(kind(Receiver::open(&address)), InUse, "{address}");
            if is_killed {
                owner.kill();
            } else {
                owner.proceed();
                owner.succeeds();
            }
            let mut rx = Receiver::open(&address).unwrap();
            Sender::open(&address).unwrap().send(b"again").unwrap();
            assert_eq!(next(&mut rx), b"again");
        }
    }
}

#[test]
fn a_forked_child_keeps_no_connection_of_its_parent() {
    in_own_process(|| {
        let mut ends: Vec<_> = ["pipe", "fifo", "unix", "tcp", "seqpacket"]
            .map(|s| [s, s].map(|s| channel(s).unwrap()))
            .into();
        // An end that was a token once is no different.
        let [(tx, rx), other] = ends.remove(0);
        let tx = tx.into_token().unwrap().open().unwrap();
        ends.push([(tx, rx), other]);
        let (mut waits, ends_child) = std::io::pipe().unwrap();
        let mut ends_child = Some(ends_child);
        let child = fork(|| {
            drop(ends_child.take());
            std::io::Read::read_to_end(&mut waits, &mut Vec::new()).unwrap();
        });
        for [(leaving_tx, mut rx), (mut tx, leaving_rx)] in ends {
            drop((leaving_tx, leaving_rx));
            assert_eq!(failure(&mut rx), Closed, "{rx:?}");
            assert_eq!(
                until(|| tx.try_send(b"").err().filter(|e| e.kind() != Full)).kind(),
                Closed
            );
        }
        drop(ends_child);
        join(child);
    });
}

#[test]
fn a_file_that_a_child_puts_in_the_place_of_an_inherited_end_reaches_its_own_children() {
    in_own_process(|| {
        let number = std::os::fd::AsRawFd::as_raw_fd(&std::fs::File::open("/dev/null").unwrap());
        let _ends = channel("pipe").unwrap();
        let path = format!("/proc/self/fd/{number}");
        let target = || std::fs::read_link(&path).unwrap().to_string_lossy().into_owned();
        assert!(target().starts_with("pipe:"));
        join(fork(|| {
            let own = std::fs::File::open("/dev/null").unwrap();
            // SAFETY: this child never uses or drops the end that has the number.
            #[allow(unsafe_code)]
            unsafe {
                libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&own), number)
            };
            join(fork(|| assert_eq!(target(), "/dev/null")));
        }));
    });
}

#[test]
fn a_deleted_path_comes_back_while_its_owner_waits_and_earlier_senders_go_on() {
    let waits: [fn(&mut Receiver) -> Vec<u8>; 3] = [
        |rx| rx.recv().unwrap().to_vec(),
        next,
        |rx| {
            WaitSet::new().wait_timeout(&mut [rx], TIMEOUT).unwrap();
            next(rx)
        },
    ];
    std::thread::scope(|scope| {
        for (scheme, wait) in PATHS.into_iter().flat_map(|scheme| waits.map(|wait| (scheme, wait)))
        {
            scope.spawn(move || {
                let name = Name::new(scheme);
                let address =
                    name.with(if scheme == "fifo" { "mode=640&shared" } else { "mode=640" });
                let mut rx = Receiver::open(&address).unwrap();
                let mut earlier = Sender::open(&address).unwrap();
                earlier.send(b"first").unwrap();
                let (taken, was_taken) = std::sync::mpsc::channel();
                let receiver = std::thread::spawn(move || {
                    (0..3).for_each(|_| taken.send(wait(&mut rx)).unwrap());
                });
                let hear = || was_taken.recv_timeout(TIMEOUT).unwrap();
                assert_eq!(hear(), b"first");
                std::fs::remove_file(name.place()).unwrap();
                let mut later = Sender::open(format!("{address}&connect_timeout=60s")).unwrap();
                later.send(b"later").unwrap();
                assert_eq!(hear(), b"later");
                assert_eq!(
                    std::fs::metadata(name.place()).unwrap().permissions().mode() & 0o777,
                    0o640
                );
                earlier.send(b"earlier").unwrap();
                assert_eq!(hear(), b"earlier");
                receiver.join().unwrap();
                assert!(!std::fs::exists(name.place()).unwrap(), "{scheme}");
            });
        }
    });
}

#[test]
fn a_listener_puts_its_path_back_and_says_when_another_has_taken_it() {
    let name = Name::new("unix");
    let mut listener = nearwire::listen(&name).unwrap();
    std::fs::remove_file(name.place()).unwrap();
    assert!(listener.try_accept().unwrap().is_none());
    let _ends = nearwire::connect(&name).unwrap();
    listener.accept_timeout(TIMEOUT).unwrap();
    for scheme in PATHS {
        let name = Name::new(scheme);
        let mut rx = Receiver::open(&name).unwrap();
        std::fs::remove_file(name.place()).unwrap();
        let _rival = Receiver::open(&name).unwrap();
        assert_eq!(failure(&mut rx), InUse, "{scheme}");
        assert_eq!(kind(rx.recv_timeout(Duration::from_millis(60))), TimedOut);
    }
}

#[test]
fn a_queue_that_another_program_removes_is_made_again() {
    for scheme in ["mq", "sysv"] {
        let name = Name::new(scheme);
        let address = name.with("connect_timeout=60s");
        let mut rx = Receiver::open(&address).unwrap();
        Sender::open(&address).unwrap().send(b"before").unwrap();
        drop(name);
        if scheme == "mq" {
            assert_eq!(next(&mut rx), b"before");
        } else {
            assert_eq!(failure(&mut rx), PeerLost);
        }
        let sender = std::thread::spawn(move || Sender::open(address)?.send(b"after"));
        assert_eq!(next(&mut rx), b"after");
        sender.join().unwrap().unwrap();
    }
}

#[test]
fn a_receiver_at_its_descriptor_limit_says_so_now_and_then_and_loses_no_sender() {
    in_own_process(|| {
        for scheme in ["unix", "tcp", "seqpacket"] {
            let name = Name::new(scheme);
            let mut rx = Receiver::open(&name).unwrap();
            let mut served = Sender::open(&name).unwrap();
            served.send(b"accepted").unwrap();
            next(&mut rx);
            Sender::open(&name).unwrap().send(b"waiting").unwrap();
            let limit = getrlimit(Resource::Nofile);
            setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
            let start = std::time::Instant::now();
            (0..3).for_each(|_| assert_eq!(failure(&mut rx), Exhausted));
            assert!(start.elapsed() >= Duration::from_millis(200), "it spins");
            served.send(b"served").unwrap();
            assert_eq!(&*until(|| rx.try_recv().ok().flatten()), b"served");
            setrlimit(Resource::Nofile, limit).unwrap();
            assert_eq!(&*until(|| rx.try_recv().ok().flatten()), b"waiting");
        }
    });
}

#[test]
fn idle_ends_give_back_the_memory_of_a_large_message() {
    let resident = || {
        // Only anonymous memory counts, and not the code that is paged in meanwhile.
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let (_, rest) = status.split_once("RssAnon:").unwrap();
        rest.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
    };
    in_own_process(|| {
        // SAFETY: the call takes no memory. Without it, malloc holds on to large blocks that were freed.
        unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
        let message = vec![b'x'; 40 << 20];
        let before = resident();
        let idle =
            ["pipe", "unix", "tcp", "unix?framing=lines", "seqpacket?chunk"].map(|address| {
                let (mut tx, mut rx) = channel(address).unwrap();
                tx.try_send(&message).unwrap();
                std::thread::scope(|scope| {
                    scope.spawn(|| tx.flush().unwrap());
                    assert!(*rx.recv().unwrap() == message);
                });
                (tx, rx)
            });
        let kept = resident().saturating_sub(before);
        assert!(kept < 4 << 20, "{idle:?} keep {kept} bytes");
    });
}

#[test]
fn parent_never_takes_a_descriptor_that_the_program_opened_itself() {
    let child = program(|path| {
        // Such a copy lacks close-on-exec, and so looks like an inherited descriptor.
        let copies: Vec<_> =
            (0..50).map(|_| rustix::io::dup(std::fs::File::open(path).unwrap()).unwrap()).collect();
        assert!(copies.iter().any(|copy| copy.as_raw_fd() == 40));
        assert_eq!(kind(nearwire::parent()), NotFound);
        copies.iter().for_each(|copy| _ = rustix::fs::fstat(copy).unwrap());
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    let value = format!("40:{} unix", file.as_file().metadata().unwrap().ino());
    let mut command = child.command(file.path().to_str().unwrap());
    Process::start(command.env("NEARWIRE_PARENT", value)).succeeds();
}

#[test]
fn an_interruption_ends_the_wait_for_a_locked_directory() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("stale");
    drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
    let lock = std::fs::File::open(&directory).unwrap();
    lock.lock().unwrap();
    let mut was_stopped = false;
    let stop = || {
        was_stopped = true;
        true
    };
    let open = || Receiver::open(format!("unix://{}", path.display()));
    nearwire::embed::interruptible(stop, open).unwrap();
    assert!(was_stopped);
}

#[test]
fn a_stale_socket_is_replaced_in_a_directory_that_its_user_cannot_list() {
    let restart = program(|directory| {
        become_user("4242 4242");
        let path = format!("{directory}/socket");
        drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
        let mut rx = Receiver::open(format!("unix://{path}")).unwrap();
        Sender::open(format!("unix://{path}")).unwrap().send(b"again").unwrap();
        assert_eq!(next(&mut rx), b"again");
    });
    if can_act_as_others() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o733)).unwrap();
        restart.start(directory.path().to_str().unwrap()).succeeds();
    }
}
