//! Answers in any order, calls that are given up, clients that go, and workers that prefetch.

use std::net::{Shutdown, TcpListener};
use std::os::unix::net::UnixStream;

use nearwire::embed::without_waiting;
use nearwire_wire::work::{CLIENT, NO_IDS, WORKER};

use super::*;

/// A broker, and the address of its queue `default` on `tcp`, `unix` and `shm`.
fn on_each_scheme(scratch: &Scratch, settings: &str) -> (Broker, [String; 3]) {
    let local = [format!("unix://{}", scratch.path("socket").display()), memory(scratch)];
    let broker = broker(scratch, settings, &format!("--frames {} --frames {}", local[0], local[1]));
    let [unix, shm] = local.map(|name| name + "?queue=default");
    let tcp = broker.queue("default");
    (broker, [tcp, unix, shm])
}

impl Broker {
    #[track_caller]
    fn until_waiting(&self, count: usize) {
        self.until_metric(&format!("queue_requests{{queue=\"default\"}} {count}"));
    }

    #[track_caller]
    fn until_ended(&self, outcome: &str, count: usize) {
        self.until_metric(&format!("outcomes_total{{outcome=\"{outcome}\"}} {count}"));
    }

    #[track_caller]
    fn until_no_queue(&self) {
        until("all to leave", || (!self.get("/metrics").contains("{queue=")).then_some(()));
    }
}

#[test]
fn a_slow_request_holds_up_no_later_reply() {
    let scratch = Scratch::new();
    let (broker, addresses) = on_each_scheme(&scratch, "");
    for address in addresses {
        let mut client = Client::open(&address).unwrap();
        let mut busy = Server::open(&address).unwrap();
        let slow = client.start(b"slow").unwrap();
        let request = busy.recv_timeout(TIMEOUT).unwrap();
        let free = library::serve(&address);
        assert_eq!(client.call_timeout(b"no", TIMEOUT).unwrap_err().kind(), ErrorKind::Rejected);
        client.call_timeout(b"end", TIMEOUT).unwrap();
        free.join().unwrap();
        request.reply(b"at last").unwrap();
        assert_eq!(&*client.wait_timeout(slow, TIMEOUT).unwrap(), b"at last");
        drop((request, busy, client));
        broker.until_no_queue();
    }
    broker.stop();
}

#[test]
fn a_call_that_is_given_up_while_it_waits_never_runs() {
    let scratch = Scratch::new();
    // Each request fills the queue, so its cancel must be read in spite of that.
    let (broker, addresses) = on_each_scheme(&scratch, "queues.size = '1B'");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for (round, address) in addresses.iter().enumerate() {
        let mut client = Client::open(address).unwrap();
        let call = client.start(b"cancelled").unwrap();
        client.cancel(call);
        let moment = Duration::from_millis(5);
        let error = client.call_timeout(b"timed out", moment).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        runtime.block_on(async {
            let client = nearwire::tokio::Client::new(client).unwrap();
            tokio::time::timeout(moment, client.call(b"dropped")).await.unwrap_err();
            broker.until_ended("cancelled", 3 * (round + 1));
            let mut worker = Server::open(address).unwrap();
            let serving = std::thread::spawn(move || {
                let request = worker.recv_timeout(TIMEOUT).unwrap();
                request.reply(&request).unwrap();
            });
            assert_eq!(&*client.call(b"wanted").await.unwrap(), b"wanted");
            serving.join().unwrap();
        });
        broker.until_no_queue();
    }
    broker.stop();
}

#[test]
fn cancels_that_find_no_room_go_during_later_calls() {
    let scratch = Scratch::new();
    let (broker, [_, unix, shm]) = on_each_scheme(&scratch, "");
    for (round, address) in [unix, shm].into_iter().enumerate() {
        let mut client = Client::open(address).unwrap();
        let calls: Vec<_> = (0..5000).map(|_| client.start(b"").unwrap()).collect();
        broker.until_waiting(5000);
        broker.process.signal(Signal::STOP);
        broker.process.until_asleep();
        calls.into_iter().for_each(|call| client.cancel(call));
        broker.process.signal(Signal::CONT);
        let all = format!("{{outcome=\"cancelled\"}} {}\n", 5000 * (round + 1));
        until("the cancels", || {
            assert_eq!(client.try_wait_any().unwrap(), None);
            broker.get("/metrics").contains(&all).then_some(())
        });
    }
    broker.stop();
}

