//! Waking just before a message is due, so that a spin finds it and the kernel need not wake anybody.
//!
//! ```text
//!  sleep, which any message ends         timer is late     spin
//! ──────────────────────────────────────┬╌╌╌╌╌╌╌╌╌╌╌╌╌╌┬━━━━━━━━┯━━━━━━━━┬── sleep again
//!                                     alarm                    due   give up
//!                                       └───────── lead ────────┘
//! ```
//!
//! A writer that sends at a steady rate says when its next message is due. That is only a hint:
//! whenever the message comes, the usual wake-up flag makes sure that it is seen. The lead adapts
//! to the timer's slack and the writer's jitter, within a fixed share of a CPU.
//!
//! Times are nanoseconds on the monotonic clock.

use std::time::Duration;

use nearwire_sys::clock::{monotonic, thread_cpu_time};
use nearwire_sys::cpu_load::CpuLoad;
use nearwire_sys::cpu_quota;
use nearwire_sys::spin::{Mode, Pause, Policy};

use super::deadline::Deadline;
use crate::address::options::Wait;

/// The share of a CPU that the early wake-ups and their spins may use, or of the quota if that is less.
const SHARE: f32 = 0.035;
/// The most unused CPU time that is saved up.
const MOST_CREDIT: i64 = 1_000_000;
/// The first lead covers the kernel's default timer slack of 50 µs and a wake-up.
const FIRST_LEAD: u64 = 100_000;
const LEADS: (u64, u64) = (2_000, 2_000_000);
/// The lead changes in steps of this fraction of itself.
const STEP: u64 = 128;
/// A message that the spin finds shortens the lead by a step, and one that came before the spin
/// lengthens it by up to this many, if there is credit. So at best, one in 17 comes too early.
const MOST_STEPS: u64 = 16;
/// A spin goes on past the due time for this fraction of the whole wait, up to [`LONGEST_OVERDUE`].
const OVERDUE: u64 = 20;
const LONGEST_OVERDUE: u64 = 500_000;

/// One waiter's state.
#[derive(Clone, Copy, Debug)]
pub struct EarlyWake {
    /// Makes ever fewer waits try, while the messages do not come when they are due.
    policy: Policy,
    share: f32,
    lead: u64,
    /// The CPU time that may still be spent, as of the time `credited`.
    credit: i64,
    credited: u64,
    /// The last due time that was spun for or passed over. Each gets one chance.
    handled: u64,
    load: CpuLoad,
}

/// The plan for one message.
#[derive(Clone, Copy, Debug)]
pub struct Alarm {
    /// How long to sleep.
    pub sleep: Duration,
    at: u64,
    due: u64,
    give_up: u64,
    /// The thread's CPU time before the sleep.
    cpu_time: u64,
}

impl Alarm {
    /// False if something else has ended the sleep before its time.
    pub fn has_rung(&self) -> bool {
        monotonic() >= self.at
    }
}

impl EarlyWake {
    pub fn new(wait: Wait) -> Self {
        Self {
            policy: Policy::new(if wait == Wait::Auto { Mode::Adaptive } else { Mode::Never }),
            share: SHARE * cpu_quota::cpus().min(1.0),
            lead: FIRST_LEAD,
            credit: 0,
            credited: 0,
            handled: 0,
            load: CpuLoad::default(),
        }
    }

    /// Decides whether a sleep of up to `timeout` should end early for a message that is `due`.
    #[inline]
    pub fn plan(&mut self, due: Option<u64>, timeout: Option<Duration>) -> Option<Alarm> {
        let due = due.filter(|&due| due != self.handled && self.policy.mode() != Mode::Never)?;
        if self.load.is_busy(monotonic()) {
            return None;
        }
        self.plan_at(monotonic(), due, timeout)
    }

    fn plan_at(&mut self, now: u64, due: u64, timeout: Option<Duration>) -> Option<Alarm> {
        let at = due.saturating_sub(self.lead);
        let sleep = Duration::from_nanos(at.saturating_sub(now));
        if due <= now || timeout.is_some_and(|timeout| timeout <= sleep) {
            return None;
        }
        let earned = (now - std::mem::replace(&mut self.credited, now)) as f32 * self.share;
        self.credit = self.credit.saturating_add(earned as i64).min(MOST_CREDIT);
        if self.credit <= 0 {
            self.change_lead(-1);
        } else if self.policy.takes_turn() {
            let give_up = due.saturating_add(((due - now) / OVERDUE).min(LONGEST_OVERDUE));
            return Some(Alarm { sleep, at, due, give_up, cpu_time: thread_cpu_time() });
        }
        self.handled = due;
        None
    }

