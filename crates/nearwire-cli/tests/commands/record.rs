//! `record`. Its files are read with the `mcap` crate, and `tests/test_recordings.py` has Python's side.

use std::fs::{self, File};
use std::path::PathBuf;

use rustix::process::Signal;

use super::*;

const TOPIC: &str = "shm://demo";
pub const FILE: &str = "out.mcap";

impl Machine {
    pub fn recording(&self) -> PathBuf {
        self.0.path().join(FILE)
    }

    /// Starts a recorder. It has joined its topics when its file exists.
    pub fn record(&self, words: &[&str]) -> Daemon {
        let recorder = Daemon(self.start(&[&["record", "--out", FILE], words].concat()));
        until("the file", || self.recording().exists().then_some(()));
        recorder
    }

    pub fn publish(&self, topic: &str, lines: &str) {
        printed(self.run(&["pub", topic, "--wait-for", "1"], lines.as_bytes()));
    }

    /// Each message in the file as `TOPIC PAYLOAD`, up to where it is cut.
    fn recorded(&self) -> Vec<String> {
        let file = fs::read(self.recording()).unwrap();
        let messages = mcap::MessageStream::new(&file).into_iter().flatten().map_while(Result::ok);
        messages.map(|it| format!("{} {}", it.channel.topic, it.data.escape_ascii())).collect()
    }

    fn until_recorded(&self, line: &str) {
        until(line, || self.recorded().iter().any(|other| other == line).then_some(()));
    }

    /// The cells of a topic's row in `--list`: the messages, and at the end gaps, missed and lost peers.
    pub fn listed(&self, topic: &str) -> [String; 4] {
        let table = String::from_utf8(self.run(&["replay", FILE, "--list"], b"").stdout).unwrap();
        let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let row = rows.find(|row| row[0] == topic).unwrap_or_else(|| panic!("{table}"));
        [1, row.len() - 3, row.len() - 2, row.len() - 1].map(|at| row[at].replace(',', ""))
    }
}

impl Daemon {
    pub fn stop(self) -> Output {
        self.signal(Signal::INT);
        self.finish()
    }

    /// Stops it until it gets SIGCONT.
    fn freeze(&self) {
        self.signal(Signal::STOP);
        let is_stopped = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
        };
        let tasks = || fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap().flatten();
        until("it to stop", || tasks().all(is_stopped).then_some(()));
    }
}

pub fn numbers(count: usize) -> String {
    (0..count).map(|number| format!("{number}\n")).collect()
}

fn is_finished(machine: &Machine) -> bool {
    mcap::Summary::read(&fs::read(machine.recording()).unwrap())
        .is_ok_and(|summary| summary.is_some())
}

#[test]
fn a_count_a_duration_and_each_signal_finish_the_file() {
    for signal in [Signal::INT, Signal::TERM] {
        let machine = Machine::new();
        let recorder = machine.record(&["shm://demo?max_message=1k"]);
        machine.publish(TOPIC, &numbers(500));
        recorder.signal(signal);
        printed(recorder.finish());
        assert!(is_finished(&machine));
        let expected: Vec<_> = (0..500).map(|number| format!("{TOPIC} {number}")).collect();
        assert_eq!(machine.recorded(), expected);
    }
    let machine = Machine::new();
    let recorder = machine.record(&[TOPIC, "--count", "2"]);
    machine.publish(TOPIC, "a\nb\nc\n");
    printed(recorder.finish());
    assert_eq!(machine.recorded(), ["shm://demo a", "shm://demo b"]);
    printed(machine.run(&["record", TOPIC, "--out", FILE, "--force", "--duration", "1ms"], b""));
    assert!(is_finished(&machine) && machine.recorded().is_empty());
}

#[test]
fn a_mistake_neither_makes_a_file_nor_harms_an_old_one() {
    let machine = Machine::new();
    let mistakes = [
        ("smh://a", 2, "unknown scheme"),
        ("shm://a b/*", 2, "shm://a b/*"),
        ("shm://*?capacity=1M", 2, "means nothing to a topic"),
        ("shm://a?max_message=2G", 2, "1 GiB at most"),
        ("unix:///a", 1, "has no topics"),
        ("nats://secret@127.0.0.1:4222/a..b", 2, "nats://***@"),
    ];
    for old in [None, Some("old")] {
        old.inspect(|old| fs::write(machine.recording(), old).unwrap());
        for (address, code, reason) in mistakes {
            let words = ["record", TOPIC, address, "--out", FILE, "--force"];
            assert_fails(&machine.run(&words, b""), code, reason);
            assert_eq!(fs::read_to_string(machine.recording()).ok().as_deref(), old);
        }
    }
    assert_fails(&machine.run(&["record", TOPIC, "--out", FILE], b""), 1, "add --force");
    assert_eq!(fs::read(machine.recording()).unwrap(), b"old");
    assert_fails(&machine.run(&["record", TOPIC, "--out", "no/a"], b""), 1, "cannot create no/a");
}

