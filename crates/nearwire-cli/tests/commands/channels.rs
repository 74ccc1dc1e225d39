//! `send`, `recv`, and what all commands share.

use std::os::unix::ffi::OsStrExt;

use super::*;

#[test]
fn send_and_recv_work_in_either_order_and_leave_nothing() {
    for address in [DEMO, "unix://demo.sock?connect_timeout=60s"] {
        for sender_first in [true, false] {
            let machine = Machine::new();
            let early = sender_first.then(|| machine.start(&["send", address, "hello", "", "-1"]));
            let receiver = machine.start(&["recv", address]);
            let sender =
                early.unwrap_or_else(|| machine.start(&["send", address, "hello", "", "-1"]));
            assert_eq!(printed(sender.wait_with_output().unwrap()), b"");
            assert_eq!(printed(receiver.wait_with_output().unwrap()), b"hello\n\n-1\n");
            assert_eq!(machine.0.path().read_dir().unwrap().count(), 0);
        }
    }
}

#[test]
fn lines_are_sent_however_they_were_saved() {
    for (input, output) in [
        (&b"a\n\nb\n"[..], &b"a\n\nb\n"[..]),
        (b"\xef\xbb\xbfa\r\n\r\nb", b"a\n\nb\n"),
        (b"\xff\0\n\xef\xbb\xbf\n", b"\xff\0\n\xef\xbb\xbf\n"),
        (b"\xef\xbb\xbf", b""),
    ] {
        let machine = Machine::new();
        let receiver = machine.start(&["recv", DEMO]);
        printed(machine.run(&["send", DEMO], input));
        assert_eq!(printed(receiver.wait_with_output().unwrap()), output);
    }
}

#[test]
fn a_file_and_odd_bytes_arrive_raw() {
    let machine = Machine::new();
    let contents: Vec<u8> = (0..3_000_000).map(|n| (n % 251) as u8).collect();
    std::fs::write(machine.0.path().join("data"), &contents).unwrap();
    let receiver = machine.start(&["recv", DEMO, "--raw", "--count", "2"]);
    let args = [&b"send"[..], DEMO.as_bytes(), b"\xff", b"--file", b"data"].map(OsStr::from_bytes);
    let sender = machine.start(&args);
    assert!(printed(receiver.wait_with_output().unwrap()) == [&[0xff], &contents[..]].concat());
    printed(sender.wait_with_output().unwrap());
}

#[test]
fn recv_outlasts_a_close_while_its_count_is_unmet_and_send_reports_what_was_not_taken() {
    let machine = Machine::new();
    let receiver = machine.start(&["recv", DEMO, "--count", "2"]);
    printed(machine.run(&["send", DEMO, "one"], b""));
    assert_fails(&machine.run(&["send", DEMO, "two", "three"], b""), 1, "closed");
    assert_eq!(printed(receiver.wait_with_output().unwrap()), b"one\ntwo\n");
}

#[test]
fn a_killed_sender_fails_recv_unless_it_follows() {
    for follow in [false, true] {
        let machine = Machine::new();
        let mut receiver = machine.start(&["recv", DEMO, "--follow"][..2 + usize::from(follow)]);
        let mut sender = machine.start(&["send", DEMO]);
        sender.stdin.as_ref().unwrap().write_all(b"last words\n").unwrap();
        assert_eq!(read_line(&mut receiver), "last words\n");
        sender.kill().and_then(|()| sender.wait()).unwrap();
        if follow {
            printed(machine.run(&["send", DEMO, "next"], b""));
            assert_eq!(read_line(&mut receiver), "next\n");
            receiver.kill().and_then(|()| receiver.wait()).unwrap();
        } else {
            assert_fails(&receiver.wait_with_output().unwrap(), 1, "died");
        }
    }
}

#[test]
fn recv_ends_quietly_when_its_output_is_closed() {
    let machine = Machine::new();
    let mut receiver = machine.start(&["recv", DEMO, "--follow"]);
    printed(machine.run(&["send", DEMO, "first"], b""));
    assert_eq!(read_line(&mut receiver), "first\n");
    drop(receiver.stdout.take());
    printed(receiver.wait_with_output().unwrap());
}

#[test]
fn wrong_usage_exits_with_2_and_other_failures_with_1() {
    let machine = Machine::new();
    std::fs::write(machine.0.path().join("data"), "12345").unwrap();
    for (args, code, reason) in [
        (&["recv"][..], 2, "ADDRESS"),
        (&["recv", "smh://a"], 2, "did you mean \"shm\""),
        (&["recv", "shm://a", "--timeout", "soon"], 2, "not a duration"),
        (&["bench", "--only", "pip"], 2, "did you mean \"pipe\""),
        (&["bench", "--sizes", "2"], 2, "from 4 B"),
        (&["bench", "pong"], 2, "pingpong"),
        (&["recv", "shm://a", "--timeout", "10MS"], 1, "timed out"),
        (&["send", "shm://a?connect_timeout=10ms", "x"], 1, "nobody opened this name"),
        (&["send", "shm://a", "--file", "missing"], 1, "cannot send \"missing\""),
        (&["send", "shm://a?max_message=4", "--file", "data"], 1, "over the limit of 4 B"),
    ] {
        let output = machine.run(args, b"");
        assert_fails(&output, code, reason);
        assert_eq!(output.stdout, b"");
    }
}

#[test]
fn a_file_takes_messages_with_no_receiver_and_keeps_what_was_not_printed() {
    let machine = Machine::new();
    printed(machine.run(&["send", "file://queue", "a", "b", "c"], b""));
    assert_eq!(printed(machine.run(&["recv", "file://queue", "--count", "1"], b"")), b"a\n");
    let mut command = Command::new(env!("CARGO_BIN_EXE_nearwire"));
    command.args(["recv", "file://queue"]).current_dir(machine.0.path());
    assert_fails(
        &command.stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap(),
        1,
        "No space",
    );
    assert_eq!(printed(machine.run(&["recv", "file://queue", "--count", "2"], b"")), b"b\nc\n");
}

#[test]
fn doctor_tries_every_scheme_and_names_what_fails() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nearwire"));
    let report = printed(command.arg("doctor").env("TMPDIR", "/no/such").output().unwrap());
    let report = String::from_utf8(report).unwrap();
    for scheme in nearwire::Scheme::ALL.iter().map(|scheme| scheme.capabilities().name) {
        let row = report.lines().find(|line| line.starts_with(&format!("{scheme} "))).unwrap();
        assert_eq!(row.contains("/no/such"), ["file", "fifo"].contains(&scheme), "{row}");
    }
    let limit = std::fs::read_to_string("/proc/sys/fs/mqueue/msg_max").unwrap();
    assert!(
        report
            .lines()
            .any(|line| line.contains("fs.mqueue.msg_max") && line.contains(limit.trim()))
    );
}

#[test]
fn completions_know_the_commands() {
    let script =
        String::from_utf8(printed(Machine::new().run(&["completions", "bash"], b""))).unwrap();
    assert!(script.contains("--follow") && script.contains("bench"));
}
