//! The kernel's queues outlive a killed round, so they are removed by hand. Everything else that a
//! round names is in its temporary directory, or in `/dev/shm` and starts with that directory's name.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::process::{Pid, geteuid};

/// The name of a POSIX queue that the process `pid` makes.
pub fn queue_name(pid: u32) -> String {
    format!("/nearwire-bench-{pid}")
}

/// The key of a System V queue that the process `pid` makes.
pub fn queue_key(pid: u32) -> u32 {
    0x6e00_0000 | pid
}

/// Removes the POSIX shared memory that is named after the directory `scratch`.
pub fn remove_memory(scratch: &Path) {
    let Some(start) = scratch.file_name() else { return };
    for entry in std::fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(start.as_encoded_bytes()) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

/// Removes the queues that the dead processes `pids` made or used since `started`.
pub fn remove(pids: &[Pid], started: SystemTime) {
    let pids: Vec<_> = pids.iter().map(|pid| pid.as_raw_pid().unsigned_abs()).collect();
    for name in pids.iter().filter_map(|&pid| CString::new(queue_name(pid)).ok()) {
        // SAFETY: the name ends in NUL.
        unsafe { libc::mq_unlink(name.as_ptr()) };
    }
    // The kernel's clock for this lags by up to a tick.
    let since = started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().saturating_sub(1);
    for line in std::fs::read_to_string("/proc/sysvipc/msg").unwrap_or_default().lines() {
        let fields: Vec<i64> =
            line.split_whitespace().map_while(|field| field.parse().ok()).collect();
        let [key, id, _, _, _, sender, receiver, _, _, creator, _, _, _, changed] = fields[..]
        else {
            continue;
        };
        let theirs = |&pid: &u32| {
            [sender, receiver].contains(&pid.into()) || key == i64::from(queue_key(pid))
        };
        if creator == i64::from(geteuid().as_raw())
            && changed >= since as i64
            && pids.iter().any(theirs)
        {
            // SAFETY: this command takes no memory.
            unsafe { libc::msgctl(id as libc::c_int, libc::IPC_RMID, std::ptr::null_mut()) };
        }
    }
}
