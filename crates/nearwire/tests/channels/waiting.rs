//! Wait sets, and descriptors for other event loops.

use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nearwire::ErrorKind::*;
use nearwire::{
    Client, Publisher, Receiver, Sender, Server, Subscriber, WaitSet, Waitable, channel, connect,
    listen,
};
use rustix::event::{PollFd, PollFlags, poll};

use crate::support::*;

#[track_caller]
fn ready(set: &mut WaitSet, sources: &mut [&mut dyn Waitable]) -> usize {
    let (start, index) = (Instant::now(), set.wait_timeout(sources, TIMEOUT).unwrap());
    assert!(start.elapsed() < TIMEOUT, "a wake-up was lost");
    index
}

fn is_readable(fd: BorrowedFd<'_>, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout.try_into().unwrap())).unwrap() > 0
}

/// Pauses for nothing, or for long enough that the other side falls asleep.
fn vary_timing(number: u64) {
    std::thread::sleep(Duration::from_micros([0, 0, 50, 500][number as usize % 4]));
}

#[test]
fn a_wait_set_wakes_for_every_kind_of_source() {
    let names = [(); 5].map(|()| Name::shm());
    let mut rx = Receiver::open(&names[0]).unwrap();
    let mut subscriber = Subscriber::open(&names[1]).unwrap();
    let mut server = Server::open(&names[2]).unwrap();
    let mut listener = listen(&names[3]).unwrap();
    let (mut backend, mut client) =
        (Server::open(&names[4]).unwrap(), Client::open(&names[4]).unwrap());
    let (mut pipe, mut writer) = std::io::pipe().unwrap();
    let (mut tx, mut publisher) =
        (Sender::open(&names[0]).unwrap(), Publisher::open(&names[1]).unwrap());
    let (mut caller, mut set) = (Client::open(&names[2]).unwrap(), WaitSet::new());
    for turn in 0..120 {
        let (source, call) = (turn % 6, client.start(b"").unwrap());
        let mut request = Some(backend.recv().unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                vary_timing(turn / 6);
                match source {
                    0 => tx.send(b"").unwrap(),
                    1 => publisher.send(b"").unwrap(),
                    2 => _ = caller.start(b"").unwrap(),
                    3 => drop(connect(&names[3]).unwrap()),
                    4 => request.take().unwrap().reply(b"").unwrap(),
                    _ => writer.write_all(b"x").unwrap(),
                }
            });
            let sources: &mut [&mut dyn Waitable] =
                &mut [&mut rx, &mut subscriber, &mut server, &mut listener, &mut client, &mut pipe];
            assert_eq!(ready(&mut set, sources), source as usize);
            assert_eq!(set.try_wait(sources).unwrap(), Some(source as usize), "it stays ready");
        });
        match source {
            0 => drop(rx.try_recv().unwrap().unwrap()),
            1 => drop(subscriber.try_recv().unwrap().unwrap()),
            2 => drop(server.try_recv().unwrap().unwrap()),
            3 => drop(listener.try_accept().unwrap().unwrap()),
            4 => drop(client.wait_timeout(call, Duration::ZERO).unwrap()),
            _ => pipe.read_exact(&mut [0]).unwrap(),
        }
        client.cancel(call);
        let sources: &mut [&mut dyn Waitable] =
            &mut [&mut rx, &mut subscriber, &mut server, &mut listener, &mut client, &mut pipe];
        assert_eq!(set.try_wait(sources).unwrap(), None);
    }
}

