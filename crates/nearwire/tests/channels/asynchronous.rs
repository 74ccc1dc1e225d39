//! The `tokio` feature.

use std::time::Duration;

use futures_util::{FutureExt, SinkExt, StreamExt};
use nearwire::ErrorKind::*;
use nearwire::tokio::{
    Async, Client, Publisher, Receiver, Sender, Server, Subscriber, connect, listen,
};

use crate::support::*;

/// Runs a test on one thread, so that a call that blocks it hangs the test.
fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        tokio::select! {
            biased;
            () = tokio::time::sleep(TIMEOUT) => panic!("it hung"),
            done = test => done,
        }
    })
}

fn pair(address: &str) -> (Sender, Receiver) {
    let (tx, rx) = nearwire::channel(address).unwrap();
    (Async::new(tx).unwrap(), Async::new(rx).unwrap())
}

async fn echo(mut server: Server) {
    while let Some(request) = server.next().await {
        request.and_then(|request| request.reply(&request)).unwrap();
    }
}

#[test]
fn every_reliable_scheme_carries_more_than_it_holds_on_one_thread() {
    for scheme in schemes(|can| can.reliable) {
        let options = if can(scheme).options.contains(&"chunk") { "?chunk" } else { "" };
        let len = |number: u64| if number % 100 == 99 { 3 << 20 } else { 1000 };
        run(async {
            let (mut tx, mut rx) = pair(&format!("{scheme}{options}"));
            let sending = async {
                for number in 0..600 {
                    let mut loan = tx.loan(len(number)).unwrap();
                    loan.copy_from_slice(&numbered(number, len(number)));
                    if number % 3 == 0 { tx.send_loan(loan).await } else { tx.send(&loan).await }
                        .unwrap();
                }
                tx.drain().await.unwrap();
            };
            let receiving = async {
                for number in 0..600 {
                    assert!(*rx.recv().await.unwrap() == numbered(number, len(number)), "{scheme}");
                }
            };
            tokio::join!(sending, receiving);
        });
    }
}

#[test]
fn a_receive_that_is_cancelled_as_its_message_arrives_leaves_it_for_the_next() {
    let sender = program(|address| {
        let mut tx = nearwire::Sender::open(address).unwrap();
        for number in 0..3000 {
            tx.send(&numbered(number, 8)).unwrap();
            std::thread::sleep(Duration::from_micros(number % 50));
        }
    });
    for scheme in ["shm", "unix"] {
        run(async {
            let (mut tx, mut rx) = pair(scheme);
            let mut receive = Box::pin(rx.recv());
            assert!((&mut receive).now_or_never().is_none());
            tx.send(b"just now").await.unwrap();
            tokio::task::yield_now().await;
            drop(receive);
            assert_eq!(&*rx.recv().await.unwrap(), b"just now");

            let name = Name::new(scheme);
            let mut rx = Receiver::open(&name).await.unwrap();
            let (_sender, mut expected, mut cancelled) = (sender.start(&name), 0, 0);
            while expected < 3000 {
                tokio::select! {
                    message = rx.recv() => {
                        assert_eq!(number(&message.unwrap()), expected);
                        expected += 1;
                    }
                    () = tokio::task::yield_now() => cancelled += 1,
                }
            }
            assert!(cancelled > 0);
        });
    }
}

#[test]
fn a_cancelled_send_sends_nothing_or_on_a_stream_all() {
    run(async {
        let (mut tx, mut rx) = pair("shm?capacity=4KiB");
        while tx.get_mut().try_send(b"fill").is_ok() {}
        assert!(tx.send(b"cancelled").now_or_never().is_none());
        let sending = async move { tx.send(b"last").await.unwrap() };
        let ((), all) = tokio::join!(
            sending,
            rx.by_ref().map(|message| message.unwrap().to_vec()).collect::<Vec<_>>()
        );
        assert_eq!((all.len(), &all[63][..], &all[64][..]), (65, &b"fill"[..], &b"last"[..]));

        let (mut tx, mut rx) = pair("unix");
        assert!(tx.send(&pattern(1, 5 << 20)).now_or_never().is_none());
        let (sent, both) =
            tokio::join!(tx.send(b"next"), async { [rx.recv().await, rx.recv().await] });
        assert!(
            sent.is_ok()
                && both.map(|message| message.unwrap().to_vec())
                    == [pattern(1, 5 << 20), b"next".into()]
        );
    });
}

#[test]
fn a_stream_can_be_forwarded_into_a_sink() {
    run(async {
        let name = Name::shm();
        let subscriber = Subscriber::open(name.with("overflow=block&depth=4")).await.unwrap();
        let publisher = Publisher::open(&name).await.unwrap();
        let (mut tx, rx) = pair("pipe");
        tokio::spawn(async move {
            let mut messages =
                futures_util::stream::iter(0..3000).map(|number| Ok(numbered(number, 500)));
            tx.send_all(&mut messages).await.unwrap();
        });
        tokio::spawn(rx.forward(publisher));
        let numbers: Vec<_> = subscriber.map(|message| number(&message.unwrap())).collect().await;
        assert!(numbers.into_iter().eq(0..3000));
    });
}

