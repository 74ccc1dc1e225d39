//! Where a message came from: its sender, its sequence, its time, and whether it can be trusted.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::time::SystemTime;

use nearwire::embed::Stamp;
use nearwire::{Client, ErrorKind, Message, Publisher, Receiver, Sender, Server, Subscriber};

use crate::support::*;

/// One for each path that a message can take on `shm`.
const LENS: [usize; 4] = [8, 500, 9000, 8];

fn pid_of(message: &Message) -> Option<u32> {
    message.sender().unwrap().pid()
}

#[test]
fn each_connection_is_a_sender_with_its_own_sequence() {
    let sender = program(|address| {
        let mut tx = Sender::open(address).unwrap();
        (0..).zip(LENS).for_each(|(number, len)| tx.send(&numbered(number, len)).unwrap());
        wait_to_proceed();
    });
    for scheme in schemes(|can| can.duplex) {
        let name = Name::new(scheme);
        let mut rx = Receiver::open(&name).unwrap();
        let processes = [sender.start(&name), sender.start(&name)];
        let messages: Vec<_> = (0..8).map(|_| rx.recv_timeout(TIMEOUT).unwrap()).collect();
        assert!(messages.iter().all(|message| message.sequence() == Some(number(message))));
        assert!(messages.iter().all(|message| message.time().is_none()));
        assert!(messages.iter().all(|message| message.is_trusted() == (scheme != "tcp")));

        let (first, second): (Vec<_>, _) =
            messages.iter().partition(|message| message.sender() == messages[0].sender());
        assert_eq!((first.len(), second.len()), (4, 4), "{scheme}");
        let mut pids = [pid_of(first[3]), pid_of(second[3])];
        let mut expected = processes.each_ref().map(|process| process.pid().as_raw_pid() as u32);
        pids.sort();
        expected.sort();
        assert_eq!(pids, expected.map(|pid| Some(pid).filter(|_| scheme != "tcp")), "{scheme}");
    }
}

#[test]
fn a_scheme_without_connections_knows_no_sender() {
    for name in schemes(|can| can.named && !can.duplex).into_iter().map(Name::new) {
        let mut rx = Receiver::open(&name).unwrap();
        let mut tx = Sender::open(&name).unwrap();
        tx.send(b"one").unwrap();
        let message = rx.recv_timeout(TIMEOUT).unwrap();
        assert_eq!((message.sender(), message.sequence(), message.time()), (None, None, None));
        assert_eq!((message.subject(), message.is_trusted()), (None, !can(&name).network));
    }
}

#[test]
fn every_way_to_receive_counts_for_the_sequence() {
    for scheme in ["shm", "pipe", "seqpacket"] {
        let (mut tx, mut rx) = nearwire::channel(scheme).unwrap();
        tx.send_batch(&[[0; 500]; 3]).unwrap();
        rx.recv_with(|_| ()).unwrap();
        rx.recv_into(&mut [0; 500]).unwrap();
        assert_eq!(rx.recv().unwrap().sequence(), Some(2), "{scheme}");
    }
}

/// Sends five messages in five ways, and gives their lengths.
macro_rules! send_in_every_way {
    ($tx:expr, $long:expr) => {{
        $tx.send(&numbered(0, 8)).unwrap();
        $tx.send_batch(&[numbered(1, 8)]).unwrap();
        $tx.send(&numbered(2, $long)).unwrap();
        let mut loan = $tx.loan(100).unwrap();
        loan.copy_from_slice(&numbered(3, 100));
        $tx.send_loan(loan).unwrap();
        // A loan of another end has no room for a stamp.
        let mut loan = nearwire::channel("pipe").unwrap().0.loan(64).unwrap();
        loan.copy_from_slice(&numbered(4, 64));
        $tx.send_loan(loan).unwrap();
        [8, 8, $long, 100, 64]
    }};
}

#[track_caller]
fn assert_stamped(message: &Message, number: u64, len: usize, after: SystemTime) {
    assert!(**message == numbered(number, len), "{message:?} is not number {number}");
    assert_eq!(message.sequence(), Some(number));
    assert!((after..=SystemTime::now()).contains(&message.time().unwrap()));
}

#[test]
fn a_stamp_gives_time_sender_and_sequence_on_every_scheme() {
    for name in schemes(|can| can.named).into_iter().map(Name::new) {
        // Only the sender has the option.
        let mut rx = Receiver::open(&name).unwrap();
        let mut tx = Sender::open(name.with("stamp")).unwrap();
        let (start, long) = (SystemTime::now(), tx.max_message().min(20_000));
        let lens = send_in_every_way!(tx, long);
        for (number, len) in (0..).zip(lens) {
            assert_stamped(&rx.recv_timeout(TIMEOUT).unwrap(), number, len, start);
        }
        tx.send_batch(&[b"with", b"into"]).unwrap();
        assert_eq!(rx.recv_with(<[u8]>::to_vec).unwrap(), b"with");
        assert_eq!(rx.recv_into(&mut [0; 4]).unwrap(), 4);
    }
}

