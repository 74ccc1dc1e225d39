//! Polling before a sleep, by the shared policy and with the budget of `Options::spin`.

use std::time::{Duration, Instant};

use nearwire_sys::cpu_contention::Contention;
use nearwire_sys::spin::{Mode, Pause, Policy};

/// A spin that overruns its budget by this much has yielded to a program that keeps the CPU.
const OVERRUN: Duration = Duration::from_millis(1);

pub struct Spin {
    budget: Duration,
    policy: Policy,
    contention: Contention,
}

impl Spin {
    pub fn new(budget: Duration) -> Self {
        let contention = Contention::new(budget + OVERRUN);
        Self { budget, policy: Policy::new(Mode::Adaptive), contention }
    }

    pub fn is_off(&self) -> bool {
        self.budget.is_zero()
    }

    /// Calls `poll` until it gives a value, in a wait that began at `start`. `None` means that the
    /// caller should sleep for the rest of `timeout`.
    pub fn run<T>(
        &mut self,
        start: Instant,
        timeout: Duration,
        mut poll: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        if !self.contention.allows_spin(start) {
            return None;
        }
        let budget = || self.budget.min(timeout);
        // Nothing tells where a socket's peer runs, so it may always be waiting for this CPU.
        let found = self.policy.spin(&mut (), 1, budget, |()| Pause::Yield, |()| poll());
        self.contention.record(start, start.elapsed());
        found
    }

    /// Records that a completion ended a sleep. If a spin would have caught it, the next waits spin
    /// again. A server's long waits for requests alternate with short ones for replies, and the
    /// policy's rare tries could all fall on long ones.
    pub fn woke_after(&mut self, waited: Duration) {
        if waited <= self.budget {
            self.policy = Policy::new(Mode::Adaptive);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Duration = Duration::from_secs(600);

    fn miss(spin: &mut Spin) {
        assert_eq!(spin.run(Instant::now(), Duration::ZERO, || None::<()>), None);
    }

    fn polls(spin: &mut Spin) -> bool {
        spin.run(Instant::now(), BUDGET, || Some(())).is_some()
    }

    #[test]
    fn it_polls_while_waits_are_short_and_the_cpu_is_its_own() {
        let mut spin = Spin::new(BUDGET);
        (0..3).for_each(|_| miss(&mut spin));
        spin.woke_after(2 * BUDGET);
        assert!(!polls(&mut spin));
        (0..10).for_each(|_| miss(&mut spin));
        spin.woke_after(BUDGET);
        assert!(polls(&mut spin));
        spin.contention.record(Instant::now(), 2 * BUDGET);
        assert!(!polls(&mut spin));
    }
}
