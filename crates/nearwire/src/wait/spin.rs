//! How long the library spins before it sleeps.
//!
//! The loop, and the rule for which waits skip it, are in [`nearwire_sys::spin`].

use std::time::{Duration, Instant};

use nearwire_sys::cpu_contention::Contention;
use nearwire_sys::cpu_quota;
use nearwire_sys::spin::{Mode, Pause, Policy};

use super::deadline::Deadline;
use crate::address::options::Wait;

/// How long a spin lasts. It must outlast the peer's wake-up, which takes up to 35 µs on virtual
/// machines. Otherwise two sides that once fall asleep go on sleeping for every message.
const BUDGET: Duration = Duration::from_micros(80);
/// The longest spin, however large the messages are.
const LONGEST_BUDGET: Duration = Duration::from_millis(2);
/// The CPUs that a cgroup's quota must allow for spinning. Two sides that spin for each other use two,
/// and once the quota is spent, the kernel stops the whole group for the rest of its period.
const LEAST_QUOTA: f32 = 2.0;
/// A spin that yields, and takes this much longer than it could, has yielded to a program that keeps
/// the CPU.
const OVERRUN: Duration = Duration::from_millis(1);
/// A writer that finds its ring full first waits this long for a quarter of it to clear, so that a
/// slow reader does not have to wake it for every message.
pub const BATCH_WAIT: Duration = Duration::from_millis(2);

/// How long to spin. A peer that copies large messages needs time in proportion, so each two bytes
/// of the last message add a nanosecond.
#[inline]
fn budget(last_len: usize, deadline: &mut Deadline) -> Duration {
    let copy_time = Duration::from_nanos(last_len as u64 / 2);
    deadline.within((BUDGET + copy_time).min(LONGEST_BUDGET))
}

/// How one end waits: its `wait` option, and what it has learned about whether spinning pays. A spin
/// runs `PAUSES` pause instructions before each poll.
#[derive(Clone, Copy, Debug)]
pub struct WaitPolicy<const PAUSES: u32 = 1>(Policy);

/// For a writer that polls its reader's position in a full ring. Each poll takes a cache line away
/// from the reader, and so slows it.
pub type RoomWaitPolicy = WaitPolicy<16>;

impl<const PAUSES: u32> WaitPolicy<PAUSES> {
    pub fn new(wait: Wait) -> Self {
        Self(Policy::new(match wait {
            Wait::Auto if cpu_quota::cpus() < LEAST_QUOTA => Mode::Never,
            Wait::Auto => Mode::Adaptive,
            Wait::Spin => Mode::Always,
            Wait::Sleep => Mode::Never,
        }))
    }

    /// Whether the end may sleep after a spin has found nothing. If not, it spins again.
    #[inline]
    pub fn sleeps(&self) -> bool {
        self.0.mode() != Mode::Always
    }

    /// Whether the next wait would begin by spinning.
    #[inline(always)]
    pub fn would_spin(&self) -> bool {
        self.0.would_spin()
    }

    /// Calls `poll` for a few microseconds at most, without reading the clock.
    #[inline(always)]
    pub fn spin_briefly<T>(&mut self, poll: impl Fn() -> Option<T>) -> Option<T> {
        self.0.spin_briefly(poll)
    }

    /// Calls `poll` until it gives a value, or gives `None` when it is time to sleep. `last_len` is
    /// the length of the last message, and `state` is lent to both closures.
    ///
    /// `shares_cpu` says whether the peer needs this very CPU. The end then sleeps, and yields only if
    /// it may not: a yield can give a whole time slice to a third program, while a sleeper is woken
    /// ahead of that.
    #[inline(always)]
    pub fn spin<S: ?Sized, T>(
        &mut self,
        state: &mut S,
        last_len: usize,
        deadline: &mut Deadline,
        shares_cpu: impl Fn(&S) -> bool,
        poll: impl FnMut(&mut S) -> Option<T>,
    ) -> Option<T> {
        if matches!(deadline, Deadline::Now) {
            return None;
        }
        let when_shared = if self.sleeps() { Pause::Sleep } else { Pause::Yield };
        let pause = |state: &S| if shares_cpu(state) { when_shared } else { Pause::Spin };
        self.0.spin(state, PAUSES, || budget(last_len, deadline), pause, poll)
    }
}

/// How an end waits for a broker. Nothing says where that and the other peers run, so they may always
/// need this CPU. The end yields between polls, and stops polling while a stranger takes the CPU.
#[derive(Debug)]
pub struct YieldingWaitPolicy {
    policy: WaitPolicy,
    contention: Contention,
}

impl YieldingWaitPolicy {
    pub fn new(wait: Wait) -> Self {
        Self { policy: WaitPolicy::new(wait), contention: Contention::new(OVERRUN) }
    }

    /// As [`WaitPolicy::sleeps`].
    pub fn sleeps(&self) -> bool {
        self.policy.sleeps()
    }

    /// As [`WaitPolicy::spin`].
    pub fn spin<T>(
        &mut self,
        last_len: usize,
        deadline: &mut Deadline,
        mut poll: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let start = Instant::now();
        let is_contended = self.sleeps() && !self.contention.allows_spin(start);
        if is_contended || matches!(deadline, Deadline::Now) {
            return None;
        }
        let budget = budget(last_len, deadline);
        let found = self.policy.0.spin(&mut (), 1, || budget, |()| Pause::Yield, |()| poll());
        self.contention.record(start, start.elapsed().saturating_sub(budget));
        found
    }
}

/// Pauses before a blocking read. A reader right behind a streaming writer keeps falling asleep, and
/// the writer pays for each wake-up. This pause costs less than one of those.
#[inline]
pub fn let_stream_writer_get_ahead() {
    // With a longer pause, a pipe frees and allocates pages in place of reusing two.
    pause(Duration::from_micros(2));
}

/// Keeps the CPU busy for a very short time.
pub fn pause(length: Duration) {
    let start = Instant::now();
    while start.elapsed() < length {
        std::hint::spin_loop();
    }
}
