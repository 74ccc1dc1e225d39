//! `nearwire bridge`, between every kind of end.

use std::collections::BTreeSet;
use std::os::unix::net::UnixDatagram;

use nearwire::embed::queue_status;
use nearwire::{Address, Publisher, Receiver, Sender, Subscriber};

use super::*;

const TOPICS: &str = "--from-topic --to-topic";

fn bridge(scratch: &Scratch, from: &str, to: &str, flags: &str) -> Running {
    scratch.start(&format!("exec nearwire bridge '{from}' '{to}' {flags}"))
}

/// The start of a command line that sees the names of another machine.
fn elsewhere(scratch: &Scratch) -> String {
    format!("NEARWIRE_DIR={} exec nearwire", scratch.0.path().display())
}

#[track_caller]
fn stop(mut bridge: Running) {
    bridge.signal(Signal::TERM);
    assert!(bridge.end().success());
}

#[track_caller]
fn until_said(bridge: &Running, words: &str) {
    until(words, || bridge.errors().contains(words).then_some(()));
}

fn queue(scratch: &Scratch, jobs: std::ops::Range<u32>) -> String {
    let address = format!("file://{}", scratch.path("jobs").display());
    let mut tx = Sender::open(&address).unwrap();
    jobs.for_each(|job| tx.send(&job.to_le_bytes()).unwrap());
    address
}

fn queued(address: &str) -> u64 {
    queue_status(&Address::parse(address).unwrap()).unwrap().messages
}

/// A free TCP address on a loopback host of its own, so that no other test takes its port.
fn free_address() -> String {
    let host = std::net::Ipv4Addr::new(127, 1, fastrand::u8(..), fastrand::u8(1..255));
    format!("tcp://{}", std::net::TcpListener::bind((host, 0)).unwrap().local_addr().unwrap())
}

#[test]
fn a_chain_over_every_scheme_keeps_bytes_tags_and_order() {
    let scratch = Scratch::new();
    let (_server, port) = nats_server(&scratch, "");
    let (name, path) = (memory(&scratch), scratch.0.path().display());
    let key = fastrand::i32(1..);
    let hops = [
        format!("{name}-first"),
        format!("unix://{path}/unix"),
        free_address(),
        format!("fifo://{path}/fifo"),
        format!("seqpacket://{path}/seqpacket?chunk"),
        format!("dgram://{path}/dgram?chunk"),
        format!("mq:///nearwire-test-{key}"),
        format!("sysv://{key}"),
        format!("file://{path}/queue"),
        format!("nats://127.0.0.1:{port}/hop"),
        format!("{name}-last"),
    ];
    let mut rx = Receiver::open(&hops[10]).unwrap();
    let bridges: Vec<_> =
        hops.windows(2).map(|hop| bridge(&scratch, &hop[0], &hop[1], "")).collect();
    Publisher::open(&hops[9]).unwrap().wait_for_subscribers_timeout(1, TIMEOUT).unwrap();

    let mut tx = Sender::open(format!("{}?connect_timeout=60s", hops[0])).unwrap();
    for batch in (0..500).step_by(50) {
        (batch..batch + 50).for_each(|len| tx.send_tagged(7, &noise(len)).unwrap());
        for len in batch..batch + 50 {
            let message = rx.recv_timeout(TIMEOUT).unwrap();
            assert!(*message == noise(len) && message.tag() == 7, "{len}");
        }
    }
    tx.send_tagged(255, b"last").unwrap();
    assert_eq!(rx.recv_timeout(TIMEOUT).unwrap().tag(), 255);
    bridges.into_iter().for_each(stop);
}

