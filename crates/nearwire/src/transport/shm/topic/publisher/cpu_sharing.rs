//! Tells each subscriber whether a subscriber in another process shares its CPU. It then sleeps, since
//! spinning would hold the other up.

use std::sync::atomic::Ordering::Relaxed;

use rustix::process::Pid;

use super::subscription::Subscription;
use crate::memory::layout::{CPU_SHARED, RECEIVER};
use crate::memory::touch;

/// Each subscriber's CPU, process and index. It is kept only to save an allocation.
#[derive(Default)]
pub struct CpuSharing(Vec<(u64, i32, usize)>);

impl CpuSharing {
    pub fn reserved(subscribers: usize) -> Self {
        Self(touch::vec(subscribers))
    }

    pub fn update(&mut self, subscriptions: &[Subscription]) {
        self.0.clear();
        for (index, each) in subscriptions.iter().enumerate().filter(|(_, each)| !each.has_left) {
            let cpu = each.link.region.load(RECEIVER.cpu, Relaxed);
            self.0.push((cpu, Pid::as_raw(each.link.control.peer.pid), index));
        }
        self.0.sort_unstable();
        for together in self.0.chunk_by(|a, b| a.0 == b.0) {
            let (cpu, first_pid, _) = together[0];
            // A CPU of 0 means that the subscriber has not waited yet.
            let is_shared = cpu != 0 && together.iter().any(|&(_, pid, _)| pid != first_pid);
            for &(.., index) in together {
                subscriptions[index].link.region.update_hint(CPU_SHARED, is_shared.into());
            }
        }
    }
}