#[test]
fn listeners_accept_and_publishers_wait_for_subscribers() {
    run(async {
        for scheme in schemes(|can| can.duplex) {
            let name = Name::new(scheme);
            let mut listener = listen(&name).await.unwrap();
            assert!(listener.accept().now_or_never().is_none());
            let (accepted, connected) = tokio::join!(listener.next(), connect(&name));
            let ((_tx, mut rx), (mut tx, _rx)) = (accepted.unwrap().unwrap(), connected.unwrap());
            tx.send(b"hello").await.unwrap();
            assert_eq!(&*rx.recv().await.unwrap(), b"hello");
        }
        for retain in ["retain=0", "retain=1"] {
            let name = Name::shm();
            let mut publisher = Publisher::open(name.with(retain)).await.unwrap();
            let (waited, subscriber) =
                tokio::join!(publisher.wait_for_subscribers(1), Subscriber::open(&name));
            waited.and(subscriber).unwrap();
        }
    });
}

#[test]
fn a_killed_peer_wakes_a_waiting_task() {
    let receiver = program(|address| {
        let _ends = nearwire::connect(address).unwrap();
        wait_to_proceed();
    });
    run(async {
        let name = Name::shm();
        let (mut listener, mut peer) = (listen(&name).await.unwrap(), receiver.start(&name));
        let (mut tx, mut rx) = listener.accept().await.unwrap();
        while tx.get_mut().try_send(b"fill").is_ok() {}
        let (sent, received, ()) =
            tokio::join!(biased; tx.send(b""), rx.recv(), async { peer.kill() });
        assert_eq!((kind(sent), kind(received)), (PeerLost, PeerLost));
    });
}

#[test]
fn thousands_of_tasks_call_through_one_client() {
    let name = Name::shm();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    let calls = async {
        tokio::spawn(echo(Server::open(&name).await.unwrap()));
        let client = Client::open(&name).await.unwrap();
        let call = |number: u64| {
            let (client, request) =
                (client.clone(), numbered(number, [8, 3000, 20_000][number as usize % 3]));
            tokio::spawn(async move {
                if number.is_multiple_of(7) {
                    client.call(b"cancelled").now_or_never();
                }
                let mut loan = client.loan(request.len()).await.unwrap();
                loan.copy_from_slice(&request);
                let reply = if number.is_multiple_of(2) {
                    client.call(&request).await
                } else {
                    client.call_loan(loan).await
                };
                assert!(*reply.unwrap() == request);
            })
        };
        for task in (0..5000).map(call).collect::<Vec<_>>() {
            task.await.unwrap();
        }
    };
    runtime.block_on(async { tokio::time::timeout(TIMEOUT, calls).await }).unwrap();
}

#[test]
fn calls_past_the_limit_in_flight_start_as_answers_come() {
    run(async {
        let name = Name::shm();
        let (mut server, client) =
            (Server::open(&name).await.unwrap(), Client::open(&name).await.unwrap());
        let requests: Vec<_> = (0..1024).map(|number| numbered(number, 8)).collect();
        let calls =
            futures_util::future::join_all(requests.iter().map(|request| client.call(request)));
        let serving = async {
            for _ in 0..2 {
                let batch: Vec<_> = server.by_ref().take(512).collect().await;
                batch.into_iter().rev().for_each(|request| {
                    request.and_then(|request| request.reply(&request)).unwrap()
                });
            }
        };
        let (replies, ()) = tokio::join!(calls, serving);
        assert!(replies.into_iter().map(|reply| number(&reply.unwrap())).eq(0..1024));
    });
}

#[test]
fn an_async_client_fails_with_its_server_and_finds_the_next() {
    let server = program(|address| {
        let _request = nearwire::Server::open(address).unwrap().recv().unwrap();
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
            .unwrap();
    });
    run(async {
        let name = Name::shm();
        let _server = server.start(&name);
        let client = Client::open(name.with("connect_timeout=60s")).await.unwrap();
        assert_eq!(kind(client.call(b"").await), PeerLost);
        let restart = async {
            tokio::time::sleep(Duration::from_millis(20)).await;
            let server = until(|| nearwire::Server::open(&name).ok());
            let hasty = Client::open(name.with("connect_timeout=1ms")).await.unwrap();
            (tokio::spawn(echo(Async::new(server).unwrap())), hasty)
        };
        let (reply, (serving, hasty)) = tokio::join!(client.call(b"again"), restart);
        assert_eq!(&*reply.unwrap(), b"again");
        serving.abort();
        serving.await.unwrap_err();
        assert_eq!(kind(hasty.call(b"").await), NotFound);
    });
}