#[test]
fn frames_cross_nats_to_another_machine_with_their_time_and_without_trust() {
    let scratch = Scratch::new();
    let (_server, port) = nats_server(&scratch, "");
    let (name, subject) = (memory(&scratch), format!("nats://127.0.0.1:{port}/camera"));
    let (here, there) = (format!("{name}-here"), format!("{name}-there"));
    let mut viewer = Subscriber::open(&there).unwrap();
    let mut trusting = Subscriber::open(format!("{there}?trust")).unwrap();
    let mut local = Subscriber::open(&here).unwrap();
    let bridges =
        [bridge(&scratch, &here, &subject, TOPICS), bridge(&scratch, &subject, &there, TOPICS)];
    Publisher::open(&subject).unwrap().wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
    let mut camera = Publisher::open(format!("{here}?stamp")).unwrap();
    camera.wait_for_subscribers_timeout(2, TIMEOUT).unwrap();

    for len in [1920 * 1080 * 3, 5, 1 << 20] {
        camera.send_tagged(3, &noise(len)).unwrap();
        let (sent, got) = (local.recv().unwrap(), viewer.recv_timeout(TIMEOUT).unwrap());
        assert!(*got == *sent && got.tag() == 3 && got.time() == sent.time());
        assert!(sent.is_trusted() && !got.is_trusted());
        assert!(trusting.recv_timeout(TIMEOUT).unwrap().is_trusted());
    }
    for _ in 0..2 {
        camera.send(b"partial").unwrap();
        camera.abort();
        assert_eq!(&*viewer.recv_timeout(TIMEOUT).unwrap(), b"partial");
        assert_eq!(viewer.recv_timeout(TIMEOUT).unwrap_err().kind(), ErrorKind::PeerLost);
        camera = Publisher::open(&here).unwrap();
    }
    camera.send(b"again").unwrap();
    let again = viewer.recv_timeout(TIMEOUT).unwrap();
    assert_eq!((&*again, again.time()), (&b"again"[..], None));
    bridges.into_iter().for_each(stop);
}

#[test]
fn parts_from_the_network_stay_untrusted_and_other_bytes_stay_plain() {
    let scratch = Scratch::new();
    let path = scratch.0.path().display();
    for to in [memory(&scratch), format!("file://{path}/queue"), format!("unix://{path}/socket")] {
        for trust in ["", "?trust"] {
            let from = free_address();
            let mut rx = Receiver::open(&to).unwrap();
            let running = bridge(&scratch, &format!("{from}{trust}"), &to, "");
            let mut tx = Sender::open(format!("{from}?connect_timeout=60s")).unwrap();
            tx.send_parts(&[b"pickle"]).unwrap();
            let message = rx.recv_timeout(TIMEOUT).unwrap();
            assert_eq!(message.parts().unwrap().get(0).unwrap(), b"pickle");
            assert_eq!(message.is_trusted(), !trust.is_empty(), "{to}");
            stop(running);
        }
    }

    let foreign = UnixDatagram::bind(scratch.path("foreign")).unwrap();
    foreign.set_read_timeout(Some(TIMEOUT)).unwrap();
    let topic = memory(&scratch);
    let running = bridge(&scratch, &topic, &format!("dgram://{path}/foreign"), "--from-topic");
    let mut publisher = Publisher::open(format!("{topic}?stamp")).unwrap();
    publisher.wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
    publisher.send(b"plain").unwrap();
    let mut buffer = [0; 200];
    let len = foreign.recv(&mut buffer).unwrap();
    assert_eq!(&buffer[..len], b"plain");
    stop(running);
}

#[test]
fn a_close_and_a_failure_are_each_passed_on_as_what_they_are() {
    let scratch = Scratch::new();
    let from = format!("{}?connect_timeout=60s", memory(&scratch));
    let mut rx = Receiver::open("tcp://127.0.0.1:0").unwrap();
    let running = bridge(&scratch, &from, rx.address().as_ref(), "");
    for messages in [1, 0, 2] {
        for expected in [ErrorKind::Closed, ErrorKind::PeerLost] {
            let mut tx = Sender::open(&from).unwrap();
            (0..messages).for_each(|_| tx.send(b"one").unwrap());
            if expected == ErrorKind::Closed {
                tx.close().unwrap()
            } else {
                tx.abort()
            }
            (0..messages).for_each(|_| assert_eq!(&*rx.recv_timeout(TIMEOUT).unwrap(), b"one"));
            assert_eq!(rx.recv_timeout(TIMEOUT).unwrap_err().kind(), expected);
        }
    }
    // A bridge that is stopped in the middle of a stream does not pass it off as whole.
    let mut tx = Sender::open(&from).unwrap();
    tx.send(b"half").unwrap();
    assert_eq!(&*rx.recv_timeout(TIMEOUT).unwrap(), b"half");
    stop(running);
    assert_eq!(rx.recv_timeout(TIMEOUT).unwrap_err().kind(), ErrorKind::PeerLost);
}