#[test]
fn every_scheme_works_in_a_wait_set_and_through_its_descriptor() {
    for (scheme, polled) in
        schemes(|_| true).into_iter().flat_map(|scheme| [(scheme, true), (scheme, false)])
    {
        let name = Name::new(scheme);
        let (mut tx, mut rx) = match can(scheme).named {
            true => Receiver::open(&name).map(|rx| (Sender::open(&name).unwrap(), rx)).unwrap(),
            false => channel(scheme).unwrap(),
        };
        let sender = std::thread::spawn(move || {
            for number in 0..60 {
                vary_timing(number / 3);
                tx.send(&numbered(number, 8)).unwrap();
            }
        });
        let mut set = WaitSet::new();
        // One receive for each event, so the descriptor must stay readable while more is there.
        let mut take = || loop {
            match polled {
                true => assert!(is_readable(rx.descriptor().unwrap(), TIMEOUT), "{scheme}"),
                false => assert_eq!(ready(&mut set, &mut [&mut rx]), 0),
            }
            match rx.try_recv().transpose() {
                Some(taken) => {
                    break taken.map(|message| number(&message)).map_err(|error| error.kind());
                }
                None => assert!(polled, "{scheme} was not ready"),
            }
        };
        (0..60).for_each(|number| assert_eq!(take(), Ok(number), "{scheme}"));
        sender.join().unwrap();
        if can(scheme).tells_close {
            assert_eq!(take(), Err(Closed), "{scheme}");
        }
    }
}

#[test]
fn a_descriptor_is_quiet_while_there_is_nothing_and_wakes_after_a_busy_spell() {
    let name = Name::shm();
    let (mut subscriber, mut publisher) =
        (Subscriber::open(&name).unwrap(), Publisher::open(&name).unwrap());
    for burst in [1, 1000, 1, 1000] {
        until(|| {
            assert!(subscriber.try_recv().unwrap().is_none());
            (!is_readable(subscriber.descriptor().unwrap(), Duration::from_millis(20)))
                .then_some(())
        });
        (0..burst).for_each(|_| publisher.send(b"").unwrap());
        for _ in 0..burst {
            assert!(is_readable(subscriber.descriptor().unwrap(), Duration::ZERO));
            subscriber.try_recv().unwrap().unwrap();
        }
    }
}

#[test]
fn servers_clients_and_listeners_have_descriptors_too() {
    let (name, other) = (Name::shm(), Name::shm());
    let (mut server, mut listener) = (Server::open(&name).unwrap(), listen(&other).unwrap());
    assert!(!is_readable(server.descriptor().unwrap(), Duration::ZERO));
    assert!(!is_readable(listener.descriptor().unwrap(), Duration::ZERO));
    let (mut client, _ends) = (Client::open(&name).unwrap(), connect(&other).unwrap());
    assert!(
        is_readable(listener.descriptor().unwrap(), TIMEOUT)
            && listener.try_accept().unwrap().is_some()
    );
    // The second round is on a new connection, behind the same descriptor.
    for _ in 0..2 {
        let call = client.start(b"").unwrap();
        assert!(
            client.try_wait_any().unwrap().is_none()
                && !is_readable(client.descriptor().unwrap(), Duration::ZERO)
        );
        assert!(is_readable(server.descriptor().unwrap(), TIMEOUT));
        server.try_recv().unwrap().unwrap().reply(b"").unwrap();
        assert!(is_readable(client.descriptor().unwrap(), TIMEOUT));
        assert_eq!(client.try_wait_any().unwrap(), Some(call));
        client.wait(call).unwrap();
        drop(server);
        server = Server::open(&name).unwrap();
    }
}

#[test]
fn a_death_wakes_a_wait_set_and_a_descriptor() {
    let sender = program(|address| {
        let _tx = Sender::open(address).unwrap();
        say("open");
        wait_to_proceed();
    });
    let name = Name::shm();
    let (mut rx, mut set) = (Receiver::open(&name).unwrap(), WaitSet::new());
    for polled in [false, true] {
        let mut sender = sender.start(&name);
        sender.hear();
        assert_eq!(kind(set.wait_timeout(&mut [&mut rx], Duration::from_millis(10))), TimedOut);
        assert!(rx.try_recv().unwrap().is_none());
        assert!(!polled || !is_readable(rx.descriptor().unwrap(), Duration::ZERO));
        let killer = std::thread::spawn(move || sender.kill());
        let error = until(|| {
            assert!(if polled {
                is_readable(rx.descriptor().unwrap(), TIMEOUT)
            } else {
                ready(&mut set, &mut [&mut rx]) == 0
            });
            rx.try_recv().err()
        });
        assert_eq!(error.kind(), PeerLost);
        killer.join().unwrap();
    }
}

