//! Talking both ways with programs that contain no Nearwire.

use std::process::{Command, Stdio};

use nearwire::{Receiver, Sender};

use crate::support::*;

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/foreign");

fn start(command: &mut Command) -> Process {
    Process::start(command.stdout(Stdio::piped()))
}

#[test]
fn a_c_program_shares_posix_and_system_v_queues() {
    let directory = tempfile::tempdir().unwrap();
    let executable = directory.path().join("queues");
    let mut compiler = Command::new("cc");
    compiler.args(["-Wall", "-Wextra", "-Werror", &format!("{PROGRAMS}/queues.c"), "-lrt", "-o"]);
    start(compiler.arg(&executable)).succeeds();
    for scheme in ["mq", "sysv"] {
        let name = Name::new(scheme);
        let mut rx = Receiver::open(&name).unwrap();
        Sender::open(&name).unwrap().send_tagged(5, b"from rust").unwrap();
        start(Command::new(&executable).args([scheme, name.place()])).succeeds();
        let answer = rx.recv_timeout(TIMEOUT).unwrap();
        assert_eq!((answer.tag(), &*answer), (6, &b"FROM RUST"[..]));
    }
}

#[test]
fn pythons_sockets_speak_with_every_socket_scheme() {
    let streams = ["unix", "tcp"]
        .into_iter()
        .flat_map(|scheme| ["frames", "lines", "none"].map(|framing| (scheme, framing)));
    for (scheme, framing) in streams.chain(["seqpacket", "dgram", "udp"].map(|scheme| (scheme, "")))
    {
        let options = if framing.is_empty() { String::new() } else { format!("framing={framing}") };
        let (ours, theirs) = (Name::new(scheme), Name::new(scheme));
        let mut rx = Receiver::open(ours.with(&options)).unwrap();
        let script = format!("{PROGRAMS}/sockets.py");
        let mut python = start(Command::new("python3").args([
            &script,
            scheme,
            framing,
            theirs.place(),
            ours.place(),
        ]));
        python.hear();
        Sender::open(theirs.with(&options)).unwrap().send(&[b'a'; 300]).unwrap();
        python.succeeds();
        assert_eq!(next(&mut rx), [b'A'; 300], "{scheme} {framing}");
        assert_ended(&mut rx);
    }
}

#[test]
fn echo_writes_to_a_fifo_and_cat_reads_from_it() {
    let name = Name::new("fifo");
    let shell = |script: &str| start(Command::new("sh").args(["-c", script, name.place()]));
    let mut rx = Receiver::open(name.with("framing=lines&keep")).unwrap();
    for (script, line) in [
        (r#"echo one > "$0""#, "one"),
        (r#"printf 'two\r\n' > "$0""#, "two"),
        (r#"printf three > "$0""#, "three"),
    ] {
        shell(script).succeeds();
        assert_eq!(next(&mut rx), line.as_bytes());
        assert_ended(&mut rx);
    }
    drop(rx);

    let name = Name::new("fifo");
    start(Command::new("mkfifo").arg(name.place())).succeeds();
    let mut cat = start(Command::new("cat").arg(name.place()));
    let mut tx = Sender::open(name.with("framing=lines&connect_timeout=60s")).unwrap();
    tx.send(b"said: to cat").and_then(|()| tx.drain()).unwrap();
    drop(tx);
    assert_eq!(cat.hear(), "to cat");
    cat.succeeds();
}