#[test]
fn it_waits_for_a_receiver_and_finds_the_next_one_without_loss() {
    let scratch = Scratch::new();
    let from = format!("{}?connect_timeout=60s", memory(&scratch));
    let unix = format!("unix://{}", scratch.path("socket").display());
    for to in [format!("{}-to", memory(&scratch)), unix, free_address()] {
        let running = bridge(&scratch, &from, &format!("{to}?connect_timeout=10ms"), "");
        let mut tx = Sender::open(&from).unwrap();
        tx.send(&[0]).unwrap();
        until_said(&running, "still trying");
        for round in 0..3 {
            let mut rx = Receiver::open(&to).unwrap();
            assert_eq!(*rx.recv_timeout(TIMEOUT).unwrap(), [round], "{to}");
            running.until_asleep();
            drop(rx);
            if round < 2 {
                tx.send(&[round + 1]).unwrap();
            }
        }
        stop(running);
    }
}

#[test]
fn what_a_lost_receiver_had_not_taken_and_what_a_topic_dropped_are_reported() {
    let scratch = Scratch::new();
    let name = memory(&scratch);
    let rx = Receiver::open(&name).unwrap();
    let mut running = bridge(&scratch, &format!("{name}?depth=4"), &name, "--from-topic");
    let mut publisher = Publisher::open(&name).unwrap();
    publisher.wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
    running.until_asleep();
    running.signal(Signal::STOP);
    running.until_asleep();
    (0..10).for_each(|n| publisher.send(&[n]).unwrap());
    running.signal(Signal::CONT);
    until_said(&running, "missed 6 messages");
    running.until_asleep();
    drop(rx);
    until_said(&running, "up to 4 messages may have been lost");
    running.signal(Signal::TERM);
    assert_eq!(running.end().code(), Some(1));
}

#[test]
fn a_message_that_cannot_go_is_reported_and_blocks_no_other() {
    let scratch = Scratch::new();
    let (name, jobs) = (memory(&scratch), queue(&scratch, 0..0));
    let mut rx = Receiver::open(format!("{name}-to")).unwrap();
    let to = format!("{name}-to?max_message=100");
    for (from, words) in
        [(format!("{name}?senders=1"), "was not forwarded"), (jobs.clone(), "stays")]
    {
        let mut running = bridge(&scratch, &from, &to, "");
        let mut tx = until("the bridge", || Sender::open(&from).ok());
        tx.send_batch(&[&noise(200)[..], b"short"]).unwrap();
        assert_eq!(&*until("a message", || rx.try_recv().ok()?), b"short");
        until_said(&running, words);
        tx.close().unwrap();
        if from == jobs {
            stop(running);
        } else {
            assert_eq!(running.end().code(), Some(1));
        }
    }
    assert_eq!(queued(&jobs), 1);
}

#[test]
fn a_job_stays_in_its_queue_until_the_other_side_has_it() {
    let scratch = Scratch::new();
    let (name, jobs) = (memory(&scratch), queue(&scratch, 0..3000));
    let mut rx = Receiver::open(&name).unwrap();
    let running = bridge(&scratch, &jobs, &name, "");
    (0..10u32).for_each(|job| assert_eq!(*rx.recv_timeout(TIMEOUT).unwrap(), job.to_le_bytes()));
    until("ten to be released", || (queued(&jobs) == 2990).then_some(()));
    drop(rx);
    until_said(&running, "trying again");
    stop(running);
    assert_eq!(queued(&jobs), 2990);

    // On a topic, nobody has a message before there is a subscriber, and a slow one loses none.
    let running = bridge(&scratch, &jobs, &name, "--to-topic");
    running.until_asleep();
    assert_eq!(queued(&jobs), 2990);
    let mut subscriber = Subscriber::open(&name).unwrap();
    until("some to be released", || (queued(&jobs) < 2000).then_some(()));
    for job in 10..3000u32 {
        assert_eq!(*subscriber.recv_timeout(TIMEOUT).unwrap(), job.to_le_bytes());
    }
    stop(running);
}