#[test]
fn the_waiting_requests_of_a_client_that_has_closed_or_died_are_dropped() {
    let scratch = Scratch::new();
    let (broker, addresses) = on_each_scheme(&scratch, "queues.size = '1KiB'");
    for address in &addresses {
        // The large requests fill the queue, and the broker does not read as far as the close.
        for (len, accepted) in [(1, 3), (500, 2)] {
            let mut client = Client::open(address).unwrap();
            (0..3).for_each(|_| _ = client.start(&noise(len)).unwrap());
            broker.until_waiting(accepted);
            client.close().unwrap();
            broker.until_no_queue();
        }
        let killed = scratch.start(&format!("exec nearwire call '{address}' abandoned"));
        broker.until_waiting(1);
        killed.signal(Signal::KILL);
        broker.until_no_queue();
    }
    broker.until_ended("abandoned", 18);
    broker.stop();
}

#[test]
fn a_local_client_without_ids_is_served_after_a_shutdown_and_dropped_after_a_close() {
    let scratch = Scratch::new();
    let (broker, _) = on_each_scheme(&scratch, "");
    let serve_one = || {
        broker.until_waiting(3);
        let mut worker = broker.join(WORKER);
        worker.frame();
        worker.send(frame(0, b"A")).frame();
        // The worker keeps the second request, and the third still waits.
        worker
    };
    let mut socket = UnixStream::connect(scratch.path("socket")).unwrap();
    socket.write_all(&[frame(CLIENT, b""), frame(0, b"a").repeat(3)].concat()).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    let worker = serve_one();
    socket.read_exact(&mut [0; 3]).unwrap();
    drop(socket);
    broker.until_ended("abandoned", 1);
    drop(worker);
    broker.until_no_queue();

    let (mut tx, mut rx) = nearwire::connect(memory(&scratch)).unwrap();
    tx.send_tagged(CLIENT, b"").unwrap();
    (0..3).for_each(|_| tx.send(b"a").unwrap());
    tx.close().unwrap();
    let worker = serve_one();
    assert_eq!(&*rx.recv_timeout(TIMEOUT).unwrap(), b"A");
    drop(rx);
    broker.until_ended("abandoned", 2);
    drop(worker);
    broker.stop();
}

#[test]
fn a_worker_that_prefetches_answers_every_kind_of_client_in_any_order() {
    let scratch = Scratch::new();
    let (broker, addresses) = on_each_scheme(&scratch, "");
    for address in addresses.map(|address| address + "&prefetch=4") {
        let mut worker = Server::open(&address).unwrap();
        let mut client = Client::open(&address).unwrap();
        let mut plain = broker.join(CLIENT);
        plain.send([frame(0, b"one"), frame(0, b"two")].concat());
        let mut nats = Peer::nats(broker.nats, "SUB in 1\r\nPUB work.default in 4\r\nnats\r\n");
        let first = client.start(b"first").unwrap();
        let requests = [0; 4].map(|_| worker.recv_timeout(TIMEOUT).unwrap());
        let fifth = client.start(b"fifth").unwrap();
        broker.until_waiting(1);
        requests.iter().rev().for_each(|request| request.reply(request).unwrap());
        drop(worker.recv_timeout(TIMEOUT).unwrap());
        assert_eq!([plain.frame().1, plain.frame().1], [b"one", b"two"]);
        assert_eq!([nats.line(), nats.line()], ["MSG in 1 4", "nats"]);
        assert_eq!(&*client.wait_timeout(first, TIMEOUT).unwrap(), b"first");
        assert_eq!(client.wait_timeout(fifth, TIMEOUT).unwrap_err().kind(), ErrorKind::Unanswered);
        drop((requests, worker, client, plain));
        broker.until_no_queue();
    }
    broker.stop();
}