#[test]
fn a_name_is_closed_once_for_each_group_of_senders_and_is_then_quiet() {
    for scheme in schemes(|can| can.named && can.tells_close) {
        let name = Name::new(scheme);
        let (mut rx, mut set) = (Receiver::open(&name).unwrap(), WaitSet::new());
        for aborts in [false, true, false] {
            let mut tx = Sender::open(&name).unwrap();
            tx.send(b"last").unwrap();
            if aborts {
                tx.abort()
            } else {
                tx.close().unwrap()
            }
            let outcomes = [(); 2].map(|()| {
                ready(&mut set, &mut [&mut rx]);
                rx.try_recv().map(|message| message.unwrap().len()).map_err(|error| error.kind())
            });
            assert_eq!(outcomes, [Ok(4), Err(if aborts { PeerLost } else { Closed })], "{scheme}");
            until(|| {
                assert!(rx.try_recv().unwrap().is_none(), "{scheme}");
                (!is_readable(rx.descriptor().unwrap(), Duration::from_millis(2))).then_some(())
            });
        }
    }
}

#[test]
fn busy_sources_are_served_in_turn() {
    let (mut senders, mut receivers): (Vec<_>, Vec<_>) =
        ["shm", "unix", "shm"].iter().map(|scheme| channel(scheme).unwrap()).unzip();
    senders.iter_mut().for_each(|tx| tx.send_batch(&[b"x"; 10]).unwrap());
    let mut set = WaitSet::new();
    for turn in 0..30 {
        let mut sources: Vec<_> = receivers.iter_mut().map(|rx| rx as &mut dyn Waitable).collect();
        assert_eq!(set.wait(&mut sources).unwrap(), turn % 3);
        assert_eq!(receivers[turn % 3].recv_with(<[u8]>::to_vec).unwrap(), b"x");
    }
    assert_eq!(kind(set.wait(&mut [])), InvalidData);
}

#[test]
fn an_edge_triggered_loop_never_misses_a_message() {
    use rustix::event::epoll;
    let (mut tx, mut rx) = channel("shm").unwrap();
    let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
    epoll::add(&set, rx.descriptor().unwrap(), epoll::EventData::new_u64(0), flags).unwrap();
    let sender = std::thread::spawn(move || {
        for number in 0..100_000 {
            tx.send(&numbered(number, 8)).unwrap();
            (0..number % 200).for_each(|_| std::hint::spin_loop());
        }
        tx
    });
    let (mut received, mut events) = (0, [std::mem::MaybeUninit::uninit(); 1]);
    while received < 100_000 {
        let (events, _) =
            epoll::wait(&set, &mut events, Some(&TIMEOUT.try_into().unwrap())).unwrap();
        assert_eq!(events.len(), 1, "a wake-up was lost");
        received += std::iter::from_fn(|| rx.try_recv().unwrap()).count();
    }
    sender.join().unwrap();
}

#[test]
fn waiting_takes_nothing_from_a_file_and_a_descriptor_nothing_from_any_queue() {
    for scheme in schemes(|can| can.persistent) {
        let name = Name::new(scheme);
        let address = name.with(if scheme == "file" { "" } else { "keep" });
        Sender::open(&address).unwrap().send(b"kept").unwrap();
        let mut rx = Receiver::open(&address).unwrap();
        assert!(is_readable(rx.descriptor().unwrap(), Duration::ZERO));
        assert!(scheme != "file" || ready(&mut WaitSet::new(), &mut [&mut rx]) == 0);
        drop(rx);
        assert_eq!(next(&mut Receiver::open(&address).unwrap()), b"kept");
    }
}
