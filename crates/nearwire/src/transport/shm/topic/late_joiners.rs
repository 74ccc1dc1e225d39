//! The thread of a publisher with `?retain`. While the publisher is idle, it hands the retained
//! messages to new subscribers and keeps the name in place.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use nearwire_sys::event::EventFd;
use nearwire_sys::signals;
use rustix::event::{PollFd, PollFlags};

use super::publisher::ShmPublisher;
use crate::error::{Doing, Result};
use crate::message::loan::Loan;
use crate::transport::{Outgoing, Publishing};
use crate::wait::deadline::Deadline;
use crate::wait::poller::{poll, poll_one};
use crate::wait::wakeup::Wakeup;

/// How long the thread leaves a subscriber that it could not admit before it tries again.
const PAUSE: Duration = Duration::from_millis(100);
/// The longest sleep of a send in an event loop, since the thread may consume its wake-up.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

/// A publisher that shares its state with such a thread.
pub struct LateJoinerThread {
    shared: Arc<SharedState>,
    thread: Option<JoinHandle<()>>,
}

struct SharedState {
    publisher: Mutex<ShmPublisher>,
    /// A copy of the publisher's epoll descriptor, which can be slept on without the lock.
    events: OwnedFd,
    /// Turns readable when the thread should end.
    stop: EventFd,
}

impl SharedState {
    fn lock(&self) -> MutexGuard<'_, ShmPublisher> {
        self.publisher.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn admit_until_stopped(&self) {
        let mut has_failed = false;
        loop {
            if has_failed {
                let _ = poll_one(&self.stop, PollFlags::IN, Some(PAUSE));
            }
            let mut fds =
                [PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&self.events, PollFlags::IN)];
            let _ = poll(&mut fds, has_failed.then_some(Duration::ZERO));
            if !fds[0].revents().is_empty() {
                return;
            }
            // The publisher's next call reports what keeps failing.
            has_failed = self.lock().poll(Some(Duration::ZERO)).is_err();
        }
    }
}

impl LateJoinerThread {
    pub fn start(mut publisher: ShmPublisher) -> Result<Self> {
        let events = publisher.events().try_clone_to_owned().doing("copy a descriptor");
        let fds = events.and_then(|events| Ok((events, EventFd::new()?)));
        let (events, stop) = fds.inspect_err(|_| publisher.abort())?;
        let shared = Arc::new(SharedState { publisher: Mutex::new(publisher), events, stop });
        let for_thread = Arc::clone(&shared);
        let builder = std::thread::Builder::new().name("nearwire-retain".into());
        // The program's own threads must get its signals.
        let thread = signals::blocked(|| builder.spawn(move || for_thread.admit_until_stopped()));
        let thread = thread.doing("start a thread").inspect_err(|_| shared.lock().abort())?;
        Ok(Self { shared, thread: Some(thread) })
    }

    /// Ends the thread, and gives the publisher.
    fn stop(&mut self) -> MutexGuard<'_, ShmPublisher> {
        self.shared.stop.set();
        let _ = self.thread.take().map(JoinHandle::join);
        self.shared.lock()
    }
}

impl Drop for LateJoinerThread {
    fn drop(&mut self) {
        // Only a forked child's copy still has the handle here, and the thread does not exist in
        // the child. The thread's `Arc` keeps the publisher, which it may have been changing, from
        // being dropped.
        std::mem::forget(self.thread.take());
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
