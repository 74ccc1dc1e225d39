//! How the commands end: by a failure, by a signal, or because their output's reader has gone.

use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::time::Duration;

use nearwire::{ErrorKind, Receiver, Sender};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::*;

const STOPS: [Signal; 3] = [Signal::INT, Signal::TERM, Signal::HUP];

/// The schemes with connections.
const CONNECTED: [&str; 4] = ["shm", "unix", "seqpacket", "tcp"];

impl Machine {
    /// An address that this process and the commands can both use.
    fn address(&self, scheme: &str) -> String {
        let folder = self.0.path();
        let name = folder.file_name().unwrap().display();
        match scheme {
            "shm" => format!("shm://test{name}"),
            "mq" => format!("mq:///nearwire-test{name}"),
            "sysv" => format!("sysv://{}", fastrand::u32(1 << 24..1 << 31)),
            "tcp" => "tcp://127.0.0.1:0".into(),
            _ => format!("{scheme}://{}/name", folder.display()),
        }
    }

    /// Starts a shell line, in which `$0` is the command. Its `shm` names are this process's.
    fn shell(&self, line: &str) -> Daemon {
        let mut shell = self.command("bash");
        match std::env::var_os("NEARWIRE_DIR") {
            Some(own) => shell.env("NEARWIRE_DIR", own),
            None => shell.env_remove("NEARWIRE_DIR"),
        };
        shell.env("TMPDIR", std::env::temp_dir());
        Daemon(shell.args(["-c", line, PROGRAM]).process_group(0).spawn().unwrap())
    }

    /// Starts the command with these words, and with SIGHUP even if the tests run under `nohup`.
    fn nearwire(&self, words: &str) -> Daemon {
        self.shell(&format!("exec env --default-signal=HUP \"$0\" {words}"))
    }

    fn has(&self, file: &str) -> bool {
        self.0.path().join(file).exists()
    }

    fn touch(&self, file: &str) {
        std::fs::write(self.0.path().join(file), "").unwrap();
    }
}

impl Daemon {
    fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.0.stdin.as_mut().unwrap().write_all(bytes).unwrap();
    }

    /// Reads its output to the end, and leaves its input open.
    pub fn finish(mut self) -> Output {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        if let Some(mut pipe) = self.0.stdout.take() {
            pipe.read_to_end(&mut stdout).unwrap();
        }
        let status = until("its end", || self.0.try_wait().unwrap());
        self.0.stderr.take().unwrap().read_to_end(&mut stderr).unwrap();
        Output { status, stdout, stderr }
    }

    /// Waits until it has not run for 20 ms.
    fn until_asleep(&self) {
        until("it to sleep", || {
            let before = proc_file(self.pid(), "schedstat");
            std::thread::sleep(Duration::from_millis(20));
            let is_asleep = proc_file(self.pid(), "stat").contains(") S ");
            (is_asleep && proc_file(self.pid(), "schedstat") == before).then_some(())
        });
    }

    /// Waits until its output holds at least `len` bytes, and reads none.
    fn until_printed(&self, len: u64) {
        let pipe = self.0.stdout.as_ref().unwrap();
        until("output", || (rustix::io::ioctl_fionread(pipe).unwrap() >= len).then_some(()));
    }
}

#[track_caller]
fn assert_ended_by(output: &Output, signal: Signal) {
    assert_eq!(output.status.signal(), Some(signal.as_raw()), "{output:?}");
}

/// How many messages come, and the error after them.
fn outcomes(rx: &mut Receiver) -> (usize, ErrorKind) {
    let outcomes = std::iter::repeat_with(|| rx.recv_timeout(TIMEOUT).err());
    outcomes.enumerate().find_map(|(count, error)| Some((count, error?.kind()))).unwrap()
}

fn sender_with_long_timeout(address: &str) -> Sender {
    Sender::open(format!("{address}?connect_timeout=60s")).unwrap()
}

fn proc_file(pid: impl std::fmt::Display, name: &str) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default()
}

