//! `replay`. `tests/test_recordings.py` plays the files of other programs.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use mcap::records::MessageHeader;
use rustix::process::Signal;

use super::record::{FILE, numbers};
use super::*;

const TOPIC: &str = "shm://demo";
const FIXTURE: &[u8] = include_bytes!("../fixtures/version-1.mcap");

impl Machine {
    /// Replays the file at full speed. It gives what a subscriber of `topic` got, and how replay ended.
    pub fn replay_to_lines(&self, topic: &str, flags: &[&str]) -> (Vec<String>, Output) {
        const END: &str = "the end";
        let mut subscriber = Daemon(self.start(&["sub", &format!("{topic}?overflow=block")]));
        let lines = BufReader::new(subscriber.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        let reader = std::thread::spawn(|| lines.take_while(|line| line != END).collect());
        let words = [&["replay", FILE, "--speed", "max", "--wait-for", "1"], flags].concat();
        let output = self.run(&words, b"");
        self.publish(topic, END);
        (reader.join().unwrap(), output)
    }

    /// Writes a file whose messages on [`TOPIC`] are their own times, in milliseconds.
    fn write_times(&self, times: &[u64]) {
        let mut writer = mcap::Writer::new(File::create(self.recording()).unwrap()).unwrap();
        let channel_id = writer.add_channel(0, TOPIC, "", &Default::default()).unwrap();
        for time in times {
            let log_time = time * 1_000_000;
            let header = MessageHeader { channel_id, sequence: 0, log_time, publish_time: 0 };
            writer.write_to_known_channel(&header, time.to_string().as_bytes()).unwrap();
            writer.flush().unwrap();
        }
    }
}

#[test]
fn what_was_recorded_is_replayed_in_order_with_each_compression() {
    let lines = numbers(40_000);
    for compression in ["none", "lz4", "zstd"] {
        let machine = Machine::new();
        let recorder = machine.record(&[TOPIC, "--compress", compression, "--count", "40000"]);
        machine.publish(TOPIC, &lines);
        printed(recorder.finish());
        let (played, output) =
            machine.replay_to_lines("shm://b", &["--remap", "shm://demo=shm://b"]);
        printed(output);
        assert!(played.iter().eq(lines.lines()));
    }
}

#[test]
fn no_message_comes_early_at_any_speed() {
    let machine = Machine::new();
    machine.write_times(&[5000, 5100]);
    let start = Instant::now();
    printed(machine.run(&["replay", FILE, "--speed", "0.5"], b""));
    assert!(start.elapsed() >= Duration::from_millis(200));
    // At its recorded pace this would take a year.
    machine.write_times(&[0, 32_000_000_000]);
    for speed in ["1e9", "max"] {
        printed(Daemon(machine.start(&["replay", FILE, "--speed", speed])).finish());
    }
    for speed in ["0", "nan", "fast"] {
        assert_fails(&machine.run(&["replay", FILE, "--speed", speed], b""), 2, "above 0");
    }
}

#[test]
fn a_stopped_replay_aborts_its_publishers_and_ends_by_the_signal() {
    let machine = Machine::new();
    machine.write_times(&[0, 32_000_000_000]);
    let mut subscriber = Daemon(machine.start(&["sub", TOPIC]));
    let player = Daemon(machine.start(&["replay", FILE, "--wait-for", "1"]));
    assert_eq!(read_line(&mut subscriber.0), "0\n");
    player.signal(Signal::TERM);
    let output = player.finish();
    assert_eq!((output.status.signal(), output.stderr.len()), (Some(Signal::TERM.as_raw()), 0));
    let complaint =
        BufReader::new(subscriber.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(complaint.contains("the publisher (process"), "{complaint}");
}

#[test]
fn a_loop_repeats_a_cut_file_and_says_so_once_and_ends_on_an_empty_one() {
    let machine = Machine::new();
    machine.write_times(&[1, 2]);
    let whole = fs::read(machine.recording()).unwrap();
    fs::write(machine.recording(), &whole[..whole.len() - 1]).unwrap();
    let subscriber = Daemon(machine.start(&["sub", "shm://demo?overflow=block", "--count", "5"]));
    let player = Daemon(machine.start(&["replay", FILE, "--loop", "--wait-for", "1"]));
    assert_eq!(printed(subscriber.finish()), b"1\n2\n1\n2\n1\n");
    assert_eq!(String::from_utf8(player.stop().stderr).unwrap().matches("was cut").count(), 1);

    machine.write_times(&[]);
    let output = Daemon(machine.start(&["replay", FILE, "--loop"])).finish();
    assert_fails(&output, 0, "has no messages");
}

#[test]
fn a_damaged_chunk_is_reported_and_the_others_play() {
    let machine = Machine::new();
    machine.write_times(&[1, 2, 3]);
    let mut file = fs::read(machine.recording()).unwrap();
    let second = &mcap::Summary::read(&file).unwrap().unwrap().chunk_indexes[1];
    file[(second.chunk_start_offset + second.chunk_length) as usize - 1] ^= 1;
    fs::write(machine.recording(), file).unwrap();
    let (played, output) = machine.replay_to_lines(TOPIC, &[]);
    assert_eq!(played, ["1", "3"]);
    assert_fails(&output, 1, "skipped the chunk at byte");
}

#[test]
fn what_is_no_recording_and_a_wrong_remap_are_refused_with_the_cause() {
    let machine = Machine::new();
    let replay = |flags: &[&str]| machine.run(&[&["replay", FILE], flags].concat(), b"");
    assert_fails(&replay(&[]), 1, "out.mcap: cannot open it: No such file");
    assert_fails(&machine.run(&["replay", "/dev/stdin"], b""), 1, "not a regular file");
    for (bytes, reason) in [("", "the file is empty"), ("text", "not an MCAP file")] {
        fs::write(machine.recording(), bytes).unwrap();
        assert_fails(&replay(&[]), 1, reason);
    }
    machine.write_times(&[1]);
    for (remap, reason) in [
        ("nats://secret@a/b", "FROM=TO"),
        ("nats://secret@a/b=shm://c", "has no topic nats://a/b"),
        ("shm://demo=file:///a", "has no topics"),
        ("shm://demo=shm://*", "the only * in FROM"),
    ] {
        let output = replay(&["--remap", remap]);
        assert_fails(&output, 2, reason);
        assert!(!String::from_utf8_lossy(&output.stderr).contains("secret"));
    }
}

#[test]
fn a_recording_of_version_1_still_opens_and_a_later_one_is_refused() {
    let machine = Machine::new();
    fs::write(machine.recording(), FIXTURE).unwrap();
    assert_eq!(machine.listed("shm://camera"), ["3", "1", "2", "1"]);
    assert_eq!(machine.replay_to_lines("shm://camera", &[]).0, ["two", "three", "four"]);

    let mut later = FIXTURE.to_vec();
    let version = b"nearwire.version\x01\0\0\0";
    let at = later.windows(version.len()).position(|bytes| bytes == version).unwrap();
    later[at + version.len()] = b'2';
    fs::write(machine.recording(), later).unwrap();
    assert_fails(&machine.run(&["replay", FILE], b""), 1, "has version 2");
}

#[test]
fn completions_know_record_and_replay() {
    for shell in ["bash", "fish", "zsh"] {
        let script =
            String::from_utf8(printed(Machine::new().run(&["completions", shell], b""))).unwrap();
        for word in ["record", "replay", "compress", "zstd", "remap", "loop"] {
            assert!(script.contains(word), "{shell} {word}");
        }
    }
}
