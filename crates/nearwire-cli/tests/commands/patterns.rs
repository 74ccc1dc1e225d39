//! `pub`, `sub`, `call`, `reply` and `ls`.

use serde_json::{Value, json};

use super::*;

const TOPIC: &str = "shm://demo";

#[test]
fn pub_waits_for_its_subscribers_and_they_leave_nothing() {
    let machine = Machine::new();
    let publisher = machine.start(&["pub", TOPIC, "a", "", "-1", "--wait-for", "2"]);
    for subscriber in [(); 2].map(|()| machine.start(&["sub", TOPIC, "--count", "3"])) {
        assert_eq!(printed(subscriber.wait_with_output().unwrap()), b"a\n\n-1\n");
    }
    assert_eq!(printed(publisher.wait_with_output().unwrap()), b"");
    assert_eq!(printed(machine.run(&["pub", TOPIC, "to nobody"], b"")), b"");
    assert_eq!(machine.0.path().read_dir().unwrap().count(), 0);
}

#[test]
fn sub_outlives_publishers_that_close_or_die() {
    let machine = Machine::new();
    let mut subscriber = machine.start(&["sub", TOPIC, "--count", "4"]);
    printed(machine.run(&["pub", TOPIC, "--wait-for", "1"], b"\xef\xbb\xbfa\r\nb"));
    assert_eq!([(); 2].map(|()| read_line(&mut subscriber)), ["a\n", "b\n"]);
    let mut killed = Daemon(machine.start(&["pub", TOPIC]));
    killed.0.stdin.as_mut().unwrap().write_all(b"c\n").unwrap();
    assert_eq!(read_line(&mut subscriber), "c\n");
    drop(killed);
    let mut complaint = String::new();
    let mut stderr = BufReader::new(subscriber.stderr.take().unwrap());
    stderr.read_line(&mut complaint).unwrap();
    assert!(complaint.contains("the publisher (process"), "{complaint}");
    printed(machine.run(&["pub", TOPIC, "d"], b""));
    assert_eq!(printed(subscriber.wait_with_output().unwrap()), b"d\n");
}

#[test]
fn sub_says_how_many_it_missed_or_misses_none() {
    let machine = Machine::new();
    let lines: String = (0..50_000).map(|number| format!("{number:08}\n")).collect();
    // Nobody reads its output until the end, so it falls behind.
    let lossy = machine.start(&["sub", "shm://demo?depth=5"]);
    let lossless = machine.start(&["sub", "shm://demo?overflow=block", "--count", "50000"]);
    let reader = std::thread::spawn(|| printed(lossless.wait_with_output().unwrap()));
    printed(machine.run(&["pub", TOPIC, "--wait-for", "2"], lines.as_bytes()));
    assert!(reader.join().unwrap() == lines.as_bytes());

    let mut lossy = Daemon(lossy);
    let output = BufReader::new(lossy.0.stdout.take().unwrap()).lines();
    let stderr = BufReader::new(lossy.0.stderr.take().unwrap()).lines();
    let counting = std::thread::spawn(|| {
        1 + output.take_while(|line| line.as_ref().unwrap() != "00049999").count()
    });
    let mut total = counting.join().unwrap();
    let count = |line: String| {
        line.split_once("missed ")?.1.split(' ').next()?.replace(',', "").parse::<usize>().ok()
    };
    let mut counts = stderr.filter_map(|line| count(line.unwrap()));
    assert!(total < 50_000);
    while total < 50_000 {
        total += counts.next().unwrap();
    }
    assert_eq!(total, 50_000);
}

#[test]
fn call_prints_the_reply_as_a_line_or_as_a_filter() {
    let machine = Machine::new();
    let _server = Daemon(machine.start(&["reply", DEMO, "--echo"]));
    assert_eq!(printed(machine.run(&["call", DEMO, "-1"], b"")), b"-1\n");
    assert_eq!(printed(machine.run(&["call", DEMO, "--raw", "a"], b"")), b"a");
    let bytes: Vec<u8> = (0..=255).cycle().take(300_000).collect();
    assert!(printed(machine.run(&["call", DEMO], &bytes)) == bytes);
    assert_fails(&machine.run(&["reply", DEMO, "--echo"], b""), 1, "owns this name");
    assert_fails(&machine.run(&["reply", DEMO], b""), 2, "--echo");
    assert_fails(&machine.run(&["call", "shm://other?connect_timeout=0s", "a"], b""), 1, "nobody");
}