#[test]
fn a_send_that_fails_leaves_no_gap_and_no_stamp_on_its_loan() {
    let name = Name::new("file");
    let mut rx = Receiver::open(name.with("capacity=4096")).unwrap();
    let mut tx = Sender::open(name.with("stamp")).unwrap();
    let start = SystemTime::now();
    tx.send(&numbered(0, 3000)).unwrap();
    let mut loan = tx.loan(3000).unwrap();
    loan.copy_from_slice(&numbered(1, 3000));
    let failed = tx.send_loan_within(&mut loan, Some(std::time::Duration::ZERO));
    assert_eq!((kind(failed), loan.len()), (ErrorKind::Full, 3000));
    assert_stamped(&rx.recv().unwrap(), 0, 3000, start);
    tx.send_loan(loan).unwrap();
    assert_stamped(&rx.recv().unwrap(), 1, 3000, start);
}

#[test]
fn a_message_that_ends_like_a_stamp_arrives_whole() {
    let stamp = Stamp { sender: 1, sequence: 2, time: 3, schema: b"other", ..Stamp::default() };
    let tricky = [&b"text"[..], &stamp.encode(4)].concat();
    for scheme in schemes(|_| true) {
        for options in ["schema=ours", "stamp"] {
            let (mut tx, mut rx) = nearwire::channel(format!("{scheme}?{options}")).unwrap();
            tx.send(&tricky).unwrap();
            tx.send_batch(&[&tricky]).unwrap();
            let mut loan = tx.loan(tricky.len()).unwrap();
            loan.copy_from_slice(&tricky);
            tx.send_loan(loan).unwrap();
            (0..3).for_each(|_| assert_eq!(next(&mut rx), tricky, "{scheme}?{options}"));
        }
    }
}

#[test]
fn a_topics_sequence_is_the_publishers_own_across_gaps_and_late_joins() {
    for options in ["", "stamp", "retain=2", "reserve=1MiB"] {
        let name = Name::shm();
        let mut publisher = Publisher::open(name.with(options)).unwrap();
        let mut numbers = 0..;
        let mut publish = |count| {
            let lens = LENS.into_iter().cycle().take(count);
            lens.zip(&mut numbers).for_each(|(len, n)| publisher.send(&numbered(n, len)).unwrap());
        };
        publish(5);
        let mut subscriber = Subscriber::open(name.with("depth=6")).unwrap();
        for count in [4, 20, 4] {
            publish(count);
            let mut received = 0;
            while let Some(message) = subscriber.try_recv().unwrap() {
                assert_eq!(message.sequence(), Some(number(&message)), "{options}");
                assert!(*message == numbered(number(&message), message.len()));
                assert_eq!(pid_of(&message), Some(std::process::id()));
                assert_eq!(
                    (message.time().is_some(), message.is_trusted()),
                    (options == "stamp", true)
                );
                received += 1;
            }
            assert!(received >= 4);
        }
    }
}

#[test]
fn publishers_that_spool_for_a_stopped_subscriber_keep_their_stamps() {
    let name = Name::shm();
    let mut subscriber = Subscriber::open(&name).unwrap();
    let start = SystemTime::now();
    let mut lens = [0; 5];
    for _ in 0..24 {
        let mut publisher = Publisher::open(name.with("stamp")).unwrap();
        lens = send_in_every_way!(publisher, 9000);
    }
    let mut senders = std::collections::HashSet::new();
    for (number, len) in (0..24).flat_map(|_| (0..).zip(lens)) {
        let message = subscriber.recv_timeout(TIMEOUT).unwrap();
        assert_stamped(&message, number, len, start);
        assert!(message.is_trusted());
        assert_eq!(senders.insert(message.sender().unwrap()), number == 0);
    }
}

