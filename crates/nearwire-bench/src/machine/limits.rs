//! The kernel's limits on messages, queues and descriptors.

use nearwire_wire::units::format_count;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::proc;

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

/// Each limit's name, its value, and what it limits.
pub(crate) fn list() -> Vec<[String; 3]> {
    let sysctls = SYSCTLS.iter().map(|&(name, limited)| {
        let text = proc::read(format!("/proc/sys/{}", name.replace('.', "/")));
        let value = text.and_then(|text| text.parse().ok());
        [name.into(), value.map_or("unknown".into(), format_count), limited.into()]
    });
    let ulimits = ULIMITS.iter().map(|&(resource, flag, unit, limited)| {
        let value = getrlimit(resource).current.map(|value| format_count(value / unit));
        [format!("ulimit -{flag}"), value.unwrap_or("unlimited".into()), limited.into()]
    });
    let free_mib = rustix::fs::statvfs("/dev/shm").map(|fs| (fs.f_bavail * fs.f_frsize) >> 20);
    let free = free_mib.map_or("unknown".into(), |mib| format_count(mib) + " MiB");
    let shm = ["/dev/shm, free".into(), free, "shm?memory=posix".into()];
    sysctls.chain(ulimits).chain([shm]).collect()
}

/// Raises the limit on descriptors, for this process and those that it starts, and gives it.
pub fn raise_descriptor_limit() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    // Some servers size their tables by the limit, so a huge one would cost them memory.
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(1 << 20);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
    getrlimit(Resource::Nofile).current.unwrap_or(wanted)
}
