//! Removes what a killed round leaves outside its temporary directory: queues and shared memory.

use std::ffi::CString;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use itertools::Itertools;
use nearwire_sys::{mq, sysv};

use crate::machine::proc;

/// The name that the process `pid` must give a POSIX queue, so that it is removed.
pub fn queue_name(pid: u32) -> String {
    format!("/nearwire-bench-{pid}")
}

/// The key that the process `pid` must give a System V queue, so that it is removed.
pub fn queue_key(pid: u32) -> u32 {
    0x6e00_0000 | pid
}

/// Removes the files and folders of shared memory whose names start with that of the round's
/// directory.
pub fn remove_memory(directory: &Path) {
    let Some(prefix) = directory.file_name() else { return };
    for entry in std::fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(prefix.as_encoded_bytes()) {
            let path = entry.path();
            let _ = std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path));
        }
    }
}

/// Removes the queues that the dead process `pid` made or used since `started`.
pub fn remove_queues(pid: u32, started: SystemTime) {
    if let Ok(name) = CString::new(queue_name(pid)) {
        mq::unlink(&name);
    }
    // A second is allowed for the kernel's clock for queues, which lags by up to a tick.
    let since = started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64 - 1;
    let user = i64::from(rustix::process::geteuid().as_raw());
    for line in proc::read("/proc/sysvipc/msg").unwrap_or_default().lines() {
        let numbers = line.split_whitespace().map_while(|field| field.parse::<i64>().ok());
        if let Some([key, id, _, _, _, sender, receiver, _, _, creator, _, _, _, changed]) =
            numbers.collect_array()
            && (key == i64::from(queue_key(pid)) || [sender, receiver].contains(&pid.into()))
            && creator == user
            && changed >= since
        {
            sysv::remove(id as i32);
        }
    }
}