#[test]
fn answers_from_several_threads_or_without_waiting_arrive_whole() {
    let scratch = Scratch::new();
    let (broker, addresses) = on_each_scheme(&scratch, "");
    for address in addresses.map(|address| address + "&prefetch=8") {
        // A ring holds few messages of 1,000 bytes, and a socket few of a million.
        let (address, len) = match address.starts_with("shm") {
            true => (address + "&capacity=4KiB", 1000),
            false => (address, 1 << 20),
        };
        let mut worker = Server::open(&address).unwrap();
        let mut client = Client::open(&address).unwrap();
        for may_wait in [true, false] {
            let calls = [0, 1, 2, 3, 4, 5, 6, 7].map(|byte| (byte, client.start(&[byte]).unwrap()));
            let requests = calls.map(|_| worker.recv_timeout(TIMEOUT).unwrap());
            broker.process.signal(Signal::STOP);
            broker.process.until_asleep();
            std::thread::scope(|scope| {
                let threads = requests.map(|request| {
                    let reply = move || request.reply(&vec![request[0]; len]).unwrap();
                    scope.spawn(move || if may_wait { reply() } else { without_waiting(reply) })
                });
                if !may_wait {
                    threads.into_iter().for_each(|thread| thread.join().unwrap());
                }
                broker.process.signal(Signal::CONT);
            });
            for (byte, call) in calls {
                let reply = until("a reply", || {
                    assert!(worker.try_recv().unwrap().is_none());
                    client.try_wait(call).unwrap()
                });
                assert!(*reply == vec![byte; len]);
            }
        }
        drop((worker, client));
        broker.until_no_queue();
    }
    broker.stop();
}

#[test]
fn only_the_unanswered_requests_of_a_worker_that_leaves_go_to_another() {
    let scratch = Scratch::new();
    let (broker, addresses) = on_each_scheme(&scratch, "");
    for address in addresses {
        let mut leaving = Server::open(format!("{address}&prefetch=4")).unwrap();
        let mut client = Client::open(&address).unwrap();
        let calls = [b"a", b"b", b"c", b"d", b"e"].map(|request| client.start(request).unwrap());
        let requests = [0; 2].map(|_| leaving.recv_timeout(TIMEOUT).unwrap());
        broker.until_waiting(1);
        broker.process.signal(Signal::STOP);
        broker.process.until_asleep();
        requests.into_iter().rev().for_each(|request| request.reply(b"-").unwrap());
        leaving.close().unwrap();
        broker.process.signal(Signal::CONT);
        let next = library::serve(&address);
        let replies = calls.map(|call| client.wait_timeout(call, TIMEOUT).unwrap()[0]);
        assert_eq!(&replies, b"--cde");
        client.call_timeout(b"end", TIMEOUT).unwrap();
        next.join().unwrap();
        drop(client);
        broker.until_no_queue();
    }
    broker.stop();
}

#[test]
fn a_broker_without_ids_is_reported_as_incompatible() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}?prefetch=2", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().map(Result::unwrap) {
            let _ = socket.write_all(&frame(1, NO_IDS.as_bytes()));
            let _ = socket.read_to_end(&mut Vec::new());
        }
    });
    let call = Client::open(&address).unwrap().call_timeout(b"", TIMEOUT).unwrap_err();
    let recv = Server::open(&address).unwrap().recv_timeout(TIMEOUT).unwrap_err();
    for error in [call, recv] {
        assert_eq!(error.kind(), ErrorKind::Incompatible);
        assert!(error.to_string().contains("upgrade the broker"), "{error}");
    }
}

#[test]
fn prefetch_is_refused_over_its_limit_and_without_a_broker() {
    let scratch = Scratch::new();
    let (shm, unix) = (memory(&scratch), format!("unix://{}", scratch.path("socket").display()));
    for error in [
        Server::open(format!("{unix}?prefetch=0")).unwrap_err(),
        Server::open(format!("{unix}?prefetch=1025")).unwrap_err(),
        Server::open(format!("{shm}?prefetch=2")).unwrap_err(),
        Server::open("nats://127.0.0.1:0/jobs?prefetch=2").unwrap_err(),
        nearwire::Receiver::open(format!("{unix}?prefetch=2")).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidAddress);
        assert!(error.to_string().contains("option"), "{error}");
    }
}