#[test]
fn a_waiting_drain_sleeps_after_the_channel_was_once_full() {
    run(async {
        let (mut tx, mut rx) = pair("pipe");
        let large = vec![0; 1 << 20];
        let (sent, received) = tokio::join!(tx.send(&large), rx.recv());
        sent.and(received).unwrap();
        tx.send(b"unread").await.unwrap();
        let (mut drain, mut polls, start) = (Box::pin(tx.drain()), 0, std::time::Instant::now());
        let counted = std::future::poll_fn(|cx| {
            polls += 1;
            drain.as_mut().poll(cx)
        });
        tokio::time::timeout(Duration::from_millis(50), counted).await.unwrap_err();
        assert!(polls <= start.elapsed().as_millis() + 10, "{polls} polls");
    });
}

#[test]
fn a_sender_dropped_in_mid_message_finishes_it_without_blocking_the_runtime() {
    for scheme in ["unix", "tcp"] {
        run(async {
            let (mut tx, mut rx) = pair(scheme);
            assert!(tx.send(&pattern(1, 20 << 20)).now_or_never().is_none());
            drop(tx);
            assert!(*rx.recv().await.unwrap() == pattern(1, 20 << 20));
        });
    }
}

#[test]
fn a_call_that_waits_for_room_outlives_its_server() {
    run(async {
        let name = Name::shm();
        for yields in 0..20 {
            let server = nearwire::Server::open(&name).unwrap();
            let client = Client::open(name.with("connect_timeout=1ms")).await.unwrap();
            let calls = futures_util::future::join_all((0..20).map(|_| client.call(&[0; 8000])));
            let closing = async {
                for _ in 0..yields {
                    tokio::task::yield_now().await;
                }
                drop(server);
            };
            let (replies, ()) = tokio::join!(biased; calls, closing);
            assert!(replies.into_iter().all(|reply| matches!(kind(reply), Closed | NotFound)));
        }
    });
}

#[test]
fn a_close_an_abort_and_a_panic_each_show_after_all_that_a_sink_took() {
    for scheme in ["shm", "unix", "tcp"] {
        for ending in ["close", "drop", "abort", "panic"] {
            run(async {
                let (mut tx, mut rx) = pair(scheme);
                let mut count = 0;
                while tx.feed([7; 1000]).now_or_never().is_some() {
                    count += 1;
                    tokio::task::yield_now().await;
                }
                let sender = tokio::spawn(async move {
                    match ending {
                        "close" => tx.close().await.unwrap(),
                        "abort" => tx.abort().await,
                        "panic" => std::panic::resume_unwind(Box::new(())),
                        _ => {}
                    }
                });
                for _ in 0..count {
                    assert_eq!(*rx.recv().await.unwrap(), [7; 1000]);
                }
                let expected = if matches!(ending, "close" | "drop") { Closed } else { PeerLost };
                assert_eq!(kind(rx.recv().await), expected, "{scheme} {ending}");
                assert_eq!(sender.await.is_err(), ending == "panic");
                rx.close().await.unwrap();
            });
        }
    }
}

#[test]
fn an_async_close_that_loses_a_message_fails() {
    run(async {
        let (mut tx, rx) = pair("tcp");
        tx.send(b"untaken").await.unwrap();
        tx.close().await.unwrap();
        assert_eq!(kind(rx.close().await), Closed);

        let (mut tx, mut rx) = pair("pipe");
        tx.get_mut().try_send(&[0; 1 << 20]).unwrap();
        assert!(rx.get_mut().try_recv().unwrap().is_none());
        drop(rx);
        assert_eq!(kind(tx.close().await), Closed);
    });
}

#[test]
fn a_batch_waits_for_room_and_one_with_a_bad_message_sends_nothing() {
    run(async {
        let (mut tx, mut rx) = pair("shm?capacity=4096&max_message=1000");
        let refused = tx.send_batch(&[vec![1], vec![2; 1001]]).await;
        assert_eq!(refused.unwrap_err().kind(), TooLarge);
        let batch: Vec<_> = (0..100).map(|number| numbered(number, 500)).collect();
        let receiving = async {
            for message in &batch {
                assert!(*rx.recv().await.unwrap() == **message);
            }
        };
        tokio::join!(tx.send_batch(&batch), receiving).0.unwrap();
    });
}

#[test]
fn an_async_sender_passes_descriptors() {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;

    run(async {
        let (mut tx, mut rx) = pair("unix");
        let (mut reader, writer) = std::io::pipe().unwrap();
        tx.send_with_fds(b"pipe", &[writer.as_fd()]).await.unwrap();
        let passed = rx.recv().await.unwrap().take_fds().remove(0);
        std::fs::File::from(passed).write_all(b"x").unwrap();
        reader.read_exact(&mut [0]).unwrap();
    });
}
