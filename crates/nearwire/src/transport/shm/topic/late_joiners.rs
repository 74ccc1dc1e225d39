//! The thread of a publisher with `?retain`. While the publisher is idle, it hands the retained
//! messages to new subscribers and keeps the name in place.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::background::{Background, Stop};
use super::publisher::ShmPublisher;
use crate::error::{Doing, Result};
use crate::message::loan::Loan;
use crate::transport::{Outgoing, Publishing};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;

/// How long the thread leaves a subscriber that it could not admit before it tries again.
const PAUSE: Duration = Duration::from_millis(100);
/// The longest sleep of a send in an event loop, since the thread may consume its wake-up.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

/// A publisher that shares its state with such a thread.
pub struct LateJoinerThread {
    shared: Arc<SharedState>,
    thread: Background,
}

struct SharedState {
    publisher: Mutex<ShmPublisher>,
    /// A copy of the publisher's epoll descriptor, which can be slept on without the lock.
    events: OwnedFd,
}

impl SharedState {
    fn lock(&self) -> MutexGuard<'_, ShmPublisher> {
        self.publisher.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn admit_until_stopped(&self, stop: &Stop) {
        let mut has_failed = false;
        while stop.sleep((!has_failed).then(|| self.events.as_fd()), has_failed.then_some(PAUSE)) {
            // The publisher's next call reports what keeps failing.
            has_failed = self.lock().poll(Some(Duration::ZERO)).is_err();
        }
    }
}

impl LateJoinerThread {
    pub fn start(mut publisher: ShmPublisher) -> Result<Self> {
        let events = publisher.events().try_clone_to_owned().doing("copy a descriptor");
        let events = events.inspect_err(|_| publisher.abort())?;
        let shared = Arc::new(SharedState { publisher: Mutex::new(publisher), events });
        let for_thread = Arc::clone(&shared);
        let run = move |stop| for_thread.admit_until_stopped(&stop);
        let thread = Background::start("nearwire-retain", run);
        Ok(Self { thread: thread.inspect_err(|_| shared.lock().abort())?, shared })
    }

    /// Ends the thread, and gives the publisher.
    fn stop(&mut self) -> MutexGuard<'_, ShmPublisher> {
        self.thread.stop();
        self.shared.lock()
    }
}

impl Outgoing for LateJoinerThread {
    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        fds: &[BorrowedFd<'_>],
        deadline: Deadline,
    ) -> Result<()> {
        self.shared.lock().send(tag, payload, fds, deadline)
    }

    fn loan(&mut self, len: usize) -> Result<Loan> {
        self.shared.lock().loan(len)
    }

    fn send_loan(&mut self, loan: &mut Loan, deadline: Deadline) -> Result<()> {
        self.shared.lock().send_loan(loan, deadline)
    }

    fn flush(&mut self, deadline: &mut Deadline) -> Result<()> {
        self.shared.lock().flush(deadline)
    }

    fn arm(&mut self) -> Option<Wakeup<'_>> {
        let limit = self.shared.lock().arm()?.limit;
        Some(Wakeup::on([self.shared.events.as_fd()]).within(limit).within(Some(LONGEST_SLEEP)))
    }

    fn close(&mut self) -> Result<()> {
        self.stop().close()
    }

    fn abort(&mut self) {
        self.stop().abort();
    }
}

impl Publishing for LateJoinerThread {
    fn subscribers(&mut self) -> Result<usize> {
        self.shared.lock().subscribers()
    }

    fn wait_for_subscribers(&mut self, count: usize, deadline: Deadline) -> Result<()> {
        self.shared.lock().wait_for_subscribers(count, deadline)
    }
}
