//! A thread that works for a publisher while the program does other things.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use nearwire_sys::event::EventFd;
use nearwire_sys::signals;
use rustix::event::{PollFd, PollFlags};

use crate::error::{Doing, Result};
use crate::wait::poller::poll;

/// The owner's handle. The owner must [`stop`](Self::stop) the thread before dropping this.
pub struct Background {
    stop: Stop,
    thread: Option<JoinHandle<()>>,
}

/// Tells the thread when to end.
#[derive(Clone)]
pub struct Stop(Arc<EventFd>);

impl Stop {
    /// Sleeps until `events` is readable, or for `timeout`. False if the thread must end.
    pub fn sleep(&self, events: Option<BorrowedFd<'_>>, timeout: Option<Duration>) -> bool {
        let fds = [self.0.as_fd(), events.unwrap_or(self.0.as_fd())];
        let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = poll(&mut fds, timeout);
        fds[0].revents().is_empty()
    }
}

impl Background {
    pub fn start(name: &str, run: impl FnOnce(Stop) + Send + 'static) -> Result<Self> {
        let stop = Stop(Arc::new(EventFd::new()?));
        let (builder, for_thread) = (std::thread::Builder::new().name(name.into()), stop.clone());
        // The program's own threads must get its signals.
        let thread = signals::blocked(|| builder.spawn(move || run(for_thread)));
        Ok(Self { stop, thread: Some(thread.doing("start a thread")?) })
    }

    /// Ends the thread, and waits for that.
    pub fn stop(&mut self) {
        self.stop.0.set();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // Only a forked child's copy still has the handle here, and the thread does not exist in the
        // child. What the thread shares, and may have been changing, is never dropped there.
        std::mem::forget(self.thread.take());
    }
}