#[test]
fn no_job_is_lost_when_the_bridge_and_the_receiver_die_at_random_moments() {
    let scratch = Scratch::new();
    let (name, jobs) = (memory(&scratch), queue(&scratch, 0..4000));
    let (mut random, mut arrived) = (fastrand::Rng::with_seed(18), BTreeSet::new());
    let mut rx = Receiver::open(&name).unwrap();
    let mut running = bridge(&scratch, &jobs, &name, "");
    while arrived.len() < 4000 {
        match rx.recv_timeout(TIMEOUT) {
            Ok(job) => drop(arrived.insert(job.to_vec())),
            Err(error) => assert_eq!(error.kind(), ErrorKind::PeerLost),
        }
        match random.u32(..400) {
            0 => {
                drop(rx);
                rx = Receiver::open(&name).unwrap();
            }
            1..4 => {
                drop(running);
                running = bridge(&scratch, &jobs, &name, "");
            }
            _ => {}
        }
    }
}

#[test]
fn jobs_wait_for_a_nats_server_that_restarts() {
    let scratch = Scratch::new();
    let (server, port) = nats_server(&scratch, "");
    let subject = format!("nats://127.0.0.1:{port}/jobs?connect_timeout=50ms");
    let jobs = queue(&scratch, 0..5);
    let running = bridge(&scratch, &jobs, &subject, "");
    until("the first jobs", || (queued(&jobs) == 0).then_some(()));
    drop(server);
    running.until_asleep();
    queue(&scratch, 5..10);
    until_said(&running, "trying again");
    assert_eq!(queued(&jobs), 5);

    running.signal(Signal::STOP);
    let (_server, _) = nats_server(&scratch, &format!("-p {port}"));
    let mut subscriber = Subscriber::open(&subject).unwrap();
    running.signal(Signal::CONT);
    for job in 5..10u32 {
        assert_eq!(*until("a job", || subscriber.try_recv().ok()?), job.to_le_bytes());
    }
    until("their release", || (queued(&jobs) == 0).then_some(()));
    stop(running);
}

/// Two machines mirror a topic through `links`, each of which is the way out and the way in of one.
fn assert_mirrors_once(scratch: &Scratch, links: [(&str, &str); 2], is_ready: impl Fn()) {
    let (name, far) = (memory(scratch), elsewhere(scratch));
    let mut local = Subscriber::open(&name).unwrap();
    let remote = scratch.start(&format!("{far} sub {name}"));
    let bridges = [
        bridge(scratch, &name, links[0].0, "--from-topic"),
        bridge(scratch, links[0].1, &name, "--to-topic"),
        scratch.start(&format!("{far} bridge {name} {} --from-topic", links[1].0)),
        scratch.start(&format!("{far} bridge {} {name} --to-topic", links[1].1)),
    ];
    is_ready();
    scratch.run(&format!("{far} pub {name} far --wait-for 2"));
    assert_eq!(&*local.recv_timeout(TIMEOUT).unwrap(), b"far");
    let mut publisher = Publisher::open(&name).unwrap();
    publisher.wait_for_subscribers_timeout(2, TIMEOUT).unwrap();
    publisher.send(b"near").unwrap();
    publisher.abort();
    until_said(&remote, "aborted");

    // Anything that came round again would keep a bridge awake, or come before the last word.
    bridges.iter().for_each(Running::until_asleep);
    scratch.run(&format!("{far} pub {name} last"));
    let mut seen = Vec::new();
    until("the last word", || {
        seen.extend(local.try_recv().ok()?.map(|message| message.to_vec()));
        seen.last().filter(|last| *last == b"last").map(drop)
    });
    assert_eq!(seen, [b"near", b"last"]);
    until("its echo", || remote.output().ends_with("last\n").then_some(()));
    assert_eq!(remote.output(), "far\nnear\nlast\n");
    bridges.into_iter().for_each(stop);
}

