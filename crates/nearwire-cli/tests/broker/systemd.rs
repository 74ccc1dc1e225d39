//! Sockets from systemd, and what it is told.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::*;

/// Passes a socket for each `NAME=PLACE`, as systemd does. The rest is a shell's command line, in
/// which `$NAME` is that socket's port.
const ACTIVATE: &str = r#"
import os, socket, sys
*wanted, command = sys.argv[1:]
names = []
for name, place in (word.split("=") for word in wanted):
    if place == "udp":
        opened = socket.socket(type=socket.SOCK_DGRAM)
    elif place == "tcp":
        opened = socket.create_server(("127.0.0.1", 0))
        os.environ[name] = str(opened.getsockname()[1])
    else:
        opened = socket.create_server(os.path.abspath(place), family=socket.AF_UNIX)
    opened.set_inheritable(True)
    assert opened.detach() == 3 + len(names)
    names.append(name)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(names)), LISTEN_FDNAMES=":".join(names))
os.execvp("bash", ["bash", "-c", command])
"#;

fn activate(scratch: &Scratch, sockets: &str, command: &str) -> String {
    scratch.write("activate.py", ACTIVATE);
    format!("python3 activate.py {sockets} '{command}'")
}

#[test]
fn it_serves_each_passed_socket_by_its_name_or_its_address_and_opens_no_other() {
    let scratch = Scratch::new();
    let sockets = "nats=tcp other=tcp frames=tcp local=a%41.sock";
    // This client is waiting before the broker starts.
    let command = "exec 9<>/dev/tcp/127.0.0.1/$nats; head -1 <&9 &
        exec nearwire broker --metrics localhost:$other --frames unix://$PWD/link/a%2541.sock \
            --frames tcp://127.0.0.1:$frames --frames tcp://localhost:$frames 9<&-";
    scratch.run("ln -s . link");
    let mut process = scratch.start(&format!("exec {}", activate(&scratch, sockets, command)));
    let [frames, nats, metrics] =
        ["tcp", "nats", "http"].map(|scheme| process.port(&format!("{scheme}://127.0.0.1:"), 0));
    let broker = Broker { process, frames, nats, metrics };
    until("INFO", || broker.process.output().contains("\"client_ip\":\"127.0.0.1\"").then_some(()));
    let _worker = scratch.start(&format!("exec nearwire reply '{}' -- rev", broker.queue("a")));
    assert_eq!(scratch.run("nearwire call \"unix://$PWD/a%2541.sock?queue=a\" ab").trim(), "ba");
    assert!(broker.get("/healthz").ends_with("ok\n"));
    assert_eq!(broker.process.errors().matches("listening on").count(), 4);
    broker.stop();
    assert!(scratch.path("a%41.sock").exists(), "the file is systemd's, for the next run");
}

#[test]
fn sockets_that_it_cannot_use_are_refused_with_the_way_out() {
    let scratch = Scratch::new();
    for (sockets, variables, reason) in [
        ("web=tcp", "", "set FileDescriptorName= to nats, frames or metrics"),
        ("nats=udp", "", "use ListenStream= and Accept=no"),
        ("nats=a.sock", "", "a Unix socket can only carry frames"),
        ("nats=tcp", "LISTEN_FDS=2", "LISTEN_FDS is 2, but descriptor 4 is not open"),
        ("nats=tcp", "LISTEN_FDS=-1", "LISTEN_FDS is \"-1\", not a count"),
    ] {
        let command = format!("{variables} exec nearwire broker --nats 127.0.0.1:0");
        scratch.refuses(&activate(&scratch, sockets, &command), 1, reason);
    }
}

#[test]
fn sockets_that_were_meant_for_another_process_are_left_alone() {
    let scratch = Scratch::new();
    let command = "LISTEN_PID=1 exec nearwire broker --nats 127.0.0.1:0";
    let mut process = scratch.start(&format!("exec {}", activate(&scratch, "web=udp", command)));
    Peer::nats(process.port("nats://127.0.0.1:", 0), "");
}

#[test]
fn systemd_is_told_of_the_start_of_each_reload_and_of_the_stop() {
    let scratch = Scratch::new();
    let path = scratch.path("notify").display().to_string();
    for (name, address) in [
        (path.clone(), SocketAddr::from_pathname(&path)),
        (format!("@{path}"), SocketAddr::from_abstract_name(&path)),
    ] {
        let systemd = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
        systemd.set_read_timeout(Some(TIMEOUT)).unwrap();
        let next = || {
            let mut buffer = [0; 100];
            let len = systemd.recv(&mut buffer).unwrap();
            String::from_utf8_lossy(&buffer[..len]).into_owned()
        };
        scratch.write("broker.toml", "nats = '127.0.0.1:0'");
        let mut process = scratch
            .start(&format!("NOTIFY_SOCKET={name} exec nearwire broker --config broker.toml"));
        assert_eq!(next(), "READY=1\n");
        for settings in ["nats = '127.0.0.1:0'", "broken"] {
            scratch.write("broker.toml", settings);
            let before = nearwire_sys::clock::monotonic() / 1000;
            process.signal(Signal::HUP);
            let time = next().replace("RELOADING=1\nMONOTONIC_USEC=", "").trim().parse().unwrap();
            assert!((before..=nearwire_sys::clock::monotonic() / 1000).contains(&time));
            assert_eq!(next(), "READY=1\n");
        }
        process.signal(Signal::TERM);
        assert!(next() == "STOPPING=1\n" && process.end().success());
    }
}
