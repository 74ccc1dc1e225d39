//! Whether the running kernel is new enough.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::fd;

/// The oldest Linux that works, which was the first with pidfds. Without them, a dead peer whose
/// child still has its socket looks alive, and a call would wait for it for ever.
pub const OLDEST: (u32, u32) = (5, 3);

/// What gVisor gives as its kernel's build. The version that goes with it is made up too.
const GVISOR_BUILD: &str = "#1 SMP Sun Jan 10 15:06:54 PST 2016";

/// The kernel's release, if it is too old.
pub fn too_old() -> Option<String> {
    static IS_NEW_ENOUGH: AtomicBool = AtomicBool::new(false);
    if IS_NEW_ENOUGH.load(Relaxed) {
        return None;
    }
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    // Some vendors add later calls to a kernel and keep its number, so the call has the last word.
    let lacks_pidfds =
        || matches!(fd::create(|| pidfd_open(getpid(), PidfdFlags::empty())), Err(Errno::NOSYS));
    if names_old_linux(&release, &system.version().to_string_lossy()) && lacks_pidfds() {
        return Some(release.into_owned());
    }
    IS_NEW_ENOUGH.store(true, Relaxed);
    None
}

fn names_old_linux(release: &str, build: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().ok());
    let version = numbers.next().flatten().zip(numbers.next().flatten());
    build != GVISOR_BUILD && version.is_some_and(|version| version < OLDEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_numbers() {
        for old in ["3.10.0-1160.el7.x86_64", "4.19.0-27-amd64", "5.2.21", "5.2-rc1"] {
            assert!(names_old_linux(old, "#1 SMP"), "{old}");
        }
        for other in ["5.3.0", "5.10.0-32-amd64", "6.1.0+", "10.0", "", "5", "custom"] {
            assert!(!names_old_linux(other, "#1 SMP"), "{other}");
        }
        assert!(!names_old_linux("4.4.0", GVISOR_BUILD));
    }
}