#[test]
fn reply_runs_its_command_for_each_request_and_reports_its_failures() {
    let machine = Machine::new();
    let script = "read -r word; case $word in
        fail) echo 'no good' >&2; exit 3;; flood) yes;; slow) exec sleep 1;; die) kill -9 $PPID;;
        *) echo \"<$word>\";; esac";
    let _server =
        Daemon(machine.start(&["reply", "shm://demo?max_message=1M", "--", "sh", "-c", script]));
    let call = |request: &str| machine.run(&["call", DEMO, request], b"");
    assert_eq!(printed(call("$(a); b")), b"<$(a); b>\n");
    assert_fails(&call("fail"), 1, "exit status: 3: no good");
    assert_fails(&call("flood"), 1, "over the limit of 1 MiB");
    assert_eq!(
        printed(machine.run(&["call", DEMO], &[&b"unread\n"[..], &[0; 500_000]].concat())),
        b"<unread>\n"
    );
    assert_fails(&machine.run(&["call", DEMO, "slow", "--timeout", "10ms"], b""), 1, "timed out");
    assert_fails(&call("die"), 1, "died before it replied");
    let _server = Daemon(machine.start(&["reply", "shm://missing", "--", "/no/such/program"]));
    assert_fails(
        &machine.run(&["call", "shm://missing?connect_timeout=60s", ""], b""),
        1,
        "cannot start it",
    );
}

#[test]
fn two_replies_that_share_a_name_work_at_once() {
    let (machine, folder) = (Machine::new(), tempfile::tempdir().unwrap());
    // Each job ends only when the other has begun.
    let script =
        r#"read -r own other; touch "$0/$own"; until [ -e "$0/$other" ]; do sleep 0.01; done"#;
    let reply =
        ["reply", "shm://demo?shared", "--", "sh", "-c", script, folder.path().to_str().unwrap()];
    let _servers = [(); 2].map(|()| Daemon(machine.start(&reply)));
    let call = |words| {
        machine.start(&["call", "shm://demo?connect_timeout=60s", words, "--timeout", "60s"])
    };
    for mut caller in ["one two", "two one"].map(call) {
        assert!(caller.wait().unwrap().success());
    }
    assert_fails(&machine.run(&["reply", DEMO, "--echo"], b""), 1, "add ?shared");
}

#[test]
fn ls_shows_live_names_and_their_rates() {
    let machine = Machine::new();
    assert_eq!(printed(machine.run(&["ls", "--json"], b"")), b"[]\n");
    let server = Daemon(machine.start(&["reply", "shm://a/b", "--echo"]));
    let call = || printed(machine.run(&["call", "shm://a/b?connect_timeout=60s", "x"], b""));
    call();
    let mut watch = Daemon(machine.start(&["ls", "--json", "--watch"]));
    let mut look = || serde_json::from_str::<Value>(&read_line(&mut watch.0)).unwrap()[0].take();
    let expected = json!({
        "name": "a/b", "kind": "server", "pid": server.0.id(), "peers": 0, "messages": 1, "backlog": 0,
        "drops": 0, "messages_per_second": null, "drops_per_second": null,
    });
    assert_eq!(look(), expected);
    call();
    let row = std::iter::repeat_with(look).find(|row| row["messages"] == 2).unwrap();
    assert!(row["messages_per_second"].as_f64().unwrap() > 0.0);

    let table = String::from_utf8(printed(machine.run(&["ls"], b""))).unwrap();
    let words: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(words, ["shm://a/b", "server", &server.0.id().to_string(), "0", "2", "0", "0"]);
    drop(server);
    assert_eq!(printed(machine.run(&["ls", "--json"], b"")), b"[]\n");
}
