//! Sleeping on a futex in a queue's header, and waking those who do.
//!
//! The sleeper sets the flag and then looks at the queue; the waker changes the queue and then
//! looks at the flag. All four steps are `SeqCst`, so at least one side sees the other.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::futex;

use super::store::Store;
use crate::error::Result;
use crate::wait::deadline::Deadline;
use crate::wait::interrupt;
use crate::wait::spin::WaitPolicy;

/// No sleep is longer. A peer can be killed between changing the queue and waking this side, and
/// nobody wakes it when the file is deleted or truncated.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

impl Store {
    /// Wakes whoever has set `flag`.
    #[inline]
    pub fn notify(&self, flag: usize) {
        if self.flag(flag).load(SeqCst) != 0 {
            self.wake(flag);
        }
    }

    #[cold]
    fn wake(&self, flag: usize) {
        self.flag(flag).store(0, Relaxed);
        let _ = futex::wake(self.flag(flag), futex::Flags::empty(), i32::MAX as u32);
    }

    /// Waits until `ready` gives something, or gives `None` when the deadline passes. `timer` says
    /// how soon that will happen without a wake-up, if it will.
    #[inline]
    pub fn wait<T>(
        &self,
        flag: usize,
        wait_policy: &mut WaitPolicy,
        deadline: &mut Deadline,
        timer: impl Fn() -> Option<Duration>,
        mut ready: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut look = || self.check().and_then(|()| ready());
        loop {
            if let Some(found) = look()? {
                return Ok(Some(found));
            }
            if deadline.passed() {
                return Ok(None);
            }
            let found =
                wait_policy.spin(&mut look, 0, deadline, |_| false, |look| look().transpose());
            if let Some(found) = found {
                return found.map(Some);
            }
            if !wait_policy.sleeps() {
                std::thread::yield_now();
                continue;
            }
            // Asking the deadline can run the program's signal handlers, which may take long enough
            // for the file to be truncated.
            self.check()?;
            self.flag(flag).store(1, SeqCst);
            if let Some(found) = look()? {
                return Ok(Some(found));
            }
            let longest = timer().map_or(LONGEST_SLEEP, |left| left.min(LONGEST_SLEEP));
            self.sleep(flag, deadline.within(longest))?;
        }
    }

    fn sleep(&self, flag: usize, longest: Duration) -> Result<()> {
        let mut was_woken = false;
        interrupt::sliced(Some(longest), |timeout| {
            let timeout = timeout.map(nearwire_sys::event::timespec);
            // On a truncated file this fails with EFAULT, and raises no signal.
            let slept = futex::wait(self.flag(flag), futex::Flags::empty(), 1, timeout.as_ref());
            if slept == Err(Errno::INTR) {
                interrupt::signalled();
            }
            was_woken = matches!(slept, Ok(()) | Err(Errno::AGAIN));
            Ok(slept != Err(Errno::TIMEDOUT))
        })?;
        // A peer that woke this side has just used the file, so a check would only delay its
        // message. After a timeout it delays nothing.
        if was_woken { Ok(()) } else { self.check_now() }
    }
}
