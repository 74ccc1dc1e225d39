//! The report behind `nearwire doctor`: what works here, and what limits it.

use std::time::Duration;

use nearwire::{Receiver, Scheme, Sender};
use nearwire_wire::units::{format_count, format_size};
use rustix::process::{Resource, getrlimit};

use crate::{machine, table};

/// Settings in `/proc/sys`, and what each limits.
const SYSCTLS: &[(&str, &str)] = &[
    ("net.core.somaxconn", "senders not yet admitted on shm and sockets"),
    ("net.core.wmem_default", "a dgram or seqpacket message, and bytes queued on unix"),
    ("net.core.wmem_max", "half of what ?max_message can ask for on dgram and seqpacket"),
    ("net.core.rmem_max", "half of the bytes that udp queues before it loses some"),
    ("net.unix.max_dgram_qlen", "messages queued on a named dgram socket"),
    ("fs.pipe-user-pages-soft", "pages in a user's pipes, after which new ones are small"),
    ("fs.mqueue.msgsize_max", "an mq message"),
    ("fs.mqueue.msg_max", "an mq's ?depth"),
    ("fs.mqueue.queues_max", "the number of mq queues"),
    ("kernel.msgmax", "a sysv message"),
    ("kernel.msgmnb", "bytes queued on sysv"),
    ("kernel.msgmni", "the number of sysv queues"),
    ("vm.max_map_count", "shm connections in a process"),
];

/// Limits of the process: the flag of `ulimit`, the bytes or count in its unit, and what it limits.
const ULIMITS: &[(Resource, char, u64, &str)] = &[
    (Resource::Nofile, 'n', 1, "descriptors: 2 for each shm sender, 1 for a socket"),
    (Resource::Msgqueue, 'q', 1, "bytes in all of a user's mq queues"),
    (Resource::As, 'v', 1024, "KiB of address space, shm pools and files included"),
    (Resource::Fsize, 'f', 1024, "KiB in one shm ring, shm segment or file"),
];

/// Sends a message over `address`, and gives the longest that it allows.
fn probe(address: &str) -> nearwire::Result<usize> {
    let (mut tx, mut rx) = match address.strip_suffix("://NAME") {
        None => nearwire::channel(address)?,
        Some(scheme) => {
            let rx = Receiver::open(format!("{scheme}://nearwire-doctor-{}", std::process::id()))?;
            (Sender::open(rx.address())?, rx)
        }
    };
    tx.send_timeout(b"probe", Duration::from_secs(1))?;
    rx.recv_timeout(Duration::from_secs(1)).map(|_| tx.max_message())
}

/// Tries every scheme, and reads the limits. It changes no setting.
pub fn report() -> String {
    let schemes = Scheme::ALL.iter().map(|scheme| scheme.capabilities().name);
    let mut tried = vec![vec!["scheme".into(), "here".into()]];
    for address in schemes.chain(["shm://NAME", "shm?memory=posix"]) {
        let outcome = match probe(address) {
            Ok(longest) => format!("works, with messages of up to {}", format_size(longest)),
            Err(error) => format!("FAILS: {}", error.to_string().replace("\n  ", "; ")),
        };
        tried.push(vec![address.into(), outcome]);
    }

    let titles = ["setting", "now", "limits"].map(String::from);
    let limits: Vec<_> = [titles].into_iter().chain(limits()).map(Vec::from).collect();
    format!(
        "{}\n\n{}\n{}\n\
         Raise a dotted setting with `sudo sysctl -w NAME=VALUE`, and a ulimit in the shell that starts\n\
         the program. Enlarge /dev/shm with `mount -o remount,size=2G /dev/shm` or Docker's --shm-size.\n",
        machine::describe(),
        table::layout(&tried, 2),
        table::layout(&limits, 3),
    )
}

/// Each limit's name, its value, and what it limits.
pub(crate) fn limits() -> Vec<[String; 3]> {
    let sysctls = SYSCTLS.iter().map(|&(name, limited)| {
        let value = std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
        let value = value.ok().and_then(|text| text.trim().parse().ok());
        [name.into(), value.map_or("unknown".into(), format_count), limited.into()]
    });
    let ulimits = ULIMITS.iter().map(|&(resource, flag, unit, limited)| {
        let value = getrlimit(resource).current.map(|value| format_count(value / unit));
        [format!("ulimit -{flag}"), value.unwrap_or("unlimited".into()), limited.into()]
    });
    let free = rustix::fs::statvfs("/dev/shm")
        .map(|found| format_count((found.f_bavail * found.f_frsize) >> 20) + " MiB");
    let free =
        ["/dev/shm, free".into(), free.unwrap_or("unknown".into()), "shm?memory=posix".into()];
    sysctls.chain(ulimits).chain([free]).collect()
}