#[test]
fn bridges_that_face_each_other_through_nats_deliver_each_message_once() {
    let scratch = Scratch::new();
    let (_server, port) = nats_server(&scratch, "");
    let [one, other] = ["127.0.0.1", "localhost"].map(|host| format!("nats://{host}:{port}/t"));
    let is_ready =
        || Publisher::open(&one).unwrap().wait_for_subscribers_timeout(2, TIMEOUT).unwrap();
    assert_mirrors_once(&scratch, [(&one, &other), (&one, &one)], is_ready);
}

#[test]
fn bridges_that_face_each_other_through_tcp_deliver_each_message_once() {
    let scratch = Scratch::new();
    let [near, far] = [0; 2].map(|_| free_address());
    assert_mirrors_once(&scratch, [(&far, &near), (&near, &far)], || {});
}

#[test]
fn two_servers_with_one_subject_are_two_topics() {
    let scratch = Scratch::new();
    let servers = [0; 2].map(|_| nats_server(&scratch, ""));
    let [one, other] = [0, 1].map(|n| format!("nats://127.0.0.1:{}/t", servers[n].1));
    let mut subscriber = Subscriber::open(&other).unwrap();
    let bridges = [bridge(&scratch, &one, &other, ""), bridge(&scratch, &other, &one, "")];
    let mut publisher = Publisher::open(&one).unwrap();
    publisher.wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
    publisher.send(b"across").unwrap();
    assert_eq!(&*subscriber.recv_timeout(TIMEOUT).unwrap(), b"across");
    bridges.iter().for_each(Running::until_asleep);
    assert!(subscriber.try_recv().unwrap().is_none());
}

#[test]
fn a_circle_that_routes_cannot_stop_is_refused_and_so_is_other_wrong_usage() {
    let scratch = Scratch::new();
    let (name, jobs) = (memory(&scratch), queue(&scratch, 0..1));
    let other = format!("file://{}", scratch.path("other").display());
    let running = bridge(&scratch, &jobs, &other, "");
    until("the job to move", || (queued(&jobs) == 0).then_some(()));
    scratch.refuses(&format!("nearwire bridge {other} {jobs}"), 2, "forwards the other way");
    stop(running);

    // One after the other, they move the job back.
    let running = bridge(&scratch, &other, &jobs, "");
    until("the job to move back", || (queued(&other) == 0).then_some(()));
    assert_eq!(queued(&jobs), 1);
    stop(running);

    scratch.refuses(&format!("nearwire bridge {name} {name} {TOPICS}"), 2, "the same");
    scratch.refuses(&format!("nearwire bridge {jobs} {name} --from-topic"), 2, "have topics");
    scratch.refuses(
        &format!("nearwire bridge {name} 'nats://127.0.0.1:1/a.*'"),
        2,
        "only a subscriber",
    );
    scratch.refuses(&format!("nearwire bridge {name} {jobs}/below/a/file"), 1, "/below/a/file");
}

#[test]
fn a_stop_takes_in_what_nats_still_has_on_its_way() {
    let scratch = Scratch::new();
    let (_server, port) = nats_server(&scratch, "");
    let (topic, to) = (format!("nats://127.0.0.1:{port}/late"), queue(&scratch, 0..0));
    let recorder = scratch.start(&format!("exec nearwire record {topic} --out late.mcap"));
    let mut both = [bridge(&scratch, &topic, &to, ""), recorder];
    let mut publisher = Publisher::open(&topic).unwrap();
    publisher.wait_for_subscribers_timeout(2, TIMEOUT).unwrap();
    until("the file", || scratch.path("late.mcap").exists().then_some(()));
    publisher.send(b"first").unwrap();
    until("the bridge", || (queued(&to) == 1).then_some(()));
    both.iter().for_each(|it| it.signal(Signal::STOP));
    (0..300).for_each(|_| publisher.send(&[7; 10_000]).unwrap());
    publisher.send(&[]).unwrap();
    publisher.flush().unwrap();
    for running in &mut both {
        [Signal::TERM, Signal::CONT].into_iter().for_each(|signal| running.signal(signal));
        assert!(running.end().success());
    }
    assert_eq!(queued(&to), 302);
    assert!(scratch.run("nearwire replay late.mcap --list").contains(" 302 "));
}