#[test]
fn a_stopped_recorder_holds_no_publisher_back_and_counts_its_gap_everywhere() {
    let machine = Machine::new();
    let recorder = machine.record(&[TOPIC]);
    recorder.freeze();
    machine.publish("shm://demo?overflow=block", &numbers(70_000));
    recorder.signal(Signal::CONT);
    let output = recorder.stop();
    assert_fails(&output, 1, "shm://demo: missed 4,464 messages in 1 gap");
    assert_fails(&output, 1, "out.mcap lacks 4,464 messages");
    assert_eq!(machine.listed(TOPIC), ["65536", "1", "4464", "0"]);
    assert_fails(&machine.run(&["replay", FILE, "--speed", "max"], b""), 1, "missed 4,464");
}

#[test]
fn with_block_a_stalled_disk_loses_nothing() {
    let machine = Machine::new();
    let fifo = machine.0.path().join("fifo");
    assert!(machine.command("mkfifo").arg(&fifo).status().unwrap().success());
    let words = ["record", "shm://demo?overflow=block&depth=8", "--out", "fifo", "--force"];
    let recorder = Daemon(machine.start(&words));
    // Nothing can be written yet, so the publisher can end only if the queue takes it all.
    machine.publish(TOPIC, &format!("{}\n", "x".repeat(100_000)).repeat(100));
    recorder.signal(Signal::TERM);
    std::io::copy(&mut File::open(fifo).unwrap(), &mut File::create(machine.recording()).unwrap())
        .unwrap();
    printed(recorder.finish());
    assert_eq!(machine.listed(TOPIC), ["100", "0", "0", "0"]);
}

#[test]
fn a_second_signal_gives_up_on_a_disk_that_hangs() {
    let machine = Machine::new();
    assert!(machine.command("mkfifo").arg(FILE).status().unwrap().success());
    let mut recorder = machine.record(&["shm://demo?overflow=block&depth=8", "--force"]);
    // The publisher can end only once the recorder receives, and so has begun its file.
    machine.publish(TOPIC, &numbers(1000));
    until("its end", || {
        recorder.0.try_wait().unwrap().or_else(|| {
            recorder.signal(Signal::TERM);
            None
        })
    });
    let output = recorder.finish();
    assert_eq!(output.status.code(), None);
    assert!(String::from_utf8_lossy(&output.stderr).contains("left unfinished"), "{output:?}");
}

#[test]
fn patterns_take_old_and_new_topics_once() {
    let machine = Machine::new();
    let mut old = Daemon(machine.start(&["pub", "shm://cam/old", "--wait-for", "1"]));
    until("the publisher", || printed(machine.run(&["ls"], b"")).ends_with(b"0\n").then_some(()));
    let recorder = machine.record(&["shm://cam/*", "shm://*/raw", "shm://cam/old"]);
    old.feed(b"1\n");
    machine.until_recorded("shm://cam/old 1");
    machine.publish("shm://cam/new/raw", "2\n");
    printed(machine.run(&["pub", "shm://camera", "3"], b""));
    printed(recorder.stop());
    assert_eq!(machine.recorded(), ["shm://cam/old 1", "shm://cam/new/raw 2"]);
}

#[test]
fn what_a_new_topic_carried_before_it_was_joined_is_a_gap() {
    let machine = Machine::new();
    let recorder = machine.record(&["shm://*"]);
    recorder.freeze();
    printed(machine.run(&["pub", "shm://brief", "a"], b""));
    let [mut busy, _idle] = ["shm://busy", "shm://idle"].map(|topic| {
        let witness = Daemon(machine.start(&["sub", topic, "--count", "3"]));
        let mut publisher = Daemon(machine.start(&["pub", topic, "--wait-for", "1"]));
        publisher.feed(b"a\nb\nc\n");
        printed(witness.finish());
        publisher
    });
    recorder.signal(Signal::CONT);
    until("three subscribers", || {
        let listing = String::from_utf8(printed(machine.run(&["ls"], b""))).unwrap();
        (listing.matches("subscriber").count() == 3).then_some(())
    });
    // A subscriber is listed a moment before it has joined, so more than three may be missed.
    let mut sent = 3;
    until("a message", || {
        busy.feed(b"d\n");
        sent += 1;
        machine.recorded().contains(&"shm://busy d".into()).then_some(())
    });
    busy.feed(b"last\n");
    machine.until_recorded("shm://busy last");
    assert_fails(&recorder.stop(), 1, "shm://brief: missed an unknown number of messages");
    assert_eq!(machine.listed("shm://brief"), ["0", "1", "0+", "0"]);
    assert_eq!(machine.listed("shm://idle"), ["0", "1", "3", "0"]);
    let [messages, gaps, missed, _] =
        machine.listed("shm://busy").map(|it| it.parse::<u32>().unwrap());
    assert_eq!((messages + missed, gaps), (sent + 1, 1));
}