    /// Call when the alarm has rung. It calls `poll` until that gives a value or the message is overdue.
    #[inline(always)]
    pub fn spin<T>(
        &mut self,
        alarm: Alarm,
        deadline: &mut Deadline,
        mut poll: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let start = monotonic();
        self.handled = alarm.due;
        let wake_cost = thread_cpu_time().saturating_sub(alarm.cpu_time);
        let budget = deadline.within(Duration::from_nanos(alarm.give_up.saturating_sub(start)));
        let found = self.policy.spin(&mut (), 1, || budget, |()| Pause::Spin, |()| poll());
        self.spun(wake_cost + (monotonic() - start), found.is_some());
        found
    }

    /// Call in place of [`spin`](Self::spin), if the message was there when the alarm had rung.
    pub fn came_too_early(&mut self, alarm: Alarm) {
        self.handled = alarm.due;
        let affordable = MOST_STEPS as i64 * self.credit / MOST_CREDIT;
        self.change_lead(affordable.max(1));
    }

    #[inline(always)]
    fn spun(&mut self, cost: u64, has_found: bool) {
        // A spin that was preempted took long and used little, so it must not run up a large debt.
        self.credit = self.credit.saturating_sub_unsigned(cost).max(-MOST_CREDIT);
        if has_found {
            self.change_lead(-1);
        }
    }

    #[inline(always)]
    fn change_lead(&mut self, steps: i64) {
        let change = steps * (self.lead / STEP) as i64;
        self.lead = self.lead.saturating_add_signed(change).clamp(LEADS.0, LEADS.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAKE_COST: u64 = 15_000;

    /// Plays 3,000 messages that each come up to `jitter` late, on a machine whose timers are 50 to
    /// 70 µs late. It gives the share that a spin found, and the share of a CPU that was used.
    fn simulate(period: u64, jitter: u64) -> (f64, f64) {
        let mut random = fastrand::Rng::with_seed(3);
        let mut early = EarlyWake { share: SHARE, ..EarlyWake::new(Wait::Auto) };
        let (mut now, mut hits, mut used) = (period, 0, 0);
        for number in 2..3002 {
            let arrival = number * period + random.u64(..=jitter);
            if let Some(alarm) = early.plan_at(now, number * period + jitter / 2, None) {
                let start = alarm.at + random.u64(50_000..70_000);
                if arrival < start {
                    early.came_too_early(alarm);
                } else {
                    let cost = WAKE_COST + arrival.min(alarm.give_up).saturating_sub(start);
                    early.spun(cost, arrival <= alarm.give_up);
                    hits += u64::from(arrival <= alarm.give_up);
                    used += cost;
                }
            }
            now = arrival;
        }
        (hits as f64 / 3000.0, used as f64 / now as f64)
    }

    #[test]
    fn most_messages_of_a_steady_writer_are_found_by_a_spin() {
        for (period, jitter) in [(1_000_000, 20_000), (10_000_000, 200_000)] {
            let (found, used) = simulate(period, jitter);
            assert!(found > 0.9 && used < 0.04, "{period}: {found}, {used}");
        }
    }

    #[test]
    fn no_rate_or_jitter_takes_more_than_the_share_of_a_cpu() {
        for period in [150_000, 400_000, 1_000_000, 5_000_000] {
            for jitter in [0, period / 20, period / 4] {
                let (_, used) = simulate(period, jitter);
                assert!(used < 0.04, "{period}, {jitter}: {used}");
            }
        }
    }

    #[test]
    fn there_is_no_alarm_for_a_time_that_is_past_or_beyond_the_timeout_or_with_wait_sleep() {
        let (now, second) = (monotonic(), 1_000_000_000);
        let plan = |wait, due, timeout| EarlyWake::new(wait).plan(Some(due), timeout);
        assert!(plan(Wait::Auto, now + 100 * second, None).is_some());
        assert!(plan(Wait::Auto, u64::MAX, None).is_some());
        assert!(plan(Wait::Auto, now - 1, None).is_none());
        assert!(plan(Wait::Auto, now + 100 * second, Some(Duration::from_secs(1))).is_none());
        assert!(plan(Wait::Sleep, now + 100 * second, None).is_none());
    }
}