#[test]
fn a_stop_before_the_other_side_has_come_reports_what_waited() {
    let scratch = Scratch::new();
    let name = memory(&scratch);
    let mut bridge = bridge(&scratch, &name, &format!("{name}-nobody"), "--from-topic");
    scratch.run(&format!("nearwire pub {name} a b --wait-for 1"));
    bridge.signal(Signal::TERM);
    assert_eq!(bridge.end().code(), Some(1));
    assert!(bridge.errors().contains("still waiting"));
}

#[test]
fn a_stop_forwards_a_later_senders_message_and_a_failed_sender_that_was_expected_fails_it() {
    let scratch = Scratch::new();
    let [from, to] = ["from", "to"].map(|end| format!("{}-{end}", memory(&scratch)));
    let mut rx = Receiver::open(&to).unwrap();
    let mut first = bridge(&scratch, &from, &to, "");
    scratch.run(&format!("nearwire send '{from}?connect_timeout=60s' one"));
    assert_eq!(*rx.recv_timeout(TIMEOUT).unwrap(), *b"one");
    assert_eq!(rx.recv_timeout(TIMEOUT).unwrap_err().kind(), ErrorKind::Closed);
    let mut tx = Sender::open(&from).unwrap();
    first.until_asleep();
    first.signal(Signal::STOP);
    first.until_asleep();
    tx.send(b"two").unwrap();
    [Signal::TERM, Signal::CONT].into_iter().for_each(|signal| first.signal(signal));
    assert_eq!(*rx.recv_timeout(TIMEOUT).unwrap(), *b"two");
    first.end();

    let mut second = bridge(&scratch, &format!("{from}2?senders=1"), &to, "");
    Sender::open(format!("{from}2?connect_timeout=60s")).unwrap().abort();
    assert_eq!(second.end().code(), Some(1));
}

#[test]
fn a_job_from_the_network_stays_untrusted_and_keeps_its_schema_when_it_is_put_aside() {
    let scratch = Scratch::new();
    let from = free_address();
    let jobs = format!("file://{}", scratch.path("jobs").display());
    let mut bridge =
        bridge(&scratch, &format!("{from}?senders=1"), &format!("{jobs}?schema=A"), "");
    scratch.run(&format!("nearwire send '{from}?connect_timeout=60s' job"));
    assert!(bridge.end().success());
    scratch.run(&format!(
        "nearwire work '{jobs}?schema=A' --attempts 1 --until-empty -- false || true"
    ));
    let receive =
        |schema| Receiver::open(format!("{jobs}.failed?schema={schema}"))?.recv_timeout(TIMEOUT);
    assert_eq!(receive("B").unwrap_err().kind(), ErrorKind::Incompatible);
    assert!(!receive("A").unwrap().is_trusted());
}

#[test]
fn replay_sends_long_messages_to_nats_in_pieces() {
    let scratch = Scratch::new();
    let (_server, port) = nats_server(&scratch, "");
    let topic = format!("nats://127.0.0.1:{port}/frames");
    let mut recorder =
        scratch.start(&format!("exec nearwire record {topic} --out a.mcap --count 1"));
    let mut publisher = Publisher::open(format!("{topic}?chunk")).unwrap();
    publisher.wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
    publisher.send(&noise(3 << 20)).unwrap();
    assert!(recorder.end().success());
    let mut subscriber = Subscriber::open(&topic).unwrap();
    // FROM may be written as it was for the recorder, with an `=` in its password and options.
    let from = topic.replace("//", "//me:a=b@") + "?tls=false";
    scratch.run(&format!("nearwire replay a.mcap --remap '{from}={topic}'"));
    assert!(*subscriber.recv_timeout(TIMEOUT).unwrap() == noise(3 << 20));
}