#[test]
fn a_killed_publisher_is_reported_and_the_recording_goes_on() {
    let machine = Machine::new();
    let recorder = machine.record(&[TOPIC]);
    let mut publisher = Daemon(machine.start(&["pub", TOPIC]));
    publisher.feed(b"a\n");
    machine.until_recorded("shm://demo a");
    drop(publisher);
    machine.until_recorded(r#"events:shm://demo {\"event\":\"peer_lost\"}"#);
    machine.publish(TOPIC, "b\n");
    assert_fails(&recorder.stop(), 1, "the publisher (process");
    assert_eq!(machine.listed(TOPIC), ["2", "0", "0", "1"]);
}

#[test]
fn after_a_kill_at_any_moment_the_file_plays_from_its_start_and_says_that_it_was_cut() {
    let mut random = fastrand::Rng::with_seed(1);
    for compression in ["none", "lz4", "zstd"].repeat(2) {
        let machine = Machine::new();
        let recorder =
            machine.record(&["shm://demo?overflow=block&depth=64", "--compress", compression]);
        let script = format!("exec {PROGRAM} pub {TOPIC} < <(seq -f %0999.0f 0 9999999)");
        let publisher = Daemon(machine.command("bash").args(["-c", &script]).spawn().unwrap());
        // No chunk holds this many, so the first is whole.
        until("a second chunk", || (machine.recorded().len() > 1100).then_some(()));
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..20_000)));
        drop((recorder, publisher));

        let (played, output) = machine.replay_to_lines(TOPIC, &[]);
        assert_fails(&output, 1, "the file was cut");
        assert!(!played.is_empty());
        assert!(played.iter().zip(0..).all(|(line, number)| line.parse() == Ok(number)));
    }
}

#[test]
fn a_lone_message_reaches_the_file_without_another_behind_it() {
    let machine = Machine::new();
    let recorder = machine.record(&[TOPIC, "--compress", "zstd"]);
    machine.publish(TOPIC, "lone\n");
    machine.until_recorded("shm://demo lone");
    drop(recorder);
    assert_eq!(machine.replay_to_lines(TOPIC, &[]).0, ["lone"]);
}

#[test]
fn a_full_disk_ends_it_with_the_cause_and_what_was_written_plays() {
    let machine = Machine::new();
    let script = format!("ulimit -f 3000; exec {PROGRAM} record {TOPIC} --out {FILE}");
    let recorder = Daemon(machine.command("bash").args(["-c", &script]).spawn().unwrap());
    machine.publish(TOPIC, &format!("{}\n", "x".repeat(100_000)).repeat(50));
    assert_fails(&recorder.finish(), 1, "cannot write out.mcap: File too large");
    let (played, output) = machine.replay_to_lines(TOPIC, &[]);
    assert_fails(&output, 1, "the file was cut");
    // A chunk holds 11 of them at most, and 30 would fit.
    assert!((19..=30).contains(&played.len()), "{}", played.len());
}

#[test]
fn nats_subjects_get_a_channel_each_and_no_credentials() {
    let (machine, scratch) = (Machine::new(), rig::Scratch::new());
    scratch.write("broker.toml", "[auth]\ntoken = 'secret'\n");
    let mut broker = scratch.start("exec nearwire broker --config broker.toml --nats 127.0.0.1:0");
    let server = format!("127.0.0.1:{}", broker.port("nats://127.0.0.1:", 0));
    let address = |subject| format!("nats://secret@{server}/{subject}");
    let recorder = machine.record(&[&address("a.b"), &address("a.>?depth=99"), &address("a.*")]);
    for (subject, text) in [("a.b", "1"), ("a.c", "2"), ("a.d%40e", "3")] {
        printed(machine.run(&["pub", &address(subject), text], b""));
        machine.until_recorded(&format!("nats://{server}/{subject} {text}"));
    }
    printed(recorder.stop());
    assert_eq!(machine.recorded().len(), 3);
    assert!(!fs::read(machine.recording()).unwrap().escape_ascii().to_string().contains("secret"));

    assert_fails(&machine.run(&["replay", FILE], b""), 2, "say where it goes with --remap");
    let subscriber = Daemon(machine.start(&["sub", &address("again.c"), "--count", "1"]));
    let remaps =
        [format!("{}={}", address("a.c"), address("again.c")), "nats://*=shm://rest".into()];
    let words = ["replay", FILE, "--remap", &remaps[0], "--remap", &remaps[1]];
    printed(machine.run(&[&words[..], &["--speed", "max", "--wait-for", "1"]].concat(), b""));
    assert_eq!(printed(subscriber.finish()), b"2\n");
}

#[test]
fn the_end_takes_in_the_backlog_of_every_publisher_that_has_gone() {
    let machine = Machine::new();
    let recorder = machine.record(&["shm://demo?overflow=block"]);
    recorder.freeze();
    (0..3).for_each(|_| machine.publish(TOPIC, &numbers(30_000)));
    recorder.signal(Signal::TERM);
    recorder.signal(Signal::CONT);
    printed(recorder.finish());
    assert_eq!(machine.listed(TOPIC), ["90000", "0", "0", "0"]);
}
