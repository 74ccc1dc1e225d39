//! Work queues, with raw frames and with real workers.

use super::*;

#[test]
fn an_exchange_split_at_every_byte_has_the_same_result() {
    let requests = [vec![], noise(253), noise(254), noise(70_000)];
    for io in BACKENDS {
        let broker = broker(&Scratch::new(), "", &format!("--io {io}"));
        let [mut client, mut worker] = [0; 2].map(|_| Peer::to(broker.frames));
        let trickle =
            |peer: &mut Peer, bytes: Vec<u8>| bytes.chunks(1).for_each(|byte| _ = peer.send(byte));
        trickle(&mut worker, frame(4, b"default"));
        trickle(
            &mut client,
            [frame(2, b"")]
                .into_iter()
                .chain(requests.iter().map(|it| frame(0, it)))
                .flatten()
                .collect(),
        );
        // A client that shuts its sending side down must still get its replies.
        client.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
        for request in &requests {
            assert!(worker.frame() == (0, request.clone()));
            trickle(&mut worker, frame(0, request));
            assert!(client.frame() == (0, request.clone()));
        }
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn the_size_limit_goes_through_and_one_byte_more_is_an_error_in_its_turn() {
    let broker = broker(&Scratch::new(), "limits.max_message = '1MiB'", "");
    let [mut client, mut worker] = [2, 4].map(|role| broker.join(role));
    for len in [1 << 20, (1 << 20) + 1, 1] {
        client.send(frame(0, &noise(len)));
    }
    assert!(worker.frame().1 == noise(1 << 20));
    assert_eq!(worker.send(frame(0, &noise(1 << 20))).frame().1, noise(1));
    worker.send(frame(0, &noise((1 << 20) + 1)));
    assert!(client.frame().1 == noise(1 << 20));
    for what in ["request", "reply"] {
        assert_eq!(
            client.error(),
            format!("a 1,048,577-byte {what} is over the broker's limit of 1,048,576 bytes")
        );
    }
}

#[test]
fn only_whole_messages_are_passed_on_and_a_peer_that_breaks_the_rules_is_told() {
    let broker = broker(&Scratch::new(), "", "");
    let [mut cut, mut client, mut worker] = [2, 2, 4].map(|role| broker.join(role));
    cut.send(&frame(0, &noise(100_000))[..99_999]);
    drop(cut);
    assert_eq!((client.send(frame(0, b"whole")), worker.frame().1).1, b"whole");
    worker.send(&frame(0, b"half")[..4]);
    drop(worker);
    let mut next = broker.join(4);
    assert_eq!(next.frame().1, b"whole");
    assert_eq!((next.send(frame(1, b"no")), client.error()).1, "no");
    for (bytes, reason) in [
        (b"GET / HTTP/1.1\r\n".repeat(9), "the first message must have tag 2"),
        (frame(2, b"a\nb"), "a queue's name"),
        ([frame(4, b"x"), frame(0, b"")].concat(), "a worker replied while it had no request"),
        ([frame(2, b""), frame(77, b"")].concat(), "tag 77"),
        (vec![255; 10], "the first message"),
    ] {
        let mut peer = Peer::to(broker.frames);
        assert!(peer.send(bytes).error().starts_with(reason) && peer.rest().is_empty());
    }
}

#[test]
fn a_job_that_kills_its_workers_fails_and_the_others_finish() {
    let scratch = Scratch::new();
    let broker = broker(&scratch, "", "");
    let line = format!(
        "exec nearwire reply '{}' -- sh -c 'read job; test $job = poison && kill -9 $PPID; echo $job'",
        broker.queue("jobs")
    );
    let mut workers = [0; 4].map(|_| scratch.start(&line));
    broker.until_metric("queue_workers{queue=\"jobs\"} 4");
    let mut client = Client::open(broker.queue("jobs")).unwrap();
    let jobs: Vec<_> = (0..20)
        .map(|number| if number == 3 { "poison\n".into() } else { format!("{number}\n") })
        .collect();
    for (job, call) in
        jobs.iter().map(|job| (job, client.start(job.as_bytes()).unwrap())).collect::<Vec<_>>()
    {
        match client.wait_timeout(call, TIMEOUT) {
            Ok(reply) => assert!(*reply == *job.as_bytes() && job != "poison\n"),
            Err(error) => assert_eq!(
                (&**job, error.reason()),
                ("poison\n", Some("the request failed on attempt 3 of 3: its worker died"))
            ),
        }
    }
    until("three to die", || {
        (workers.iter_mut().map(Running::is_running).filter(|&it| it).count() == 1).then_some(())
    });
}

#[test]
fn a_hundred_thousand_requests_each_end_once_while_workers_are_killed() {
    let scratch = Scratch::new();
    let socket = format!("unix://{}", scratch.path("socket").display());
    let broker = broker(&scratch, "", &format!("--frames {} --frames {socket}", memory(&scratch)));
    let addresses = [broker.queue("default"), memory(&scratch) + "?queue=default", socket];
    let start = |index: usize| {
        scratch.start(&format!("exec nearwire reply '{}' --echo", addresses[index % 3]))
    };
    let mut workers: Vec<_> = (0..4).map(start).collect();
    let (mut client, mut random, mut failed) = (broker.join(2), fastrand::Rng::with_seed(1), 0);
    let requests: Vec<_> =
        (0..100_000u32).flat_map(|number| frame(0, &number.to_be_bytes())).collect();
    client.send(requests);
    for number in 0..100_000u32 {
        match client.frame() {
            (0, reply) => assert_eq!(reply, number.to_be_bytes()),
            _ => failed += 1,
        }
        if number % 1000 == 0 {
            workers[random.usize(..4)] = start(random.usize(..3));
        }
    }
    client.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
    assert!(client.rest().is_empty() && failed < 100);
    broker.until_metric(&format!("outcomes_total{{outcome=\"reply\"}} {}", 100_000 - failed));
    assert!(!broker.get("/metrics").contains("\nnearwire_retries_total 0\n"));
    broker.stop();
}

#[test]
fn a_full_queue_pushes_back_and_memory_stays_bounded() {
    let scratch = Scratch::new();
    let broker = broker(&scratch, "queues.size = '1MiB'\nlimits.backlog = '1MiB'", "");
    let (start, mut client) = (broker.process.peak_memory(), broker.join(2));
    let mut socket = client.0.get_ref().try_clone().unwrap();
    let request = frame(0, &noise(100_000));
    let sender =
        std::thread::spawn(move || (0..2000).for_each(|_| socket.write_all(&request).unwrap()));
    broker.until_metric("requests_total 11");
    let _worker = scratch.start(&format!("exec nearwire reply '{}' --echo", broker.queue("")));
    broker.until_metric("queue_workers{queue=\"default\"} 1");
    broker.process.until_asleep();
    assert!(!sender.is_finished());
    (0..2000).for_each(|_| assert_eq!(client.frame().1.len(), 100_000));
    assert!(broker.process.peak_memory() < start + 60);
}

#[test]
fn sigterm_finishes_accepted_requests_and_refuses_later_ones() {
    for io in BACKENDS {
        let scratch = Scratch::new();
        let mut broker = broker(
            &scratch,
            "",
            &format!("--io {io} --frames unix://socket --frames {}", memory(&scratch)),
        );
        let ([mut client, mut worker], mut listener) =
            ([2, 4].map(|role| broker.join(role)), Peer::nats(broker.nats, ""));
        let mut unserved = Client::open(broker.queue("nobody")).unwrap();
        let call = unserved.start(b"").unwrap();
        client.send([frame(0, b"1"), frame(0, b"2")].concat());
        broker.until_metric("requests_total 3");
        broker.until_metric("queue_workers{queue=\"default\"} 1");
        assert!(broker.get("/healthz").starts_with("HTTP/1.1 200"));
        broker.process.signal(Signal::TERM);
        assert!(
            listener.line().contains("\"ldm\":true")
                && broker.get("/healthz").starts_with("HTTP/1.1 503")
        );
        assert_eq!(unserved.wait(call).unwrap_err().reason(), Some("the broker is stopping"));
        client.send(frame(0, b"3"));
        broker.until_metric("requests_total 4");
        for request in [b"1", b"2"] {
            assert_eq!(worker.frame().1, request);
            worker.send(frame(0, request));
            assert_eq!(client.frame().1, request);
        }
        assert_eq!(client.error(), "the broker is stopping");
        assert!(broker.process.end().success() && !scratch.path("socket").exists());
    }
    let mut broker = broker(&Scratch::new(), "limits.stop_timeout = '50ms'", "");
    let [mut client, mut hung] = [2, 4].map(|role| broker.join(role));
    client.send(frame(0, b""));
    hung.frame();
    broker.process.signal(Signal::TERM);
    assert!(client.error() == "the broker is stopping" && broker.process.end().success());
}

#[test]
fn connections_over_the_limit_or_the_descriptors_are_told() {
    let scratch = Scratch::new();
    let broker = broker(&scratch, "limits.connections = 1", "");
    let _first = Peer::nats(broker.nats, "");
    assert_eq!(Peer::to(broker.frames).error(), "maximum connections exceeded");
    assert!(Peer::to(broker.nats).rest().ends_with(b"-ERR 'maximum connections exceeded'\r\n"));

    let mut small = scratch.start("ulimit -n 40; exec nearwire broker --frames tcp://127.0.0.1:0");
    let port = small.port("tcp://127.0.0.1:", 0);
    let mut crowd: Vec<_> = (0..60).map(|_| Peer::to(port)).collect();
    assert_eq!(crowd[59].error(), "maximum connections exceeded");
    drop(crowd);
    until("room", || (Peer::to(port).send([0, 2, 0, 8]).frame().0 == 8).then_some(()));
}

#[test]
fn the_manuals_settings_work_and_a_mistake_is_named_with_its_line() {
    let scratch = Scratch::new();
    scratch.certify("broker");
    let example = include_str!("../../../../docs/broker.md")
        .split("```toml\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    broker(&scratch, &format!("\u{feff}{}", example.replace('\n', "\r\n")), "")
        .process
        .until_asleep();
    for (settings, error) in [
        ("\nframes = ['udp://a:1']", ":2: write tcp://HOST:PORT"),
        ("nats = '4222'", ":1: write HOST:PORT"),
        ("\n[auth]\nuser = 'me'", ":2: give a token, or a user and a password"),
        ("[queues]\nattempts = 0", ":2: this must be from 1 to 1,000"),
        ("[limits]\nbacklogs = 1", ":2: unknown field `backlogs`"),
    ] {
        scratch.write("bad.toml", settings);
        scratch.refuses("nearwire broker --config bad.toml", 1, &format!("bad.toml{error}"));
    }
    scratch.refuses("nearwire broker --frames pipe", 2, "write tcp://HOST:PORT");
}