fn children(pid: impl std::fmt::Display) -> Vec<Pid> {
    let list = proc_file(&pid, &format!("task/{pid}/children"));
    list.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

#[test]
fn send_that_is_stopped_while_it_waits_for_input_looks_failed() {
    for (scheme, signal) in CONNECTED.into_iter().zip(STOPS.into_iter().cycle()) {
        let machine = Machine::new();
        let mut rx = Receiver::open(machine.address(scheme)).unwrap();
        let mut send = machine.nearwire(&format!("send '{}'", rx.address()));
        send.feed(b"whole\npart");
        assert_eq!(&*rx.recv_timeout(TIMEOUT).unwrap(), b"whole");
        send.signal(signal);
        assert_eq!(outcomes(&mut rx), (0, ErrorKind::PeerLost), "{scheme}");
        let output = send.finish();
        assert_ended_by(&output, signal);
        assert_eq!(output.stderr, b"");
    }
}

#[test]
fn send_that_is_stopped_on_a_full_channel_looks_failed() {
    for scheme in CONNECTED {
        let machine = Machine::new();
        let mut rx = Receiver::open(machine.address(scheme)).unwrap();
        let send = machine.nearwire(&format!("send '{}' < <(yes $(seq 300))", rx.address()));
        rx.recv_timeout(TIMEOUT).unwrap();
        // A blocked send wakes now and then, but reads no more input.
        until("it to block", || {
            let read = || proc_file(send.pid(), "io").lines().next().map(str::to_owned);
            let before = read();
            std::thread::sleep(Duration::from_millis(50));
            (read() == before).then_some(())
        });
        send.signal(Signal::TERM);
        assert_eq!(outcomes(&mut rx).1, ErrorKind::PeerLost, "{scheme}");
        assert_ended_by(&send.finish(), Signal::TERM);
    }
}

#[test]
fn a_signal_for_a_whole_pipeline_does_not_pass_for_the_end_of_the_input() {
    let machine = Machine::new();
    let mut rx = Receiver::open(machine.address("unix")).unwrap();
    let mut pipeline = machine.shell(&format!("cat | \"$0\" send '{}'", rx.address()));
    pipeline.feed(b"one\n");
    rx.recv_timeout(TIMEOUT).unwrap();
    kill_process_group(pipeline.pid(), Signal::TERM).unwrap();
    assert_eq!(outcomes(&mut rx), (0, ErrorKind::PeerLost));
}

#[test]
fn nohup_keeps_send_going() {
    let machine = Machine::new();
    let mut rx = Receiver::open(machine.address("unix")).unwrap();
    let mut send = machine.shell(&format!("exec nohup \"$0\" send '{}'", rx.address()));
    send.feed(b"one\n");
    rx.recv_timeout(TIMEOUT).unwrap();
    send.signal(Signal::HUP);
    send.feed(b"two\n");
    drop(send.0.stdin.take());
    assert_eq!(outcomes(&mut rx), (1, ErrorKind::Closed));
    printed(send.finish());
}

#[test]
fn send_that_fails_looks_failed() {
    for scheme in CONNECTED {
        for (source, count) in [("< <(echo one; echo too long)", 1), ("--file /dev/zero", 0)] {
            let machine = Machine::new();
            let mut rx = Receiver::open(machine.address(scheme)).unwrap();
            let send = machine.nearwire(&format!("send '{}?max_message=4' {source}", rx.address()));
            assert_eq!(outcomes(&mut rx), (count, ErrorKind::PeerLost), "{scheme} {source}");
            assert_fails(&send.finish(), 1, "over the limit of 4 B");
        }
    }
}

#[test]
fn pub_that_fails_or_is_stopped_looks_failed() {
    let machine = Machine::new();
    let topic = machine.address("shm");
    let mut subscriber = nearwire::Subscriber::open(&topic).unwrap();
    for is_stopped in [false, true] {
        let mut publisher = machine.nearwire(&format!("pub '{topic}?max_message=4'"));
        publisher.feed(b"one\n");
        assert_eq!(&*subscriber.recv_timeout(TIMEOUT).unwrap(), b"one");
        if is_stopped {
            publisher.signal(Signal::INT)
        } else {
            publisher.feed(b"too long\n")
        }
        assert_eq!(subscriber.recv_timeout(TIMEOUT).unwrap_err().kind(), ErrorKind::PeerLost);
        assert_eq!(publisher.finish().status.code(), (!is_stopped).then_some(1));
    }
}

#[test]
fn endless_input_is_refused_at_the_limit_or_when_memory_runs_out() {
    let machine = Machine::new();
    let _rx = Receiver::open(machine.address("shm")).unwrap();
    let name = machine.address("shm");
    for (words, reason) in [
        (format!("send {name}"), "memory ran out"),
        (format!("send {name} --file /dev/zero"), "memory ran out"),
        (format!("pub {name}-topic"), "memory ran out"),
        (format!("call {name}-service"), "memory ran out"),
        (format!("call '{name}-service?max_message=1MiB'"), "over the limit of 1 MiB"),
        ("send 'file://queue?capacity=64KiB'".into(), "all that this channel takes"),
    ] {
        let command = machine.shell(&format!("ulimit -v 200000; exec \"$0\" {words} </dev/zero"));
        assert_fails(&command.finish(), 1, reason);
    }
}

#[test]
fn recv_waits_for_the_senders_that_it_expects_and_fails_if_one_did() {
    for scheme in ["shm", "unix"] {
        let machine = Machine::new();
        let address = machine.address(scheme);
        let mut recv = machine.nearwire(&format!("recv '{address}?senders=3'"));
        for (word, is_clean) in [("one", true), ("two", false), ("three", true)] {
            let mut tx = sender_with_long_timeout(&address);
            tx.send(word.as_bytes()).unwrap();
            if is_clean {
                tx.close().unwrap()
            } else {
                tx.abort()
            }
            assert_eq!(read_line(&mut recv.0).trim_end(), word);
        }
        assert_fails(&recv.finish(), 1, "not every message arrived");

        let recv = machine.nearwire(&format!("recv '{address}?senders=1' --count 2"));
        sender_with_long_timeout(&address).send(b"only").unwrap();
        assert_fails(&recv.finish(), 1, "after 1 of 2 messages");
    }
}

#[test]
fn a_reader_that_starts_late_holds_up_no_sender() {
    let machine = Machine::new();
    let address = machine.address("shm");
    let recv = machine.nearwire(&format!("recv '{address}?senders=1'"));
    // More than a pipe of one page holds, and less than one of the usual size.
    let mut tx = sender_with_long_timeout(&address);
    tx.send_batch(&[[b'x'; 9]; 3000]).unwrap();
    tx.drain_timeout(TIMEOUT).unwrap();
    recv.until_printed(30_000);
    tx.close().unwrap();
    assert_eq!(printed(recv.finish()).len(), 30_000);
}

#[test]
fn recv_fails_if_its_count_leaves_behind_what_a_closed_sender_sent() {
    for scheme in ["shm", "unix", "seqpacket"] {
        let machine = Machine::new();
        let address = machine.address(scheme);
        let mut recv = machine.nearwire(&format!("recv {address} --count 2"));
        let mut tx = sender_with_long_timeout(&address);
        tx.send(b"first").unwrap();
        assert_eq!(read_line(&mut recv.0), "first\n");
        recv.signal(Signal::STOP);
        until("it to stop", || proc_file(recv.pid(), "stat").contains(") T ").then_some(()));
        tx.send_batch(&["second", "third"]).and_then(|()| tx.close()).unwrap();
        recv.signal(Signal::CONT);
        let output = recv.finish();
        assert_fails(&output, 1, "never taken");
        assert_eq!(output.stdout, b"second\n");
    }
}

#[test]
fn recv_leaves_in_a_queue_what_its_reader_did_not_read() {
    for (scheme, rest) in [("file", "2\n3\n4\n"), ("mq", "3\n4\n"), ("sysv", "3\n4\n")] {
        let machine = Machine::new();
        let address = machine.address(scheme);
        let mut recv = machine.nearwire(&format!("recv {address}"));
        let patience = if scheme == "file" { "" } else { "?connect_timeout=60s" };
        printed(machine.nearwire(&format!("send '{address}{patience}' 1 2 3 4")).finish());
        // Like `head`, this reader takes all that there is.
        let mut all = [0; 64];
        let len = recv.0.stdout.as_mut().unwrap().read(&mut all).unwrap();
        assert_eq!(&all[..len], b"1\n");
        recv.until_printed(2);
        drop(recv.0.stdout.take());
        assert_eq!(recv.finish().status.success(), scheme == "file");
        let count = rest.lines().count();
        let next = machine.nearwire(&format!("recv {address} --count {count} --timeout 60s"));
        assert_eq!(printed(next.finish()), rest.as_bytes(), "{scheme}");
        remove_kernel_queue(&address);
    }
}

/// A receiver removes only a queue that it made.
fn remove_kernel_queue(address: &str) {
    if let Some(key) = address.strip_prefix("sysv://") {
        Command::new("ipcrm").args(["-Q", key]).output().unwrap();
    } else if let Some(name) = address.strip_prefix("mq://") {
        nearwire_sys::mq::unlink(&std::ffi::CString::new(name).unwrap());
    }
}

#[test]
fn recv_hands_a_whole_queue_to_a_reader_that_reads_it() {
    let machine = Machine::new();
    let mut lines: String = (0..3000).map(|number| format!("{number}\n")).collect();
    lines += &format!("{}\n\n", "x".repeat(300_000));
    printed(machine.run(&["send", "file://queue"], lines.as_bytes()));
    let recv = machine.nearwire("recv file://queue --count 3002");
    assert!(printed(recv.finish()) == lines.as_bytes());
    assert_fails(&machine.run(&["recv", "file://queue", "--timeout", "1ms"], b""), 1, "timed out");
}

#[test]
fn recv_fails_if_its_reader_leaves_messages_in_the_pipe() {
    for flags in ["--follow", "--count 2"] {
        let machine = Machine::new();
        let address = machine.address("shm");
        let mut recv = machine.nearwire(&format!("recv {address} {flags}"));
        sender_with_long_timeout(&address).send_batch(&["one", "two"]).unwrap();
        recv.until_printed(8);
        drop(recv.0.stdout.take());
        assert_fails(&recv.finish(), 1, "went before it had read all");
    }
}

#[test]
fn recv_into_head_never_succeeds_together_with_a_sender_of_more() {
    for scheme in ["shm", "unix"] {
        for (sent, is_all_read) in [(3, true), (200, false)] {
            let machine = Machine::new();
            let address = machine.address(scheme);
            let recv = machine.shell(&format!("set -o pipefail; \"$0\" recv {address} | head -3"));
            let reads = |pid: &Pid| proc_file(pid, "stat").contains("(head) S");
            until("the reader", || children(recv.pid()).into_iter().find(reads));
            let send =
                machine.nearwire(&format!("send '{address}?connect_timeout=60s' $(seq {sent})"));
            let (recv, send) = (recv.finish(), send.finish());
            assert_eq!(recv.stdout, b"1\n2\n3\n");
            assert_eq!(recv.status.success() && send.status.success(), is_all_read, "{scheme}");
        }
    }
}

#[test]
fn recv_does_not_wait_for_ever_for_a_reader_that_waits_for_it() {
    let machine = Machine::new();
    let address = machine.address("shm");
    let mut recv = machine.nearwire(&format!("recv {address}"));
    sender_with_long_timeout(&address).send(b"one").unwrap();
    until("its end", || recv.0.try_wait().unwrap());
    assert_eq!(printed(recv.finish()), b"one\n");
}

#[test]
fn recv_leaves_the_last_job_of_its_count_in_the_pipe_of_a_reader_that_waits_for_it() {
    let machine = Machine::new();
    let address = machine.address("file");
    Sender::open(&address).unwrap().send_batch(&["one", "two"]).unwrap();
    let mut recv = machine.nearwire(&format!("recv {address} --count 1"));
    until("its end", || recv.0.try_wait().unwrap());
    assert_eq!(printed(recv.finish()), b"one\n");
    assert_eq!(&*Receiver::open(&address).unwrap().try_recv().unwrap().unwrap(), b"two");
}

#[test]
fn recv_that_is_stopped_prints_what_it_took_and_closes() {
    for signal in STOPS {
        let machine = Machine::new();
        let address = machine.address("unix");
        let recv = machine.nearwire(&format!("recv {address}"));
        let mut tx = sender_with_long_timeout(&address);
        // More than the pipe holds, so the signal finds it in a write.
        tx.send(&vec![b'x'; 2 << 20]).unwrap();
        recv.until_printed(1);
        recv.signal(signal);
        let output = recv.finish();
        assert_ended_by(&output, signal);
        assert_eq!((output.stdout.len(), machine.has("name")), ((2 << 20) + 1, false));
    }
}

#[test]
fn recv_that_is_stopped_gives_up_on_a_stalled_reader_and_keeps_the_job() {
    for len in [10, 300_000] {
        let machine = Machine::new();
        printed(machine.run(&["send", "file://queue"], &vec![b'x'; len]));
        let mut recv = machine.nearwire("recv file://queue");
        recv.until_printed(1);
        recv.signal(Signal::TERM);
        until("its end", || recv.0.try_wait().unwrap());
        let again = machine.run(&["recv", "file://queue", "--count=1", "--timeout=1s"], b"");
        assert_eq!(printed(again).len(), len + 1);
    }
}

#[test]
fn recv_gets_past_a_damaged_record_and_ends_at_a_truncated_file() {
    let machine = Machine::new();
    let path = machine.0.path().join("queue");
    printed(machine.run(&["send", "file://queue?capacity=64KiB", "one", "two", "three"], b""));
    let mut bytes = std::fs::read(&path).unwrap();
    let offset = bytes.windows(3).position(|word| word == b"two").unwrap();
    bytes[offset] = b'#';
    std::fs::write(&path, bytes).unwrap();
    let output = machine.run(&["recv", "file://queue", "--count", "2"], b"");
    assert_fails(&output, 1, "not every message arrived");
    assert_eq!(output.stdout, b"one\nthree\n");

    printed(machine.run(&["send", "file://queue", "four"], b""));
    let mut recv = machine.nearwire("recv file://queue --follow");
    assert_eq!(read_line(&mut recv.0), "four\n");
    let sender = Sender::open(format!("file://{}", path.display()));
    sender.unwrap().drain_timeout(TIMEOUT).unwrap();
    recv.until_asleep();
    std::fs::File::create(&path).unwrap();
    let output = recv.finish();
    assert_fails(&output, 1, "truncated");
    assert!(output.stderr.len() < 1000, "{output:?}");
}

#[test]
fn recv_follow_waits_out_its_descriptor_limit_quietly() {
    for scheme in ["shm", "unix"] {
        let machine = Machine::new();
        let address = machine.address(scheme);
        let line = format!("ulimit -n 24; exec \"$0\" recv {address} --follow 2>errors");
        let mut recv = machine.shell(&line);
        let open = |_| {
            let mut tx = sender_with_long_timeout(&address);
            tx.send(b"hello").unwrap();
            tx
        };
        let senders: Vec<_> = (0..40).map(open).collect();
        let errors = || std::fs::read_to_string(machine.0.path().join("errors")).unwrap();
        until("the limit", || errors().contains("ulimit -n").then_some(()));
        let nanoseconds_run = || -> u64 {
            proc_file(recv.pid(), "schedstat").split(' ').next().unwrap().parse().unwrap()
        };
        let before = nanoseconds_run();
        std::thread::sleep(Duration::from_millis(500));
        assert!(nanoseconds_run() - before < 50_000_000, "{scheme}: it spins");
        drop(senders);
        (0..40).for_each(|_| assert_eq!(read_line(&mut recv.0), "hello\n"));
        assert_eq!(errors().matches("nearwire: ").count(), 1, "{}", errors());
    }
}

#[test]
fn sub_reports_a_gap_once_and_goes_on() {
    let machine = Machine::new();
    let topic = machine.address("shm");
    let sub = machine.nearwire(&format!("sub {topic} --count 1024"));
    let mut publisher = nearwire::Publisher::open(&topic).unwrap();
    publisher.wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
    sub.signal(Signal::STOP);
    until("it to stop", || proc_file(sub.pid(), "stat").contains(") T ").then_some(()));
    (0..5000).for_each(|number| publisher.send(format!("{number}").as_bytes()).unwrap());
    sub.signal(Signal::CONT);
    let output = sub.finish();
    assert_fails(&output, 0, "missed 3,976 messages");
    assert_eq!(String::from_utf8_lossy(&output.stderr).matches("missed").count(), 1);
    assert!(output.stdout.ends_with(b"\n4999\n"));
}

const SLOW_JOB: &str = "sh -c 'echo $$ >begun; until [ -e go ]; do sleep 0.01; done; cat'";

/// Starts a call, and waits until its job has begun. It also gives that job's process.
fn call_slow_job(machine: &Machine) -> (Daemon, u32) {
    let call =
        machine.nearwire(&format!("call '{}?connect_timeout=60s' hi", machine.address("shm")));
    let job = || std::fs::read_to_string(machine.0.path().join("begun")).ok()?.trim().parse().ok();
    (call, until("the job", job))
}

fn until_dead(pid: u32) {
    let is_dead = |stat: String| stat.is_empty() || stat.contains(") Z ");
    until("the job's end", || is_dead(proc_file(pid, "stat")).then_some(()));
}

#[test]
fn reply_finishes_its_job_when_its_whole_group_is_told_to_stop() {
    for signal in STOPS {
        let machine = Machine::new();
        let reply = machine.nearwire(&format!("reply {} -- {SLOW_JOB}", machine.address("shm")));
        let (call, _) = call_slow_job(&machine);
        // As `timeout` does.
        reply.signal(signal);
        kill_process_group(reply.pid(), signal).unwrap();
        machine.touch("go");
        assert_eq!(printed(call.finish()), b"hi\n");
        assert!(reply.finish().status.success());
    }
}

#[test]
fn reply_takes_its_job_along_when_it_is_killed_or_told_again() {
    for signal in [Signal::KILL, Signal::TERM] {
        let machine = Machine::new();
        let mut reply =
            machine.nearwire(&format!("reply {} -- {SLOW_JOB}", machine.address("shm")));
        let (call, job) = call_slow_job(&machine);
        let status = until("its end", || {
            reply.signal(signal);
            reply.0.try_wait().unwrap()
        });
        assert_eq!(status.signal(), Some(signal.as_raw()));
        until_dead(job);
        assert_eq!(call.finish().status.code(), Some(1));
    }
}

/// Starts the command as process 1, and gives that process too once it handles SIGTERM.
fn as_init(machine: &Machine, words: &str) -> (Daemon, Pid) {
    let unshare = "unshare --map-current-user --pid --fork --kill-child";
    let outer = machine.shell(&format!("exec {unshare} \"$0\" {words}"));
    let init = until("a handler", || {
        let init = children(outer.pid()).pop()?;
        let status = proc_file(init, "status");
        let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:"))?;
        let caught = u64::from_str_radix(caught.trim(), 16).ok()?;
        (caught & 1 << (Signal::TERM.as_raw() - 1) != 0).then_some(init)
    });
    (outer, init)
}

#[test]
fn reply_as_process_1_reaps_orphans_and_finishes_its_job() {
    let machine = Machine::new();
    let job = SLOW_JOB.replace("'echo", "'(sleep 0.1 >&- 2>&- &); echo");
    let (outer, init) = as_init(&machine, &format!("reply {} -- {job}", machine.address("shm")));
    let (call, _) = call_slow_job(&machine);
    machine.touch("go");
    printed(call.finish());
    until("no child to be left", || children(init).is_empty().then_some(()));

    ["go", "begun"].iter().for_each(|it| std::fs::remove_file(machine.0.path().join(it)).unwrap());
    let (call, _) = call_slow_job(&machine);
    kill_process(init, Signal::TERM).unwrap();
    machine.touch("go");
    assert_eq!(printed(call.finish()), b"hi\n");
    printed(outer.finish());
}

#[test]
fn every_command_that_waits_ends_at_sigterm_as_process_1() {
    let machine = Machine::new();
    let name = machine.address("shm");
    for (words, code) in [
        (format!("reply {name} --echo"), 0),
        (format!("recv {name}"), 143),
        (format!("sub {name}"), 143),
        (format!("pub {name}"), 143),
        (format!("pub {name} --wait-for 1 hi"), 143),
        (format!("send '{name}?connect_timeout=10min' hi"), 143),
        (format!("call '{name}?connect_timeout=10min' hi"), 143),
        ("recv file://queue".into(), 143),
        ("ls --watch".into(), 143),
        ("broker --frames tcp://127.0.0.1:0".into(), 0),
        ("serve --listen 127.0.0.1:0".into(), 0),
    ] {
        let (mut outer, init) = as_init(&machine, &words);
        kill_process(init, Signal::TERM).unwrap();
        let status = until(&words, || outer.0.try_wait().unwrap());
        assert_eq!(status.code(), Some(code), "{words}");
    }
}
