//! Ends and forked children.

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender, channel};

use crate::support::*;

#[test]
fn a_forked_child_cannot_use_its_parents_ends_and_dropping_them_harms_nothing() {
    in_own_process(|| {
        for scheme in ["shm", "unix"] {
            let (name, other) = (Name::new(scheme), Name::new(scheme));
            let mut rx = Receiver::open(&name).unwrap();
            let mut tx = Sender::open(&name).unwrap();
            tx.send(&pattern(1, 50_000)).unwrap();
            let (message, loan) = (rx.recv().unwrap(), tx.loan(50_000).unwrap());
            let mut all = Some((tx, rx, nearwire::listen(&other).unwrap(), message, loan));
            join(fork(|| {
                let (mut tx, mut rx, mut listener, _message, _loan) = all.take().unwrap();
                assert_eq!([kind(tx.send(b"")), kind(tx.loan(1)), kind(tx.drain())], [Forked; 3]);
                assert_eq!(
                    [kind(rx.recv()), kind(rx.try_recv()), kind(listener.accept())],
                    [Forked; 3]
                );
                assert_eq!(kind(Receiver::open(&name)), InUse);
            }));
            let (mut tx, mut rx, mut listener, message, _loan) = all.unwrap();
            tx.send(&pattern(2, 50_000)).unwrap();
            assert!(next(&mut rx) == pattern(2, 50_000) && *message == pattern(1, 50_000));
            Sender::open(&name).unwrap().send(b"new").unwrap();
            assert_eq!(next(&mut rx), b"new");
            let _ends = nearwire::connect(&other).unwrap();
            listener.accept().unwrap();
        }
    });
}

#[test]
fn a_killed_owner_is_lost_though_its_forked_child_lives_on() {
    let owner = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        rx.recv().unwrap();
        fork(wait_to_proceed);
        say("forked");
        wait_to_proceed();
    });
    for wait in WAITS {
        let name = Name::shm();
        let mut owner = owner.start(&name);
        let mut accepted = Sender::open(name.with(&format!("{wait}&connect_timeout=60s"))).unwrap();
        accepted.send(b"").unwrap();
        assert_eq!(owner.hear(), "forked");
        let waiting = Sender::open(name.with(wait)).unwrap();
        owner.kill();
        for mut tx in [accepted, waiting] {
            assert_eq!(kind(tx.send(b"").and_then(|()| tx.drain_timeout(TIMEOUT))), PeerLost);
        }
        // The child still has the listening socket, but that is no owner.
        assert_eq!(kind(Sender::open(name.with("connect_timeout=20ms"))), NotFound);
        let mut rx = Receiver::open(&name).unwrap();
        Sender::open(&name).unwrap().send(b"again").unwrap();
        assert_eq!(next(&mut rx), b"again");
    }
}

#[test]
fn a_killed_sender_is_lost_though_its_forked_child_lives_on() {
    let sender = program(|address| {
        let mut tx = match address {
            "" => nearwire::parent().unwrap().0,
            _ => Sender::open(address).unwrap(),
        };
        fork(wait_to_proceed);
        tx.send(b"forked").unwrap();
        say("sent");
        wait_to_proceed();
    });
    for wait in WAITS {
        for accepted in [true, false] {
            let name = Name::shm();
            let (child, _tx, spawned) =
                nearwire::spawn(sender.command(""), format!("shm?{wait}")).unwrap();
            let named = Receiver::open(name.with(wait)).unwrap();
            for (mut sender, mut rx) in
                [(Process::new(child), spawned), (sender.start(&name), named)]
            {
                assert_eq!(sender.hear(), "sent");
                (!accepted).then(|| sender.kill());
                assert_eq!(next(&mut rx), b"forked");
                accepted.then(|| sender.kill());
                assert_eq!(failure(&mut rx), PeerLost);
            }
        }
    }
}

#[test]
fn a_token_carries_an_end_across_a_fork() {
    in_own_process(|| {
        for address in schemes(|_| true).into_iter().chain(["shm?memory=anon", "shm?memory=posix"])
        {
            let ((mut tx, requests), (replies, mut rx)) =
                (channel(address).unwrap(), channel(address).unwrap());
            tx.send(b"before").unwrap();
            let tokens = (replies.into_token().unwrap(), requests.into_token().unwrap());
            let child = fork(move || {
                let (mut tx, mut rx) = (tokens.0.open().unwrap(), tokens.1.open().unwrap());
                (0..4).for_each(|_| tx.send(&next(&mut rx)).unwrap());
            });
            assert_eq!(next(&mut rx), b"before");
            for size in [0, 1000, tx.max_message().min(1 << 20)] {
                tx.send(&pattern(1, size)).unwrap();
                assert!(next(&mut rx) == pattern(1, size), "{address}");
            }
            join(child);
            assert_ended(&mut rx);
        }
    });
}

#[test]
fn two_children_keep_their_channel_after_its_maker_has_gone() {
    let maker = program(|_| {
        let (tx, rx) = channel("shm?memory=anon").unwrap();
        let (mut tx, mut rx) = (Some(tx.into_token().unwrap()), Some(rx.into_token().unwrap()));
        fork(|| {
            let mut rx = rx.take().unwrap().open().unwrap();
            say(next(&mut rx).len());
            say(format_args!("{:?}", failure(&mut rx)));
        });
        // The first child keeps a copy of this token, so only a pidfd can tell of the death.
        fork(|| {
            let mut tx = tx.take().unwrap().open().unwrap();
            wait_to_proceed();
            tx.send(b"late").unwrap();
            std::mem::forget(tx);
        });
    });
    let mut maker = maker.start("");
    maker.succeeds();
    maker.proceed();
    assert_eq!([maker.hear(), maker.hear()], ["4", "PeerLost"]);
}

#[test]
fn a_token_for_a_spawned_program_outlives_the_spawner() {
    let late = program(|_| {
        wait_to_proceed();
        nearwire::parent().unwrap().0.send(b"late").unwrap();
    });
    let spawner = program(|_| {
        let mut command = late.command("");
        command.stdin(std::process::Stdio::inherit()).stdout(std::process::Stdio::null());
        let (_child, _tx, rx) = nearwire::spawn(command, "shm").unwrap();
        let (token, spawner) = (rx.into_token().unwrap(), rustix::process::getpid());
        fork(move || {
            let mut rx = token.open().unwrap();
            until(|| (rustix::process::getppid() != Some(spawner)).then_some(()));
            say(rx.try_recv().is_ok());
            say(next(&mut rx).len());
        });
    });
    let mut spawner = spawner.start("");
    spawner.succeeds();
    assert_eq!(spawner.hear(), "true");
    spawner.proceed();
    assert_eq!(spawner.hear(), "4");
}

#[test]
fn a_token_opens_once_and_only_for_an_end_that_can_move() {
    in_own_process(|| {
        let (tx, _rx) = channel("shm").unwrap();
        let mut token = Some(tx.into_token().unwrap());
        join(fork(|| drop(token.take().unwrap().open().unwrap())));
        assert_eq!(kind(token.unwrap().open()), InUse);

        let (mut tx, mut rx) = channel("shm").unwrap();
        tx.send(&[0; 20_000]).unwrap();
        let _held = (tx.loan(1).unwrap(), rx.recv().unwrap());
        assert_eq!([kind(tx.into_token()), kind(rx.into_token())], [InUse; 2]);
        assert_eq!(kind(Receiver::open(Name::shm()).unwrap().into_token()), Unsupported);
    });
}