#[test]
fn requests_and_replies_have_senders_and_stamps() {
    let name = Name::shm();
    let mut server = Server::open(name.with("stamp")).unwrap();
    let mut client = Client::open(name.with("stamp")).unwrap();
    let start = SystemTime::now();
    for (number, len) in (0..).zip(LENS) {
        let mut loan = client.loan(len).unwrap();
        loan.copy_from_slice(&numbered(number, len));
        let call = if number % 2 == 0 { client.start(&loan) } else { client.start_loan(loan) };
        let request = server.recv().unwrap();
        assert_stamped(request.message(), number, len, start);
        let mut loan = request.loan(len).unwrap();
        loan.copy_from_slice(&request);
        if number < 2 { request.reply_loan(loan) } else { request.reply(&loan) }.unwrap();
        let reply = client.wait(call.unwrap()).unwrap();
        assert_stamped(&reply, number, len, start);
        assert_eq!([request.message(), &reply].map(pid_of), [Some(std::process::id()); 2]);
    }
}

#[test]
fn a_sender_that_crosses_a_fork_is_named_by_its_new_process() {
    in_own_process(|| {
        let (mut tx, mut rx) = nearwire::channel("shm").unwrap();
        tx.send(b"parent").unwrap();
        let token = tx.into_token().unwrap();
        let child = fork(|| {
            let mut tx = token.open().unwrap();
            tx.send_batch(&[b"child"; 2]).unwrap();
            let token = tx.into_token().unwrap();
            join(fork(|| token.open().unwrap().send(&std::process::id().to_ne_bytes()).unwrap()));
        });
        join(child);
        let messages = [(); 4].map(|()| rx.recv().unwrap());
        let grandchild = messages[3][..].try_into().map(u32::from_ne_bytes).ok();
        let (parent, child) = (Some(std::process::id()), Some(child.as_raw_pid() as u32));
        assert_eq!(messages.each_ref().map(pid_of), [parent, child, child, grandchild]);
        assert!(
            messages.iter().all(|each| each.is_trusted() && each.sender() == messages[0].sender())
        );
    });
}

#[test]
fn a_spawned_child_is_trusted_only_as_the_same_user() {
    let child = program(|_| nearwire::parent().unwrap().0.send(b"hello").unwrap());
    let as_others = can_act_as_others();
    for scheme in ["shm", "pipe", "unix", "dgram", "mq"] {
        for is_other in [false, true].into_iter().filter(|&is_other| as_others || !is_other) {
            // Another user may be unable to reach the test's program by its path.
            let own = child.command("");
            let mut command = std::process::Command::new("/proc/self/exe");
            command.args(own.get_args()).stdout(std::process::Stdio::piped());
            command.envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))));
            if is_other {
                command.uid(12_345);
            }
            let (process, _tx, mut rx) = nearwire::spawn(command, scheme).unwrap();
            let expected = Some(process.id()).filter(|_| scheme == "shm");
            let _process = Process::new(process);
            let message = rx.recv_timeout(TIMEOUT).unwrap();
            assert_eq!(message.is_trusted(), !is_other, "{scheme}");
            assert_eq!(message.sender().and_then(|sender| sender.pid()), expected, "{scheme}");
        }
    }
}

#[test]
fn another_users_message_is_trusted_only_with_the_option() {
    let receiver = program(|address| {
        let mut rx = Receiver::open(address).unwrap();
        say("open");
        say(rx.recv_timeout(TIMEOUT).unwrap().is_trusted());
    });
    let sender = program(|address| {
        become_user("12345 12345");
        Sender::open(address).unwrap().send(b"hello").unwrap();
    });
    if !can_act_as_others() {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o1777)).unwrap();
    for scheme in schemes(|can| can.named) {
        for trusts in [false, true] {
            let name = Name::new(scheme);
            let mode = if can(&name).options.contains(&"mode") { "&mode=666" } else { "" };
            let address = name.with(&format!("schema=Pose&trust={trusts}{mode}"));
            let start = |program: &Program| {
                Process::start(program.command(&address).env("NEARWIRE_DIR", directory.path()))
            };
            let receiver = start(&receiver);
            receiver.hear();
            let _sender = start(&sender);
            assert_eq!(receiver.hear(), trusts.to_string(), "{address}");
        }
    }
}

#[test]
fn a_file_that_is_opened_to_others_is_no_longer_trusted() {
    for name in ["file", "fifo", "dgram"].map(Name::new) {
        let mut rx = Receiver::open(&name).unwrap();
        let mut tx = Sender::open(&name).unwrap();
        let mut is_trusted = || {
            tx.send(b"hello").unwrap();
            rx.recv_timeout(TIMEOUT).unwrap().is_trusted()
        };
        assert!(is_trusted());
        std::fs::set_permissions(name.place(), PermissionsExt::from_mode(0o660)).unwrap();
        until(|| (!is_trusted()).then_some(()));
        std::fs::set_permissions(name.place(), PermissionsExt::from_mode(0o600)).unwrap();
        assert!(!is_trusted());
    }
}
